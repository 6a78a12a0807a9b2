from pathlib import Path

import pytest
from PIL import Image

from dirl import DirlError
from dirl.data import reader
from dirl.data.role import SOURCE, TARGET
from dirl.data.stream import list_input_samples
from dirl.data.validation import size_limits
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig


@pytest.fixture
def config():
    """The configuration of one frame with three boxes of three classes."""
    Image.effect_noise((64, 32), 50).save("frame.png")
    rows = [f"frame.png,part{index},{20 * index},0,20,20" for index in range(3)]
    Path("boxes.csv").write_text("\n".join(["path,label,x,y,w,h", *rows]))
    return DataConfig(source=[str(Path("boxes.csv").resolve())], image_size=16)


@pytest.mark.parametrize(("limit", "expected"), [("MAX_CLASSES", "3 classes"), ("MAX_BOXES_PER_FRAME", "3 boxes")])
def test_split_over_a_limit_is_rejected_before_decoding(config, monkeypatch, limit, expected):
    monkeypatch.setattr(size_limits, limit, 3)
    assert len(reader.SplitReader(SOURCE, config.source, config, ValidationReport()).samples) == 3
    monkeypatch.setattr(size_limits, limit, 2)
    monkeypatch.delattr(reader, "load_cached_images")
    reader.SplitReader(SOURCE, config.source, config, report := ValidationReport())
    (problem,) = report.problems
    assert expected in problem
    assert "limit of 2" in problem


def test_box_limit_applies_to_prediction(config, monkeypatch):
    monkeypatch.setattr(size_limits, "MAX_BOXES_PER_FRAME", 2)
    with pytest.raises(DirlError, match=r"frame\.png has 3 boxes"):
        list_input_samples(TARGET, "boxes.csv", config, skip_bad=True)

"""The example in docs/detection.md goes from meshes to boxes, with the shipped recipe."""

import re
from pathlib import Path

import toy

PAGE = Path(__file__).parents[2] / "docs/detection.md"


def test_the_example_trains_a_detector_that_finds_the_parts(capsys):
    (code,) = re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)
    exec(code, {})
    assert float(capsys.readouterr().out.removeprefix("AP50:")) > 0.5
    assert {row["label"] for row in toy.read_rows("boxes.csv")} == {"block", "ring"}
    assert len([*Path("overlays").iterdir()]) == 12
    assert Path("runs/detection/report.html").is_file()

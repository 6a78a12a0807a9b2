import pytest

from dirl import DirlError
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.overrides import apply_data_overrides
from dirl.recipe.data import DataConfig

CONFIG = DataConfig(source="renders", class_names={"a": "b"})
PREPROCESSING = Preprocessing(grey=False, source_range=None, target_range=None)


@pytest.mark.parametrize(
    "overrides",
    [
        ["data.target_range=[0, 4095]", "data.target_include=*#1.png", "data.boxes.min_size=3"],
        {"data.target_range": (0, 4095), "data.target_include": "*#1.png", "data.boxes.min_size": 3},
        {"data": {"target_range": [0, 4095], "target_include": "*#1.png", "boxes": {"min_size": 3}}},
    ],
)
def test_strings_and_mappings_are_equivalent(overrides):
    config, preprocessing = apply_data_overrides(CONFIG, PREPROCESSING, overrides)
    assert (config.target_include, config.boxes.min_size) == ("*#1.png", 3)
    assert (config.source, config.boxes.margin) == (CONFIG.source, CONFIG.boxes.margin)
    assert preprocessing.target_scale.range == (0, 4095)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("data.class_names.v1.2=c", {"a": "b", "v1.2": "c"}),
        ("data.class_names={v1.2: c}", {"v1.2": "c"}),
        ({"data.class_names": {"v1.2": None}}, {"v1.2": None}),
        ("data.class_names={}", {}),
    ],
)
def test_item_override_extends_mapping_and_whole_override_replaces_it(overrides, expected):
    assert apply_data_overrides(CONFIG, PREPROCESSING, overrides)[0].class_names == expected


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("photo.png", "'photo.png' is not a KEY=VALUE"),
        ("data.boxes.margin=0.5", "'data.boxes.margin=0.5' is not a KEY=VALUE"),
        ("data.max_frame=5", "Did you mean 'data.max_frames'"),
        ("data.max_frames=many", "data.max_frames"),
    ],
)
def test_invalid_override_is_rejected(override, message):
    with pytest.raises(DirlError, match=message):
        apply_data_overrides(CONFIG, PREPROCESSING, override)

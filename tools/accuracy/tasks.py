"""Recipe overrides that select the digit and traffic sign tasks."""

from pathlib import Path

SHORT_RUN_OVERRIDES = "data.image_size=16", "train.steps=1000"


def build_digit_overrides(data_directory: Path, source: str, target: str, *extra_overrides: str) -> list[str]:
    """Return the overrides that adapt from the digit data set `source` to `target`, such as "mnist" to "svhn"."""
    stems = {"source": f"{source}_train", "target": f"{target}_train", "test": f"{target}_test"}
    data_overrides = [f"data.{split}={data_directory}/digits/{stem}.npz" for split, stem in stems.items()]
    return [*data_overrides, "augment.invert=true", *extra_overrides]


def build_sign_overrides(data_directory: Path) -> list[str]:
    """Return the overrides that adapt from drawings of traffic signs to photos."""
    names = {"source": "drawings", "target": "photos_train.npz", "test": "photos_test.npz"}
    return [f"data.{split}={data_directory}/signs/{name}" for split, name in names.items()]

"""The recipes and data set cards that are distributed with dirl."""

from pathlib import Path

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
# A wheel has `recipes` and `datasets` inside the package; a checkout has them beside it.
_WHEEL_DIRECTORY = _PACKAGE_DIRECTORY / "shipped"
BUNDLED_DIRECTORY = _WHEEL_DIRECTORY if _WHEEL_DIRECTORY.is_dir() else _PACKAGE_DIRECTORY.parent


def list_bundled_recipes() -> list[str]:
    """Return the relative paths of the bundled recipes, such as `recipes/photos.yaml`."""
    files = (BUNDLED_DIRECTORY / "recipes").rglob("*.yaml")
    return sorted(file.relative_to(BUNDLED_DIRECTORY).as_posix() for file in files)


def find_dataset_cards() -> dict[str, Path]:
    """Return the path of each bundled data set's card, by data set name."""
    return {path.stem: path for path in sorted((BUNDLED_DIRECTORY / "datasets").glob("*.yaml"))}


def is_dataset_name(entry: str) -> bool:
    """Return whether `entry` names a bundled data set, as `mnist` and `mnist:test` do."""
    return entry.partition(":")[0] in find_dataset_cards()

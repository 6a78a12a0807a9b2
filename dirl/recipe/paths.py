"""Resolve the relative paths in a recipe, and check that they exist."""

from pathlib import Path
from typing import Any

from dirl.errors import DirlError, format_suggestion
from dirl.recipe.bundled import find_dataset_cards, is_dataset_name
from dirl.recipe.in_memory import IN_MEMORY_PREFIX
from dirl.recipe.schema import Recipe

DATA_KEYS = ("data.source", "data.target", "data.labelled", "data.negatives", "data.test")
# These take only a path. Any other key or argument that takes a path also takes the name of a data set.
FILE_KEYS = ("model.weights", "augment.background_folder", "output")
PATH_KEYS = (*DATA_KEYS, *FILE_KEYS)
PATTERN_KEYS = ("data.source_include", "data.target_include")


def resolve_paths(settings: dict[str, Any], base_directory: Path, prefix: str = "") -> dict[str, Any]:
    """Return a copy of nested `settings` with every path made absolute against `base_directory`."""
    resolved = {}
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if key in PATH_KEYS:
            value = resolve_path(key, value, base_directory)
        elif isinstance(value, dict):
            value = resolve_paths(value, base_directory, f"{key}.")
        resolved[name] = value
    return resolved


def resolve_path(key: str, value: Any, base_directory: Path) -> Any:
    """Make the path or paths in `value` absolute. Data set names and in-memory entries are returned unchanged."""
    if isinstance(value, list):
        return [resolve_path(key, item, base_directory) for item in value]
    if value == "" or type(value) not in (str, int, float) or str(value).startswith(IN_MEMORY_PREFIX):
        return value
    path = base_directory / Path(str(value)).expanduser()
    if key not in FILE_KEYS and is_dataset_name(str(value)) and not path.exists():
        return value
    return str(path.resolve())


def check_paths(recipe: Recipe) -> None:
    """Raise a `DirlError` if a data path of `recipe` does not exist. Call it before any slow import or decoding."""
    for key in DATA_KEYS:
        for entry in recipe.data.get_entries(key):
            if not is_dataset_name(entry):
                require_path(key, Path(entry))


def require_path(key: str, path: Path) -> None:
    """Raise a `DirlError` that names `key` and the closest match if `path` does not exist."""
    if path.exists():
        return
    if str(path).startswith(IN_MEMORY_PREFIX):
        raise DirlError(f"{key}: these images were given in Python, and a run does not store them. Pass them again.")
    siblings = [sibling.name for sibling in path.parent.glob("*")]
    dataset_names = list(find_dataset_cards()) if key not in FILE_KEYS else []
    suggestion = format_suggestion(path.name, siblings + dataset_names)
    dataset_hint = f", or name a data set: {', '.join(dataset_names)}" if dataset_names else ""
    raise DirlError(f"{key}: {path} does not exist. {suggestion}Correct the path{dataset_hint}.")

"""Load a recipe file, apply overrides and validate the result."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dirl.errors import DirlError, format_choices
from dirl.recipe.bundled import BUNDLED_DIRECTORY, list_bundled_recipes
from dirl.recipe.in_memory import is_path
from dirl.recipe.messages import format_validation_error
from dirl.recipe.overrides import Overrides, iterate_overrides, merge_settings
from dirl.recipe.paths import resolve_paths
from dirl.recipe.schema import Recipe
from dirl.recipe.yaml_text import MAX_BYTES, parse_yaml


def load_recipe(path: str | Path, overrides: Overrides = ()) -> Recipe:
    """Read a recipe and apply overrides: strings such as `train.steps=100`, or a dict with dotted or nested keys.

    Paths in the file are relative to it; paths in overrides are relative to the working directory.
    `recipes/NAME.yaml` loads a bundled recipe unless a local file has that path.

    >>> recipe = dirl.load_recipe("recipes/photos.yaml", {"data.source": (images, labels), "train": {"steps": 500}})
    """
    if not is_path(path):
        raise DirlError(
            f"A recipe is a YAML file, not a {type(path).__name__}. "
            "Pass settings as the second argument, as in load_recipe('recipes/photos.yaml', {'train.steps': 500})."
        )
    file = _find_recipe_file(Path(path).expanduser())
    settings = {"name": file.stem, "data": {}} | _read_with_parents(file, ())
    # One at a time, so that an override that clears a section also clears the file's values in it.
    for changes in iterate_overrides(overrides):
        settings = merge_settings(settings, resolve_paths(changes, Path.cwd()))
    return validate_recipe(settings)


def read_settings(file: Path) -> dict[str, Any]:
    """Parse the YAML mapping in `file`, without validating it."""
    with file.open("rb") as stream:
        settings = parse_yaml(stream.read(MAX_BYTES + 1), str(file))
    if not isinstance(settings, dict):
        raise DirlError(f"{file} contains no 'key: value' lines. Start from a copy of recipes/small_images.yaml.")
    return settings


def validate_recipe(settings: dict[str, Any]) -> Recipe:
    """Return nested `settings` as a `Recipe`, or raise a `DirlError` that names the invalid key."""
    try:
        return Recipe.model_validate(settings)
    except ValidationError as error:
        raise DirlError(format_validation_error(error, Recipe)) from None


def _read_with_parents(file: Path, descendants: tuple[Path, ...]) -> dict[str, Any]:
    """Return the settings of `file`, merged over those of the recipe that it `extends`."""
    if file.resolve() in descendants:
        raise DirlError(f"extends: {file} extends itself. Set extends to another recipe.")
    settings = resolve_paths(read_settings(file), file.parent)
    if (parent := settings.pop("extends", None)) is None:
        return settings
    parent_file = _find_recipe_file(Path(str(parent)).expanduser(), file.parent)
    inherited = _read_with_parents(parent_file, (*descendants, file.resolve()))
    return merge_settings(inherited, settings) if settings else inherited


def _find_recipe_file(path: Path, base_directory: Path = Path()) -> Path:
    local_file = base_directory / path
    if local_file.is_file():
        return local_file
    if path.as_posix() in list_bundled_recipes():
        return BUNDLED_DIRECTORY / path
    local_recipes = [file.as_posix() for file in sorted(local_file.parent.glob("*.yaml"))]
    choices = dict.fromkeys(local_recipes + list_bundled_recipes())
    raise DirlError(f"There is no recipe {path}. {format_choices(path.as_posix(), choices)}")

"""The recipe of a run that continues a stored one, as `adapt_run` and `update_run` build it."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dirl.errors import DirlError
from dirl.models.build import PYTHON_MODULE_BACKBONE, list_custom_components
from dirl.recipe.components import is_import_path
from dirl.recipe.load import load_recipe
from dirl.recipe.overrides import Overrides
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RECIPE_FILE, RunDirectory

type OverrideList = list[str | Mapping[str, Any]]


def open_parent_directory(run: str | Path) -> RunDirectory:
    """Return the directory of the finished run `run`."""
    if not Path(run).is_dir():
        raise DirlError(f"RUN: {run} is not a directory. Pass the directory that dirl-train wrote.")
    return RunDirectory(Path(run).resolve())


def list_overrides(overrides: Overrides) -> OverrideList:
    return [overrides] if isinstance(overrides, str | Mapping) else [*overrides]


def load_child_recipe(
    directory: RunDirectory,
    default_overrides: Sequence[Mapping[str, Any]],
    user_overrides: OverrideList,
    backbone: nn.Module | None,
) -> Recipe:
    """Return the recipe of `directory` with `default_overrides`, and then `user_overrides`.

    The stored preprocessing is kept. An import path that `user_overrides` do not repeat raises `DirlError`.
    """
    preprocessing = directory.read_metadata().preprocessing
    fixed_values: dict[str, Any] = {"data.grey": preprocessing.grey}
    if directory.read_recipe().task != "detection":
        fixed_values["data.depth"] = preprocessing.depth
    if backbone:
        fixed_values["model.backbone"] = PYTHON_MODULE_BACKBONE
    recipe = load_recipe(directory.path / RECIPE_FILE, [fixed_values, *default_overrides, *user_overrides])
    for key, import_path in _list_custom_code(recipe).items():
        if import_path != PYTHON_MODULE_BACKBONE and import_path not in str(user_overrides):
            raise DirlError(
                f"{directory.path} was trained with custom code, which is imported only on request. "
                f"Add {key}={import_path}"
            )
    return recipe


def _list_custom_code(recipe: Recipe) -> dict[str, str]:
    """Return the import paths in `recipe`, by dotted key."""
    components = {f"model.{name}": getattr(recipe.model, name) for name in list_custom_components(recipe.model)}
    return components | {
        f"terms.{name}.loss": term.loss
        for name, term in recipe.terms.items()
        if term.loss and is_import_path(term.loss)
    }

"""The `adapt_run` operation: adapt a finished run to new real images, without its source data."""

import logging
from pathlib import Path
from typing import Any

from torch import nn

from dirl.active_learning.fine_tuning import WarmStartSchedule, build_replay_overrides, build_warm_start_overrides
from dirl.commands.child_recipe import list_overrides, load_child_recipe, open_parent_directory
from dirl.commands.fit import Result, fit
from dirl.errors import DirlError
from dirl.recipe.data import DataConfig
from dirl.recipe.overrides import Overrides
from dirl.recipe.schema import Recipe
from dirl.recipe.training import PseudoLabelConfig
from dirl.runs.directory import RunDirectory
from dirl.runs.update_inputs import list_user_entries

# These `data` keys describe the parent run's target, so they are reset to their defaults.
CAMERA_KEYS = ("target_format", "target_include", "target_range", "target_region", "class_prior")
# A new camera takes more steps than a few labels do.
ADAPTATION_SCHEDULE = WarmStartSchedule(step_fraction=0.25, round_count=None, min_steps=1500)

log = logging.getLogger("dirl")


def adapt_run(
    run: str | Path,
    data: Any,
    out: str | Path | None = None,
    overrides: Overrides = (),
    backbone: nn.Module | None = None,
    resume: bool = False,
) -> Result:
    """Adapt the run in the directory `run` to the real images `data`, and write a new run. `run` is not modified.

    `overrides` are recipe overrides, such as `data.labelled` or `data.test`. Import paths in the stored recipe are
    never imported: pass a custom backbone, head or loss term again.

    >>> result = dirl.adapt_run("runs/photos", "new_camera", "runs/new_camera")
    """
    directory = open_parent_directory(run)
    parent_recipe = directory.read_recipe()
    if parent_recipe.task == "detection":
        raise DirlError(f"{run} is a detector, which stores no source samples. Use dirl update with --target.")
    default_overrides = [_build_default_overrides(directory, parent_recipe), {"data.target": data, "output": out}]
    recipe = load_child_recipe(directory, default_overrides, list_overrides(overrides), backbone)
    if reset_keys := [
        f"data.{key}"
        for key in CAMERA_KEYS
        if getattr(parent_recipe.data, key) != getattr(recipe.data, key) == _get_data_default(key)
    ]:
        log.warning(
            "Reset %s, which described the run's previous real images. Set it again if it still applies.",
            " and ".join(reset_keys),
        )
    result = fit(recipe, backbone, resume)
    assert isinstance(result, Result)
    return result


def _build_default_overrides(directory: RunDirectory, recipe: Recipe) -> dict[str, Any]:
    """Return the overrides of `recipe` that make the run in `directory` the source and the initial weights."""
    overrides = build_warm_start_overrides(recipe, directory.path, has_labels=False)
    overrides |= build_replay_overrides(directory, ADAPTATION_SCHEDULE)
    overrides |= {f"data.{key}": _get_data_default(key) for key in (*CAMERA_KEYS, "labelled", "test")}
    overrides["data.negatives"] = list_user_entries(directory, "data.negatives") or None
    overrides["name"] = f"{recipe.name}_adapted"
    # source_only reads no real images, and source_target needs `data.labelled`, which was just reset.
    if recipe.method in ("source_only", "source_target"):
        overrides["method"] = "dirl"
    if recipe.data.class_prior and "model.frozen" not in overrides:
        # Stronger class balancing is safe only with a class prior, which was just reset.
        overrides["pseudo_labels"] = PseudoLabelConfig().model_dump(include={"balance", "starved"})
    return overrides


def _get_data_default(key: str) -> Any:
    return DataConfig.model_fields[key].default

"""The `update_run` operation: continue a finished run with new labels, and with classes added or removed."""

import itertools
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from dirl.active_learning.class_changes import plan_class_changes, rearrange_class_settings
from dirl.active_learning.fine_tuning import (
    build_replay_overrides,
    build_schedule_overrides,
    build_warm_start_overrides,
)
from dirl.active_learning.inherited_boxes import add_real_boxes
from dirl.active_learning.inherited_labels import add_real_images
from dirl.classification.parent_run import load_parent_run
from dirl.commands.child_recipe import list_overrides, load_child_recipe, open_parent_directory
from dirl.commands.fit import Result, fit
from dirl.commands.load import load_run
from dirl.detection.predictor import DetectorRun
from dirl.detection.training import DetectionResult
from dirl.errors import DirlError
from dirl.ops.devices import select_device
from dirl.recipe.bundled import is_dataset_name
from dirl.recipe.in_memory import IN_MEMORY_PREFIX, InMemoryEntry, to_entries
from dirl.recipe.overrides import Overrides, parse_overrides
from dirl.recipe.paths import require_path, resolve_path
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RECIPE_FILE, RunDirectory
from dirl.runs.lock import require_empty_output
from dirl.runs.source_replay import find_source_run
from dirl.runs.update_inputs import (
    UpdateInputs,
    append_entries,
    create_update_inputs,
    list_user_entries,
    read_table_samples,
)

NAME_SUFFIX = "_updated"

log = logging.getLogger("dirl")


def update_run(
    run: str | Path,
    labels: Any = None,
    add: str | Path | Sequence[str | Path] = (),
    remove: str | Sequence[str] = (),
    out: str | Path | None = None,
    target: Any = None,
    overrides: Overrides = (),
    backbone: nn.Module | None = None,
    resume: bool = False,
) -> Result | DetectionResult:
    """Continue the run in the directory `run`, and write a new run to `out`. `run` is not modified.

    `labels` take any form that `data.labelled` does, or a table from `dirl predict`, whose edited rows count. They are
    added to the run's own labels, and replace those of the same images. `add` are the meshes or images of new classes.
    The classes in `remove` become unknown. A detector's labels are boxes.
    `target` replaces the run's real images.

    `overrides` are recipe overrides. A custom backbone, head or loss term, and in-memory data, must be passed again.

    >>> result = dirl.update_run("runs/photos", labels="to_label.csv", out="runs/photos_2")
    >>> result = dirl.update_run(result.folder, add="new_part.stl", remove="old_part", out="runs/photos_3")
    """
    directory, user_overrides = open_parent_directory(run), list_overrides(overrides)
    parent_recipe, parent_classes = directory.read_recipe(), directory.read_metadata().classes
    label_entries = _resolve_entries("--labels", labels)
    added_paths = [Path(path).expanduser().resolve() for path in ([add] if isinstance(add, str | os.PathLike) else add)]
    removed_classes = [remove] if isinstance(remove, str) else [*map(str, remove)]
    if target is not None:
        user_overrides.append({"data.target": _resolve_entries("--target", target)})
    if not (label_entries or added_paths or removed_classes or user_overrides):
        raise DirlError("There is nothing to update. Pass --labels, --add or --remove.")

    has_source = "source" in parse_overrides(user_overrides).get("data", {}) or _has_source(directory, added_paths)
    defaults = [_build_inherited_overrides(directory, has_source, bool(label_entries)), {"output": out}]
    recipe = load_child_recipe(directory, defaults, user_overrides, backbone)
    _require_target(recipe)
    with create_update_inputs(directory, output := _choose_output(recipe, resume)) as inputs:
        inherited_samples = read_table_samples(directory, "data.source") if has_source else []
        changes = plan_class_changes(recipe, parent_classes, inherited_samples, added_paths, removed_classes)
        if has_source:
            adds_class = bool(added_paths) or not {*changes.classes} <= {*parent_classes}
            defaults.append(build_schedule_overrides(directory, adds_class=adds_class))
        if changes.classes != parent_classes:
            defaults += rearrange_class_settings(parent_recipe, parent_classes, changes.classes)
        recipe = load_child_recipe(directory, defaults, [*user_overrides, {"output": output}], backbone)
        recipe = recipe.replace_values({"data.class_names": changes.class_names})
        source_table = inputs.write_table("data.source", changes.source_samples)
        recipe = append_entries(recipe, "data.source", [*changes.source_entries, *source_table])
        recipe = append_entries(recipe, "data.labelled", label_entries)
        return fit(_add_real_data(recipe, directory, inputs, changes.classes, backbone), backbone, resume)


def _add_real_data(
    recipe: Recipe, directory: RunDirectory, inputs: UpdateInputs, classes: list[str], backbone: nn.Module | None
) -> Recipe:
    """Return `recipe` with the tables of labels and real images that derive from the run in `directory`."""
    if recipe.task != "detection":
        parent = load_parent_run(directory, recipe, select_device(recipe.train.device), backbone)
        return add_real_images(recipe, parent, inputs, classes, backbone)
    detector = load_run(directory.path, recipe.train.device, overrides={"data.skip_bad": recipe.data.skip_bad})
    assert isinstance(detector, DetectorRun)
    return add_real_boxes(recipe, detector, inputs, classes)


def _resolve_entries(option: str, data: Any) -> list[str]:
    """Return the recipe entries for the value `data` of `option`: absolute paths that exist, or in-memory images."""
    entries = resolve_path(option, to_entries(option.removeprefix("--"), data), Path.cwd())
    entries = [] if entries is None else entries if isinstance(entries, list) else [entries]
    for entry in entries:
        if not _is_available(entry):
            require_path(option, Path(entry))
    return entries


def _is_available(entry: str) -> bool:
    return isinstance(entry, InMemoryEntry) or is_dataset_name(entry) or Path(entry).exists()


def _has_source(directory: RunDirectory, added_paths: list[Path]) -> bool:
    """Return whether the source of the run in `directory` can be read. If not, the run's stored samples replace it."""
    recipe = directory.read_recipe()
    missing_entries = [entry for entry in list_user_entries(directory, "data.source") if not _is_available(entry)]
    if not (missing_entries or find_source_run(recipe)):
        return True
    cause = f"{missing_entries[0]} does not exist" if missing_entries else "the run was adapted without it"
    if added_paths or recipe.task == "detection":
        raise DirlError(f"data.source: this update needs the run's source, but {cause}. Pass data.source=PATH.")
    if missing_entries:
        log.warning(
            "data.source: %s, so the run's stored samples replace it, as in dirl adapt. Or pass data.source=PATH.",
            cause,
        )
    return False


def _build_inherited_overrides(directory: RunDirectory, has_source: bool, has_labels: bool) -> dict[str, Any]:
    """Return the overrides that start from the run in `directory`, without its labels and derived tables."""
    recipe = directory.read_recipe()
    overrides = build_warm_start_overrides(recipe, directory.path, has_labels=has_labels)
    overrides |= {"name": recipe.name.removesuffix(NAME_SUFFIX) + NAME_SUFFIX, "data.labelled": None}
    overrides |= {key: list_user_entries(directory, key) or None for key in ("data.target", "data.negatives")}
    overrides["data.source"] = list_user_entries(directory, "data.source")
    if any(entry.startswith(IN_MEMORY_PREFIX) for entry in recipe.data.get_entries("data.test")):
        overrides["data.test"] = None
    return overrides if has_source else overrides | build_replay_overrides(directory)


def _require_target(recipe: Recipe) -> None:
    for entry in recipe.data.get_entries("data.target"):
        if not _is_available(entry):
            raise DirlError(f"data.target: the run's real images, {entry}, are not available. Pass them as --target.")


def _choose_output(recipe: Recipe, resume: bool) -> Path:
    """Return `recipe.output`, or else the first unused of runs/NAME, runs/NAME-2, ..."""
    if recipe.output is None:
        if resume:
            raise DirlError("--resume needs --out, the directory of the interrupted update.")
        names = itertools.chain([recipe.name], (f"{recipe.name}-{number}" for number in itertools.count(2)))
        return next(path for name in names if not (path := Path("runs", name).resolve()).exists())
    if not (resume and RunDirectory(Path(recipe.output)).has_file(RECIPE_FILE)):
        require_empty_output(recipe.output)
    return Path(recipe.output)

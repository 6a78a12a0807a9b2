"""Resolve a detector's recipe from the device and the data. The device changes only the budget."""

import math
import re
from dataclasses import dataclass
from typing import Any

import torch

from dirl.autoconfig.component_defaults import resolve_component_defaults
from dirl.detection.data import DetectionData, load_detection_data
from dirl.errors import DirlError, format_examples
from dirl.recipe.schema import Recipe
from dirl.recipe.training import BatchSizeConfig
from dirl.rendering.source import list_mesh_entries
from dirl.runs.directory import RunDirectory
from dirl.runs.lock import copy_stored_values, find_run_to_resume
from dirl.runs.source_replay import find_parent_run


@dataclass(frozen=True)
class DetectionBudget:
    step_count: int
    crop_count: int  # in a step of the second stage
    scene_count: int  # in a step of the first stage
    cached_scene_count: int  # 0 composites and encodes new scenes at every step
    frame_count: int
    proposal_side: int
    trained_block_count: int | None
    backbone_lr: float
    round_count: int
    source_round_count: int
    embedded_box_count: int  # of each domain


CPU_BUDGET = DetectionBudget(420, 20, 6, 280, 64, 448, 6, 1e-4, 6, 4, 60)
GPU_BUDGET = DetectionBudget(2000, 128, 12, 0, 1000, 560, None, 3e-5, 10, 7, 500)
FRAME_SIDE = 640
DISTRACTOR_COUNT = 100
# The fraction of the steps that a run takes if it starts from a detector's weights.
WARM_START_STEP_FRACTION = 0.5
# The total stride of a network whose name states no patch size.
DEFAULT_STRIDE = 32

KEYS_AUTOMATIC_IF_NULL = (
    *(f"detection.{name}" for name in ("frame_size", "proposal_size", "scenes", "cached_scenes", "frames")),
    *("render.views", "render.size", "train.pretrained_lr", "pseudo_labels.rounds"),
)
KEYS_AUTOMATIC_IF_UNSET = (
    *("train.steps", "train.batch", "train.delay", "model.trained_blocks", "render.distractors", "log.embedded"),
)
INHERITED_KEYS = {"detection.frame_size", "detection.proposal_size"}
# A detector has its own compositing, augmentation and labeller, so these keys and sections have no effect on it.
UNUSED_KEYS = (
    *("augment", "camera", "frozen", "model.frozen", "data.fit", "data.class_prior", "data.depth", "data.descriptions"),
    *("pseudo_labels.threshold", "pseudo_labels.starved", "pseudo_labels.neighbours", "pseudo_labels.names"),
    *("train.lend", "train.focus", "train.early_stopping"),
)


def resolve_detection_recipe(
    recipe: Recipe, device: torch.device, world_size: int = 1, stored_recipe: Recipe | None = None
) -> tuple[Recipe, DetectionData]:
    """Return `recipe` as it will run, and its data. A resumed run has the automatic values of its `stored_recipe`."""
    automatic_keys, unused_keys = _find_automatic_keys(recipe), _find_unused_keys(recipe)
    _require_supported_settings(recipe)
    budget = GPU_BUDGET if device.type == "cuda" else CPU_BUDGET
    if parent_run := find_parent_detector(recipe):
        recipe = copy_stored_values(recipe, parent_run.read_recipe(), automatic_keys & INHERITED_KEYS)
    values = _plan_values(recipe, budget, parent_run is not None)
    recipe = recipe.replace_values({key: value for key, value in values.items() if key in automatic_keys})
    if stored_recipe:
        recipe = copy_stored_values(recipe, stored_recipe, automatic_keys)
    recipe, data = load_detection_data(_resolve_fixed_values(recipe, world_size), FRAME_SIDE)
    if not recipe.detection.proposal_size:
        recipe = recipe.replace_values({"detection.proposal_size": _choose_proposal_size(recipe, budget.proposal_side)})
    if unused_keys:
        data.findings.notes.append(f"These keys have no effect on a detector: {format_examples(unused_keys, 10)}.")
    if not (data.findings.problems or data.frames or recipe.method == "source_only"):
        data.findings.problems.append(
            f"method: {recipe.method} needs real frames. Set data.target, or train with method=source_only."
        )
    if not (data.findings.problems or data.labelled_count) and recipe.method == "source_target":
        data.findings.problems.append("method: source_target needs real boxes. Set data.labelled.")
    return recipe, data


def find_stored_detector(recipe: Recipe, world_size: int = 1) -> RunDirectory | None:
    """Return the run that `recipe` resumes, if there is one. No images are read."""
    return find_run_to_resume(_resolve_fixed_values(recipe, world_size), _find_automatic_keys(recipe))


def find_parent_detector(recipe: Recipe) -> RunDirectory | None:
    """Return the detector's run that `model.weights` names, if it names a run."""
    if (run := find_parent_run(recipe)) and run.read_recipe().task != "detection":
        raise DirlError(f"model.weights: {run.path} is a classifier's run. Name a detector's, or a backbone's weights.")
    return run


def _find_automatic_keys(recipe: Recipe) -> set[str]:
    keys = {key for key in KEYS_AUTOMATIC_IF_NULL if recipe.get_value(key) is None}
    for key in KEYS_AUTOMATIC_IF_UNSET:
        section, name = key.split(".")
        if name not in getattr(recipe, section).model_fields_set:
            keys.add(key)
    return keys | {*recipe.auto_keys}


def _find_unused_keys(recipe: Recipe) -> list[str]:
    defaults, keys = Recipe(data=type(recipe.data)(source=recipe.data.source)), []
    for key in UNUSED_KEYS:
        keys += [key] if "." in key else [f"{key}.{name}" for name in type(getattr(recipe, key)).model_fields]
    keys.remove("augment.background_folder")
    return [key for key in keys if recipe.get_value(key) != defaults.get_value(key)]


def _require_supported_settings(recipe: Recipe) -> None:
    if recipe.data.shots:
        raise DirlError("data.shots does not apply to a detector. Give its real boxes as data.labelled.")
    if {*recipe.baselines} - {"source_only"}:
        raise DirlError("baselines: a detector has only source_only, which is its own state before adaptation.")
    if len({*recipe.data.image_size}) > 1:
        raise DirlError("data.image_size: a detector's crops are square. For the frames, set detection.frame_size.")
    if not recipe.model.backbone.startswith("timm/"):
        raise DirlError(f"model.backbone: a detector needs a timm/NAME network, not {recipe.model.backbone}.")


def _plan_values(recipe: Recipe, budget: DetectionBudget, is_warm_start: bool) -> dict[str, Any]:
    """Return the value that each key takes if it is automatic."""
    half_batch, is_transformer = budget.crop_count // 2, recipe.model.backbone.startswith("timm/vit_")
    is_trained = recipe.model.pretrained is not False
    round_length = round(budget.step_count * (WARM_START_STEP_FRACTION if is_warm_start else 1) / budget.round_count)
    return {
        "data.image_size": (112, 112),
        "detection.scenes": budget.scene_count,
        "detection.cached_scenes": budget.cached_scene_count,
        "detection.frames": budget.frame_count,
        "log.embedded": budget.embedded_box_count,
        "model.trained_blocks": budget.trained_block_count if is_transformer and is_trained else None,
        "pseudo_labels.rounds": budget.round_count,
        "render.distractors": DISTRACTOR_COUNT if list_mesh_entries(recipe.data) else 0,
        "train.batch": BatchSizeConfig(source=half_batch, labelled=half_batch // 2, unlabelled=half_batch),
        "train.delay": budget.source_round_count / budget.round_count,
        "train.pretrained_lr": budget.backbone_lr / recipe.train.lr if is_trained else 1.0,
        "train.steps": round_length * budget.round_count,
    }


def _resolve_fixed_values(recipe: Recipe, world_size: int) -> Recipe:
    """Fill in the values that depend on neither the device nor the data. Each process takes an equal shard."""
    batch = BatchSizeConfig(**{name: math.ceil(size / world_size) * world_size for name, size in recipe.train.batch})
    values = {
        "train.batch": batch,
        # A scene resizes every render, so a shared scale would only lower the resolution of small parts.
        "render.scale": "each" if recipe.render.scale == "auto" else recipe.render.scale,
        "model.pool": "centre" if recipe.model.pool == "auto" else recipe.model.pool,
        "model.normalise": "fixed" if recipe.model.normalise == "auto" else recipe.model.normalise,
    }
    return resolve_component_defaults(recipe.replace_values(values))


def _choose_proposal_size(recipe: Recipe, side: int) -> tuple[int, int]:
    """Return the frame's size, scaled as the budget's `side` is to `FRAME_SIDE`, in whole patches."""
    assert recipe.detection.frame_size
    match = re.search(r"patch(\d+)", recipe.model.backbone)
    stride = int(match[1]) if match else DEFAULT_STRIDE
    height, width = (max(1, round(size * side / FRAME_SIDE / stride)) * stride for size in recipe.detection.frame_size)
    return height, width

"""Recipe overrides that continue training from the weights of a finished run."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dirl.classification.predictor import Run
from dirl.detection.predictor import DetectorRun
from dirl.models.backbones import BACKBONES
from dirl.pseudo_labels.unknown_samples import NEIGHBOUR_COUNT
from dirl.recipe.auto_keys import FROZEN_VALUES
from dirl.recipe.schema import Recipe
from dirl.recipe.training import BatchSizeConfig
from dirl.runs.directory import RunDirectory
from dirl.runs.source_replay import are_thumbnails_lossless
from dirl.runs.update_inputs import read_full_recipe

# A warm start derives these from the last full run, so that successive updates do not become ever shorter.
SCHEDULE_KEYS = ("train.steps", "train.delay", "train.early_stopping", "train.focus", "pseudo_labels.rounds")


@dataclass(frozen=True)
class WarmStartSchedule:
    """The schedule of a backbone that continues to train. A frozen backbone's steps are cheap, and are not reduced."""

    step_fraction: float  # of the full run's steps
    round_count: int | None  # None keeps the full run's
    min_steps: int = 50
    # An added class is first learnt from the source for this fraction of the steps, with this `train.focus`.
    added_class_delay: float = 0.4
    added_class_focus: float = 0.5


# Each round infers on the whole target, which costs a pretrained backbone as much as several steps.
PRETRAINED_SCHEDULE, FROM_SCRATCH_SCHEDULE = WarmStartSchedule(0.2, 3), WarmStartSchedule(0.25, 6)
# The `train.pretrained_lr` of a network from scratch. The default is too low to separate merged classes.
LR_FACTOR = 0.5
# The labelled loss gets at least this fraction of the consistency loss's weight, so that corrected labels can override
# the pseudo-labels.
MIN_LABELLED_WEIGHT_RATIO = 0.5


def build_warm_start_overrides(recipe: Recipe, run_directory: Path, *, has_labels: bool = True) -> dict[str, Any]:
    """Return the overrides of `recipe`, by dotted key, that start a new run from the weights in `run_directory`."""
    overrides: dict[str, Any] = {"model.weights": str(run_directory.resolve())}
    # A baseline that starts from adapted weights is not a valid baseline.
    if recipe.baselines:
        overrides["baselines"] = []
    if recipe.data.shots:
        overrides["data.shots"] = 0
    # source_only reads neither real images nor their labels.
    if has_labels and recipe.method == "source_only":
        overrides["method"] = "dirl"
    if has_labels and _is_from_scratch(recipe):
        weights = {name: term.weight or 0 for name, term in recipe.get_method_terms().items()}
        if weights.get("labelled", 0) < (min_weight := MIN_LABELLED_WEIGHT_RATIO * weights.get("consistency", 0)):
            overrides["terms.labelled.weight"] = min_weight
    return overrides


def build_schedule_overrides(
    directory: RunDirectory, schedule: WarmStartSchedule | None = None, *, adds_class: bool = False
) -> dict[str, Any]:
    """Return the overrides that shorten the schedule of the run in `directory`. `schedule` defaults by its backbone."""
    recipe, full_recipe = directory.read_recipe(), read_full_recipe(directory)
    if recipe.model.frozen:
        return {}
    is_from_scratch, full_steps = _is_from_scratch(full_recipe), full_recipe.train.steps
    schedule = schedule or (FROM_SCRATCH_SCHEDULE if is_from_scratch else PRETRAINED_SCHEDULE)
    values = {key: full_recipe.get_value(key) for key in SCHEDULE_KEYS} | {
        "train.steps": min(full_steps, max(schedule.min_steps, round(schedule.step_fraction * full_steps))),
        "train.delay": 0,
    }
    if recipe.task == "detection":  # Its source stage and its rounds are fractions of the steps.
        return {"train.steps": values["train.steps"]}
    if schedule.round_count:
        values["pseudo_labels.rounds"] = schedule.round_count
    if is_from_scratch:
        values["train.pretrained_lr"] = LR_FACTOR
    if adds_class:
        # Early stopping would end the source stage on the loss of the classes that are already learnt.
        values |= {"train.delay": schedule.added_class_delay, "train.early_stopping": False}
        values["train.focus"] = max(values["train.focus"], schedule.added_class_focus)
        if schedule.round_count:
            values["pseudo_labels.rounds"] = math.ceil(schedule.round_count / (1 - schedule.added_class_delay))
    return {key: value for key, value in values.items() if value != recipe.get_value(key)}


def build_replay_overrides(directory: RunDirectory, schedule: WarmStartSchedule | None = None) -> dict[str, Any]:
    """Return the overrides that train on the source samples that the run in `directory` stored, not on its source.

    `schedule` applies if the backbone can continue to train, which needs thumbnails that hold every pixel.
    """
    recipe, full_recipe = directory.read_recipe(), read_full_recipe(directory)
    overrides: dict[str, Any] = {"data.source": directory.path.resolve()}
    if not (recipe.model.frozen or recipe.model.pretrained) and are_thumbnails_lossless(recipe):
        # The thumbnails have no alpha channel, so backgrounds cannot be replaced.
        overrides["augment"] = {"backdrop": "keep", "background_folder": None}
        return overrides | build_schedule_overrides(directory, schedule)
    overrides["model.frozen"] = True
    overrides["pseudo_labels.neighbours"] = recipe.pseudo_labels.neighbours or NEIGHBOUR_COUNT
    if not recipe.model.frozen:
        overrides |= {key: full_recipe.get_value(key) for key in SCHEDULE_KEYS} | {"train.delay": 0}
    if not recipe.model.frozen and full_recipe.train.early_stopping:
        # The fine-tuning schedule is short because its steps are slow. Steps on cached features are not.
        overrides |= {"train.steps": FROZEN_VALUES["train.steps"], "train.batch": BatchSizeConfig().model_dump()}
    return overrides


def build_fine_tuning_overrides(
    run: Run | DetectorRun, label_entries: list[str], target_entries: list[str]
) -> list[str]:
    """Return the KEY=VALUE overrides of the recipe.yaml of `run` that fine-tune it on `label_entries`.

    `target_entries` replace `data.target`, unless the list is empty.
    """
    recipe, directory = run.recipe, RunDirectory(run.folder)
    warm_start = build_warm_start_overrides(recipe, run.folder) | build_schedule_overrides(directory)
    overrides = [f"data.labelled={_format_entries(label_entries)}"]
    overrides += [f"{key}={value}" for key, value in warm_start.items()]
    overrides += list_data_overrides(recipe, run.folder)
    if target_entries:
        overrides.append(f"data.target={_format_entries(target_entries)}")
    return overrides


def list_data_overrides(recipe: Recipe, run_directory: Path) -> list[str]:
    """Return the KEY=VALUE overrides that `load_run` applied to the recipe in `run_directory` to get `recipe`."""
    stored_data = RunDirectory(run_directory).read_recipe().data.model_dump(mode="json")
    values = recipe.data.model_dump(mode="json")
    return [f"data.{key}={_format_value(key, value)}" for key, value in values.items() if value != stored_data[key]]


def _is_from_scratch(recipe: Recipe) -> bool:
    """Return whether the backbone of the resolved `recipe` trains, and is built in or started from random weights."""
    return not recipe.model.frozen and (recipe.model.backbone in BACKBONES or recipe.train.pretrained_lr is None)


def _format_entries(entries: list[str]) -> str:
    return entries[0] if len(entries) == 1 else json.dumps(entries, ensure_ascii=False)


def _format_value(key: str, value: object) -> str:
    """Return `value` as JSON, except a glob pattern, which the override parser reads literally."""
    return value if key.endswith("_include") and isinstance(value, str) else json.dumps(value, ensure_ascii=False)

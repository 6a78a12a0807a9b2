"""The `check` operation: validate a recipe's data and model without training."""

from collections import Counter
from dataclasses import dataclass

import torch

from dirl.autoconfig.resolve import resolve_recipe
from dirl.data.classes import natural_sort_key
from dirl.data.domains import Domains
from dirl.data.samples import Pixels
from dirl.data.validation.report import ValidationReport
from dirl.data.validation.whole_scenes import describe_whole_scenes
from dirl.detection.network import build_detector
from dirl.detection.preview import draw_sample_scenes
from dirl.errors import DirlError
from dirl.models.backbones import BACKBONES
from dirl.models.backbones.libraries import find_timm_equivalent
from dirl.models.build import PYTHON_MODULE_BACKBONE, build_model, is_from_library
from dirl.recipe.components import is_import_path
from dirl.recipe.schema import Recipe
from dirl.report.box_figures import LabelledBox, draw_scene_sheet
from dirl.report.samples import draw_sample_sheet
from dirl.transforms.source_pipeline import SourcePipeline

SCENE_COUNT = 6


@dataclass(frozen=True)
class CheckResult:
    counts: dict[str, dict[str | None, int]]  # by split, then by class; the key None counts unlabelled images
    findings: ValidationReport
    sheet: Pixels | None  # augmented samples or scenes [H, W, 3]; None if no training image could be read
    recipe: Recipe  # with every `auto` value resolved, as training would use it
    warning: str | None = None  # a likely mistake that does not stop training; it is among the notes too

    @property
    def classes(self) -> list[str]:
        return sorted({name for split in self.counts.values() for name in split if name}, key=natural_sort_key)


def check(recipe: Recipe) -> CheckResult:
    """Read all the data of `recipe` as training would. Problems are returned in `findings`, not raised."""
    if recipe.task == "detection":
        return _check_detector(recipe)
    recipe, domains = resolve_recipe(recipe, _get_training_device(recipe))
    splits = {"source": domains.source, "labelled": domains.real_labels, "target": domains.target, "test": domains.test}
    counts = {name: dict(Counter(sample.label for sample in split.samples)) for name, split in splits.items() if split}
    with torch.random.fork_rng([]):
        problems = domains.findings.problems
        problems[:] = dict.fromkeys([*problems, *_list_model_problems(recipe, domains)])
        torch.default_generator.manual_seed(recipe.train.seed)
        sheet = _draw_sample_sheet(recipe, domains) if counts.keys() - {"test"} else None
    if warning := describe_whole_scenes(domains, recipe.data):
        domains.findings.notes.append(warning)
    return CheckResult(counts, domains.findings, sheet, recipe, warning)


def _check_detector(recipe: Recipe) -> CheckResult:
    """Count the renders and the boxes of each class, and the unlabelled frames, and draw scenes with their boxes."""
    scenes = draw_sample_scenes(recipe, _get_training_device(recipe), SCENE_COUNT)
    recipe, data = scenes.recipe, scenes.data
    labels_by_split: dict[str, list[str | None]] = {
        "renders": [sample.label for sample in data.renders.samples],
        "simulated boxes": [box.label for image in data.scenes.images for box in image.boxes],
        "labelled boxes": [sample.label for sample in data.list_real_labels()],
        "target frames": [None] * len(data.target),
        "test boxes": [box.label for image in data.test for box in image.boxes],
    }
    counts = {name: dict(Counter(labels)) for name, labels in labels_by_split.items() if labels}
    try:
        with torch.random.fork_rng([]):
            build_detector(recipe, max(1, len(data.classes)), download=False)
    except DirlError as error:
        data.findings.problems.append(str(error))
    boxes = [
        [
            LabelledBox(box, label, data.classes[label])
            for box, label in zip(corners.tolist(), labels.tolist(), strict=True)
        ]
        for corners, labels in zip(scenes.boxes, scenes.labels, strict=True)
    ]
    return CheckResult(counts, data.findings, draw_scene_sheet([*scenes.images], boxes) if boxes else None, recipe)


def _get_training_device(recipe: Recipe) -> torch.device:
    """Return the device type of `train.device`. It need not be available: training may run on another machine."""
    name = recipe.train.device
    uses_cuda = name.startswith("cuda") or (name == "auto" and torch.cuda.is_available())
    return torch.device("cuda" if uses_cuda else "cpu")


def _list_model_problems(recipe: Recipe, domains: Domains) -> list[str]:
    """Build the model of `recipe` without downloading weights, and return the error message if that fails."""
    config = recipe.model
    if config.backbone == PYTHON_MODULE_BACKBONE:
        return []
    try:
        # There are fewer than two classes only if the data has a problem, which is reported separately.
        build_model(config, max(2, len(domains.classes)), recipe.data.image_size, download=False)
    except DirlError as error:
        is_supported_form = config.backbone in BACKBONES or is_from_library(config) or is_import_path(config.backbone)
        equivalent = None if is_supported_form else find_timm_equivalent(config.backbone)
        return [f"{error} The closest in timm is model.backbone={equivalent}" if equivalent else str(error)]
    return []


def _draw_sample_sheet(recipe: Recipe, domains: Domains) -> Pixels | None:
    try:
        source_pipeline = SourcePipeline(recipe, domains)
    except DirlError as error:
        domains.findings.problems.append(str(error))
        return None
    return draw_sample_sheet(domains, recipe.augment, source_pipeline)

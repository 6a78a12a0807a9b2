"""The `shift` operation: measure the domain gap between two image sets, without training or labels."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from dirl.classification.predictor import Run
from dirl.data.classes import list_class_names
from dirl.data.decoding.domain_scales import find_scales
from dirl.data.image_store import ImageStore
from dirl.data.reader import SplitReader
from dirl.data.role import SOURCE, TARGET
from dirl.data.sample_set import SampleSet
from dirl.data.validation.report import ValidationReport
from dirl.detection.predictor import DetectorRun
from dirl.errors import DirlError, format_examples
from dirl.inference.feature_cache import BackboneFeatureCache
from dirl.metrics.appearance import compare_appearance
from dirl.metrics.embedding_sample import Embedding, EmbeddingSample
from dirl.metrics.shift import FOLD_COUNT, measure_shift
from dirl.metrics.thumbnails import create_thumbnails
from dirl.models.build import build_model, resolve_model
from dirl.models.weights import load_backbone, read_weights
from dirl.ops.devices import select_device, uses_bf16
from dirl.recipe.data import DataConfig
from dirl.recipe.in_memory import is_path
from dirl.recipe.load import load_recipe
from dirl.recipe.paths import require_path
from dirl.recipe.schema import Recipe
from dirl.report.projector import Projector
from dirl.report.shift_page import ShiftPage, describe_difference, describe_gap
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.directory import METRICS_FILE, METRICS_FORMAT, RECIPE_FILE
from dirl.storage.files import check_output_directory, create_output_directory, write_json

DEFAULT_RECIPE, DEFAULT_DIRECTORY, PAGE_FILE = "recipes/photos.yaml", Path("runs/shift"), "shift.html"
ROLES = SOURCE._replace(name="A"), TARGET._replace(name="B")
RANGE_KEYS = "source_range", "target_range"
MIN_IMAGE_SIDE = 8

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class DomainGap:
    distance: float  # the energy distance between the L2-normalised features; sampling noise can make it negative
    measures: dict[str, float]
    class_distances: dict[str, float]  # for the labels that both sets have
    appearance: dict[str, tuple[float, float]]  # the medians of A and B, by statistic, such as brightness or sharpness
    findings: list[str]  # one sentence for the gap, then one for each significant difference in appearance
    folder: Path
    page: Path


def shift(
    a: Any,
    b: Any,
    out: str | Path | None = None,
    run: Run | DetectorRun | None = None,
    overrides: Iterable[str] | Mapping[str, Any] = (),
) -> DomainGap:
    """Measure the domain gap between the images `a` and `b`, and write a page, metrics.json and the projector files.

    `a` is read as `data.source`, and `b` as `data.target`. The features come from `run` or, by default, from the
    pretrained backbone of recipes/photos.yaml. `overrides` apply to the corresponding recipe. The files are written to
    the directory `out`, by default runs/shift.

    >>> min(["old_renders", "new_renders"], key=lambda renders: dirl.shift(renders, "photos").distance)
    """
    if isinstance(run, DetectorRun):
        raise DirlError(
            f"--run: {run.folder} is a detector, which has no features of whole images. "
            "Remove --run to use the pretrained backbone."
        )
    check_output_directory(out)
    recipe, report = _build_recipe(a, b, run, overrides), ValidationReport()
    sets = _read_sets(recipe.data, recipe.log.embedded, report)
    classes, sets = _assign_labels(sets, run.classes if run else [], report)
    for role, sample_set in zip(ROLES, sets, strict=True):
        if sample_set.images.channels > 3:
            report.notes.append(
                f"{role.name} has transparent images. Their features are computed on a plain grey background, whereas "
                "training composites random backgrounds. Their appearance statistics cover only the object."
            )
    for note in report.notes:
        log.warning("%s", note)

    set_a, set_b = sets
    combined, a_count = set_a.concatenate(set_b), len(set_a)
    embedding = _embed_with_run(run, combined.images, classes) if run else _embed_with_backbone(recipe, combined.images)
    # A label that is absent from A cannot be matched to A's images, so it counts as unlabelled.
    b_labels = np.where(np.isin(set_b.labels, set_a.labels), set_b.labels, -1)
    a_labels = set_a.labels if (b_labels >= 0).any() else np.full(a_count, -1)
    shift_metrics = measure_shift(embedding.features[:a_count], a_labels, embedding.features[a_count:], b_labels)
    differences = compare_appearance(*(sample_set.images for sample_set in _read_unpadded_sets(recipe, set_b)))

    directory = create_output_directory(out, DEFAULT_DIRECTORY)
    paths = [sample.path for sample in combined.samples]
    embedding_sample = EmbeddingSample(create_thumbnails(combined.images), combined.labels, paths, a_count)
    Projector(directory, embedding_sample, classes).add_snapshot("A (source) and B (target)", embedding)
    with closing(TensorBoardLogger(directory, classes)) as logger:
        logger.log_shift(shift_metrics, True, 0)
    names = [str(data) if is_path(data) else f"Python's {name}" for name, data in (("a", a), ("b", b))]
    network = f"the run {run.folder}" if run else recipe.model.backbone
    page = ShiftPage(
        names, sets, network, classes, embedding_sample, embedding, shift_metrics, differences, report.notes
    )
    page.write(directory / PAGE_FILE)
    gap = DomainGap(
        distance=shift_metrics.measures["energy_distance"],
        measures=shift_metrics.measures,
        class_distances={classes[label]: distance for label, distance in shift_metrics.class_distances.items()},
        appearance={difference.name: difference.medians for difference in differences},
        findings=[describe_gap(shift_metrics.measures), *filter(None, map(describe_difference, differences))],
        folder=directory,
        page=directory / PAGE_FILE,
    )
    metrics = {
        "format": METRICS_FORMAT,
        "sets": names,
        "images": [len(set_a), len(set_b)],
        "network": network,
        "shift": gap.measures,
        "class_distances": gap.class_distances,
        "appearance": gap.appearance,
        "notes": report.notes,
    }
    write_json(directory / METRICS_FILE, metrics)
    return gap


def _build_recipe(a: Any, b: Any, run: Run | None, overrides: Iterable[str] | Mapping[str, Any]) -> Recipe:
    user_overrides = [overrides] if isinstance(overrides, str | Mapping) else overrides
    all_overrides: list[Any] = [*user_overrides, {"data.source": a, "data.target": b}]
    if not run:
        return load_recipe(DEFAULT_RECIPE, all_overrides)
    recipe = load_recipe(run.folder / RECIPE_FILE, all_overrides)
    if (recipe.model, recipe.data.image_size) != (run.recipe.model, run.recipe.data.image_size):
        raise DirlError("A run has its own model and data.image_size. Remove those overrides, or --run.")
    # High-bit-depth images must be scaled as they were in training.
    ranges = {key: getattr(recipe.data, key) or getattr(run.preprocessing, key) for key in RANGE_KEYS}
    data_config = recipe.data.model_copy(update=ranges | {"depth": run.preprocessing.depth})
    return recipe.model_copy(update={"data": data_config})


def _read_sets(config: DataConfig, max_samples: int, report: ValidationReport) -> list[SampleSet]:
    """Return up to `max_samples` decoded images of `config.source`, and of `config.target`."""
    reader_a, reader_b = readers = [
        SplitReader(role, entries or [], config, report, max_samples=max_samples)
        for role, entries in zip(ROLES, (config.source, config.target), strict=True)
    ]
    scales = find_scales(config, reader_a, [reader_b], report)
    sets = [reader.read_with_scale(scale) for reader, scale in zip(readers, scales, strict=True)]
    report.report_bad_images(config.skip_bad)
    report.require_sound()
    for role, sample_set in zip(ROLES, sets, strict=True):
        if len(sample_set) < FOLD_COUNT:
            raise DirlError(
                f"{role.name}: a set needs at least {FOLD_COUNT} images, and a few dozen for a reliable estimate."
            )
    return sets


def _read_unpadded_sets(recipe: Recipe, set_b: SampleSet) -> list[SampleSet]:
    """Read both sets again, cropped and at most at B's native size. Padding and upsampling mask noise and blur."""
    scale = min(1, float(np.median(set_b.images.records["shrink"])))
    size = tuple(max(MIN_IMAGE_SIDE, round(side * scale)) for side in recipe.data.image_size)
    config = recipe.data.model_copy(update={"image_size": size, "fit": "crop"})
    return _read_sets(config, recipe.log.embedded, ValidationReport())


def _assign_labels(
    sets: list[SampleSet], run_classes: list[str], report: ValidationReport
) -> tuple[list[str], list[SampleSet]]:
    """Return the union of `run_classes` and the class names in `sets`, and `sets` with labels that index it."""
    names_by_set = [list_class_names(sample_set.samples) for sample_set in sets]
    for role, names, other_names in zip(ROLES, names_by_set, names_by_set[::-1], strict=True):
        exclusive_names = [name for name in names if name not in other_names]
        # If the sets share no name, the subdirectories are not classes. They may be dates, for example.
        if 0 < len(exclusive_names) < len(names):
            report.notes.append(
                f"Only {role.name}'s sample has the labels {format_examples(exclusive_names)}. A difference in "
                "classes increases the gap, as a difference in appearance does."
            )
    classes = list(dict.fromkeys(run_classes + names_by_set[0] + names_by_set[1]))
    indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    return classes, [
        replace(sample_set, labels=np.array([indices.get(sample.label, -1) for sample in sample_set.samples]))
        for sample_set in sets
    ]


def _embed_with_run(run: Run, images: ImageStore, classes: list[str]) -> Embedding:
    outputs = run.compute_cached_outputs(images)
    class_indices = np.array([classes.index(name) for name in run.classes])
    return Embedding(outputs.features.numpy(), class_indices[outputs.logits.argmax(dim=1).numpy()])


def _embed_with_backbone(recipe: Recipe, images: ImageStore) -> Embedding:
    config, device = resolve_model(recipe.model), select_device(recipe.train.device)
    # Most runs resolve `auto` to `own`, so this choice shares their cached features.
    config = config.model_copy(update={"pool": "own"} if config.pool == "auto" else {})
    if not (config.pretrained or config.weights):
        raise DirlError(f"model.backbone: {config.backbone} is not trained. Pass model.weights=FILE, or --run.")
    with torch.random.fork_rng([]):
        model = build_model(config, 2, images.size, recipe.data.grey is True)
    if config.weights:
        require_path("model.weights", weights_path := Path(config.weights))
        if weights_path.is_dir():
            raise DirlError(f"model.weights: {weights_path} is a directory. Pass a run as --run.")
        load_backbone(model.backbone, read_weights(weights_path), weights_path)
    bf16 = uses_bf16(recipe.train.precision, device)
    features = BackboneFeatureCache(model.to(device).eval(), config, images.size, bf16)(images)
    return Embedding(features.cpu().numpy(), np.full(len(images), -1))

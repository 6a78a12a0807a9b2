"""The `load_run` operation: open a finished run as a classifier or a detector."""

import math
from collections.abc import Iterator
from numbers import Real
from pathlib import Path

from torch import nn

from dirl.classification.predictor import Run
from dirl.data.overrides import apply_data_overrides
from dirl.detection.predictor import DetectorRun
from dirl.detection.run_files import load_detector
from dirl.errors import DirlError, format_choices
from dirl.inference.mixed_precision import has_large_backbone
from dirl.inference.novelty import MAX_NOVELTY
from dirl.models.build import list_custom_components
from dirl.ops.devices import select_device, uses_bf16
from dirl.recipe.overrides import Overrides, parse_overrides
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RunDirectory
from dirl.runs.initial_model import load_classifier
from dirl.runs.migrations import requires_fp32_prediction

PRECISIONS = ("auto", "bf16", "fp32")


def load_run(
    path: str | Path,
    device: str = "cpu",
    backbone: nn.Module | str | None = None,
    head: str | None = None,
    precision: str = "auto",
    overrides: Overrides = (),
    max_novelty: float | None = None,
    threshold: float | None = None,
) -> Run | DetectorRun:
    """Load the classifier or detector in the directory `path`. This needs no training data, cache or network access.

    Import paths in the stored recipe are never imported. For a run with a custom `backbone` or `head`, pass it again,
    as `package.module:factory` or, for `backbone`, as an `nn.Module`.

    With `precision="auto"`, a large classifier predicts in bf16 if `device` supports it, with the same labels and
    unknown decisions as in fp32. With `"fp32"`, the probabilities are exact too. A detector uses bf16 only on request.

    `overrides` change how new images are read, as in `{"data.target_include": "rgb_*.png"}`.

    A classifier predicts unknown above `max_novelty`, by default 1. A detector keeps the boxes whose score is at least
    `threshold`, by default the recipe's `detection.threshold`.

    >>> run = dirl.load_run("runs/photos", device="auto")
    """
    if precision not in PRECISIONS:
        raise DirlError(f"precision: there is no '{precision}'. {format_choices(str(precision), PRECISIONS)}")
    directory = RunDirectory(Path(path))
    metadata, recipe = directory.read_metadata(), directory.read_recipe()
    validate_thresholds(directory.path, recipe, max_novelty, threshold)
    if isinstance(overrides, Iterator):
        overrides = list(overrides)  # They are read twice.
    data_config, preprocessing = apply_data_overrides(recipe.data, metadata.preprocessing, overrides)
    # The training recipe's `data.skip_bad` does not apply to prediction: only an override does.
    skip_bad = data_config.skip_bad and "skip_bad" in parse_overrides(overrides).get("data", {})
    recipe = recipe.model_copy(update={"data": data_config})
    components = {"backbone": backbone, "head": head}
    for name in list_custom_components(recipe.model):
        if components[name] is None:
            raise DirlError(
                f"{directory.path} was trained with a custom {name}, {getattr(recipe.model, name)}, and loading a run "
                f"never imports the code that it names. Pass it again: --{name} package.module:factory, "
                f"or load_run(path, {name}=...)."
            )
    torch_device = select_device(device, "device")

    if recipe.task == "detection":
        if backbone is not None or head is not None:
            raise DirlError(f"{directory.path} is a detector, which takes no --backbone or --head. Remove them.")
        return DetectorRun(
            directory.path,
            recipe,
            metadata.classes,
            preprocessing,
            load_detector(directory).to(torch_device),
            threshold=recipe.detection.threshold if threshold is None else float(threshold),
            bf16=precision == "bf16",
            skip_bad=skip_bad,
        )

    model = load_classifier(directory, recipe, backbone, head).to(torch_device).eval()
    # A network that was trained in fp32 may be unstable in bf16.
    if precision == "auto" and (
        requires_fp32_prediction(metadata.format) or recipe.train.precision == "fp32" or not has_large_backbone(model)
    ):
        precision = "fp32"
    return Run(
        directory.path,
        recipe,
        metadata.classes,
        preprocessing,
        model,
        directory.read_reference(),
        bf16=uses_bf16(precision, torch_device),
        skip_bad=skip_bad,
        max_novelty=MAX_NOVELTY if max_novelty is None else float(max_novelty),
    )


def validate_thresholds(path: Path, recipe: Recipe, max_novelty: float | None, threshold: float | None) -> None:
    if max_novelty is not None:
        if recipe.task == "detection":
            raise DirlError(
                f"--max-novelty: {path} is a detector, which rejects boxes by their score. Use --threshold."
            )
        if not (isinstance(max_novelty, Real) and 0 < max_novelty < math.inf):
            raise DirlError(f"--max-novelty: expected a finite number above 0, such as 1.2, not {max_novelty!r}.")
    if threshold is not None:
        if recipe.task != "detection":
            raise DirlError(f"--threshold: {path} is a classifier, which rejects images by novelty. Use --max-novelty.")
        if not (isinstance(threshold, Real) and 0 <= threshold <= 1):
            raise DirlError(f"--threshold: expected a score from 0 to 1, not {threshold!r}.")

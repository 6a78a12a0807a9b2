"""Earlier runs that a recipe names: as `model.weights`, or as `data.source`, which replays their stored samples."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image
from torch import Tensor

from dirl.data.image_store import ImageStore, compute_pixel_digest
from dirl.data.removed_classes import list_removed_classes
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.errors import DirlError
from dirl.metrics.thumbnails import THUMBNAIL_SIDES
from dirl.recipe.schema import Recipe
from dirl.runs.directory import METADATA_FILE, REFERENCE_FILE, WEIGHTS_FILE, RunDirectory


@dataclass(frozen=True)
class SourceReplayBuffer:
    source: SampleSet  # the run's thumbnails, at the recipe's image size
    # [S, 2, C], for a frozen backbone: each image's features, then those of a real image of the same class.
    pooled: Tensor | None


def find_parent_run(recipe: Recipe) -> RunDirectory | None:
    """Return the run whose directory or weights file `model.weights` names, if there is one."""
    if recipe.model.weights is None:
        return None
    if (path := Path(recipe.model.weights)).is_dir():
        return RunDirectory(path)
    return RunDirectory(path.parent) if path.name == WEIGHTS_FILE and path.with_name(METADATA_FILE).is_file() else None


def find_source_run(recipe: Recipe) -> RunDirectory | None:
    """Return the run that `data.source` names, if there is one."""
    entries = recipe.data.source
    return RunDirectory(Path(entries[0])) if len(entries) == 1 and Path(entries[0], METADATA_FILE).is_file() else None


def are_thumbnails_lossless(recipe: Recipe) -> bool:
    """Return whether `data.image_size` is so small that a run's thumbnails hold every pixel."""
    return max(recipe.data.image_size) <= THUMBNAIL_SIDES[1]


def load_source_replay(recipe: Recipe) -> SourceReplayBuffer | None:
    """Return the source samples that the run at `data.source` stored, if that is a run."""
    if (run := find_source_run(recipe)) is None:
        return None
    reference, classes, is_frozen = run.read_reference(), run.read_metadata().classes, recipe.model.frozen is True
    if not recipe.model.weights or not (is_frozen or are_thumbnails_lossless(recipe)):
        raise DirlError(f"data.source: {run.path} is a run. Adapt it with dirl adapt, and leave model.* as it is.")
    if len(reference.source_labels.unique()) < len(classes) or (is_frozen and not len(reference.kept_pooled)):
        raise DirlError(
            f"{run.path} was trained by an earlier dirl, and stored too little of its source. Train it again."
        )
    removed_classes, size = list_removed_classes(recipe.data), recipe.data.image_size[::-1]
    samples = [
        Sample(f"{run.path / REFERENCE_FILE}#{row}", classes[label])
        for row, label in enumerate(reference.source_labels.tolist())
    ]
    # A frozen backbone's features cannot be computed from a thumbnail, so those of a removed class are not negatives.
    rows = [row for row, sample in enumerate(samples) if not (is_frozen and sample.label in removed_classes)]
    images = ImageStore.from_arrays(
        [np.array(Image.fromarray(thumbnail).resize(size)) for thumbnail in reference.source_thumbnails[rows].numpy()]
    )
    pooled = reference.kept_pooled[rows] if is_frozen else None
    if pooled is not None:
        # Features are looked up by digest, and two images can have the same thumbnail.
        images.records["digest"] = [compute_pixel_digest(features) for features in pooled[:, 0].numpy()]
    return SourceReplayBuffer(SampleSet.from_unlabelled([samples[row] for row in rows], images), pooled)

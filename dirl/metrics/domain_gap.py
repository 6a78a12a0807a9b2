"""The domain gap of a run before and after adaptation, and the scale that interprets it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import NamedTuple

import numpy as np
import torch

from dirl.data.samples import Indices
from dirl.metrics.accuracy import Z_95
from dirl.metrics.embedding_sample import Embedding, fill_missing_labels
from dirl.metrics.shift import FOLD_COUNT, compute_energy_distance, normalise_features

DISCRIMINATOR_TAG_PREFIX = "discriminator_accuracy/"


@dataclass(frozen=True)
class GapThresholds:
    # Energy distances. In DINOv2-S, a 4 px blur gives 0.08, and CAD renders against photos give 0.13 to 0.22.
    small: float = 0.05
    large: float = 0.1
    discriminator_accuracy: float = 0.9  # a discriminator that ends at or above this has won
    final_fraction: float = 0.1  # of a discriminator's curve, over which its final accuracy is averaged


THRESHOLDS = GapThresholds()


@dataclass(frozen=True)
class GapMeasurement:
    """The energy distance between the domains' L2-normalised features."""

    distance: float
    margin: float  # the half-width of its 95% interval
    # The same, with the source reweighted to the real images' class proportions, and without unknown samples.
    class_matched_distance: float


@dataclass(frozen=True)
class DomainGap:
    after: GapMeasurement
    before: GapMeasurement | None = None  # None if the run has no trained, unadapted model to measure
    discriminator_accuracy: float | None = None  # the final accuracy of the most accurate one; chance is 0.5

    @property
    def has_widened(self) -> bool:
        """Whether the gap grew significantly, other than through unequal class proportions."""
        before, after = self.before, self.after
        if before is None or after.class_matched_distance < THRESHOLDS.small:
            return False
        growth = min(after.distance - before.distance, after.class_matched_distance - before.class_matched_distance)
        return growth > math.hypot(before.margin, after.margin)

    @property
    def has_discriminator_won(self) -> bool:
        return (self.discriminator_accuracy or 0) >= THRESHOLDS.discriminator_accuracy

    def format_summary(self) -> str:
        """Return the gap before and after adaptation, and its scale, as sentences."""
        before, after = self.before, self.after
        values = _format_distance(after.distance)
        if before:
            values = f"{_format_distance(before.distance)} before adaptation, {values} after"
        text = f"Domain gap: {values}. Under {THRESHOLDS.small} is small, and over {THRESHOLDS.large} is large."
        if after.distance >= max(THRESHOLDS.small, 2 * after.class_matched_distance):
            text += f" At equal class proportions, it would be {_format_distance(after.class_matched_distance)}."
        return text


class LabelledSample(NamedTuple):
    """The labels of an embedding sample, whose first `source_count` rows are source images."""

    labels: Indices  # −1 where there is none
    source_count: int


def measure_gap(embedding: Embedding, sample: LabelledSample) -> GapMeasurement | None:
    """Return the gap in `embedding`, or None if a domain of `sample` has too few rows."""
    source_count = sample.source_count
    if min(source_count, len(sample.labels) - source_count) < FOLD_COUNT:
        return None
    features = normalise_features(embedding.features)
    distances = torch.cdist(features, features).fill_diagonal_(0)
    distance, error = compute_energy_distance(distances, source_count)
    labels = fill_missing_labels(sample.labels, embedding)
    matched_distance = _compute_class_matched_distance(distances, labels[:source_count], labels[source_count:])
    return GapMeasurement(distance, Z_95 * error, distance if matched_distance is None else matched_distance)


def compute_final_discriminator_accuracy(curves: Mapping[str, Sequence[tuple[int, float]]]) -> float | None:
    """Return the highest final accuracy among the discriminators in `curves`, or None if there is none."""
    accuracies = (
        mean(value for _, value in points[-math.ceil(THRESHOLDS.final_fraction * len(points)) :])
        for tag, points in curves.items()
        if tag.startswith(DISCRIMINATOR_TAG_PREFIX)
    )
    return max(accuracies, default=None)


def _compute_class_matched_distance(distances: torch.Tensor, source_labels: Indices, labels: Indices) -> float | None:
    """Return the energy distance with each source class weighted by its count in the real rows' `labels`."""
    is_same_class = torch.from_numpy(source_labels[:, None] == labels)
    class_sizes = torch.from_numpy(np.bincount(source_labels)[source_labels])
    a, b = is_same_class.sum(dim=1) / class_sizes, is_same_class.any(dim=0).float()
    if min(a.count_nonzero(), b.count_nonzero()) < FOLD_COUNT:
        return None
    a, b, count = a / a.sum(), b / b.sum(), len(source_labels)
    # The denominators exclude each row's distance to itself.
    within_a = a @ distances[:count, :count] @ a / (1 - a @ a)
    within_b = b @ distances[count:, count:] @ b / (1 - b @ b)
    return float(2 * a @ distances[:count, count:] @ b - within_a - within_b)


def _format_distance(distance: float) -> str:
    size = "small" if distance < THRESHOLDS.small else "large" if distance > THRESHOLDS.large else "moderate"
    return f"{max(0.0, distance):.2f} ({size})"

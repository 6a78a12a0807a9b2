"""Turn detections in real frames into pseudo-labels, and detect without labels when self-training drifts."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from dirl.detection.annotations import EMPTY, IGNORED, Annotations
from dirl.detection.boxes import compute_pairwise_iou, compute_sizes
from dirl.detection.network import Detections
from dirl.detection.random_values import Range
from dirl.ops.masks import make_class_mask

MATCH_IOU = 0.5


@dataclass(frozen=True)
class LabellingSettings:
    # A box is accepted above this fraction of its class's high scores, so that a weak class is not starved.
    relative_threshold: float = 0.75
    threshold_range: Range = (0.4, 0.65)
    high_score_rank: float = 0.1  # a class's high score has this rank, as a fraction of the mean count of parts
    background_threshold: float = 0.15  # a box between this score and acceptance is ignored
    # The range of object sizes spans these quantiles of at least this many boxes, widened by this factor.
    size_quantile: float = 0.05
    min_size_count: int = 8
    size_margin: float = 1.35
    # Self-training has drifted if it keeps less than this fraction of the first pseudo-labels, averaged over classes,
    # or if the number of accepted boxes has grown by more than this factor. `drift_prior_count` damps small counts.
    min_retention: float = 0.85
    max_growth: float = 2.0
    drift_prior_count: float = 3.0


class Drift(NamedTuple):
    retention: float
    growth: float


def assign_pseudo_labels(
    detections: Detections, labelled: Annotations, class_count: int, settings: LabellingSettings
) -> Annotations:
    """Return the `detections` of N frames as accepted, ignored or background boxes.

    A detection that matches one of the `labelled` boxes is removed, as that box takes its place.
    """
    scores, labels = detections.scores, detections.labels
    low, high = settings.threshold_range
    class_scores = (scores[..., None] * make_class_mask(labels.flatten(), class_count).view(*labels.shape, -1)).flatten(
        0, 1
    )
    rank = max(1, round(settings.high_score_rank * int((scores > low).sum()) / class_count))
    thresholds = (settings.relative_threshold * class_scores.topk(rank, dim=0).values[-1]).clamp(low, high)
    labels = labels.where(scores >= thresholds[labels], IGNORED)
    labels = labels.where(scores >= settings.background_threshold, class_count)
    ious = compute_pairwise_iou(detections.boxes, labelled.boxes) * (labelled.labels != EMPTY)[:, None]
    return Annotations(detections.boxes, labels.where((scores > 0) & (ious.amax(dim=2) < MATCH_IOU), EMPTY))


def estimate_object_size(
    annotations: Annotations, class_count: int, frame_side: int, settings: LabellingSettings
) -> Range | None:
    """Return the range of the parts' longer sides as fractions of `frame_side`, or None if there are too few parts."""
    sides = compute_sizes(annotations.boxes[annotations.is_part(class_count)]).amax(dim=1).cpu() / frame_side
    if len(sides) < settings.min_size_count:
        return None
    low, high = sides.quantile(torch.tensor([settings.size_quantile, 1 - settings.size_quantile])).tolist()
    return round(max(0.01, low / settings.size_margin), 3), round(min(1, high * settings.size_margin), 3)


def measure_drift(first: Annotations, current: Annotations, class_count: int, settings: LabellingSettings) -> Drift:
    """Compare the `current` pseudo-labels with the `first`, which the model of the source gave for the same frames.

    Self-training that helps keeps those and adds a few. When it fails, it loses a class, merges two, learns that real
    parts are background, or accepts more and more of the background.
    """
    is_first, prior = first.is_part(class_count), settings.drift_prior_count
    is_match = (compute_pairwise_iou(first.boxes, current.boxes) > MATCH_IOU) & (
        first.labels[..., None] == current.labels[:, None]
    )
    class_mask = make_class_mask(first.labels[is_first], class_count)
    counts, retained_counts = class_mask.sum(dim=0), (class_mask & is_match.any(dim=2)[is_first][:, None]).sum(dim=0)
    retention = ((retained_counts + prior) / (counts + prior))[counts > 0].mean().nan_to_num(1)
    return Drift(float(retention), float((current.is_part(class_count).sum() + prior) / (counts.sum() + prior)))


def describe_drift(drift: Drift, settings: LabellingSettings) -> str | None:
    """Return why `drift` is excessive, or None if it is not."""
    if drift.retention < settings.min_retention:
        return f"it kept only {drift.retention:.0%} of the confident boxes that it started from"
    if drift.growth > settings.max_growth:
        return f"the number of confident boxes grew {drift.growth:.1f} times"
    return None

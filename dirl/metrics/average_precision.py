"""COCO's average precision of boxes, and the precision and recall at a score threshold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.samples import Indices

# These three are part of COCO's definition.
IOU_THRESHOLDS = np.linspace(0.5, 0.95, 10)
RECALL_LEVELS = np.linspace(0, 1, 101)
MAX_DETECTIONS = 100  # per frame and class


class ScoredBoxes(NamedTuple):
    """The detections in one frame."""

    boxes: NDArray[np.floating[Any]]  # [N, 4] as x, y, w, h
    labels: Indices  # [N]
    scores: NDArray[np.floating[Any]]  # [N]


class TrueBoxes(NamedTuple):
    """The ground truth of one frame."""

    boxes: NDArray[np.floating[Any]]  # [M, 4] as x, y, w, h
    labels: Indices  # [M]; a negative label is an unknown object, on which every detection is a false positive
    is_crowd: NDArray[np.bool_]  # [M]; a crowd box need not be found, and detections inside it are ignored


class OperatingPoint(NamedTuple):
    """The result of keeping the detections whose score is at least `threshold`, matched at an IoU of 0.5."""

    threshold: float
    precision: float | None  # None if no detection is kept
    recall: float | None  # None without true boxes
    false_positives_per_frame: float


@dataclass(frozen=True)
class AveragePrecision:
    """All values are from 0 to 1. A class without true boxes has None, and is excluded from the means."""

    ap: float  # the mean over `IOU_THRESHOLDS`; NaN if no class has a true box
    ap50: float
    class_ap: list[float | None]
    class_ap50: list[float | None]


@dataclass(frozen=True)
class Matches:
    """The outcome of each of N detections at each of the T `IOU_THRESHOLDS`, in descending order of score."""

    labels: Indices  # [N]
    scores: NDArray[np.float64]  # [N]
    is_true_positive: NDArray[np.bool_]  # [T, N]
    is_false_positive: NDArray[np.bool_]  # [T, N]; a detection inside a crowd box is neither
    true_counts: Indices  # [K], without crowd boxes
    frame_count: int

    def compute_average_precision(self) -> AveragePrecision:
        class_values = {
            label: self._compute_class_average_precision(label) for label in np.flatnonzero(self.true_counts).tolist()
        }
        means = np.mean([*class_values.values()], axis=0) if class_values else np.array([np.nan])
        values = [class_values.get(label) for label in range(len(self.true_counts))]
        return AveragePrecision(
            ap=float(means.mean()),
            ap50=float(means[0]),
            class_ap=[None if value is None else float(value.mean()) for value in values],
            class_ap50=[None if value is None else float(value[0]) for value in values],
        )

    def compute_operating_point(self, threshold: float, label: int | None = None) -> OperatingPoint:
        """Return the result at the score `threshold` for the class `label`, or for all classes."""
        is_kept = (self.scores >= threshold) & (label is None or self.labels == label)
        true_positives = int(self.is_true_positive[0, is_kept].sum())
        false_positives = int(self.is_false_positive[0, is_kept].sum())
        true_count = int(self.true_counts.sum() if label is None else self.true_counts[label])
        return OperatingPoint(
            threshold,
            precision=true_positives / kept_count if (kept_count := true_positives + false_positives) else None,
            recall=true_positives / true_count if true_count else None,
            false_positives_per_frame=false_positives / max(1, self.frame_count),
        )

    def _compute_class_average_precision(self, label: int) -> NDArray[np.float64]:
        """Return the AP [T] of the class `label`: the mean of the interpolated precision at `RECALL_LEVELS`."""
        true_positives = self.is_true_positive[:, self.labels == label].cumsum(axis=1)
        false_positives = self.is_false_positive[:, self.labels == label].cumsum(axis=1)
        recalls = true_positives / self.true_counts[label]
        precisions = true_positives / np.maximum(1, true_positives + false_positives)
        # The padding is the precision at a recall that is never reached.
        envelopes = np.maximum.accumulate(np.pad(precisions, ((0, 0), (0, 1)))[:, ::-1], axis=1)[:, ::-1]
        indices = [np.searchsorted(recall, RECALL_LEVELS) for recall in recalls]
        return np.asarray(np.take_along_axis(envelopes, np.array(indices), axis=1).mean(axis=1))


def compute_average_precision(
    detections: Iterable[ScoredBoxes], truths: Iterable[TrueBoxes], class_count: int
) -> AveragePrecision:
    """Return COCO's AP. `detections` and `truths` have one element for each frame, including the empty frames."""
    return match_detections(detections, truths, class_count).compute_average_precision()


def match_detections(detections: Iterable[ScoredBoxes], truths: Iterable[TrueBoxes], class_count: int) -> Matches:
    """Match the `detections` of each frame to its `truths`, class by class, as COCO does."""
    labels, scores = [np.empty(0, np.int64)], [np.empty(0)]
    outcomes = [np.empty((2, len(IOU_THRESHOLDS), 0), bool)]
    true_counts, frame_count = np.zeros(class_count, np.int64), 0
    for detected, truth in zip(detections, truths, strict=True):
        frame_count += 1
        np.add.at(true_counts, truth.labels[~truth.is_crowd & (truth.labels >= 0)], 1)
        order = np.argsort(-detected.scores, kind="stable")
        for label in np.unique(detected.labels):
            rows, is_class = order[detected.labels[order] == label][:MAX_DETECTIONS], truth.labels == label
            outcomes.append(_match_boxes(detected.boxes[rows], truth.boxes[is_class], truth.is_crowd[is_class]))
            labels.append(detected.labels[rows])
            scores.append(detected.scores[rows])
    all_scores = np.concatenate(scores)
    order = np.argsort(-all_scores, kind="stable")
    is_true_positive, is_false_positive = np.concatenate(outcomes, axis=2)[..., order]
    return Matches(
        np.concatenate(labels)[order], all_scores[order], is_true_positive, is_false_positive, true_counts, frame_count
    )


def _match_boxes(boxes: NDArray[Any], true_boxes: NDArray[Any], is_crowd: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Return the true-positive and false-positive flags [2, T, N] of `boxes`, which are sorted by descending score."""
    overlaps = _compute_overlaps(boxes, true_boxes, is_crowd)
    is_inside_crowd = overlaps[:, is_crowd].max(axis=1, initial=0) >= IOU_THRESHOLDS[:, None]
    # Reversed, because COCO breaks a tie in favour of the last true box.
    ious = overlaps[:, ~is_crowd][:, ::-1]
    is_matched = np.zeros((len(IOU_THRESHOLDS), ious.shape[1]), bool)
    is_true_positive = np.zeros_like(is_inside_crowd)
    for row in np.flatnonzero(ious.max(axis=1, initial=0) >= IOU_THRESHOLDS[0]):
        available_ious = np.where(is_matched, 0, ious[row])
        is_true_positive[:, row] = has_match = available_ious.max(axis=1) >= IOU_THRESHOLDS
        is_matched[has_match, available_ious.argmax(axis=1)[has_match]] = True
    return np.stack([is_true_positive, ~is_true_positive & ~is_inside_crowd])


def _compute_overlaps(boxes: NDArray[Any], true_boxes: NDArray[Any], is_crowd: NDArray[np.bool_]) -> NDArray[Any]:
    """Return the IoU [N, M]. For a crowd box, the intersection is divided by the detection's area instead."""
    first, second = boxes.astype(float).reshape(-1, 1, 4), true_boxes.astype(float).reshape(1, -1, 4)
    far_corners = np.minimum(first[..., :2] + first[..., 2:], second[..., :2] + second[..., 2:])
    intersections = (far_corners - np.maximum(first[..., :2], second[..., :2])).clip(0).prod(axis=2)
    areas, true_areas = first[..., 2:].prod(axis=2), second[..., 2:].prod(axis=2)
    unions = np.where(is_crowd, areas, areas + true_areas - intersections)
    return np.asarray(intersections / np.maximum(unions, np.finfo(float).tiny))

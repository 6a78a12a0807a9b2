"""Closed-set and open-set accuracy."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.classes import UNKNOWN
from dirl.data.samples import Indices
from dirl.inference.novelty import is_unknown

# The standard normal quantile of a two-sided 95% interval.
Z_95 = 1.959964


@dataclass(frozen=True)
class OpenSetScore:
    """Metrics for a test set that contains unknown samples. An image is rejected if `is_unknown(novelty)`."""

    accuracy: float  # over all images, with unknown as an additional class
    known_accuracy: float  # on known classes, counting a rejection as an error
    unknown_accuracy: float  # the fraction of unknown samples that are rejected
    harmonic_mean: float  # of `known_accuracy` and `unknown_accuracy`
    auroc: float  # of novelty, with unknown samples as the positive class
    unknown_count: int


@dataclass(frozen=True)
class Score:
    """Closed-set accuracy: images of known classes, scored by their highest logit and ignoring novelty."""

    accuracy: float
    balanced_accuracy: float  # the mean recall of the classes present in the test set
    count: int
    open_set: OpenSetScore | None = None  # None if no image is labelled unknown
    # The accuracy with a rejection counted as an error. It is set if the run has unknown samples.
    known_accuracy: float | None = None

    @property
    def headline(self) -> Score:
        """The score to report first. Where there are unknown samples, it counts a false rejection as an error."""
        if self.open_set:
            return replace(self, accuracy=self.open_set.accuracy, count=self.count + self.open_set.unknown_count)
        return self if self.known_accuracy is None else replace(self, accuracy=self.known_accuracy)

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% Wilson interval of the accuracy."""
        p, n = self.accuracy, self.count
        centre, half_width = p + Z_95**2 / (2 * n), Z_95 * math.sqrt(p * (1 - p) / n + Z_95**2 / (4 * n**2))
        low, high = ((centre + sign * half_width) / (1 + Z_95**2 / n) for sign in (-1, 1))
        # Rounding must not leave 0 or 1 outside its own interval.
        return min(p, max(0.0, low)), max(p, min(1.0, high))


class ClassScore(NamedTuple):
    label: str
    images: int
    recall: float | None  # None if the class has no images
    precision: float | None  # None if it is never predicted
    mistaken_for: str | None  # the most frequent incorrect prediction


def compute_confusion_matrix(labels: Indices, predictions: Indices, class_count: int) -> Indices:
    """Return counts [K, K] with true classes as rows and predicted classes as columns. Negative labels are ignored."""
    known = labels >= 0
    cells = labels[known] * class_count + predictions[known]
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_open_set_score(labels: Indices, predictions: Indices, novelty: NDArray[np.float32]) -> OpenSetScore | None:
    """Return the open-set metrics, or None if no label or every label is `UNKNOWN`, or if `novelty` contains NaN."""
    unknown, rejected = labels == UNKNOWN, is_unknown(novelty)
    if unknown.all() or not unknown.any() or np.isnan(novelty).any():
        return None
    # Imported lazily: the import is slow, and prediction and closed-set evaluation do not need it.
    from sklearn.metrics import roc_auc_score

    correct = np.where(unknown, rejected, ~rejected & (predictions == labels))
    known_accuracy, unknown_accuracy = float(correct[~unknown].mean()), float(correct[unknown].mean())
    return OpenSetScore(
        accuracy=float(correct.mean()),
        known_accuracy=known_accuracy,
        unknown_accuracy=unknown_accuracy,
        harmonic_mean=2 * known_accuracy * unknown_accuracy / (known_accuracy + unknown_accuracy or 1),
        auroc=float(roc_auc_score(unknown, np.nan_to_num(novelty))),  # scikit-learn rejects infinite scores
        unknown_count=int(unknown.sum()),
    )


def compute_known_accuracy(labels: Indices, predictions: Indices, novelty: NDArray[np.float32]) -> float:
    """Return the accuracy on the images of known classes, counting a rejection as an error."""
    return float(((predictions == labels) & ~is_unknown(novelty))[labels >= 0].mean())


def compute_score(confusion: Indices, open_set: OpenSetScore | None = None) -> Score:
    correct, counts = confusion.diagonal(), confusion.sum(axis=1)
    recalls = correct[counts > 0] / counts[counts > 0]
    return Score(float(correct.sum() / counts.sum()), float(recalls.mean()), int(counts.sum()), open_set)


def compute_class_scores(confusion: Indices, classes: list[str]) -> list[ClassScore]:
    errors = confusion - np.diag(correct := confusion.diagonal())
    return [
        ClassScore(
            name,
            int(confusion[index].sum()),
            divide_or_none(correct[index], int(confusion[index].sum())),
            divide_or_none(correct[index], int(confusion[:, index].sum())),
            classes[errors[index].argmax()] if errors[index].any() else None,
        )
        for index, name in enumerate(classes)
    ]


def divide_or_none(numerator: float, denominator: float) -> float | None:
    return float(numerator / denominator) if denominator else None


def compute_required_label_count(accuracy: float, half_width: float) -> int:
    """Return the sample size at which the 95% interval around `accuracy` is ±`half_width`."""
    return math.ceil(Z_95**2 * accuracy * (1 - accuracy) / half_width**2)

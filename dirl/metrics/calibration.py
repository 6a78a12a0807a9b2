"""Confidence calibration, and per-class metrics at probability thresholds."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from dirl.metrics.accuracy import divide_or_none

BIN_COUNT = 10
THRESHOLDS = (0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99)
MAX_TEMPERATURE, TEMPERATURE_COUNT = 20, 241


class CalibrationBin(NamedTuple):
    images: int
    confidence: float
    accuracy: float


class Calibration(NamedTuple):
    error: float  # the expected calibration error: the mean gap between confidence and accuracy, over the bins
    bins: list[CalibrationBin]  # the non-empty ones of `BIN_COUNT` equal-width confidence bins


class ThresholdScore(NamedTuple):
    """One-versus-rest metrics when an image is positive if its probability of `label` is at least `threshold`."""

    label: str
    threshold: float
    recall: float | None
    false_alarms: float | None  # the false positive rate
    precision: float | None


def measure_calibration(probabilities: Tensor, labels: Tensor) -> Calibration:
    """Return the expected calibration error and the reliability bins of `probabilities` [N, K]."""
    confidence, predictions = probabilities.max(dim=1)
    bin_indices = (confidence * BIN_COUNT).long().clamp(max=BIN_COUNT - 1)
    correct = (predictions == labels).double()
    bins = [
        CalibrationBin(int(mask.sum()), float(confidence[mask].mean()), float(correct[mask].mean()))
        for mask in (bin_indices == index for index in bin_indices.unique())
    ]
    total_error = sum(bin_.images * abs(bin_.confidence - bin_.accuracy) for bin_ in bins)
    return Calibration(total_error / len(labels), bins)


def compute_threshold_scores(probabilities: Tensor, labels: Tensor, classes: list[str]) -> list[ThresholdScore]:
    """Return a score for each of `classes` at each of `THRESHOLDS`."""
    scores = []
    for index, name in enumerate(classes):
        is_positive, accepted = labels == index, probabilities[:, index, None] >= torch.tensor(THRESHOLDS)
        positive_count = int(is_positive.sum())
        counts = accepted[is_positive].sum(0).tolist(), accepted[~is_positive].sum(0).tolist()
        for threshold, true_positives, false_positives in zip(THRESHOLDS, *counts, strict=True):
            recall = divide_or_none(true_positives, positive_count)
            false_positive_rate = divide_or_none(false_positives, len(labels) - positive_count)
            precision = divide_or_none(true_positives, true_positives + false_positives)
            scores.append(ThresholdScore(name, threshold, recall, false_positive_rate, precision))
    return scores


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the divisor of `logits` that maximises the likelihood of `labels` (Guo et al., ICML 2017).

    Label smoothing of 1 / (N + 2) prevents a small set with no errors from driving the temperature to its minimum.
    """
    candidates = torch.logspace(-math.log10(MAX_TEMPERATURE), math.log10(MAX_TEMPERATURE), TEMPERATURE_COUNT).tolist()
    smoothing = 1 / (len(labels) + 2)
    return min(
        candidates,
        key=lambda temperature: float(cross_entropy(logits / temperature, labels, label_smoothing=smoothing)),
    )

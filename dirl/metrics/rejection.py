"""What each novelty threshold rejects and accepts."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.classes import UNKNOWN
from dirl.data.samples import Indices
from dirl.inference.novelty import MAX_NOVELTY

# Novelty's spread depends on the run, so the thresholds are quantiles: those that reject these fractions of the images.
REJECTED_FRACTIONS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.35, 0.5)


class RejectionScore(NamedTuple):
    """Fractions when an image is rejected if its novelty exceeds `max_novelty`. One of no images is None."""

    max_novelty: float
    rejected: float | None  # of all the images, with or without a label
    known_rejected: float | None  # of the images of a known class
    unknown_accepted: float | None  # of the images labelled unknown
    accepted_accuracy: float | None  # on the labelled images that are accepted
    accuracy: float | None  # on the labelled images, with unknown as an additional class


def compute_rejection_scores(
    labels: Indices, predictions: Indices, novelty: NDArray[np.floating[Any]], max_novelty: float
) -> list[RejectionScore]:
    """Return the scores at `max_novelty`, at its default and at quantiles of `novelty` [N], in ascending order.

    `labels` [N] has −1 for an unlabelled image. The result is empty if `novelty` contains NaN.
    """
    if np.isnan(novelty).any():
        return []
    quantiles = np.quantile(novelty, 1 - np.array(REJECTED_FRACTIONS), method="lower")
    thresholds = {MAX_NOVELTY, max_novelty, *(float(f"{value:.3g}") for value in quantiles if 0 < value < np.inf)}
    is_labelled, is_unknown, scores = labels != -1, labels == UNKNOWN, []
    for threshold in sorted(thresholds):
        is_rejected = novelty.astype(float) > threshold
        is_correct = np.where(is_rejected, UNKNOWN, predictions) == labels
        scores.append(
            RejectionScore(
                threshold,
                rejected=_compute_fraction(is_rejected),
                known_rejected=_compute_fraction(is_rejected[labels >= 0]),
                unknown_accepted=_compute_fraction(~is_rejected[is_unknown]),
                accepted_accuracy=_compute_fraction(is_correct[is_labelled & ~is_rejected]),
                accuracy=_compute_fraction(is_correct[is_labelled]),
            )
        )
    return scores


def _compute_fraction(flags: NDArray[np.bool_]) -> float | None:
    return float(flags.mean()) if len(flags) else None

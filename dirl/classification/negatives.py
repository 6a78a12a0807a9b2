"""Outlier exposure (Hendrycks et al., ICLR 2019): train the classifier to reject images of none of its classes.

"Unknown" is an additional class whose logit is always 0, so the model needs no additional parameters.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import softplus

from dirl.data.classes import UNKNOWN
from dirl.data.image_store import ImageStore
from dirl.data.loader import InputBatch
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.recipe.fields import BACKGROUND_GREY

NEGATIVE_ROW_FRACTION = 0.125  # of the source rows
EMPTY_RENDER_FRACTION = 0.1  # of the distractors
MAX_NEGATIVES = 4096


class NegativePool:
    """Up to `MAX_NEGATIVES` images on the device. The user's, labelled `UNKNOWN`, are drawn as often as the others."""

    def __init__(self, negatives: SampleSet, channel_count: int, device: torch.device) -> None:
        negatives = negatives.sample_balanced_subset(MAX_NEGATIVES)
        if channel_count == 4:
            negatives = negatives.concatenate(_make_empty_renders(negatives))
        _, groups, group_sizes = np.unique(negatives.labels, return_inverse=True, return_counts=True)
        self.images = torch.from_numpy(negatives.images.read(channels=channel_count)).to(device)
        self.labels = torch.from_numpy(negatives.labels).to(device)
        self.weights = torch.from_numpy(1 / group_sizes[groups]).float().to(device)

    def mix_into_batches(self, batches: Iterator[InputBatch]) -> Iterator[InputBatch]:
        """Yield `batches`, with their last source rows replaced by negatives."""
        for batch in batches:
            count = max(1, round(NEGATIVE_ROW_FRACTION * len(batch.source)))
            rows = torch.multinomial(self.weights, count, replacement=True)
            yield batch._replace(
                source=torch.cat([batch.source[:-count], self.images[rows]]),
                source_labels=torch.cat([batch.source_labels[:-count], self.labels[rows]]),
            )


def _make_empty_renders(negatives: SampleSet) -> SampleSet:
    """Return transparent images, which compositing turns into backgrounds without an object."""
    pixels = np.full((*negatives.images.size, 4), (*[BACKGROUND_GREY] * 3, 255), np.uint8)
    count = round(EMPTY_RENDER_FRACTION * (negatives.labels == -1).sum())
    images = ImageStore.from_arrays([pixels]).take(np.zeros(count, np.int64))
    return SampleSet.from_unlabelled([Sample("background", None)] * count, images)


def compute_outlier_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Return each row's loss [M] for being known or `UNKNOWN`, from `logits` [M, K]. It is 0 for the label −1.

    With the K-class cross-entropy, it sums to the cross-entropy over the K + 1 classes.
    """
    known_log_odds = logits.logsumexp(dim=1)
    return softplus(-known_log_odds) * (labels >= 0) + softplus(known_log_odds) * (labels == UNKNOWN)

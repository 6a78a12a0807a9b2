"""Measure whether a frozen backbone separates the source's classes, by cross-validated ridge regression."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from dirl.data.sample_set import SampleSet
from dirl.inference.feature_cache import BackboneFeatureCache

# The probe encodes this many source images, but at least this many of each class.
PROBE_IMAGE_COUNT, MIN_IMAGES_PER_CLASS = 240, 4
RIDGE_PENALTY = 0.3


def measure_probe_accuracy(source: SampleSet, class_count: int, cache: BackboneFeatureCache) -> float:
    """Return the leave-one-out accuracy of a linear probe on a balanced sample of `source`."""
    sample = source.sample_balanced_subset(max(PROBE_IMAGE_COUNT, MIN_IMAGES_PER_CLASS * class_count))
    labels = torch.from_numpy(sample.labels)
    scores = compute_leave_one_out_scores(normalize(cache(sample.images).cpu()), labels, class_count)
    return float((scores.argmax(dim=1) == labels).float().mean())


def compute_leave_one_out_scores(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return each row's scores [N, K] from a ridge regression on all the other rows of `features` [N, C].

    With G = (X Xᵀ + λ I)⁻¹, they are Y − G Y / diag(G).
    """
    targets = one_hot(labels, class_count).double()
    inverse = torch.linalg.inv(features.double() @ features.double().T + RIDGE_PENALTY * torch.eye(len(labels)))
    return targets - inverse @ targets / inverse.diagonal()[:, None]

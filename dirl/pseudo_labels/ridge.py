"""Initial class scores for the real images, by ridge regression on a backbone's features."""

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from dirl.data.classes import UNKNOWN
from dirl.pseudo_labels.labeller import LabelledFeatures

# A weaker penalty would fit low-variance directions of the source, which do not transfer to real photos.
RIDGE_PENALTY = 1 / 160
# The real labels' fraction of the total sample weight approaches 1/2, and is 1/4 with this many labels per class.
LABELS_PER_CLASS = 1
# The fraction of the source's sample weight that moves to the pseudo-labels.
PSEUDO_LABEL_FRACTION = 0.2


def fit_ridge(
    source: LabelledFeatures, real: LabelledFeatures, class_count: int, pseudo_labels: Tensor | None = None
) -> Tensor:
    """Return the weights [C, K] from features to class scores, fitted to `source` and the labelled rows of `real`.

    `pseudo_labels` [T] add a class for every row of `real`, except the rows that are labelled `UNKNOWN`.
    """
    is_labelled = real.labels >= 0
    label_count = int(is_labelled.sum())
    real_fraction = label_count / (label_count + LABELS_PER_CLASS * class_count) / 2
    pseudo_fraction = 0 if pseudo_labels is None else PSEUDO_LABEL_FRACTION
    # Each domain is centred on its own mean, so that the domain does not predict the classes that have real labels.
    source_features = normalize(subtract_mean(normalize(source.features)))
    real_features = normalize(subtract_mean(normalize(real.features)))

    source_weights = (1 - real_fraction) * (1 - pseudo_fraction) * compute_balanced_weights(source.labels)
    real_weights = real_fraction * compute_balanced_weights(real.labels[is_labelled])
    groups = [
        (source_features, source.labels, source_weights),
        (real_features[is_labelled], real.labels[is_labelled], real_weights),
    ]
    if pseudo_labels is not None:
        uniform_weights = normalize((real.labels != UNKNOWN).float(), p=1, dim=0)
        groups.append((real_features, pseudo_labels, (1 - real_fraction) * pseudo_fraction * uniform_weights))
    features, labels, sample_weights = map(torch.cat, zip(*groups, strict=True))
    return solve_ridge(features, labels, sample_weights, class_count)


def solve_ridge(features: Tensor, labels: Tensor, sample_weights: Tensor, class_count: int) -> Tensor:
    """Return the ridge weights [C, K] for `features` [N, C], `labels` [N] and `sample_weights` [N] that sum to 1.

    Each class's column has unit length, so that a class whose renders vary little does not dominate the scores.
    """
    weighted_features = features * sample_weights[:, None]
    second_moments = weighted_features.T @ features + RIDGE_PENALTY * torch.eye(features.shape[1])
    cross_moments = weighted_features.T @ one_hot(labels, class_count).float()
    return normalize(torch.linalg.solve(second_moments, cross_moments), dim=0)


def compute_balanced_weights(labels: Tensor) -> Tensor:
    """Return sample weights [N] that sum to 1, with the same total for each class in `labels` [N]."""
    return normalize(1 / labels.bincount()[labels], p=1, dim=0)


def compute_class_means(features: Tensor, labels: Tensor, class_count: int) -> Tensor:
    """Return each class's mean [K, C] of `features` [N, C], with zeros for a class that is not in `labels` [N]."""
    sums = features.new_zeros(class_count, features.shape[1]).index_add(0, labels, features)
    return sums / labels.bincount(minlength=class_count).clamp(min=1)[:, None]


def subtract_mean(values: Tensor, dim: int = 0) -> Tensor:
    return values - values.mean(dim=dim, keepdim=True)

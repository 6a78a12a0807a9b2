"""Distances between two domains in feature space, on L2-normalised features."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from dirl.data.samples import Indices

Features = NDArray[np.float32]
NEIGHBOUR_COUNT = 5
FOLD_COUNT = 2
RIDGE_PER_ROW = 0.1


class Shift(NamedTuple):
    measures: dict[str, float]
    class_distances: dict[int, float]  # between the two domains' means, for each class present in both


def normalise_features(features: Features) -> Tensor:
    return normalize(torch.tensor(features, dtype=torch.float32))


def measure_shift(source: Features, source_labels: Indices, target: Features, target_labels: Indices) -> Shift:
    """Return the shift between the features `source` [N, D] and `target` [M, D].

    A negative label marks an unlabelled row. A measure is omitted if there are too few rows or labels to compute it.
    """
    features = normalise_features(np.concatenate([source, target]))
    labels = torch.tensor(np.concatenate([source_labels, target_labels]))
    is_target, distances = torch.arange(len(features)) >= len(source), torch.cdist(features, features).fill_diagonal_(0)
    labelled, measures = labels >= 0, {}
    if min(len(source), len(target)) >= FOLD_COUNT:
        measures["energy_distance"], measures["energy_distance_error"] = compute_energy_distance(distances, len(source))
        measures["proxy_a_distance"] = compute_proxy_a_distance(features, is_target)
    labelled_source, labelled_target = labelled & ~is_target, labelled & is_target
    class_distances = {}
    for label in np.intersect1d(labels[labelled_source], labels[labelled_target]).tolist():
        source_mean = features[labelled_source & (labels == label)].mean(0)
        target_mean = features[labelled_target & (labels == label)].mean(0)
        class_distances[label] = float((source_mean - target_mean).norm())
    if class_distances:
        measures["class_distance"] = float(np.mean([*class_distances.values()]))
    if labelled_source.any() and labelled_target.any():
        predictions = _predict_by_neighbours(distances[labelled_target][:, labelled_source], labels[labelled_source])
        measures["knn_accuracy"] = float((predictions == labels[labelled_target]).double().mean())
    groupings = {"class": (distances[labelled][:, labelled], labels[labelled]), "domain": (distances, is_target)}
    for name, (group_distances, groups) in groupings.items():
        if 1 < len(groups.unique()) < len(groups):
            measures[f"silhouette_by_{name}"] = compute_silhouette(group_distances, groups)
    return Shift(measures, class_distances)


def compute_energy_distance(distances: Tensor, count: int) -> tuple[float, float]:
    """Return an estimate of 2·E|a − b| − E|a − a'| − E|b − b'| (Székely and Rizzo), and its standard error.

    The first `count` rows of `distances` [N, N] are set A. The estimate is unbiased: its expectation is 0 for two
    samples of one distribution, of any sizes. Unlike a classifier's accuracy, it does not saturate once the sets are
    separable. If one set is a row-for-row copy of the other, the distance from an image to its copy is excluded.
    """
    a, b = slice(None, count), slice(count, None)
    estimate, variance, cross_distances = 0.0, 0.0, distances[a, b]
    if (
        len(distances) == 2 * count > 2 * FOLD_COUNT
        and (cross_distances.argmin(dim=1) == torch.arange(count)).sum() > count / 2
    ):
        estimate = 2 * float(cross_distances.mean() - cross_distances.diagonal().mean()) / (count - 1)
    for own, other in ((a, b), (b, a)):
        size = len(within_distances := distances[own, own])
        excess = distances[own, other].mean(dim=1) - within_distances.sum(dim=1) / (size - 1)
        estimate += float(excess.mean())
        # The first two terms of the Hoeffding decomposition. Only the second remains if the distributions are equal.
        variance += 4 * float(excess.var()) / size + 4 * float(distances[own, other].var(correction=0)) / size**2
    return estimate, variance**0.5


def compute_proxy_a_distance(features: Tensor, is_target: Tensor) -> float:
    """Return 2(1 − 2ε), where ε is the cross-validated balanced error of a linear domain classifier.

    It is 0 for indistinguishable domains and 2 for separable ones. The classifier is regularised LDA, which has the
    direction of scikit-learn's `RidgeClassifier`. That class is not used because every training run would then import
    scikit-learn: about 2 s on one core, against 0.01 to 0.13 s for this function on 1,000 rows of 64 to 384 features.
    """
    features = ((features - features.mean(dim=0)) / features.std(dim=0).clamp(min=1e-6)).double()
    # The folds are stratified by domain, and shuffled because images are often sorted by class.
    order = torch.randperm(len(features), generator=torch.Generator().manual_seed(0))
    order = order[is_target[order].argsort(stable=True)]
    fold, predicted_target = order.argsort() % FOLD_COUNT, torch.zeros_like(is_target)
    for held_out in (fold == index for index in range(FOLD_COUNT)):
        rows, domains = features[~held_out], is_target[~held_out]
        means = torch.stack([rows[~domains].mean(dim=0), rows[domains].mean(dim=0)])
        residuals = rows - means[domains.long()]

        covariance = residuals.T @ residuals / len(rows) + RIDGE_PER_ROW * torch.eye(rows.shape[1])
        direction = torch.linalg.solve(covariance, means[1] - means[0])
        predicted_target[held_out] = (features[held_out] - means.mean(dim=0)) @ direction > 0
    return max(
        0.0, 2 * float(predicted_target[is_target].double().mean() - predicted_target[~is_target].double().mean())
    )


def compute_silhouette(distances: Tensor, groups: Tensor) -> float:
    """Return the mean of (b − a) / max(a, b): a is a row's mean distance to its group, and b to the nearest other."""
    membership = one_hot(groups.unique(return_inverse=True)[1]).float()
    sums, sizes = distances @ membership, membership.sum(dim=0)
    peer_counts = membership @ sizes - 1
    a, b = (
        (sums * membership).sum(dim=1) / peer_counts,
        (sums / sizes).masked_fill(membership > 0, torch.inf).amin(dim=1),
    )
    return float(((b - a) / torch.maximum(a, b)).where(peer_counts > 0, 0).nan_to_num().mean())


def _predict_by_neighbours(distances: Tensor, labels: Tensor) -> Tensor:
    # k is limited to the median class size: with one source image per class, only one neighbour can be correct.
    nearest = distances.topk(min(NEIGHBOUR_COUNT, int(labels.unique(return_counts=True)[1].median())), largest=False)
    votes = distances.new_zeros(len(distances), int(labels.max()) + 1)
    return votes.scatter_add(1, labels[nearest.indices], 1 / nearest.values.clamp(min=1e-9)).argmax(dim=1)

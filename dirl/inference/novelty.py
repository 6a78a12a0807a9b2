"""Novelty: an outlier score. An image whose novelty exceeds `MAX_NOVELTY` belongs to none of the classes.

It is the maximum of three components. The first is the distance to the nearest class, where the classes are Gaussians
with a shared covariance: L-GM's likelihood, for any head. It detects objects that were absent from training. The second
is the model's own rejection, if it was trained on negatives. The third interpolates the scores of the real training
images and the negatives. It detects the unknown samples among them, and new images similar to those.
"""

from dataclasses import dataclass, field
from typing import Any, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import normalize

from dirl.inference.outputs import Outputs
from dirl.pseudo_labels.ridge import compute_class_means

# Every novelty score is scaled so that this value separates the known classes from unknown samples.
MAX_NOVELTY = 1.0
# The fraction of known-class images within a distance of 1. It is higher for prototypes, because the exemplars then
# detect unknown samples too.
GAUSSIAN_INLIER_QUANTILE, PROTOTYPE_INLIER_QUANTILE = 0.95, 0.98
HOLDOUT_INTERVAL = 4  # every fourth image is held out, to calibrate the distance scale
MIN_REAL_FOR_COVARIANCE, MIN_REAL_FOR_RADIUS = 100, 10
MAX_EXEMPLARS = 4096
# A negative has a top logit under 0, where this gives a novelty above 1.
OUTLIER_SCALE = -0.25
# An exemplar's weight falls by a factor of e over this fraction of the median nearest-neighbour distance.
KERNEL_WIDTH = 0.1


@overload
def is_unknown(novelty: Tensor) -> Tensor: ...
@overload
def is_unknown(novelty: NDArray[np.floating[Any]]) -> NDArray[np.bool_]: ...
@overload
def is_unknown(novelty: float) -> bool: ...
def is_unknown(novelty: Tensor | NDArray[np.floating[Any]] | float) -> Tensor | NDArray[np.bool_] | bool:
    """Return whether `novelty` exceeds `MAX_NOVELTY`, element by element. NaN, which is no score, is not unknown."""
    return novelty > MAX_NOVELTY


def _create_empty_tensor() -> Tensor:
    return torch.empty(0, 0)


@dataclass(frozen=True)
class NoveltyScorer:
    """The fitted novelty score. It uses only tensor operations, so it can be exported. Empty components are skipped."""

    # For a network trained from scratch, in the space of the novelty features [T].
    whitening: Tensor = field(default_factory=_create_empty_tensor)  # [T, T], scaled so that inliers lie within 1
    centres: Tensor = field(default_factory=_create_empty_tensor)  # [G, T]
    # In the space of the L2-normalised backbone features [C]. Pretrained features need no whitening.
    prototypes: Tensor = field(default_factory=_create_empty_tensor)  # [G, C]
    radius: Tensor = field(default_factory=_create_empty_tensor)
    # For a model that was trained on negatives, the factor from its top logit to the logarithm of the novelty.
    outlier_scale: Tensor = field(default_factory=_create_empty_tensor)
    exemplars: Tensor = field(default_factory=_create_empty_tensor)  # [E, C], divided by the kernel bandwidth
    exemplar_novelty: Tensor = field(default_factory=_create_empty_tensor)  # [E]

    def __call__(self, outputs: Outputs) -> Tensor:
        """Return the novelty [N] of `outputs`. It is NaN if every component is empty."""
        normalised, scores = normalize(outputs.pooled), []
        if len(self.centres):
            origin = self.centres.mean(dim=0)
            points = (outputs.novelty_features - origin) @ self.whitening
            scores.append(_compute_nearest_distances(points, (self.centres - origin) @ self.whitening))
        if len(self.prototypes):
            scores.append(_compute_nearest_distances(normalised, self.prototypes) / self.radius)
        if self.outlier_scale.numel():
            scores.append((self.outlier_scale * outputs.logits.amax(dim=1)).exp())
        if len(self.exemplars):
            similarity = normalised @ self.exemplars.T
            # The distance to the nearest exemplar, relative to the median nearest-neighbour distance. It attenuates
            # the other components, so that an exemplar receives its own stored novelty.
            relative_distance = KERNEL_WIDTH * (self.exemplars[0].norm() - similarity.amax(dim=1))
            scores = [score * relative_distance.clamp(0, 1) for score in scores]
            scores.append((similarity.softmax(dim=1) * self.exemplar_novelty.log()).sum(dim=1).exp())
        return torch.stack(scores).amax(dim=0) if scores else normalised.new_full(normalised.shape[:1], torch.nan)


def fit_gaussians(source: Outputs, real: Outputs | None) -> dict[str, Tensor]:
    """Return the `whitening` and `centres` of a `NoveltyScorer`: a Gaussian for each domain and predicted class.

    The covariance is estimated on `real` alone if it has `MIN_REAL_FOR_COVARIANCE` rows. A class that is absent from
    `real` has only its source centre.
    """
    features, groups, is_real = _group_by_domain_and_class(source, real, "novelty_features")
    features, eligible = features.double(), is_real | (is_real.sum() < MIN_REAL_FOR_COVARIANCE)
    held_out = eligible & (
        torch.randperm(len(groups), generator=torch.Generator().manual_seed(0)) % HOLDOUT_INTERVAL == 1
    )
    # A group is never held out entirely, or it would have no centre.
    held_out &= torch.isin(groups, groups[~held_out])
    centres = compute_class_means(features[~held_out], groups[~held_out], int(groups.max()) + 1)
    residuals = (features - centres[groups])[eligible & ~held_out]
    covariance, feature_dim = residuals.T @ residuals / len(residuals), features.shape[1]
    # The shrinkage grows with the ratio of dimensions to images.
    shrinkage = (0.01 + 0.05 * feature_dim / len(residuals)) * covariance.trace() / feature_dim + 1e-8
    whitening = torch.linalg.cholesky(torch.linalg.inv(covariance + shrinkage * torch.eye(feature_dim)))
    distances = _compute_nearest_distances(
        features[held_out if held_out.any() else eligible] @ whitening, centres @ whitening
    )
    return {
        "whitening": (whitening / distances.quantile(GAUSSIAN_INLIER_QUANTILE).clamp(min=1)).float(),
        "centres": centres.float(),
    }


def fit_prototypes(source: Outputs, real: Outputs | None) -> dict[str, Tensor]:
    """Return the `prototypes` and `radius` of a `NoveltyScorer`: a mean feature for each domain and predicted class.

    The radius is a quantile of the real images' leave-one-out distances to their nearest prototype.
    """
    features, groups, is_real = _group_by_domain_and_class(source, real, "pooled")
    normalised, group_sizes = normalize(features), groups.bincount()[groups, None]
    prototypes = compute_class_means(normalised, groups, int(groups.max()) + 1)
    distances = torch.cdist(normalised, prototypes)
    leave_one_out = distances.gather(1, groups[:, None]) * group_sizes / (group_sizes - 1)
    distances = distances.scatter(1, groups[:, None], leave_one_out.masked_fill(group_sizes == 1, torch.inf)).amin(
        dim=1
    )
    inlier_distances = distances[is_real] if is_real.sum() >= MIN_REAL_FOR_RADIUS else distances
    radius = inlier_distances.quantile(PROTOTYPE_INLIER_QUANTILE, interpolation="higher").clamp(min=1e-3)
    return {"prototypes": prototypes, "radius": radius}


def select_exemplars(pooled: Tensor, novelty: Tensor, labelled: Tensor) -> dict[str, Tensor]:
    """Return the `exemplars` and `exemplar_novelty` of a `NoveltyScorer`, for up to `MAX_EXEMPLARS` real images.

    `pooled` [N, C] are their backbone features and `novelty` [N] their scores. The `labelled` rows are selected first.
    """
    order = torch.rand(len(pooled), generator=torch.Generator().manual_seed(0)) - labelled.float()
    normalised = normalize(pooled[rows := order.argsort()[:MAX_EXEMPLARS]])
    neighbour_distances = 1 - (normalised @ normalised.T).fill_diagonal_(-1).amax(dim=1)
    return {
        "exemplars": normalised / (KERNEL_WIDTH * neighbour_distances.median()).clamp(min=1e-3),
        "exemplar_novelty": novelty[rows],
    }


def _group_by_domain_and_class(source: Outputs, real: Outputs | None, field_name: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return both domains' `field_name` features, each row's (domain, predicted class) index, and the real-row mask."""
    domains = [source, real] if real else [source]
    features = torch.cat([getattr(outputs, field_name) for outputs in domains])
    groups = torch.cat([2 * outputs.logits.argmax(dim=1) + index for index, outputs in enumerate(domains)])
    return features, groups.unique(return_inverse=True)[1], groups % 2 == 1


def _compute_nearest_distances(points: Tensor, centres: Tensor) -> Tensor:
    squared_distances = points.square().sum(dim=1, keepdim=True) + centres.square().sum(dim=1) - 2 * points @ centres.T
    return squared_distances.amin(dim=1).clamp(min=0).sqrt()

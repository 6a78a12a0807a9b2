"""A fast proxy for a network: the error rate between each pair of classes, from fixed image features."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d

from dirl.ops.gaussian import gaussian_blur
from dirl.transforms.random_parameters import sample_uniform
from dirl.transforms.warp import compute_pixel_centres, resample_affine

PATCH_SIDE = 14
PATCH_HALF_EXTENT = 2.2  # in standard deviations of the mask
# Noise that models a camera's repeatability, so that smaller differences between classes do not separate them.
STATISTICS_NOISE_STD, PATCH_NOISE_STD = 0.02, 0.1
RIDGE_PENALTY = 0.05


class ProbeFeatures(NamedTuple):
    """The statistics that augmentation changes, and a patch that is invariant to most operations."""

    statistics: Tensor  # [N, M]: colour, size, aspect ratio, orientation, position and texture
    patch: Tensor  # [N, P]: the object, normalised for colour, size, aspect ratio and position


def extract_probe_features(images: Tensor, masks: Tensor) -> ProbeFeatures:
    """Return the features of the objects under `masks` [N, 1, H, W] in `images` [N, 3, H, W] of about unit variance."""
    # Random blur, because edge sharpness would reveal a view's zoom, and is not repeatable in a camera either.
    images, masks = (
        tensor.lerp(gaussian_blur(tensor, 1), sample_uniform(tensor, 1, 1, 1)) for tensor in (images, masks)
    )
    moments, patch_matrices = _compute_mask_moments(masks)
    # Down-weight edge pixels, which are blended with the background.
    interior = masks * avg_pool2d(masks, 3, 1, 1, count_include_pad=False) ** 4
    mean_colour = _compute_weighted_mean(images, interior)
    centred = (images - mean_colour[:, :, None, None]) * interior
    contrast = _compute_weighted_mean(centred**2, interior).sqrt()
    chroma = mean_colour - mean_colour.roll(1, 1)
    relative_chroma = 2 * chroma / (mean_colour.abs().mean(1, keepdim=True) + 0.3)
    background_colour = _compute_weighted_mean(images, 1 - masks)
    colour_statistics = torch.cat([mean_colour, chroma, relative_chroma, contrast, background_colour], dim=1) / 4
    statistics = torch.cat([moments, colour_statistics, _compute_texture_statistics(centred)], dim=1)
    normalised = torch.cat([centred / (contrast.mean(1)[:, None, None, None] + 0.15) / 2, 2 * masks], dim=1)
    patch = avg_pool2d(resample_affine(normalised, patch_matrices, (2 * PATCH_SIDE,) * 2, "zeros"), 2).flatten(1)
    return ProbeFeatures(
        statistics + STATISTICS_NOISE_STD * torch.randn_like(statistics),
        patch + PATCH_NOISE_STD * torch.randn_like(patch),
    )


def compute_pairwise_confusion(features: ProbeFeatures, class_count: int) -> Tensor:
    """Return the error rate [K, K] between each pair of classes, as the minimum over three simple classifiers.

    The rows of `features` are sorted by class. Each class's two halves are the folds of a two-fold cross-validation.
    """
    statistics, patches = (tensor.view(class_count, 2, -1, tensor.shape[1]) for tensor in features)
    statistics = statistics / statistics.var(dim=2).mean((0, 1)).sqrt()
    error_rates = []
    for compute_errors, folds in (
        (_compute_ridge_errors, statistics),
        (_compute_ridge_errors, patches),
        (_compute_neighbour_errors, patches),
    ):
        errors = torch.stack([compute_errors(folds[:, fold], folds[:, 1 - fold]) for fold in (0, 1)]).mean(0)
        error_rates.append((errors + errors.T) / 2)
    return torch.stack(error_rates).amin(0).fill_diagonal_(0)


def _compute_ridge_errors(train: Tensor, test: Tensor) -> Tensor:
    """Return [K, K]: at (a, b), the fraction of `test[a]` that a ridge classifier of classes a and b assigns to b.

    `train` and `test` are features [K, n, D].
    """
    class_count, view_count, _ = train.shape
    mean = train.mean((0, 1))
    train, test = (train - mean).flatten(0, 1), (test - mean).flatten(0, 1)
    first, second = torch.triu_indices(class_count, class_count, 1)
    rows = (torch.stack([first, second], dim=1)[:, :, None] * view_count + torch.arange(view_count)).flatten(1)
    # The dual form, with each pair's kernels centred on that pair's training mean.
    gram, cross = ((features @ train.T)[rows[:, :, None], rows[:, None]] for features in (train, test))
    gram, cross = (kernel - gram.mean(1, keepdim=True) for kernel in (gram, cross))
    gram, cross = (kernel - kernel.mean(2, keepdim=True) for kernel in (gram, cross))
    penalty = RIDGE_PENALTY * gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None] * torch.eye(2 * view_count)
    targets = torch.tensor([1.0, -1.0]).repeat_interleave(view_count)[:, None]
    predictions = cross @ torch.linalg.solve(gram + penalty, targets.expand(len(rows), -1, 1))
    is_error = (predictions * targets <= 0).float()
    errors = torch.zeros(class_count, class_count)
    errors[first, second], errors[second, first] = is_error.view(-1, 2, view_count).mean(2).T
    return errors


def _compute_neighbour_errors(train: Tensor, test: Tensor) -> Tensor:
    """Return [K, K]: at (a, b), the fraction of `test[a]` whose nearest neighbour in `train[[a, b]]` is of class b."""
    class_count, view_count, _ = train.shape
    distances = torch.cdist(test.flatten(0, 1), train.flatten(0, 1))
    min_distances = distances.view(class_count, view_count, class_count, view_count).amin(3)
    return (min_distances <= min_distances.diagonal(dim1=0, dim2=2).T[:, :, None]).float().mean(1)


def _compute_mask_moments(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return moment features [N, 9] of `masks` [N, 1, H, W], and the affine matrices [N, 2, 3] that whiten them."""
    height, width = masks.shape[2:]
    weights = masks.flatten(1) + 1e-4
    area = weights.mean(1, keepdim=True)
    weights = weights / weights.sum(1, keepdim=True)
    points = compute_pixel_centres(height, width, masks.device)[:, :2]
    centroid = weights @ points
    x, y = points[:, 0] - centroid[:, :1], points[:, 1] - centroid[:, 1:]
    xx, xy, yy = ((weights * product).sum(1) for product in (x * x, x * y, y * y))
    covariance = torch.stack([xx, xy, xy, yy], dim=1).view(-1, 2, 2) + torch.eye(2) / (height * width)
    variances, axes = torch.linalg.eigh(covariance)
    skew_weights = weights * (x * x + y * y) / (xx + yy)[:, None] ** 1.5
    orientation = [(xx - yy) / (xx + yy), 2 * xy / (xx + yy), (skew_weights * x).sum(1), (skew_weights * y).sum(1)]
    moments = torch.cat([area.log() / 2, variances.log() / 2, torch.stack(orientation, dim=1), centroid], dim=1)
    covariance_root = axes * variances.sqrt()[:, None] @ axes.mT
    return moments, torch.cat([PATCH_HALF_EXTENT * covariance_root, centroid[:, :, None]], dim=2)


def _compute_texture_statistics(centred: Tensor) -> Tensor:
    """Return texture features [N, 8] of the mean-subtracted images `centred` [N, 3, H, W].

    They are the difference-of-Gaussians extrema at two scales, the peak chroma, and the structure tensor.
    """
    grey = centred.mean(1, keepdim=True)
    fine, medium, coarse = (gaussian_blur(grey, sigma) for sigma in (0.7, 1.5, 3))
    blob_responses = torch.cat([fine - medium, medium - coarse], dim=1)
    peaks = max_pool2d(torch.cat([blob_responses, -blob_responses], dim=1), grey.shape[2:]).flatten(1)
    peak_chroma = gaussian_blur(centred - grey, 1).abs().amax((1, 2, 3))
    dy, dx = (gradient.flatten(1) for gradient in torch.gradient(fine, dim=(2, 3)))
    energy = (dx**2 + dy**2).mean(1) + 1e-3
    structure = [(dx**2 - dy**2).mean(1) / energy, 2 * (dx * dy).mean(1) / energy, energy.log() / 4]
    return torch.cat([(peaks + 0.05).log() / 4, torch.stack([(peak_chroma + 0.1).log() / 4, *structure], dim=1)], dim=1)


def _compute_weighted_mean(images: Tensor, weights: Tensor) -> Tensor:
    return (images * weights).sum((2, 3)) / (weights.sum((2, 3)) + 1e-3)

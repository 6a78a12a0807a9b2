"""Gaussian blur as two matrix products, which is much faster than a convolution on small images."""

import torch
from torch import Tensor


def gaussian_blur(images: Tensor, sigma: float) -> Tensor:
    """Blur `images` [..., H, W] with a Gaussian of `sigma` pixels. The kernel is renormalised at the borders."""
    vertical, horizontal = (_build_blur_matrix(size, sigma, images) for size in images.shape[-2:])
    return vertical @ (images @ horizontal.T)


def _build_blur_matrix(size: int, sigma: float, images: Tensor) -> Tensor:
    """Return the row-stochastic matrix [size, size] of a 1-D blur, with the dtype and device of `images`."""
    position = torch.arange(size, device=images.device, dtype=images.dtype)
    distance = (position[:, None] - position).abs() / sigma
    # The kernel is truncated at 4σ: denormal numbers make a CPU's matrix product much slower.
    return (-0.5 * distance**2).masked_fill(distance > 4, -torch.inf).softmax(dim=1)

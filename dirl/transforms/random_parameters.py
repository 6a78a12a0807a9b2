"""Sample independent random parameters for each of N images, on the images' device."""

import torch
from torch import Tensor


def sample_uniform(images: Tensor, *shape: int) -> Tensor:
    """Return uniform samples [N, *shape] in [0, 1)."""
    return torch.rand(len(images), *shape, device=images.device)


def sample_symmetric(images: Tensor, *shape: int) -> Tensor:
    """Return uniform samples [N, *shape] in [−1, 1)."""
    return sample_uniform(images, *shape) * 2 - 1


def sample_bernoulli(images: Tensor, probability: float, *shape: int) -> Tensor:
    """Return samples [N, *shape] that are 1.0 with `probability`, and 0.0 otherwise."""
    return (sample_uniform(images, *shape) < probability).float()

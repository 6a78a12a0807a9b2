"""Random tensors on a device, without a transfer from or to the host."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

Range = tuple[float, float]


@dataclass(frozen=True)
class RandomValues:
    device: torch.device

    def sample_uniform(self, bounds: Range, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).uniform_(*bounds)

    def sample_log_uniform(self, bounds: Range, *shape: int) -> Tensor:
        return self.sample_uniform((math.log(bounds[0]), math.log(bounds[1])), *shape).exp()

    def sample_normal(self, std: float, *shape: int) -> Tensor:
        return torch.empty(shape, device=self.device).normal_(0, std)

    def sample_mask(self, probability: float, *shape: int) -> Tensor:
        return torch.rand(shape, device=self.device) < probability

    def sample_indices(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, shape, device=self.device)

    def sample_weighted_indices(self, weights: Tensor, *shape: int) -> Tensor:
        """Return indices of `weights` [N], with replacement. Unlike `torch.multinomial`, this never synchronises."""
        totals = weights.cumsum(dim=0)
        values = torch.rand(shape, device=self.device) * totals[-1]
        return torch.searchsorted(totals, values, right=True).clamp(max=len(weights) - 1)

    def sample_directions(self, *shape: int) -> Tensor:
        """Return unit vectors [*shape, 2]."""
        angles = self.sample_uniform((0, 2 * math.pi), *shape)
        return torch.stack([angles.cos(), angles.sin()], dim=-1)

    def sample_fields(self, bounds: Range, count: int, cell_count: int, size: tuple[int, int]) -> Tensor:
        """Return smooth fields [count, 1, *size], interpolated between `cell_count`² uniform values."""
        values = self.sample_uniform(bounds, count, 1, cell_count, cell_count)
        return torch.nn.functional.interpolate(values, size, mode="bilinear", align_corners=True)


def make_rotations(directions: Tensor) -> Tensor:
    """Return the matrices [..., 2, 2] that rotate (1, 0) to the unit vectors `directions` [..., 2]."""
    cos, sin = directions.unbind(-1)
    return torch.stack([cos, -sin, sin, cos], dim=-1).unflatten(-1, (2, 2))


def transform_points(matrices: Tensor, points: Tensor) -> Tensor:
    """Return `matrices` [..., 2, 2] applied to `points` [..., 2]. They broadcast."""
    return points[..., :1] * matrices[..., 0] + points[..., 1:] * matrices[..., 1]

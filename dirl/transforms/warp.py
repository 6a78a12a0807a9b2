"""Flips, rotation, scale, stretch, shear and shift, as one affine resampling."""

import math

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dirl.recipe.augment import AugmentConfig
from dirl.transforms.random_parameters import sample_bernoulli, sample_symmetric

PADDING_MODES = {"reflect": "reflection", "repeat": "border"}
GEOMETRIC_KEYS = ("flip", "flip_vertical", "rotation", "scale", "stretch", "shear", "shift")


def apply_random_affine(images: Tensor, strength: Tensor, config: AugmentConfig) -> Tensor:
    """Warp `images` [N, C, H, W]. `strength` [N] scales every range in `config`, but does not affect the flips."""
    if not any(getattr(config, key) for key in GEOMETRIC_KEYS):
        return images
    height, width = images.shape[2:]
    angle, scale, stretch, shear, shift_x, shift_y = (sample_symmetric(images, 6) * strength[:, None]).unbind(1)
    angle = angle * math.radians(min(config.rotation, 180))
    log_scale, log_stretch = scale * math.log1p(config.scale), stretch * math.log1p(config.stretch)
    scale_x, scale_y = (log_scale + log_stretch).exp(), log_scale.exp()
    if config.flip:
        scale_x = scale_x * (1 - 2 * sample_bernoulli(images, 0.5))
    if config.flip_vertical:
        scale_y = scale_y * (1 - 2 * sample_bernoulli(images, 0.5))
    cos, sin, shear = angle.cos(), angle.sin(), shear * config.shear
    # Grid coordinates span [−1, 1] on both axes, so a rigid rotation needs the aspect ratio.
    aspect_ratio = height / width
    x_row = [scale_x * (cos + shear * sin), scale_x * (shear * cos - sin) * aspect_ratio, shift_x * 2 * config.shift]
    y_row = [scale_y * sin / aspect_ratio, scale_y * cos, shift_y * 2 * config.shift]
    matrices = torch.stack(x_row + y_row, dim=1).view(-1, 2, 3)
    return resample_affine(images, matrices, (height, width), PADDING_MODES[config.edges])


def resample_affine(images: Tensor, matrices: Tensor, size: tuple[int, int], padding_mode: str) -> Tensor:
    """Return [N, C, *size] whose pixel (x, y) samples `images` at `matrices` [N, 2, 3] · (x, y, 1), in [−1, 1]."""
    grid = (compute_pixel_centres(*size, images.device) @ matrices.mT).view(-1, *size, 2)
    if padding_mode == "border":
        # MPS lacks this mode. Clamping the grid to the centres of the outermost pixels is equivalent.
        limits = (1 - 1 / side for side in (images.shape[3], images.shape[2]))
        axes = [axis.clamp(-limit, limit) for axis, limit in zip(grid.unbind(3), limits, strict=True)]
        grid, padding_mode = torch.stack(axes, dim=3), "reflection"
    return grid_sample(images, grid, padding_mode=padding_mode, align_corners=False)


def compute_pixel_centres(height: int, width: int, device: torch.device) -> Tensor:
    """Return the homogeneous coordinates (x, y, 1) of the pixel centres, as [H·W, 3] in [−1, 1]."""
    y, x = ((torch.arange(side, device=device) * 2 + 1) / side - 1 for side in (height, width))
    y, x = torch.meshgrid(y, x, indexing="ij")
    return torch.stack([x, y, torch.ones_like(x)], dim=-1).view(-1, 3)


def build_scale_shift_matrices(scale: Tensor, shift: Tensor) -> Tensor:
    """Return the matrices [N, 2, 3] for `resample_affine` from `scale` [N, 1 or 2] and `shift` [N, 2]."""
    return torch.cat([scale[:, :, None] * torch.eye(2, device=scale.device), shift[:, :, None]], dim=2)

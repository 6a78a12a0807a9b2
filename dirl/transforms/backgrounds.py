"""Backgrounds for transparent renders: procedural textures, or random crops of photos."""

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dirl.transforms.random_parameters import sample_symmetric, sample_uniform
from dirl.transforms.warp import build_scale_shift_matrices, resample_affine

# Grid cells per side in each octave of noise: a gradient, patches and fine clutter.
OCTAVE_GRID_SIZES = (2, 5, 12)


def generate_textures(images: Tensor) -> Tensor:
    """Return a texture [N, 3, H, W] for each of `images`: smooth noise with random colour, amplitude and saturation."""
    max_grid_size = OCTAVE_GRID_SIZES[-1]
    noise = torch.zeros(len(images), 3, max_grid_size, max_grid_size, device=images.device)
    for grid_size in OCTAVE_GRID_SIZES:
        octave = sample_symmetric(images, 3, grid_size, grid_size) * 0.5 * sample_uniform(images, 1, 1, 1)
        noise = noise + interpolate(octave, max_grid_size, mode="bilinear", align_corners=True)
    textures = noise + sample_uniform(images, 3, 1, 1)
    textures = textures.lerp(textures[:, :1], sample_uniform(images, 1, 1, 1))
    return interpolate(textures, images.shape[2:], mode="bilinear").clamp(0, 1)


def sample_photo_crops(images: Tensor, photos: Tensor) -> Tensor:
    """Return a random crop [N, 3, H, W] of one of `photos`, uint8 [P, h, w, 3], for each of `images`."""
    indices = torch.randint(len(photos), (len(images),), device=images.device)
    scale = 0.3 + 0.7 * sample_uniform(images, 1)
    matrices = build_scale_shift_matrices(scale, sample_symmetric(images, 2) * (1 - scale))
    size = images.shape[2], images.shape[3]
    return resample_affine(photos[indices].permute(0, 3, 1, 2) / 255, matrices, size, "reflection")

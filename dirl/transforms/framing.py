"""Crop scenes on the device in the same way as `dirl.data.decoding.sample_decoder` crops real boxes."""

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from dirl.recipe.fields import FitMode
from dirl.transforms.random_parameters import sample_symmetric
from dirl.transforms.warp import compute_pixel_centres

# Simulated annotation error in a box's size and position, as a fraction of its half-extent.
BOX_JITTER = 0.12


def compute_mask_boxes(masks: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centres [N, 2] and half-extents [N, 2] of the bounding boxes of `masks` [N, H, W].

    Coordinates are (x, y) in [−1, 1]. The box of an empty mask is the whole image.
    """
    bounds = []
    for reduced_dim in (1, 2):
        occupied = (masks.amax(reduced_dim) > 0.3).float()
        length = occupied.shape[1]
        bounds.append(torch.stack([occupied.argmax(1), length - occupied.flip(1).argmax(1)]) * 2 / length - 1)
    low, high = torch.stack(bounds, dim=2)
    return (low + high) / 2, (high - low) / 2


def crop_to_box(scenes: Tensor, margin: float, fit: FitMode) -> Tensor:
    """Crop `scenes` [N, 4, H, W] to the jittered box of their fourth channel plus `margin`, and resize by `fit`."""
    centres, half_extents = compute_mask_boxes(scenes[:, 3])
    centres = centres + half_extents * BOX_JITTER / 2 * sample_symmetric(scenes, 2)
    half_extents = half_extents * (1 + 2 * margin + BOX_JITTER * sample_symmetric(scenes, 2))
    window_half_extents = {
        "pad": half_extents.amax(1, keepdim=True),
        "crop": half_extents.amin(1, keepdim=True),
        "stretch": half_extents,
    }[fit]
    height, width = scenes.shape[2:]
    offsets = compute_pixel_centres(height, width, scenes.device)[:, :2] * window_half_extents[:, None]
    # Clamping replicates the box's edge pixels into the padding.
    grid = centres[:, None] + offsets.clamp(-half_extents[:, None], half_extents[:, None])
    return grid_sample(scenes, grid.view(-1, height, width, 2), padding_mode="reflection", align_corners=False)

"""Variations of a rendered object that need no new render: its in-plane rotation and its colour.

A layer is [N, 4, H, W] with premultiplied alpha.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from dirl.transforms.random_parameters import sample_bernoulli, sample_symmetric, sample_uniform
from dirl.transforms.warp import compute_pixel_centres, resample_affine

# An object whose box spans this fraction of the image was rendered to fill it, and so still fills it after rotation.
MIN_FILL_FRACTION = 0.9
ALBEDO_RANGE = (0.05, 0.85)
GREY_PROBABILITY = 0.3


def rotate_objects(layer: Tensor, max_degrees: Tensor) -> Tensor:
    """Rotate each object of `layer` by up to `max_degrees` [N] in the image plane."""
    height, width = layer.shape[2:]
    angles = sample_symmetric(layer) * max_degrees.clamp(max=180) * (math.pi / 180)
    cos, sin, aspect_ratio = angles.cos(), angles.sin(), height / width
    rotations = torch.stack([cos, -sin * aspect_ratio, sin / aspect_ratio, cos], dim=1).view(-1, 2, 2)
    inverses = torch.stack([cos, sin * aspect_ratio, -sin / aspect_ratio, cos], dim=1).view(-1, 2, 2)

    mask = max_pool2d(layer[:, 3:], 2) > 0.5
    points = compute_pixel_centres(mask.shape[2], mask.shape[3], layer.device)[:, :2]
    _, half_extents = _compute_point_boxes(points.expand(len(layer), -1, -1), mask.flatten(1))
    centres, rotated_half_extents = _compute_point_boxes(points @ inverses.mT, mask.flatten(1))
    fills_image = (half_extents >= MIN_FILL_FRACTION) & (max_degrees[:, None] > 0)
    scales = (rotated_half_extents / half_extents).where(fills_image, 1)
    shifts = rotations @ (centres * fills_image)[:, :, None]
    matrices = torch.cat([rotations * scales[:, :, None], shifts], dim=2)
    return resample_affine(layer, matrices, (height, width), "zeros")


def rotate_by_right_angles(images: Tensor) -> Tensor:
    """Rotate each of `images` [N, C, H, W] by a random multiple of 90°, or of 180° unless they are square.

    Unlike any other angle, these leave no corner to fill.
    """
    images = images.lerp(images.flip(2, 3), sample_bernoulli(images, 0.5, 1, 1, 1))
    if images.shape[2] != images.shape[3]:
        return images
    return images.lerp(images.rot90(1, (2, 3)), sample_bernoulli(images, 0.5, 1, 1, 1))


def recolour_objects(foreground: Tensor, alpha: Tensor) -> Tensor:
    """Return `foreground` [N, 3, H, W], which is premultiplied by `alpha` [N, 1, H, W], in a new random colour.

    The shading is preserved: it is the brightness relative to the object's mean.
    """
    brightness = foreground.mean(dim=1, keepdim=True)
    mean_brightness = brightness.sum((2, 3), keepdim=True) / alpha.sum((2, 3), keepdim=True).clamp(min=1)
    colours = sample_uniform(foreground, 3, 1, 1)
    colours = colours.lerp(colours[:, :1], sample_bernoulli(foreground, GREY_PROBABILITY, 1, 1, 1))
    albedos = ALBEDO_RANGE[0] + (ALBEDO_RANGE[1] - ALBEDO_RANGE[0]) * colours
    return (brightness / mean_brightness.clamp(min=0.02) * albedos).minimum(alpha)


def _compute_point_boxes(points: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return the centre [N, 2] and the larger half-extent [N, 1] of the `points` [N, P, 2] under `mask` [N, P]."""
    high, negative_low = (side.masked_fill(~mask[:, :, None], -2).amax(dim=1) for side in (points, -points))
    return (high - negative_low) / 2, ((high + negative_low) / 2).amax(dim=1, keepdim=True).clamp(min=0.05)

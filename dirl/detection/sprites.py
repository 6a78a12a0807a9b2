"""Paste transparent renders onto images, with occlusion and shadows, and return their boxes.

A sprite is [N, 4, S, S] with premultiplied alpha.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d, grid_sample, interpolate

from dirl.data.classes import UNKNOWN
from dirl.detection.annotations import EMPTY, Annotations
from dirl.detection.boxes import compute_centres, compute_sizes, make_boxes, make_cell_centres
from dirl.detection.data import DetectionData
from dirl.detection.random_values import RandomValues, Range, make_rotations, transform_points
from dirl.recipe.fields import BACKGROUND_GREY
from dirl.recipe.render import RenderConfig
from dirl.transforms.object_variation import recolour_objects
from dirl.transforms.views import to_float_images

BLOB_COUNT = 32


@dataclass(frozen=True)
class SpriteSettings:
    upright_roll_degrees: float = 30  # for renders that have an up axis; others take any angle
    aspect_range: Range = (0.93, 1.07)
    gain_range: Range = (0.55, 1.45)
    saturation_range: Range = (0.6, 1.35)
    tint: float = 0.12
    grey_probability: float = 0.08
    # Reflections on metal and gloss: a random periodic function of the shading, which follows the surface.
    reflection_probability: float = 0.3
    reflection_amplitude: float = 0.5
    # A distractor takes the colour of a part, or the texture of the background, with these probabilities.
    part_colour_probability: float = 0.4
    texture_probability: float = 0.25
    blob_weight: float = 0.25  # relative to all the distractors, and to all the user's negatives
    blur_range: Range = (0.3, 1.0)  # the optics' sigma, in pixels of a frame
    max_shadow: float = 0.6


class Placements(NamedTuple):
    """L objects for each of B images, from the back to the front. Lengths are in pixels of the images."""

    centres: Tensor  # [B, L, 2], of the boxes
    sides: Tensor  # [B, L]: the boxes' longer sides
    is_part: Tensor  # [B, L]: whether the object has a class, or is a distractor
    is_present: Tensor  # [B, L]


class SpriteCompositor:
    def __init__(
        self, data: DetectionData, render: RenderConfig, settings: SpriteSettings, device: torch.device
    ) -> None:
        self.settings, self.random, self.class_count = settings, RandomValues(device), len(data.classes)
        self.max_roll = math.radians(settings.upright_roll_degrees if render.up or render.resting else 180)
        samples = data.renders.concatenate(data.negatives)
        images = torch.from_numpy(samples.images.read(channels=4))
        is_visible = (images[..., 3] < 128).flatten(1).any(dim=1).numpy()
        self.images = torch.cat([images[is_visible], _generate_blobs(samples.images.size)]).to(device)
        # Each class is equally likely, and so are the groups of negatives: the user's, the distractors and the blobs.
        blob_group = UNKNOWN - 1
        groups = np.concatenate([samples.labels[is_visible], np.full(BLOB_COUNT, blob_group)])
        _, group_indices, group_sizes = np.unique(groups, return_inverse=True, return_counts=True)
        weights = np.where(groups == blob_group, settings.blob_weight, 1) / group_sizes[group_indices]
        uncoloured = [index for index, name in enumerate(data.classes) if name in data.uncoloured_classes]
        self.has_parts = bool((groups >= 0).any())
        self.labels, self.is_procedural, self.is_uncoloured = (
            torch.from_numpy(array).to(device)
            for array in (
                np.where(groups >= 0, groups, self.class_count),
                (groups < 0) & (groups != UNKNOWN),
                np.isin(groups, uncoloured),
            )
        )
        self.part_weights, self.negative_weights = (
            torch.from_numpy(weights * mask).float().to(device) for mask in (groups >= 0, groups < 0)
        )

    def paste_sprites(self, images: Tensor, placements: Placements, zooms: Tensor) -> tuple[Tensor, Annotations]:
        """Return `images` [B, 3, H, W] with random sprites at `placements`, and their whole, unclipped boxes.

        `zooms` [B] are the images' pixels per pixel of a frame.
        """
        random, (image_count, layer_count), size = self.random, placements.sides.shape, images.shape[2:]
        count, sides = image_count * layer_count, placements.sides.flatten()
        rows = random.sample_weighted_indices(self.negative_weights, count)
        if self.has_parts:
            rows = random.sample_weighted_indices(self.part_weights, count).where(placements.is_part.flatten(), rows)
        sprites = self._vary_appearance(rows, images)

        # `matrices` map a sprite's pixels, from its centre, to the image's.
        angles = random.sample_uniform((-self.max_roll, self.max_roll), count)
        aspects = random.sample_log_uniform(self.settings.aspect_range, count, 1, 2)
        matrices = make_rotations(torch.stack([angles.cos(), angles.sin()], dim=1)) * aspects
        extents = _compute_transformed_boxes(sprites[:, 3] > 0.5, matrices)
        scales = sides / compute_sizes(extents).amax(dim=1).clamp(min=1)
        boxes = make_boxes(placements.centres.flatten(0, 1), compute_sizes(extents) * scales[:, None])
        origins = placements.centres.flatten(0, 1) - compute_centres(extents) * scales[:, None]
        areas = sprites[:, 3].sum((1, 2)) * scales.square() * aspects.prod(dim=2)[:, 0]

        sigmas = (random.sample_uniform(self.settings.blur_range, image_count, 1) * zooms[:, None]).clamp(min=0.4)
        sprites = _blur_sprites(sprites, (sigmas / scales.view(image_count, layer_count)).flatten())
        sprites = sprites * placements.is_present.view(count, 1, 1, 1)
        # The inverse of a rotation times a diagonal matrix, which maps to `grid_sample`'s coordinates.
        half_size = _make_pixel_offsets(sprites.shape[2], sprites.shape[3], sprites.device)[-1, -1] + 0.5
        inverses = (matrices / aspects.square()).mT / (scales[:, None, None] * half_size[:, None])
        points = _make_pixel_offsets(size[0], size[1], images.device)
        points = points - points[0, 0] + 0.5

        foreground, transmittance, visible_areas = torch.zeros_like(images), torch.ones_like(images[:, :1]), []
        for layer in reversed(range(layer_count)):
            matrix, origin = inverses[layer::layer_count, None, None], origins[layer::layer_count, None, None]
            grid = transform_points(matrix, points - origin)
            visible = grid_sample(sprites[layer::layer_count], grid, align_corners=False) * transmittance
            foreground += visible[:, :3]
            transmittance = transmittance - visible[:, 3:]
            visible_areas.append(visible[:, 3].sum((1, 2)))
        images = foreground + images * transmittance * self._cast_shadows(1 - transmittance, placements.sides)
        labels = self.labels[rows].view(image_count, layer_count).where(placements.is_present, EMPTY)
        visible_fractions = torch.stack(visible_areas[::-1], dim=1) / areas.view_as(labels).clamp(min=1)
        annotations = Annotations(boxes.view(image_count, layer_count, 4), labels).apply_visibility(visible_fractions)
        # A distractor stays a negative, however little of it is visible.
        return images, annotations._replace(labels=labels.where(labels == self.class_count, annotations.labels))

    def _load_sprites(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Return the premultiplied colours [N, 3, S, S] and the alphas [N, 1, S, S] of `rows`."""
        colours, transparency = to_float_images(self.images[rows]).split([3, 1], dim=1)
        return (colours - BACKGROUND_GREY / 255 * transparency).clamp(min=0), 1 - transparency

    def _vary_appearance(self, rows: Tensor, backgrounds: Tensor) -> Tensor:
        random, settings, count = self.random, self.settings, len(rows)
        colours, alphas = self._load_sprites(rows)
        size, scalars = (colours.shape[2], colours.shape[3]), (count, 1, 1, 1)
        is_procedural = self.is_procedural[rows].view(scalars)
        colours = recolour_objects(colours, alphas).where(
            self.is_uncoloured[rows].view(scalars) | is_procedural, colours
        )
        mean_colours = colours.sum((2, 3), keepdim=True) / alphas.sum((2, 3), keepdim=True).clamp(min=1)
        shading = colours.mean(dim=1, keepdim=True) / mean_colours.mean(dim=1, keepdim=True).clamp(min=0.02)

        # The batch's other sprites, of which most are parts, supply the colours.
        has_part_colour = is_procedural & random.sample_mask(settings.part_colour_probability, *scalars)
        colours = (shading * mean_colours[random.sample_indices(count, count)]).where(has_part_colour, colours)
        textures = interpolate(backgrounds, size).flip(2)[random.sample_indices(len(backgrounds), count)]
        has_texture = is_procedural & random.sample_mask(settings.texture_probability, *scalars)
        colours = (textures * shading).where(has_texture, colours)

        phases = _blur_sprites(shading, torch.ones(count, device=rows.device)) * random.sample_uniform((3, 9), *scalars)
        reflections = (phases + random.sample_fields((0, 2 * math.pi), count, 4, size)).sin()
        amplitudes = random.sample_uniform((0, settings.reflection_amplitude), *scalars)
        reflections = reflections * amplitudes * random.sample_mask(settings.reflection_probability, *scalars)
        saturations = random.sample_uniform(settings.saturation_range, *scalars)
        saturations = saturations * ~random.sample_mask(settings.grey_probability, *scalars)
        gains = random.sample_log_uniform(settings.gain_range, *scalars) * random.sample_fields(
            (0.75, 1.25), count, 3, size
        )
        tints = random.sample_uniform((1 - settings.tint, 1 + settings.tint), count, 3, 1, 1)
        colours = colours.mean(dim=1, keepdim=True).lerp(colours, saturations) * (gains * (1 + reflections)) * tints
        colours = colours + 0.3 * reflections.clamp(min=0) * alphas
        return torch.cat([colours.clamp(min=0).minimum(alphas), alphas], dim=1)

    def _cast_shadows(self, coverage: Tensor, sides: Tensor) -> Tensor:
        """Return the factor [B, 1, H, W] by which a blurred, shifted copy of `coverage` darkens the background."""
        count, size = len(coverage), (coverage.shape[2], coverage.shape[3])
        shifts = self.random.sample_normal(0.12, count, 1, 1, 2) * (sides.amin(dim=1) / max(size)).view(count, 1, 1, 1)
        grid = 2 * (make_cell_centres(size, coverage.device) + shifts) - 1
        shadows = grid_sample(avg_pool2d(coverage, 8, ceil_mode=True), grid, align_corners=False)
        return 1 - shadows * self.random.sample_uniform((0, self.settings.max_shadow), count, 1, 1, 1)


def _make_pixel_offsets(height: int, width: int, device: torch.device) -> Tensor:
    """Return each pixel's offset (x, y) [height, width, 2] from the image's centre."""
    y, x = (torch.arange(count, device=device) + 0.5 - count / 2 for count in (height, width))
    return torch.stack([x.expand(height, width), y[:, None].expand(height, width)], dim=-1)


def _compute_transformed_boxes(masks: Tensor, matrices: Tensor) -> Tensor:
    """Return the boxes [N, 4] of `masks` [N, H, W] after `matrices` [N, 2, 2] about their centres.

    The two ends of each row include every vertex of the convex hull.
    """
    offsets = _make_pixel_offsets(masks.shape[1], masks.shape[2], masks.device)
    x, y, limit = offsets[..., 0], offsets[:, 0, 1].expand(len(masks), -1), 10.0 * max(masks.shape[1:])
    ends = x.where(masks, limit).amin(dim=2), x.where(masks, -limit).amax(dim=2)
    points = transform_points(matrices[:, None], torch.cat([torch.stack([end, y], dim=2) for end in ends], dim=1))
    has_pixels = masks.any(dim=2).repeat(1, 2)[..., None]
    low, high = points.where(has_pixels, limit).amin(dim=1), points.where(has_pixels, -limit).amax(dim=1)
    return torch.cat([low - 0.5, high + 0.5], dim=1)


def _blur_sprites(sprites: Tensor, sigmas: Tensor) -> Tensor:
    """Blur each of `sprites` [N, C, H, W] with its own Gaussian of `sigmas` [N] pixels."""
    matrices = []
    for size in sprites.shape[2:]:
        positions = torch.arange(size, device=sprites.device)
        distances = ((positions[:, None] - positions) / sigmas[:, None, None, None]).abs()
        # The kernel is truncated, because denormal numbers make a CPU's matrix product much slower.
        matrices.append((-0.5 * distances.square()).masked_fill(distances > 4, -torch.inf).softmax(dim=3))
    return matrices[0] @ sprites @ matrices[1].mT


def _generate_blobs(size: tuple[int, int]) -> Tensor:
    """Return shaded random shapes, uint8 [BLOB_COUNT, *size, 4], in the format of `resize_image`."""
    generator = torch.Generator().manual_seed(0)
    outlines, shading = interpolate(torch.randn(BLOB_COUNT, 2, 5, 5, generator=generator), size, mode="bicubic").unbind(
        1
    )
    squared_radii = (2 * make_cell_centres(size, outlines.device) - 1).square().sum(dim=2)
    alphas = (30 * (0.5 + 0.45 * outlines.tanh() - squared_radii)).clamp(0, 1)
    greys = BACKGROUND_GREY + 30 * shading.clamp(-3, 3) * alphas
    return torch.stack([greys, greys, greys, 255 * (1 - alphas)], dim=3).round().byte()

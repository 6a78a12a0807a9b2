"""Backgrounds cut from the user's own frames, without the regions that may show a part.

A real part in a background would be taught as background. Masks [N, 2, h, w] prevent that: the first channel is never
shown, and the second only with its colours changed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import grid_sample, interpolate, max_pool2d

from dirl.detection.annotations import IGNORED, Annotations
from dirl.detection.boxes import compute_centres, compute_sizes, make_cell_centres, scale_boxes
from dirl.detection.random_values import RandomValues, Range, make_rotations, transform_points
from dirl.transforms.backgrounds import generate_textures
from dirl.transforms.views import to_float_images

# One layer of a batch of backgrounds is cut from at most this many frames.
MAX_FRAMES_PER_LAYER = 6
# A box that is scaled by this factor lies mostly on its part.
INNER_BOX_FACTOR = 0.4


@dataclass(frozen=True)
class BackgroundSettings:
    layer_count: int = 3
    zoom_range: Range = (0.7, 1.5)
    recolour_probability: float = 0.4
    # The fraction of the frames' patches that is masked for resembling the parts most.
    masked_fraction: float = 0.13
    # The simulated scenes that define that resemblance, and the range of the objects' sizes in them.
    reference_scene_count: int = 8
    reference_object_size: Range = (0.08, 0.3)
    # Below this difference between its channels, a region is grey, so other colours would not disguise it.
    min_chroma: float = 0.12


@dataclass(frozen=True)
class Backgrounds:
    frames: Tensor  # uint8 [N, H, W, 3]
    masks: Tensor  # [N, 2, h, w], between 0 and 1
    settings: BackgroundSettings

    def sample_backgrounds(self, size: tuple[int, int], zooms: Tensor) -> Tensor:
        """Return a background [B, 3, *size] for each of `zooms` [B], its pixels per pixel of a frame.

        Rotated windows of several frames cover a procedural texture, each where it is not masked.
        """
        random, settings, count = RandomValues(zooms.device), self.settings, len(zooms)
        images = generate_textures(zooms.view(count, 1, 1, 1).expand(count, 3, *size))
        offsets = make_cell_centres(size, zooms.device) - 0.5
        pixel_offsets = scale_boxes(offsets.repeat(1, 1, 2), size[1], size[0])[..., :2]
        for layer in range(settings.layer_count if len(self.frames) else 0):
            scales = 1 / (zooms * random.sample_log_uniform(settings.zoom_range, count))
            matrices = make_rotations(random.sample_directions(count) * scales[:, None])
            matrices = 2 * torch.stack(
                [matrices[:, 0] / self.frames.shape[2], matrices[:, 1] / self.frames.shape[1]], 1
            )
            grid = transform_points(matrices[:, None, None], pixel_offsets) + random.sample_uniform(
                (-1, 1), count, 1, 1, 2
            )
            colours, masks = self._sample_windows(grid, random)
            is_recoloured = random.sample_mask(settings.recolour_probability, count, 1, 1, 1)
            recoloured = colours.roll(1, dims=1).where(random.sample_mask(0.5, count, 1, 1, 1), colours.roll(2, dims=1))
            opacity = 1 - masks[:, :1].where(is_recoloured, masks[:, 1:])
            if layer == settings.layer_count - 1:  # The top layer ends at a straight edge.
                distances = (offsets * random.sample_directions(count, 1, 1)).sum(dim=3)[:, None]
                opacity = opacity * (distances < random.sample_uniform((-0.3, 0.9), count, 1, 1, 1))
            images = images.lerp(recoloured.where(is_recoloured, colours), opacity)
        return images

    def _sample_windows(self, grid: Tensor, random: RandomValues) -> tuple[Tensor, Tensor]:
        """Return the colours and the masks at `grid` [B, h, w, 2] in random frames, mirrored at their edges."""
        count, frame_count = len(grid), min(len(grid), MAX_FRAMES_PER_LAYER)
        rows = random.sample_indices(len(self.frames), frame_count)
        stacked_grid = torch.cat([grid, grid[: -count % frame_count]]).view(frame_count, -1, *grid.shape[2:])
        colours, masks = (
            grid_sample(maps, stacked_grid, padding_mode="reflection", align_corners=False)
            .unflatten(2, (-1, grid.shape[1]))
            .transpose(1, 2)
            .flatten(0, 1)[:count]
            for maps in (self.frames[rows].float().permute(0, 3, 1, 2), self.masks[rows])
        )
        return colours / 255, masks


def fit_part_probe(features: Tensor, annotations: Annotations, class_count: int) -> Tensor:
    """Return the ridge weights [C] that separate the patches at the centres of parts from those outside all parts.

    `features` [N, C, h, w] are of simulated scenes, whose boxes in `annotations` are between 0 and 1.
    """
    size = features.shape[2], features.shape[3]
    is_inner = _rasterise_boxes(annotations.boxes, annotations.is_part(class_count), size, INNER_BOX_FACTOR, 0)
    is_possible_part = (annotations.labels >= IGNORED) & (annotations.labels < class_count)
    is_used = is_inner | ~_rasterise_boxes(annotations.boxes, is_possible_part, size, 1.1, 0)
    inputs, targets = features.permute(0, 2, 3, 1)[is_used].cpu(), is_inner[is_used].float().cpu()
    inputs = inputs - inputs.mean(dim=0)
    covariance = inputs.T @ inputs
    penalty = (covariance.diagonal().mean() + 1e-6) * torch.eye(len(covariance))
    return torch.linalg.solve(covariance + penalty, inputs.T @ targets).to(features.device)


def mask_similar_patches(scores: Tensor, settings: BackgroundSettings) -> Tensor:
    """Return the mask [N, 1, h, w] of the patches with the highest `scores` [N, h, w], and of their neighbours."""
    values = scores.flatten().sort().values
    threshold = values[min(len(values) - 1, round((1 - settings.masked_fraction) * len(values)))]
    return max_pool2d((scores > threshold).float()[:, None], 3, stride=1, padding=1)


def build_masks(
    frames: Tensor, similar: Tensor, annotations: Annotations, has_detections: bool, settings: BackgroundSettings
) -> Tensor:
    """Return the masks [N, 2, h, w] of `frames`, from their `similar` patches [N, 1, h, w] and their possible parts.

    Once `annotations` have a detector's boxes, the coloured patches that only resemble parts are shown recoloured.
    They are the hardest negatives, and a missed part among them no longer has its own colour.
    """
    size = similar.shape[2], similar.shape[3]
    boxes = scale_boxes(annotations.boxes, 1 / frames.shape[2], 1 / frames.shape[1])
    boxed = _rasterise_boxes(boxes, annotations.labels >= IGNORED, size, 1, 2).float()[:, None]
    thumbnails = torch.cat([interpolate(to_float_images(chunk), size, mode="area") for chunk in frames.split(16)])
    is_grey = (thumbnails.amax(dim=1, keepdim=True) - thumbnails.amin(dim=1, keepdim=True)) < settings.min_chroma
    return torch.cat([boxed.maximum(similar * is_grey if has_detections else similar), boxed.maximum(similar)], dim=1)


def _rasterise_boxes(boxes: Tensor, is_drawn: Tensor, size: tuple[int, int], factor: float, margin: float) -> Tensor:
    """Return the mask [N, *size] of the cells in those `boxes` [N, M, 4], between 0 and 1, where `is_drawn` [N, M].

    Each box is scaled by `factor` to at least one cell, and then widened by `margin` cells.
    """
    sizes = (factor * compute_sizes(boxes)).clamp(min=1 / min(size)) + margin / min(size)
    offsets = make_cell_centres(size, boxes.device) - compute_centres(boxes)[:, :, None, None]
    return ((2 * offsets.abs() < sizes[:, :, None, None]).all(dim=4) & is_drawn[..., None, None]).any(dim=1)

"""The training images of both stages: whole scenes and crops, composited or cut from annotated frames."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from dirl.detection.annotations import EMPTY, IGNORED, Annotations
from dirl.detection.backgrounds import Backgrounds, BackgroundSettings
from dirl.detection.box_classifier import CONTEXT_FACTOR
from dirl.detection.boxes import (
    compute_centres,
    compute_iou,
    compute_sizes,
    crop_windows,
    make_boxes,
    make_squares,
    normalise_boxes,
    scale_boxes,
    select_rows,
)
from dirl.detection.random_values import RandomValues, Range
from dirl.detection.sprites import Placements, SpriteCompositor, SpriteSettings
from dirl.ops.masks import make_class_mask
from dirl.recipe.schema import Recipe
from dirl.transforms.views import to_float_images

# The fraction of the crops from annotated frames that are of negative boxes, if there are any.
NEGATIVE_CROP_FRACTION = 0.3
# The longer of two noisy sides overestimates the true one, by 0.56 standard deviations for a square and by 0 for a
# thin box. Without this mean correction, the box output would learn to enlarge every proposal.
LONGER_SIDE_BIAS = 0.3


@dataclass(frozen=True)
class SceneSettings:
    sprites: SpriteSettings = field(default_factory=SpriteSettings)
    backgrounds: BackgroundSettings = field(default_factory=BackgroundSettings)
    default_object_size: Range = (0.04, 0.6)  # until the frames show a narrower range
    distractor_probability: float = 0.3
    max_coverage: float = 1.0  # the total area of a scene's squared boxes, as a fraction of the scene's
    adjacent_probability: float = 0.5  # that every second object of a scene overlaps the one before it
    frame_zoom_range: Range = (0.8, 1.3)
    frame_object_count: int = 3  # the sprites that are pasted onto an annotated frame
    # A crop's neighbours: one behind its object and two in front, each present with this probability.
    neighbour_probability: float = 0.35
    neighbour_distance_range: Range = (0.35, 1.0)  # as a multiple of the mean of the two sides
    empty_crop_probability: float = 0.12
    crop_distractor_probability: float = 0.15
    # A proposal's error: the standard deviations of its centre, in sides, and of its logarithmic side.
    shift_std: float = 0.08
    scale_std: float = 0.14
    aspect_std: float = 0.14  # of each logarithmic side, in addition
    # Some crops have this multiple of those errors, so that a piece of a part is learnt as background.
    misframed_probability: float = 0.12
    misframed_factor: float = 5.0
    # A crop has a part's class above the first IoU of their squared boxes, and is background below the second.
    positive_iou: float = 0.45
    negative_iou: float = 0.3
    gamma_range: Range = (0.7, 1.35)
    exposure_range: Range = (0.7, 1.3)
    white_balance: float = 0.08
    max_noise: float = 0.025


class Crops(NamedTuple):
    images: Tensor  # [M, 3, h, w]
    labels: Tensor  # [M]: a class, K for the background, or `IGNORED`
    boxes: Tensor  # [M, 4]: the part's box, in coordinates in which the crop spans from 0 to 1
    proposals: Tensor  # [M, 4]: the box that the crop is taken around, in the same coordinates


@dataclass(frozen=True)
class AnnotatedFrames:
    pixels: Tensor  # uint8 [N, H, W, 3]
    annotations: Annotations
    weights: Tensor  # [N, M]: how often each box is cropped
    is_complete: bool  # whether everything outside the boxes is background

    @classmethod
    def from_annotations(
        cls, pixels: Tensor, annotations: Annotations, class_count: int, balance: float, is_complete: bool = True
    ) -> AnnotatedFrames | None:
        """Weight each class by its box count to the power of 1 − `balance`. Return None if no box can be cropped."""
        labels = annotations.labels
        if not (labels >= 0).any():
            return None
        counts = make_class_mask(labels.flatten(), class_count + 1).sum(dim=0).clamp(min=1).float()
        part_weights = annotations.is_part(class_count) * counts[labels.clamp(min=0)] ** -min(1, balance)
        weights = (1 - NEGATIVE_CROP_FRACTION) * part_weights / part_weights.sum().clamp(min=1e-6)
        weights = weights + NEGATIVE_CROP_FRACTION * (labels == class_count) / counts[class_count]
        return cls(pixels, annotations, weights, is_complete)


class SceneSampler:
    """Samples on the device, with fixed shapes. Sizes of objects are fractions of the frame's longer side."""

    def __init__(
        self,
        recipe: Recipe,
        sprites: SpriteCompositor,
        backgrounds: Backgrounds,
        object_size: Range,
        settings: SceneSettings,
    ) -> None:
        assert recipe.detection.frame_size
        self.sprites, self.backgrounds, self.object_size, self.settings = sprites, backgrounds, object_size, settings
        self.random: RandomValues = sprites.random
        self.frame_size, self.crop_size = recipe.detection.frame_size, recipe.data.image_size
        self.object_count = recipe.detection.objects

    def composite_scenes(self, count: int, size: tuple[int, int]) -> tuple[Tensor, Annotations]:
        """Return `count` scenes of `size`, each of which shows as much as a frame, and their boxes."""
        zooms = torch.full((count,), max(size) / max(self.frame_size), device=self.random.device)
        images = self.backgrounds.sample_backgrounds(size, zooms)
        images, annotations = self.sprites.paste_sprites(
            images, self._sample_scene_placements(count, self.object_count, size), zooms
        )
        return self._simulate_camera(images), annotations.clip_to_image(size)

    def augment_frames(self, frames: AnnotatedFrames, count: int, size: tuple[int, int]) -> tuple[Tensor, Annotations]:
        """Return `count` zoomed and shifted `frames` of `size`, with a few sprites on them, and their boxes."""
        random, settings, (height, width) = self.random, self.settings, self.frame_size
        rows = random.sample_indices(len(frames.pixels), count)
        sides = 1 / random.sample_log_uniform(settings.frame_zoom_range, count, 1, 1)
        centres = 0.5 + (1 - sides) * random.sample_uniform((-0.5, 0.5), count, 1, 2)
        windows = scale_boxes(make_boxes(centres, sides), width, height)
        images, annotations = _cut_windows(frames, rows, windows, size)
        zooms = max(size) / max(self.frame_size) / sides.flatten()
        images, pasted = self.sprites.paste_sprites(
            images, self._sample_scene_placements(count, settings.frame_object_count, size), zooms
        )
        return self._simulate_camera(images), annotations.add_boxes(pasted).clip_to_image(size)

    def composite_crops(self, count: int) -> Crops:
        """Return crops as the second stage sees them: around a part, a distractor or nothing, often occluded."""
        random, settings, side = self.random, self.settings, max(self.crop_size)
        shifts, scales = self._sample_framing_errors(count, is_misframing_allowed=True)
        sides = side / CONTEXT_FACTOR * scales
        centres = self._get_crop_centre() + side / CONTEXT_FACTOR * shifts * scales.clamp(min=1)
        zooms = sides[:, 0] / (random.sample_log_uniform(self.object_size, count) * max(self.frame_size))
        central = Placements(
            centres[:, None],
            sides,
            ~random.sample_mask(settings.crop_distractor_probability, count, 1),
            ~random.sample_mask(settings.empty_crop_probability, count, 1),
        )
        neighbours = self._sample_neighbour_placements(centres, sides, 3)
        placements = Placements(
            *(torch.cat([a[:, :1], b, a[:, 1:]], 1) for a, b in zip(neighbours, central, strict=True))
        )
        images = self.backgrounds.sample_backgrounds(self.crop_size, zooms)
        return self._label_crops(*self.sprites.paste_sprites(images, placements, zooms))

    def crop_frames(self, frames: AnnotatedFrames, count: int) -> Crops:
        """Return crops around boxes of `frames`, with a proposal's errors, and sometimes an occluding sprite."""
        slots = self.random.sample_weighted_indices(frames.weights.flatten(), count)
        rows, boxes = slots // frames.weights.shape[1], frames.annotations.boxes.flatten(0, 1)[slots]
        shifts, scales = self._sample_framing_errors(count, frames.is_complete)
        box_sides = compute_sizes(boxes).amax(dim=1, keepdim=True).clamp(min=1)
        centres = compute_centres(boxes) - box_sides * shifts / scales.clamp(max=1)
        windows = make_boxes(centres, CONTEXT_FACTOR * box_sides / scales)
        images, annotations = _cut_windows(frames, rows, windows[:, None], self.crop_size)
        sides = torch.full_like(scales, max(self.crop_size) / CONTEXT_FACTOR)
        neighbours = self._sample_neighbour_placements(self._get_crop_centre().expand(count, 2), sides, 1)
        images, pasted = self.sprites.paste_sprites(images, neighbours, (sides * scales / box_sides)[:, 0])
        return self._label_crops(images, annotations.add_boxes(pasted))

    def _get_crop_centre(self) -> Tensor:
        return scale_boxes(torch.full((4,), 0.5, device=self.random.device), *self.crop_size[::-1])[:2]

    def _sample_framing_errors(self, count: int, is_misframing_allowed: bool) -> tuple[Tensor, Tensor]:
        """Return an object's offset [count, 2] from a proposal's centre, and its side [count, 1], in proposal sides."""
        random, settings = self.random, self.settings
        is_misframed = random.sample_mask(settings.misframed_probability * is_misframing_allowed, count, 1)
        factors = 1 + (settings.misframed_factor - 1) * is_misframed
        log_scales = (random.sample_normal(settings.scale_std, count, 1) * factors).clamp(-1.2, 1.2)
        log_scales = log_scales - LONGER_SIDE_BIAS * settings.aspect_std
        return random.sample_normal(settings.shift_std, count, 2) * factors, log_scales.exp()

    def _sample_neighbour_placements(self, centres: Tensor, sides: Tensor, layer_count: int) -> Placements:
        """Place objects around others that have `centres` [B, 2] and `sides` [B, 1]."""
        random, settings, shape = self.random, self.settings, (len(centres), layer_count)
        neighbour_sides = sides * random.sample_log_uniform((0.5, 1.8), *shape)
        distances = (sides + neighbour_sides) / 2 * random.sample_uniform(settings.neighbour_distance_range, *shape)
        return Placements(
            centres[:, None] + distances[..., None] * random.sample_directions(*shape),
            neighbour_sides,
            random.sample_mask(0.5, *shape),
            random.sample_mask(settings.neighbour_probability, *shape),
        )

    def _sample_scene_placements(self, count: int, layer_count: int, size: tuple[int, int]) -> Placements:
        random, settings, shape = self.random, self.settings, (count, layer_count)
        sides = random.sample_log_uniform(self.object_size, *shape) * max(size)
        centres = scale_boxes(random.sample_uniform((0.05, 0.95), *shape, 4), size[1], size[0])[..., :2]
        distances = (
            (sides + sides.roll(1, dims=1)) / 2 * random.sample_uniform(settings.neighbour_distance_range, *shape)
        )
        adjacent_centres = centres.roll(1, dims=1) + distances[..., None] * random.sample_directions(*shape)
        is_odd = torch.arange(layer_count, device=random.device) % 2 == 1
        is_adjacent = is_odd & random.sample_mask(settings.adjacent_probability, *shape)
        areas = sides.square()
        return Placements(
            adjacent_centres.where(is_adjacent[..., None], centres),
            sides,
            ~random.sample_mask(settings.distractor_probability, *shape),
            areas.cumsum(dim=1) - areas < settings.max_coverage * size[0] * size[1],
        )

    def _label_crops(self, images: Tensor, annotations: Annotations) -> Crops:
        """Give each crop the part whose squared box agrees best with the proposal, the crop's central square."""
        class_count, (height, width) = self.sprites.class_count, self.crop_size
        centre = self._get_crop_centre()
        proposal = make_boxes(centre, torch.full_like(centre, max(height, width) / CONTEXT_FACTOR))
        is_candidate = (annotations.labels != EMPTY) & (annotations.labels != class_count)
        ious, columns = (compute_iou(make_squares(annotations.boxes), proposal) * is_candidate).max(dim=1, keepdim=True)
        labels = annotations.labels.gather(1, columns).where(ious >= self.settings.positive_iou, IGNORED)
        labels = labels.where(ious >= self.settings.negative_iou, class_count)
        boxes = scale_boxes(select_rows(annotations.boxes, columns), 1 / width, 1 / height)
        sizes = compute_sizes(boxes[:, 0]).clamp(min=0.02)
        sizes = sizes * self.random.sample_normal(self.settings.aspect_std, len(sizes), 2).exp()
        proposals = make_boxes(torch.full_like(sizes, 0.5), sizes / sizes.amax(dim=1, keepdim=True) / CONTEXT_FACTOR)
        return Crops(self._simulate_camera(images), labels[:, 0], boxes[:, 0], proposals)

    def _simulate_camera(self, images: Tensor) -> Tensor:
        random, settings, scalars = self.random, self.settings, (len(images), 1, 1, 1)
        balance = random.sample_uniform((1 - settings.white_balance, 1 + settings.white_balance), len(images), 3, 1, 1)
        images = images.clamp(min=1e-3) ** random.sample_log_uniform(settings.gamma_range, *scalars)
        images = images * (balance * random.sample_log_uniform(settings.exposure_range, *scalars))
        noise = random.sample_normal(1, *images.shape[1:]) * random.sample_uniform((0, settings.max_noise), *scalars)
        return (images + noise).clamp(0, 1)


def _cut_windows(
    frames: AnnotatedFrames, rows: Tensor, windows: Tensor, size: tuple[int, int]
) -> tuple[Tensor, Annotations]:
    """Return the `windows` [B, 1, 4] of the `frames` at `rows` [B], resized to `size`, with their boxes."""
    annotations = frames.annotations.take_rows(rows)
    boxes = scale_boxes(normalise_boxes(annotations.boxes, windows), size[1], size[0])
    return crop_windows(to_float_images(frames.pixels[rows]), windows, size), annotations._replace(boxes=boxes)

"""The simulated images of the pilot stage, and of the stages after it: their backgrounds, sizes and cached features."""

import math
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from dirl.detection.annotations import EMPTY, Annotations
from dirl.detection.backgrounds import Backgrounds, build_masks, fit_part_probe, mask_similar_patches
from dirl.detection.batches import BatchSampler, EncodedScenes, SourceSampler, concatenate_scenes
from dirl.detection.boxes import scale_boxes
from dirl.detection.data import DetectionData
from dirl.detection.random_values import Range
from dirl.detection.real_frames import RealFrames
from dirl.detection.scenes import AnnotatedFrames, SceneSampler, SceneSettings
from dirl.detection.sprites import SpriteCompositor
from dirl.ops.distributed import SINGLE_PROCESS, Distributed
from dirl.ops.random_state import derive_seed, fork_random_state
from dirl.recipe.schema import Recipe
from dirl.transforms.views import to_float_images, to_uint8_images

# The fraction of `detection.cached_scenes` that the pilot stage composites. They remain in the cache after it.
PILOT_CACHE_FRACTION = 0.4


class SourceFactory:
    """Builds a `SourceSampler` for any backgrounds and object sizes, with one copy of the source on the device."""

    def __init__(self, recipe: Recipe, data: DetectionData, settings: SceneSettings, device: torch.device) -> None:
        self.recipe, self.settings, self.device = recipe, settings, device
        self.sprites = SpriteCompositor(data, recipe.render, settings.sprites, device)
        annotations = data.scenes.annotations.to_device(device)
        self.scenes = AnnotatedFrames.from_annotations(
            data.scenes.pixels.to(device), annotations, len(data.classes), recipe.pseudo_labels.balance
        )
        assert recipe.detection.frame_size
        photos = to_float_images(torch.from_numpy(data.backgrounds.read()))
        self.photos = to_uint8_images(interpolate(photos, recipe.detection.frame_size)).to(device)

    def build_sampler(self, frames: Tensor, masks: Tensor | None, object_size: Range | None) -> SourceSampler:
        """The backgrounds are `frames` outside `masks`, and the user's photos. `detection.object_size` has priority."""
        masks = torch.zeros(len(frames), 2, 1, 1, device=self.device) if masks is None else masks
        if len(self.photos):
            frames, masks = torch.cat([frames, self.photos]), pad(masks, (0, 0) * 3 + (0, len(self.photos)))
        backgrounds = Backgrounds(frames, masks, self.settings.backgrounds)
        object_size = self.recipe.detection.object_size or object_size or self.settings.default_object_size
        return SourceSampler(
            SceneSampler(self.recipe, self.sprites, backgrounds, object_size, self.settings), self.scenes
        )


class SourceStages:
    """Everything here derives from the seed and the pilot's results, and leaves the training's random state alone."""

    def __init__(self, factory: SourceFactory, frames: RealFrames, distributed: Distributed = SINGLE_PROCESS) -> None:
        self.factory, self.frames, self.distributed = factory, frames, distributed
        self._cache: EncodedScenes | None = None
        self._is_cache_complete = False

    def build_sampler(self, pilot_boxes: Annotations | None = None, object_size: Range | None = None) -> SourceSampler:
        """Return the pilot's sampler or, given its boxes in the real frames, the sampler of the later stages."""
        frames, masks = self.frames, None
        if frames:
            boxes, labels = frames.labels.add_boxes(pilot_boxes) if pilot_boxes else frames.labels
            possible_parts = Annotations(boxes, labels.masked_fill(labels == self.factory.sprites.class_count, EMPTY))
            settings = self.factory.settings.backgrounds
            masks = build_masks(frames.pixels, self._similar_patches, possible_parts, bool(pilot_boxes), settings)
        return self.factory.build_sampler(frames.pixels, masks, object_size)

    def get_scene_cache(self, later_sampler: SourceSampler | None) -> EncodedScenes | None:
        """Return this process's cached scenes, if there are any: the pilot's, and then those of `later_sampler` too."""
        count = math.ceil((self.factory.recipe.detection.cached_scenes or 0) / self.distributed.world_size)
        if not count:
            return None
        pilot_count, rank = math.ceil(PILOT_CACHE_FRACTION * count), self.distributed.rank
        self._cache = self._cache or self._encode_scenes(self.build_sampler(), pilot_count, 1, rank)
        if later_sampler and not self._is_cache_complete:
            later_scenes = self._encode_scenes(later_sampler, max(1, count - pilot_count), 2, rank)
            self._cache, self._is_cache_complete = concatenate_scenes([self._cache, later_scenes]), True
        return self._cache

    @cached_property
    def _similar_patches(self) -> Tensor:
        settings, frames = self.factory.settings.backgrounds, self.frames
        sampler = self.factory.build_sampler(frames.pixels[:0], None, settings.reference_object_size)
        features, annotations = self._encode_scenes(sampler, settings.reference_scene_count)
        # The deepest features separate real parts from their background best.
        channels, (height, width) = (
            slice(-frames.model.encoder.last_channel_count, None),
            frames.model.dense_head.image_size,
        )
        annotations = annotations._replace(boxes=scale_boxes(annotations.boxes, 1 / width, 1 / height))
        weights = fit_part_probe(features[:, channels].float(), annotations, self.factory.sprites.class_count)
        scores = [batch[:, channels].permute(0, 2, 3, 1) @ weights for batch in frames.iterate_features()]
        return mask_similar_patches(torch.cat(scores), settings)

    def _encode_scenes(self, sampler: SourceSampler, count: int, *entropy: int) -> EncodedScenes:
        with fork_random_state(self.factory.device):
            torch.manual_seed(derive_seed(self.factory.recipe.train.seed, 1, *entropy))
            return BatchSampler(self.frames.model, sampler, self.frames.bf16).build_scene_cache(count)

"""The batches of one stage of a detector's training."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from dirl.data.sampler import StreamSizes
from dirl.detection.annotations import Annotations, concatenate_annotations
from dirl.detection.boxes import scale_boxes
from dirl.detection.loss import DetectionBatch
from dirl.detection.network import Detector
from dirl.detection.scenes import AnnotatedFrames, Crops, SceneSampler
from dirl.ops.progress import track_progress

# The fraction of the source rows that come from a simulator's scenes, if there are renders too, and if there are none.
# The other rows are composited, if only from distractors and the real backgrounds.
SIMULATOR_FRACTION, SIMULATOR_ONLY_FRACTION = 0.5, 0.8


class EncodedScenes(NamedTuple):
    features: Tensor  # [N, C, h, w], perhaps in half precision
    annotations: Annotations  # in pixels of the first stage's input

    def sample_rows(self, count: int) -> EncodedScenes:
        rows = torch.randint(len(self.features), (count,), device=self.features.device)
        return EncodedScenes(self.features[rows].float(), self.annotations.take_rows(rows))


def concatenate_scenes(batches: list[EncodedScenes]) -> EncodedScenes:
    annotations = concatenate_annotations([batch.annotations for batch in batches])
    return EncodedScenes(torch.cat([batch.features for batch in batches]), annotations)


@dataclass(frozen=True)
class SourceSampler:
    """Mixes composited images with those cut from a simulator's `scenes`."""

    sampler: SceneSampler
    scenes: AnnotatedFrames | None

    def sample_scenes(self, count: int, size: tuple[int, int]) -> tuple[Tensor, Annotations]:
        batches = []
        if simulator_count := self._count_simulator_rows(count):
            assert self.scenes
            batches.append(self.sampler.augment_frames(self.scenes, simulator_count, size))
        if count > simulator_count:
            batches.append(self.sampler.composite_scenes(count - simulator_count, size))
        return torch.cat([images for images, _ in batches]), concatenate_annotations([boxes for _, boxes in batches])

    def sample_crops(self, count: int) -> Crops:
        batches = []
        if simulator_count := self._count_simulator_rows(count):
            assert self.scenes
            batches.append(self.sampler.crop_frames(self.scenes, simulator_count))
        if count > simulator_count:
            batches.append(self.sampler.composite_crops(count - simulator_count))
        return Crops(*map(torch.cat, zip(*batches, strict=True)))

    def _count_simulator_rows(self, count: int) -> int:
        fraction = SIMULATOR_FRACTION if self.sampler.sprites.has_parts else SIMULATOR_ONLY_FRACTION
        return max(1, round(fraction * count)) if self.scenes else 0


@dataclass(frozen=True)
class RealInputs:
    """The real frames that a round trains on. A stream that is None is left out."""

    labelled: AnnotatedFrames | None = None  # for crops
    unlabelled: AnnotatedFrames | None = None  # for crops
    frames: AnnotatedFrames | None = None  # for the first stage
    frame_features: Tensor | None = None  # of `frames`, if features are cached


@dataclass(frozen=True)
class BatchSampler:
    model: Detector
    source: SourceSampler
    bf16: bool

    @torch.no_grad()
    def encode_source_scenes(self, count: int) -> EncodedScenes:
        images, annotations = self.source.sample_scenes(count, self.model.dense_head.image_size)
        return EncodedScenes(self.model.encoder(images, self.bf16), annotations)

    def build_scene_cache(self, count: int) -> EncodedScenes:
        """Return `count` new scenes, with their features in half precision."""
        counts = [len(rows) for rows in torch.arange(count).split(choose_inference_batch_size(self.model.device))]
        batches = map(self.encode_source_scenes, track_progress(counts, "Compositing", len(counts)))
        return concatenate_scenes([batch._replace(features=batch.features.half()) for batch in batches])

    @torch.no_grad()
    def sample_batch(
        self, scene_count: int, crop_counts: StreamSizes, cache: EncodedScenes | None, real: RealInputs
    ) -> DetectionBatch:
        """Return `scene_count` scenes, of which a third are real if there are `real.frames`, and the crops."""
        sampler, size = self.source.sampler, self.model.dense_head.image_size
        real_count = max(1, round(scene_count / 3)) if real.frames else 0
        source_count = max(1, scene_count - real_count)
        scenes = [cache.sample_rows(source_count) if cache else self.encode_source_scenes(source_count)]
        if real.frames and real.frame_features is not None:
            (height, width), annotations = self.model.frame_size, real.frames.annotations
            annotations = annotations._replace(boxes=scale_boxes(annotations.boxes, size[1] / width, size[0] / height))
            scenes.append(EncodedScenes(real.frame_features, annotations).sample_rows(real_count))
        elif real.frames:
            images, annotations = sampler.augment_frames(real.frames, real_count, size)
            scenes.append(EncodedScenes(self.model.encoder(images, self.bf16), annotations))
        features, annotations = concatenate_scenes(scenes)

        # The rows of a missing unlabelled stream become source rows.
        source = self.source.sample_crops(crop_counts.source + (0 if real.unlabelled else crop_counts.unlabelled))
        labelled, unlabelled = (
            sampler.crop_frames(frames, count) if frames else Crops(*(tensor[:0] for tensor in source))
            for frames, count in ((real.labelled, crop_counts.labelled), (real.unlabelled, crop_counts.unlabelled))
        )
        crops, *targets = zip(source, labelled, unlabelled, strict=True)
        is_simulated = torch.arange(len(features), device=features.device) < source_count
        return DetectionBatch(features, *annotations, is_simulated, *crops, *map(torch.cat, targets))


def choose_inference_batch_size(device: torch.device) -> int:
    """Return the number of frames in a batch without gradients. A small batch already saturates a CPU."""
    return 2 if device.type == "cpu" else 32

"""Detection as a `Task`. Every step trains both halves of the detector, and the steps fall into three stages.

1. Pilot: objects of any size, on backgrounds without the patches that resemble the parts.
2. Source: the pilot's detections in the real frames give the range of sizes, and better masks for the backgrounds.
3. Adaptation: each round labels the real frames, and trains on them too. Drift reverts to the end of stage 2.
"""

import logging
import math
from collections.abc import Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from dirl.adapt.term import Stream
from dirl.data.sampler import StreamSizes
from dirl.detection.annotations import IGNORED, Annotations
from dirl.detection.batches import BatchSampler, RealInputs, SourceSampler
from dirl.detection.data import DetectionData
from dirl.detection.initial_model import build_initial_detector
from dirl.detection.loss import DetectionBatch, DetectionLoss, LossSettings
from dirl.detection.pseudo_labels import (
    LabellingSettings,
    assign_pseudo_labels,
    describe_drift,
    estimate_object_size,
    measure_drift,
)
from dirl.detection.real_frames import RealFrames
from dirl.detection.round_state import RoundState
from dirl.detection.scenes import AnnotatedFrames, SceneSettings
from dirl.detection.source_stages import SourceFactory, SourceStages
from dirl.models.blocks import freeze_early_blocks
from dirl.models.build import list_custom_components
from dirl.ops.devices import uses_bf16
from dirl.ops.distributed import SINGLE_PROCESS, Distributed
from dirl.ops.random_state import derive_seed
from dirl.recipe.schema import Recipe
from dirl.training.schedule import count_delay_steps

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class TaskSettings:
    scenes: SceneSettings = field(default_factory=SceneSettings)
    loss: LossSettings = field(default_factory=LossSettings)
    labelling: LabellingSettings = field(default_factory=LabellingSettings)
    pilot_fraction: float = 0.45  # of the steps before adaptation


DEFAULT_SETTINGS = TaskSettings()


class DetectionTask:
    """The results of the rounds are in `state`, and all else derives from them, so a run resumes exactly."""

    def __init__(
        self,
        recipe: Recipe,
        data: DetectionData,
        device: torch.device,
        distributed: Distributed = SINGLE_PROCESS,
        settings: TaskSettings = DEFAULT_SETTINGS,
    ) -> None:
        self.recipe, self.data, self.device, self.distributed = recipe, data, device, distributed
        self.settings, self.bf16 = settings, uses_bf16(recipe.train.precision, device)
        # The second stage's classes include the background.
        self.part_count, self.class_count = len(data.classes), len(data.classes) + 1
        self.drift_note: str | None = None

        torch.manual_seed(recipe.train.seed)
        self.model = build_initial_detector(recipe, data.classes, data.preprocessing.grey)
        self.loss = DetectionLoss(recipe, self.model, self.bf16, distributed, settings.loss).to(device).train()
        self.state = RoundState(device)
        self.loss.add_module("round_state", self.state)
        backbone, block_count = self.model.box_classifier.classifier.backbone, recipe.model.trained_blocks
        self.pretrained_modules: list[nn.Module] = [backbone]
        frozen_modules = [self.model.encoder, *(freeze_early_blocks(backbone, block_count) if block_count else [])]
        self.ema_model = deepcopy(self.model, {id(module): module for module in frozen_modules})
        self.ema_model.eval().requires_grad_(False)
        if distributed.rank:
            # Each process composites other scenes.
            torch.manual_seed(derive_seed(recipe.train.seed, distributed.rank))

        self.frames = RealFrames(data.frames, self.ema_model, self.bf16, bool(recipe.detection.cached_scenes))
        self.source = SourceStages(SourceFactory(recipe, data, settings.scenes, device), self.frames, distributed)
        streams = self.loss.objective.streams
        self._uses_labelled = Stream.LABELLED in streams and data.labelled_count > 0
        self._uses_unlabelled = self.loss.uses_pseudo_labels or Stream.UNLABELLED in streams

        step_count, delay_steps = recipe.train.steps, count_delay_steps(recipe.train)
        self.round_length = math.ceil(step_count / (recipe.pseudo_labels.rounds or 1))
        is_adapted = self.frames and (self._uses_labelled or self._uses_unlabelled)
        self.adaptation_step = min(step_count, self._find_round_start(delay_steps)) if is_adapted else step_count
        self.pilot_end = min(self._find_round_start(settings.pilot_fraction * delay_steps), self.adaptation_step)
        bounds = 0, self.pilot_end, self.adaptation_step, step_count
        self.stages = [range(start, stop) for start, stop in pairwise(bounds) if start < stop]

    def build_source_sampler(self) -> SourceSampler:
        """Return the sampler of simulated images for the current stage."""
        return self.source.build_sampler(self.state.pilot_boxes, self.state.object_size)

    def load_batches(self, steps: range) -> Iterator[DetectionBatch]:
        config, world_size = self.recipe.train.batch, self.distributed.world_size
        crop_counts = StreamSizes(*(size // world_size for size in (config.source, config.labelled, config.unlabelled)))
        scene_count = math.ceil((self.recipe.detection.scenes or 1) / world_size)
        sampler, real = BatchSampler(self.model, self.build_source_sampler(), self.bf16), RealInputs()
        cache = self.source.get_scene_cache(sampler.source if steps.start >= self.pilot_end else None)
        for step in steps:
            if step == steps.start or step % self.round_length == 0:
                real = self._select_real_inputs()
            yield sampler.sample_batch(scene_count, crop_counts, cache, real)

    def start_round(self, step: int) -> None:
        """Label the frames at the start of stages 2 and 3. `has_converged` has done so for the later rounds."""
        if not self.frames or step not in (self.pilot_end, self.adaptation_step):
            return
        state, boxes = self.state, self._label_frames()
        if step == self.pilot_end:
            all_boxes, side = boxes.add_boxes(self.frames.labels), max(self.model.frame_size)
            state.pilot_boxes = boxes
            state.object_size = estimate_object_size(all_boxes, self.part_count, side, self.settings.labelling)
            if state.object_size and not self.recipe.detection.object_size:
                log.info("Chose detection.object_size=[%g,%g] from the frames.", *state.object_size)
        if step == self.adaptation_step:
            weights = self.ema_model.state_dict()
            state.source_weights = {key: weights[key].clone() for key in weights if not key.startswith("encoder.")}
            state.first_boxes = boxes
            self._accept_round(boxes, step)
            log.info("Adapting to %d confident boxes.", int(boxes.is_part(self.part_count).sum()))

    def has_converged(self, step: int) -> bool:
        """Label the frames for a later round of adaptation. If that shows drift, revert, and end the training."""
        return step > self.adaptation_step and not self._accept_round(self._label_frames(), step)

    def finish_training(self) -> None:
        """Check the last round of adaptation for drift. Every process must call this."""
        if self.state.first_boxes and not self.drift_note:
            self._accept_round(self._label_frames(), self.recipe.train.steps)

    def select_accuracy(self, logged: Mapping[str, Tensor]) -> Tensor | None:
        return logged["accuracy/source_views"] if "source" in self.loss.objective.weights else None

    def list_uncapturable_modules(self) -> list[str]:
        modules: dict[str, nn.Module] = {f"the term '{name}'": term for name, term in self.loss.objective.terms.items()}
        if list_custom_components(self.recipe.model):
            modules["your own head"] = self.model.box_classifier.classifier.head
        return [description for description, module in modules.items() if not getattr(module, "capturable", False)]

    def _find_round_start(self, step: float) -> int:
        """Return the first step of the round, other than the first round, that starts nearest to `step`."""
        return max(1, round(step / self.round_length)) * self.round_length

    def _select_real_inputs(self) -> RealInputs:
        """Labelled boxes are cropped from the first step. Whole frames need pseudo-labels for their other parts."""
        pixels, labels, boxes = self.frames.pixels, self.frames.labels, self.state.current_boxes
        balance, rows = self.recipe.pseudo_labels.balance, slice(self.data.labelled_count)
        labelled = unlabelled = None
        if self._uses_labelled:
            labelled = AnnotatedFrames.from_annotations(
                pixels[rows], labels.take_rows(rows), self.part_count, balance, is_complete=False
            )
        if boxes is None:
            return RealInputs(labelled)
        if self._uses_unlabelled and boxes.is_part(self.part_count).any():
            unlabelled = AnnotatedFrames.from_annotations(pixels, boxes, self.part_count, balance)
        if unlabelled:
            # This stream does not crop the labelled boxes, but they are not background either.
            weights = pad(unlabelled.weights, (0, labels.labels.shape[1]))
            unlabelled = replace(unlabelled, annotations=boxes.add_boxes(labels), weights=weights)
        features = self.frames.cached_features
        if unlabelled and self.loss.uses_pseudo_labels:
            return RealInputs(labelled, unlabelled, unlabelled, features)
        if not labelled:
            return RealInputs(None, unlabelled)
        boxes = boxes._replace(labels=boxes.labels.masked_fill(boxes.is_part(self.part_count), IGNORED))
        frames = replace(labelled, annotations=boxes.add_boxes(labels).take_rows(rows))
        return RealInputs(labelled, unlabelled, frames, None if features is None else features[rows])

    def _label_frames(self) -> Annotations:
        """Return new pseudo-labels. The main process labels for all of them."""
        boxes = None
        if self.distributed.is_main:
            detections, settings = self.frames.detect_parts(), self.settings.labelling
            boxes = assign_pseudo_labels(detections, self.frames.labels, self.part_count, settings)
        boxes = self.distributed.broadcast_object(boxes and boxes.to_device(torch.device("cpu")))
        assert boxes
        return boxes.to_device(self.device)

    def _accept_round(self, boxes: Annotations, step: int) -> bool:
        """Store the pseudo-labels `boxes`. If they show drift, revert the moving average and return False."""
        state, settings = self.state, self.settings.labelling
        assert state.first_boxes
        drift = measure_drift(state.first_boxes, boxes, self.part_count, settings)
        statistics = drift._asdict() | {"boxes_per_frame": int(boxes.is_part(self.part_count).sum()) / len(self.frames)}
        state.current_boxes = boxes
        state.statistics = {f"pseudo_labels/{name}": value for name, value in statistics.items()}
        if reason := describe_drift(drift, settings):
            self.ema_model.load_state_dict(state.source_weights, strict=False)
            self.drift_note = f"Adaptation drifted by step {step:,}: {reason}. The model is that from before it."
            log.warning("%s", self.drift_note)
        return reason is None

"""Curves, per-box embeddings and checkpoints of a detector's training. None of them affects the weights."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dirl.data.classes import UNKNOWN
from dirl.data.image_store import ImageStore
from dirl.detection.annotations import IGNORED
from dirl.detection.box_classifier import CONTEXT_FACTOR
from dirl.detection.boxes import crop_windows, make_squares
from dirl.detection.loss import DetectionBatch
from dirl.detection.task import DetectionTask
from dirl.metrics.embedding_sample import Embedding, EmbeddingSample
from dirl.metrics.thumbnails import create_thumbnails
from dirl.ops.random_state import fork_random_state
from dirl.report.projector import Projector, format_snapshot_title
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.history import History
from dirl.training.checkpoint import Checkpoint, write_checkpoint
from dirl.transforms.views import to_float_images, to_uint8_images

CROP_BATCH_SIZE = 64
LOGGED_SCENE_COUNT = 4


@dataclass
class DetectionMonitor:
    """Implements `Monitor`."""

    task: DetectionTask
    checkpoint_file: Path
    log_directory: Path
    logger: TensorBoardLogger
    history: History
    start_time: float  # by `time.monotonic`, as if the training had never been stopped

    def log_first_batch(self, batch: DetectionBatch) -> None:
        # Forked, so that logging cannot change the random numbers of the training.
        with fork_random_state(self.task.device):
            sampler, size = self.task.build_source_sampler(), self.task.model.dense_head.image_size
            scenes, _ = sampler.sample_scenes(LOGGED_SCENE_COUNT, size)
        self.logger.log_views({"scenes": scenes, "source": batch.source_crops, "labelled": batch.labelled_crops})

    def log_metrics(self, means: Mapping[str, Tensor], step: int) -> None:
        values = {**means, **{tag: torch.tensor(value) for tag, value in self.task.state.statistics.items()}}
        self.logger.log_scalars(values, step)
        self.history.add_scalars(values, step)

    @torch.no_grad()
    def log_embeddings(self, step: int) -> None:
        """Embed simulated crops, and the real boxes that the pilot found. Before those exist, nothing is logged."""
        task, recipe = self.task, self.task.recipe
        if not recipe.log.snapshots or (step <= task.pilot_end and step < recipe.train.steps):
            return
        crops, projector = self._embedding_log
        model, outputs = task.ema_model.box_classifier, []
        for chunk in crops.split(CROP_BATCH_SIZE):
            # The proposals affect only the boxes, which are not logged.
            outputs.append(model(to_float_images(chunk), torch.zeros(len(chunk), 4, device=task.device), task.bf16))
        features, logits, _ = (torch.cat(tensors).cpu() for tensors in zip(*outputs, strict=True))
        predictions = logits.argmax(dim=1).numpy()
        embedding = Embedding(features.numpy(), np.where(predictions == task.part_count, UNKNOWN, predictions))
        if shift := projector.sample.measure_shift(embedding):
            self.logger.log_shift(shift, projector.sample.is_labelled, step)
        projector.add_snapshot(format_snapshot_title(recipe.method, step, recipe.train.steps, False), embedding)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # Flush the curves first: a resumed run drops the points after its checkpoint, but cannot add earlier ones.
        self.logger.flush()
        run_state = {
            "method": self.task.recipe.method,
            "seconds": time.monotonic() - self.start_time,
            "history": self.history.state_dict(),
            "data": self.task.data.compute_fingerprint(),
        }
        write_checkpoint(checkpoint | run_state, self.checkpoint_file)

    @cached_property
    def _embedding_log(self) -> tuple[Tensor, Projector]:
        """The uint8 crops [N, h, w, 3] that every snapshot embeds, and the projector that stores the snapshots."""
        task, count = self.task, self.task.recipe.log.embedded
        with fork_random_state(task.device):
            torch.manual_seed(task.recipe.train.seed)
            source = task.build_source_sampler().sample_crops(2 * count)
        rows = ((source.labels >= 0) & (source.labels < task.part_count)).nonzero()[:count, 0]
        crops, labels = [to_uint8_images(source.images[rows])], source.labels[rows].tolist()
        paths = ["simulated"] * len(rows)
        if pilot := task.state.pilot_boxes:
            annotations = task.frames.labels.add_boxes(pilot)
            slots = (annotations.is_part(task.part_count) | (annotations.labels == IGNORED)).nonzero()
            for row, column in slots[:: max(1, -(-len(slots) // count))].tolist():
                window = make_squares(annotations.boxes[row, column], CONTEXT_FACTOR).view(1, 1, 4)
                frame = to_float_images(task.frames.pixels[row : row + 1])
                crops.append(to_uint8_images(crop_windows(frame, window, task.model.crop_size)))
                is_labelled = column < task.frames.labels.labels.shape[1]
                labels.append(int(annotations.labels[row, column]) if is_labelled else -1)
                paths.append(task.data.frames.images[row].path)
        thumbnails = create_thumbnails(ImageStore.from_arrays([*torch.cat(crops).cpu().numpy()]))
        sample = EmbeddingSample(thumbnails, np.array(labels, np.int64), paths, len(rows))
        return torch.cat(crops), Projector(self.log_directory, sample, task.data.classes)

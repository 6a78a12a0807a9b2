"""Curves, embeddings and checkpoints of one method's training. None of them affects the weights."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torch import Tensor

from dirl.classification.task import ClassificationTask
from dirl.data.image_store import ImageStore
from dirl.data.loader import InputBatch
from dirl.metrics.embedding_sample import Embedding
from dirl.ops.random_state import fork_random_state
from dirl.report.projector import Projector, format_snapshot_title
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.history import History
from dirl.training.checkpoint import Checkpoint, write_checkpoint
from dirl.training.metric_accumulator import DivergedError
from dirl.training.schedule import count_delay_steps


@dataclass(frozen=True)
class EmbeddingLog:
    """The images that a run's method and its baselines embed, and the projector that stores the embeddings."""

    images: ImageStore
    projector: Projector


@dataclass(frozen=True)
class ClassificationMonitor:
    """Implements `Monitor`."""

    task: ClassificationTask
    is_baseline: bool
    checkpoint_file: Path
    logger: TensorBoardLogger
    history: History
    embedding_log: EmbeddingLog | None
    start_time: float  # by `time.monotonic`, as if the training had never been stopped

    def log_first_batch(self, batch: InputBatch) -> None:
        # Forked, so that logging cannot change the random numbers of the training.
        with fork_random_state(self.task.provider.device):
            views = self.task.provider.make_views(batch)
        if views is not None:
            stream_ends = np.cumsum([len(batch.source), len(batch.labelled)]).tolist()
            streams = self.task.model.colour(views).tensor_split(stream_ends)
            self.logger.log_views(dict(zip(("source", "labelled", "unlabelled"), streams, strict=True)))

    def log_metrics(self, means: Mapping[str, Tensor], step: int) -> None:
        self.logger.log_scalars(means, step)
        self.history.add_scalars(means, step)

    def log_embeddings(self, step: int) -> None:
        """A baseline logs its shift as often as the method, so that TensorBoard's smoothing treats both alike."""
        if self.embedding_log is None:
            return
        recipe, projector = self.task.recipe, self.embedding_log.projector
        outputs = self.task.infer_images(self.embedding_log.images)
        if not outputs.features.isfinite().all():
            raise DivergedError(f"The model's features were not finite at step {step}. Lower train.lr.")
        embedding = Embedding(outputs.features.numpy(), outputs.logits.argmax(dim=1).numpy())
        if step in (0, recipe.train.steps):
            self.history.embeddings["last" if step else "first"] = embedding
        if self._is_trained_and_unadapted(step):
            self.history.embeddings["unadapted"] = embedding
        if shift := projector.sample.measure_shift(embedding):
            self.logger.log_shift(shift, projector.sample.is_labelled, step)
        if step == recipe.train.steps or not self.is_baseline:
            title = format_snapshot_title(recipe.method, step, recipe.train.steps, self.is_baseline)
            projector.add_snapshot(title, embedding)

    def save_checkpoint(self, checkpoint: Checkpoint) -> None:
        # Flush the curves first: a resumed run drops the points after its checkpoint, but cannot add earlier ones.
        self.logger.flush()
        run_state = {
            "method": self.task.recipe.method,
            "seconds": time.monotonic() - self.start_time,
            "history": self.history.state_dict(),
            "data": self.task.domains.compute_fingerprint(),
        }
        write_checkpoint(checkpoint | run_state, self.checkpoint_file)

    def _is_trained_and_unadapted(self, step: int) -> bool:
        """Return whether adaptation is yet to start at `step`. The gap of random weights is no basis for comparison."""
        task, config = self.task, self.task.recipe.train
        if not (task.stream_sizes.unlabelled or task.stream_sizes.labelled):
            return False
        first_step = task.find_first_labelling_step() if task.loss.labeller.is_active else count_delay_steps(config)
        return step <= first_step and step < config.steps and bool(step or task.pretrained_modules)

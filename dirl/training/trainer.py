"""The training loop. Every task and every method runs through it, on any device and any number of processes."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch
from torch import Tensor, nn

from dirl.ops.distributed import SINGLE_PROCESS, Distributed
from dirl.ops.progress import track_progress
from dirl.ops.random_state import derive_seed, get_random_state, set_random_state
from dirl.ops.signals import DeferredSignals
from dirl.recipe.methods import METHODS
from dirl.runs.migrations import migrate_loss_state
from dirl.training.checkpoint import Checkpoint, require_same_keys
from dirl.training.collapse import CollapseDetector
from dirl.training.cuda_graph import GraphedStep
from dirl.training.metric_accumulator import DivergedError, MetricAccumulator
from dirl.training.moving_average import MovingAverage
from dirl.training.optimiser import Optimiser
from dirl.training.schedule import compute_ema_decay, compute_learning_rate_factor, compute_ramp, space_steps_evenly
from dirl.training.task import Monitor, Task

log = logging.getLogger("dirl")


class Trainer[Batch: tuple[Tensor, ...]]:
    """Trains `task.model` for `train.steps` steps. The result is `task.ema_model`."""

    def __init__(
        self, task: Task[Batch], device: torch.device, bf16: bool = False, distributed: Distributed = SINGLE_PROCESS
    ) -> None:
        self.task, self.device, self.distributed = task, device, distributed
        self.config = task.recipe.train
        # On the device, so that a replayed CUDA graph advances the schedules.
        self.step = torch.zeros((), dtype=torch.int64, device=device)
        self.optimiser = Optimiser(task.loss, task.pretrained_modules, self.config, device, bf16)
        self.moving_average = MovingAverage(task.model, task.ema_model, compute_ema_decay(self.config))
        self.metrics = MetricAccumulator()
        self.collapse_detector = CollapseDetector(self.config.steps, self.config.batch.source, task.class_count)
        self._loss: nn.Module = task.loss

    def train(self, monitor: Monitor[Batch] | None = None, checkpoint: Checkpoint | None = None) -> None:
        """Run all the steps, or those after `checkpoint`. Only the main process has a `monitor`."""
        recipe, step_count = self.task.recipe, self.config.steps
        if checkpoint:
            self.load_state_dict(checkpoint)
        first_step = int(self.step)
        embedding_steps = space_steps_evenly(step_count, recipe.log.snapshots)
        metric_steps = space_steps_evenly(step_count, recipe.log.curve_points) | embedding_steps
        batches = track_progress(self._iterate_steps(), METHODS[recipe.method].title, step_count, first_step)
        train_step = self.wrap_in_cuda_graph()
        last_save_time = time.monotonic()

        with self.synchronise_gradients(), DeferredSignals() as signals, closing(batches):
            for step, batch in enumerate(batches, start=first_step + 1):
                if batch is None:
                    continue
                if monitor and step == 1:
                    monitor.log_embeddings(0)
                    monitor.log_first_batch(batch)

                logged = train_step(batch)

                self.metrics.add_step(logged)
                if (accuracy := self.task.select_accuracy(logged)) is not None:
                    self.collapse_detector.add_accuracy(accuracy)
                if step in metric_steps:
                    means = self.metrics.pop_means(step)
                    if monitor:
                        monitor.log_metrics(means, step)
                if monitor and step in embedding_steps:
                    monitor.log_embeddings(step)

                is_save_due, signal_number = self.distributed.all_reduce_max(
                    time.monotonic() - last_save_time >= self.config.checkpoint_seconds, signals.signal_number
                )
                should_save = is_save_due or signal_number or step == step_count
                has_dropped = (should_save or step in metric_steps) and self._check_health(step)
                if should_save and not has_dropped:
                    state = self.state_dict()
                    if monitor:
                        monitor.save_checkpoint(state)
                    last_save_time = time.monotonic()
                if signal_number:
                    outcome = "during an accuracy drop, and kept the last checkpoint," if has_dropped else "and saved"
                    log.info("Stopped %s at step %d. To continue, run the same command with --resume.", outcome, step)
                    # torchrun ends the main process soon after any other process exits, so all wait for the save.
                    (signals.signal_number,) = self.distributed.all_reduce_max(signal_number)
                    break

    def train_step(self, batch: Batch) -> dict[str, Tensor]:
        """Make one update, with fixed shapes and no read-back to the host. Return the values to log, by tag."""
        ramp = compute_ramp(self.step, self.config)
        lr_factor = compute_learning_rate_factor(self.step, self.config)
        loss, logged = self._loss(batch, ramp)
        self.step += 1
        logged |= self.optimiser.minimise_loss(loss, lr_factor, self.step)
        self.distributed.all_reduce_mean(self.moving_average.model_buffers)
        self.moving_average.update()
        return logged | {"schedule/ramp": ramp, "schedule/lr": lr_factor * self.config.lr}

    def iterate_batches(self) -> Iterator[Batch]:
        """Yield the batches of the remaining steps."""
        return (batch for batch in self._iterate_steps() if batch is not None)

    def wrap_in_cuda_graph(self) -> Callable[[Batch], dict[str, Tensor]]:
        """Return `train_step`, as a CUDA graph where that is possible."""
        if self.device.type != "cuda" or not self.config.cuda_graph:
            return self.train_step
        if self.distributed.world_size > 1:
            log.warning("Running without a CUDA graph, as the step is shared between processes.")
            return self.train_step
        if descriptions := self.task.list_uncapturable_modules():
            log.warning("Running without a CUDA graph, as %s is not marked capturable.", descriptions[0])
            return self.train_step
        return GraphedStep(self.train_step)

    @contextmanager
    def synchronise_gradients(self) -> Iterator[None]:
        """Average the gradients over the processes within this context.

        Outside it, the trainer holds no process group. A group that is still held when Python exits keeps its
        threads, and they can abort the process.
        """
        self._loss = self.distributed.wrap_in_ddp(self.task.loss)
        try:
            yield
        finally:
            self._loss = self.task.loss

    def state_dict(self) -> Checkpoint:
        """Gather the state of the training. Every process must call this. Non-finite weights are an error."""
        if not self.moving_average.is_model_finite():
            raise DivergedError(f"The weights were not finite by step {int(self.step)}. Lower train.lr.")
        return {
            "model": self.task.ema_model.state_dict(),  # the key that `model.weights` reads
            "loss": self.task.loss.state_dict(),
            "optimiser": self.optimiser.state_dict(),
            "step": self.step,
            "metrics": self.metrics.state_dict(),
            "accuracies": self.collapse_detector.state_dict(),
            "random": self.distributed.all_gather_object(get_random_state(self.device)),
            "device": self.device.type,
        }

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        """Restore `state_dict`. With another device type or number of processes, the random state is reseeded."""
        # Checkpoints of format 1 lack the pseudo-labels, which the first round computes from the initial weights.
        self.task.start_round(0)
        loss_state = migrate_loss_state(checkpoint, self.task.loss, self.optimiser.list_indexed_parameters())
        require_same_keys(loss_state, self.task.loss.state_dict())
        self.task.loss.load_state_dict(loss_state)
        self.task.ema_model.load_state_dict(checkpoint["model"])
        self.optimiser.load_state_dict(checkpoint["optimiser"])
        self.step.copy_(checkpoint["step"])
        self.metrics.load_state_dict(checkpoint["metrics"], self.device)
        self.collapse_detector.load_state_dict(checkpoint["accuracies"])
        rank, world_size = self.distributed.rank, self.distributed.world_size
        if (checkpoint["device"], len(checkpoint["random"])) == (self.device.type, world_size):
            set_random_state(checkpoint["random"][rank], self.device)
        else:
            torch.manual_seed(derive_seed(self.config.seed, rank, int(self.step)))

    def _iterate_steps(self) -> Iterator[Batch | None]:
        """Yield each remaining step's batch, or None if its stage has converged. Start each round before sampling."""
        first_step = int(self.step)
        for stage in self.task.stages:
            steps = range(max(first_step, stage.start), stage.stop)
            batches = self.task.load_batches(steps)
            for step in steps:
                if step % self.task.round_length == 0:
                    if self.task.has_converged(step):
                        log.info("The stage ends early, so steps %d to %d are skipped.", step, stage.stop)
                        self.step.fill_(stage.stop)
                        yield from [None] * (stage.stop - step)
                        break
                    self.task.start_round(step)
                yield next(batches)

    def _check_health(self, step: int) -> bool:
        """Raise `DivergedError` for a non-finite loss or a collapse. Return whether the accuracy is in a drop."""
        self.metrics.require_finite(step)
        (has_dropped,) = self.distributed.all_reduce_max(self.collapse_detector.has_dropped(step))
        return bool(has_dropped)

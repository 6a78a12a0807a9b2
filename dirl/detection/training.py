"""Train a detector into a run directory, in an order that leaves the run resumable wherever it is killed."""

import logging
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch

from dirl.data.formats.annotated_image import Annotation
from dirl.detection.monitor import DetectionMonitor
from dirl.detection.network import Detector
from dirl.detection.resolve import resolve_detection_recipe
from dirl.detection.run_files import DetectionMetrics, read_detection_metrics, write_detection_metrics
from dirl.detection.run_writer import evaluate_detector
from dirl.detection.task import DetectionTask
from dirl.ops.devices import configure_torch_for_training
from dirl.ops.distributed import Distributed
from dirl.recipe.methods import METHODS
from dirl.recipe.schema import Recipe
from dirl.report.inline import build_report_iframe
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.directory import CHECKPOINT_FILE, METRICS_FILE, TENSORBOARD_DIRECTORY, RunDirectory
from dirl.runs.history import History
from dirl.runs.lineage import TrainingImages
from dirl.runs.lock import lock_run
from dirl.training.checkpoint import Checkpoint, read_checkpoint
from dirl.training.trainer import Trainer

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class DetectionResult:
    folder: Path
    model: Detector  # the moving average at the last step, in evaluation mode
    classes: list[str]
    metrics: DetectionMetrics

    def _repr_html_(self) -> str | None:
        return build_report_iframe(self.folder)


def fit_detector(
    recipe: Recipe,
    device: torch.device,
    distributed: Distributed,
    stored_run: RunDirectory | None = None,
    stored_recipe: Recipe | None = None,
) -> DetectionResult:
    """Train `recipe`, or continue `stored_run`, which only the main process has."""
    recipe, data = resolve_detection_recipe(recipe, device, distributed.world_size, stored_recipe)
    data.findings.require_sound()
    for note in data.findings.notes:
        log.warning("%s", note)
    with configure_torch_for_training(device):
        # Built first, so that an error in the model or a term leaves no directory behind.
        task = DetectionTask(recipe, data, device, distributed)
        with lock_run(recipe, stored_run) if distributed.is_main else nullcontext() as directory:
            is_finished, checkpoint = distributed.broadcast_object(
                _start_run(directory, task) if directory else (False, None)
            )
            if is_finished:
                task.ema_model.load_state_dict(
                    distributed.broadcast_object(directory.read_weights() if directory else {})
                )
            elif directory:
                _train_and_write(directory, task, checkpoint)
            else:
                Trainer(task, device, task.bf16, distributed).train(None, checkpoint)
                task.finish_training()
            written = distributed.broadcast_object(directory and (directory.path, read_detection_metrics(directory)))
    assert written
    return DetectionResult(written[0], task.ema_model, data.classes, written[1])


def _start_run(directory: RunDirectory, task: DetectionTask) -> tuple[bool, Checkpoint | None]:
    """Return whether the run is finished, and its checkpoint. Write the metadata of a new run."""
    recipe, data, fingerprint = task.recipe, task.data, task.data.compute_fingerprint()
    if directory.has_file(CHECKPOINT_FILE):
        return False, read_checkpoint(directory.path / CHECKPOINT_FILE, fingerprint)
    if directory.has_file(METRICS_FILE):
        directory.require_same_data(data.classes, fingerprint)
        log.info("%s is finished already.", directory.path)
        return True, None
    training_images = TrainingImages.from_digests(
        recipe.data.model_copy(update={"image_size": task.model.frame_size, "fit": "pad"}),
        data.preprocessing,
        labelled=data.frames.digests[: data.labelled_count],
        target=data.frames.digests,
        source=data.scenes.digests,
    )
    directory.write_settings(recipe, data.classes, training_images, fingerprint)
    target = [image.make_sample(Annotation(None)) for image in data.target]
    directory.write_real_labels(data.list_real_labels(), target)
    return False, None


def _train_and_write(directory: RunDirectory, task: DetectionTask, checkpoint: Checkpoint | None) -> None:
    recipe, world_size = task.recipe, task.distributed.world_size
    log.info(
        "%s\nTraining a detector with %s for %s steps on %s in %s, into %s",
        task.data.describe_contents(),
        METHODS[recipe.method].title,
        f"{recipe.train.steps:,}",
        f"{world_size} × {task.device.type}" if world_size > 1 else task.device,
        "bf16" if task.bf16 else "fp32",
        directory.path,
    )
    if checkpoint:
        log.info("Resuming at step %d.", int(checkpoint["step"]))
    start_time = time.monotonic() - (checkpoint["seconds"] if checkpoint else 0)
    history = History.from_state_dict(checkpoint["history"] if checkpoint else {})
    log_directory, checkpoint_file = (
        directory.path / TENSORBOARD_DIRECTORY / recipe.method,
        directory.path / CHECKPOINT_FILE,
    )
    first_step = int(checkpoint["step"]) + 1 if checkpoint else 0
    with closing(TensorBoardLogger(log_directory, task.data.classes, first_step)) as logger:
        monitor = DetectionMonitor(task, checkpoint_file, log_directory, logger, history, start_time)
        Trainer(task, task.device, task.bf16, task.distributed).train(monitor, checkpoint)
        task.finish_training()
        if task.drift_note:  # The last snapshot shows the weights that the run delivers.
            monitor.log_embeddings(recipe.train.steps)
        seconds = round(time.monotonic() - start_time, 1)
        directory.write_history(recipe.method, history)
        directory.write_weights(task.ema_model)
        metrics = evaluate_detector(directory, task, history).model_copy(update={"seconds": seconds})
        if metrics.test:
            scores = {"ap/test": metrics.test.ap, "ap50/test": metrics.test.ap50}
            logger.log_scalars({tag: torch.tensor(value) for tag, value in scores.items()}, recipe.train.steps)
    write_detection_metrics(directory, metrics)
    checkpoint_file.unlink(missing_ok=True)

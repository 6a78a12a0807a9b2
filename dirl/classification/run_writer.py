"""What training writes to its run directory, in an order that leaves the run resumable wherever it is killed."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, reduce
from typing import NamedTuple

from torch import Tensor

from dirl.classification.monitor import ClassificationMonitor, EmbeddingLog
from dirl.classification.novelty_calibration import calibrate_novelty
from dirl.classification.parent_run import compare_with_parent, load_parent_run, name_predictions
from dirl.classification.task import ClassificationTask
from dirl.data.classes import UNKNOWN
from dirl.data.sample_set import SampleSet
from dirl.errors import DirlError
from dirl.inference.novelty import NoveltyScorer
from dirl.inference.outputs import Outputs
from dirl.metrics.accuracy import (
    Score,
    compute_confusion_matrix,
    compute_known_accuracy,
    compute_open_set_score,
    compute_score,
)
from dirl.metrics.diagnostics import compute_diagnostics
from dirl.metrics.domain_outputs import DomainOutputs, SplitOutputs
from dirl.metrics.embedding_sample import select_embedding_sample
from dirl.metrics.parent_comparison import ParentComparison
from dirl.report.projector import Projector
from dirl.report.run_report import write_report
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.directory import (
    CHECKPOINT_FILE,
    METRICS_FILE,
    SUMMARY_FILE,
    TENSORBOARD_DIRECTORY,
    WEIGHTS_FILE,
    MethodResult,
    Metrics,
    RunDirectory,
)
from dirl.runs.history import History
from dirl.runs.holdout import Holdout, write_holdout
from dirl.runs.reference import Reference
from dirl.runs.source_replay import find_parent_run
from dirl.runs.summary import build_summary
from dirl.training.checkpoint import Checkpoint, read_checkpoint
from dirl.training.metric_accumulator import DivergedError

log = logging.getLogger("dirl")


class RunProgress(NamedTuple):
    remaining_methods: list[str]
    weights: dict[str, Tensor] | None = None  # of the main method, if it has finished training
    checkpoint: Checkpoint | None = None


class RunWriter:
    """A method is complete once it is in the metrics file, and the run once its checkpoint is deleted."""

    def __init__(self, directory: RunDirectory, main_task: ClassificationTask) -> None:
        self.directory, self.main_task = directory, main_task
        self.recipe, self.domains = main_task.recipe, main_task.domains
        self.checkpoint_file = directory.path / CHECKPOINT_FILE
        self.metrics = directory.read_metrics() if directory.has_file(METRICS_FILE) else None
        self.is_unfinished = self.metrics is None or directory.has_file(CHECKPOINT_FILE)

    def start_run(self, methods: list[str]) -> RunProgress:
        """Write the metadata of a new run, or check that of a stored one. Return how far `methods` have trained."""
        directory, fingerprint = self.directory, self.domains.compute_fingerprint()
        checkpoint = read_checkpoint(self.checkpoint_file, fingerprint) if directory.has_file(CHECKPOINT_FILE) else None
        if self.metrics is None and not directory.has_file(WEIGHTS_FILE):
            directory.write_metadata(self.recipe, self.domains)
            write_holdout(directory.path, self.recipe, self.domains)
            return RunProgress(methods, None, checkpoint)
        directory.require_same_data(self.domains.classes, fingerprint)
        finished_methods = [result.method for result in self.metrics.method_results] if self.metrics else []
        remaining_methods = [method for method in methods if method not in finished_methods]
        if not (remaining_methods or checkpoint):
            log.info("%s is finished already.", directory.path)
        return RunProgress(remaining_methods, directory.read_weights(), checkpoint)

    @contextmanager
    def record_method(
        self, task: ClassificationTask, checkpoint: Checkpoint | None, is_trained: bool
    ) -> Iterator[ClassificationMonitor]:
        """Yield the monitor for `task`. On leaving, save its weights unless it `is_trained` already, and score it."""
        method, is_main = task.recipe.method, task is self.main_task
        first_step = task.recipe.train.steps + 1 if is_trained else int(checkpoint["step"]) + 1 if checkpoint else 0
        start_time = time.monotonic() - (checkpoint["seconds"] if checkpoint else 0)
        if checkpoint:
            log.info("Resuming %s at step %d.", method, first_step - 1)
        history = History.from_state_dict(checkpoint["history"] if checkpoint else {})
        log_directory = self.directory.path / TENSORBOARD_DIRECTORY / method
        with closing(TensorBoardLogger(log_directory, self.domains.classes, first_step)) as logger:
            try:
                yield ClassificationMonitor(
                    task, not is_main, self.checkpoint_file, logger, history, self._embedding_log, start_time
                )
            except DivergedError as error:
                raise self._add_recovery_hint(error, task) from None
            if not is_trained:
                self.directory.write_history(method, history)
            if is_main and not is_trained:
                self.directory.write_weights(task.ema_model)
            test = self._infer_test_set(task)
            outputs = self._write_reference_and_summary(test) if is_main else None
            score = self._score_method(task, test, outputs, logger) if test else None
        comparison = self._compare_with_parent(test, outputs.novelty) if outputs else None
        self._add_result(MethodResult(method, round(time.monotonic() - start_time, 1), score), comparison)

    def finish_run(self) -> Metrics:
        """Write the report, and delete the checkpoint."""
        assert self.metrics is not None
        if self.is_unfinished:
            if self.recipe.log.report:
                if not self.directory.has_file(SUMMARY_FILE):
                    self._write_reference_and_summary(self._infer_test_set(self.main_task))
                self.metrics = write_report(self.directory)
            self.checkpoint_file.unlink(missing_ok=True)
        return self.metrics

    @cached_property
    def _embedding_log(self) -> EmbeddingLog | None:
        if not self.recipe.log.snapshots:
            return None
        sample, images = select_embedding_sample(self.domains, self.recipe.log.embedded)
        log_directory = self.directory.path / TENSORBOARD_DIRECTORY / self.recipe.method
        return EmbeddingLog(images, Projector(log_directory, sample, self.domains.classes))

    def _infer_test_set(self, task: ClassificationTask) -> SplitOutputs | None:
        test = self.domains.test
        return SplitOutputs(test, task.infer_images(test.images)) if test else None

    @cached_property
    def _spot_check(self) -> SplitOutputs | None:
        split = Holdout.read(self.directory.path).find_spot_check_samples(self.domains)
        return SplitOutputs(split, self.main_task.infer_images(split.images)) if split else None

    def _score_method(
        self, task: ClassificationTask, test: SplitOutputs, outputs: DomainOutputs | None, logger: TensorBoardLogger
    ) -> Score:
        """Score `test`. Rejections count if the user gave unknown samples, to train on or to test on."""
        labels, domains = test.split.labels, self.domains
        confusion = compute_confusion_matrix(labels, test.predictions, task.class_count)
        logger.log_test_results(confusion, task.recipe.train.steps)
        if not (UNKNOWN in labels or domains.unknown or UNKNOWN in domains.negatives.labels):
            return compute_score(confusion)
        novelty = (outputs or calibrate_novelty(task)).novelty(test.outputs).numpy()
        score = compute_score(confusion, compute_open_set_score(labels, test.predictions, novelty))
        return replace(score, known_accuracy=compute_known_accuracy(labels, test.predictions, novelty))

    def _compare_with_parent(self, test: SplitOutputs | None, novelty: NoveltyScorer) -> ParentComparison | None:
        """Compare the main model with the run at `model.weights`, on `test` and the spot check. Note any obstacle."""
        task, domains, parent_directory = self.main_task, self.domains, find_parent_run(self.recipe)
        if parent_directory is None or {*parent_directory.read_metadata().classes}.isdisjoint(domains.classes):
            return None
        comparison, reason = None, "no labelled image is held out. Set data.test, or answer dirl suggest's spot check."
        if splits := [split for split in (test, self._spot_check) if split]:
            images = reduce(SampleSet.concatenate, (split.split for split in splits))
            outputs = Outputs.concatenate_rows(split.outputs for split in splits)
            predictions, lineage = name_predictions(outputs, novelty, domains.classes), self.directory.read_lineage()
            try:
                parent = load_parent_run(parent_directory, self.recipe, task.provider.device, task.model.backbone)
                comparison = compare_with_parent(parent, images, predictions, self.recipe, domains, lineage)
            except DirlError as error:
                reason = str(error)
        if comparison is None:
            domains.findings.notes.append(note := f"This run is not compared with {parent_directory.path}: {reason}")
            log.warning("%s", note)
        return comparison

    def _write_reference_and_summary(self, test: SplitOutputs | None) -> DomainOutputs:
        task, domains = self.main_task, self.domains
        outputs = calibrate_novelty(task)
        self.directory.write_reference(Reference.from_outputs(outputs, domains))
        if self.recipe.log.report:
            diagnostics = None
            if outputs.real:
                diagnostics = compute_diagnostics(
                    task.get_evaluation_model(), outputs, self.recipe, domains.class_prior
                )
            sample = self._embedding_log.projector.sample if self._embedding_log else None
            summary = build_summary(outputs, test, diagnostics, sample, domains.classes, self._spot_check)
            self.directory.write_summary(summary)
        return outputs

    def _add_result(self, result: MethodResult, comparison: ParentComparison | None) -> None:
        if self.metrics is None:
            notes, in_target_count = self.domains.findings.notes, self.domains.test_in_target_count
            self.metrics = Metrics(**vars(result), comparison=comparison, test_in_target=in_target_count, notes=notes)
        else:
            self.metrics.baselines[result.method] = result
        self.directory.write_metrics(self.metrics)

    def _add_recovery_hint(self, error: DivergedError, task: ClassificationTask) -> DirlError:
        if task is not self.main_task:
            return DirlError(
                f"In the baseline {task.recipe.method}, {error} The model in {self.directory.path} is complete."
            )
        if not self.directory.has_file(CHECKPOINT_FILE):
            return error
        return DirlError(f"{error} To start from the last checkpoint, add model.weights={self.checkpoint_file}")

"""The `evaluate` operation: score a finished run on new data, and measure the domain shift."""

import csv
import logging
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, overload

import numpy as np
import torch

from dirl.classification.predictor import DATA_ROLE, Run
from dirl.commands.evaluate_detector import DetectionEvaluation, evaluate_detector
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.sample_set import sample_rows
from dirl.data.samples import Indices, Sample
from dirl.data.stream import encode_known_labels
from dirl.detection.predictor import DetectorRun
from dirl.errors import DirlError
from dirl.metrics.accuracy import (
    ClassScore,
    Score,
    compute_class_scores,
    compute_confusion_matrix,
    compute_known_accuracy,
    compute_open_set_score,
    compute_score,
)
from dirl.metrics.calibration import Calibration, ThresholdScore, compute_threshold_scores, measure_calibration
from dirl.metrics.embedding_sample import Embedding, EmbeddingSample
from dirl.metrics.rejection import RejectionScore, compute_rejection_scores
from dirl.metrics.thumbnails import create_thumbnail
from dirl.recipe.in_memory import is_path
from dirl.report.figures import draw_confusion_matrix, save_png
from dirl.report.projector import Projector
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.runs.directory import LABELLED_FILE, METRICS_FILE, METRICS_FORMAT, RunDirectory
from dirl.runs.lineage import TrainingOverlap
from dirl.runs.reference import Reference
from dirl.storage.csv_files import write_csv
from dirl.storage.files import check_output_directory, create_output_directory, write_json

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class LabelledMetrics:
    """The metrics that require ground-truth labels."""

    test: Score
    classes: list[ClassScore]
    calibration: Calibration
    thresholds: list[ThresholdScore]
    confusion: Indices  # [K, K], indexed by true class, then by predicted class
    in_target_count: int  # the number of scored images that the run or an ancestor adapted to, without their labels


@dataclass(frozen=True)
class Evaluation:
    folder: Path
    predicted: dict[str, int]  # the number of predictions of each class
    scored: LabelledMetrics | None  # None without labels
    shift: dict[str, float]  # relative to the run's source images; predictions replace missing labels
    novel: float | None  # the fraction predicted unknown; about 0.05 if every image is of a known class
    max_novelty: float
    rejections: list[RejectionScore]  # at several values of `max_novelty`; empty if the run has no novelty


@overload
def evaluate(run: Run, data: Any, out: str | Path | None = None, skip_bad: bool = False) -> Evaluation: ...
@overload
def evaluate(
    run: DetectorRun, data: Any, out: str | Path | None = None, skip_bad: bool = False
) -> DetectionEvaluation: ...
def evaluate(
    run: Run | DetectorRun, data: Any, out: str | Path | None = None, skip_bad: bool = False
) -> Evaluation | DetectionEvaluation:
    """Score `run` on the labelled images of `data`. For a classifier, also measure the domain shift of all of them.

    The files are written to the directory `out`, by default RUN/eval/NAME.

    >>> dirl.evaluate(dirl.load_run("runs/photos"), "held_out").scored.test.accuracy
    >>> dirl.evaluate(dirl.load_run("runs/detection"), "held_out.json").scored.test.ap
    """
    check_output_directory(out)
    stem = Path(data).resolve().stem if is_path(data) else ""
    name = "".join(character if character.isalnum() else "_" for character in stem) or "data"
    if isinstance(run, DetectorRun):
        return evaluate_detector(run, data, out, run.folder / "eval" / name, skip_bad)
    return _evaluate_classifier(run, data, out, run.folder / "eval" / name, skip_bad)


def _evaluate_classifier(
    run: Run, data: Any, out: str | Path | None, default_directory: Path, skip_bad: bool
) -> Evaluation:
    outputs = _DatasetOutputs(run, run.list_samples(data, skip_bad), skip_bad)
    logits = outputs.logits / run.temperature
    has_label, overlap = outputs.labels != -1, outputs.overlap
    if trained_count := int((has_label & overlap.labelled).sum()):
        log.warning(
            "%s images are not scored, because the run or an ancestor trained on their labels.", f"{trained_count:,}"
        )
    if in_source_count := int((has_label & overlap.source & ~overlap.labelled).sum()):
        log.warning(
            "%s images were in the data.source of the run or an ancestor, so the score is optimistic.",
            f"{in_source_count:,}",
        )
    scored = _compute_labelled_metrics(logits, outputs, run)
    predictions = logits.argmax(dim=1).numpy()
    counts = np.bincount(predictions, minlength=len(run.classes)).tolist()
    held_out_labels = np.where(overlap.labelled, -1, outputs.labels)
    rejections = compute_rejection_scores(held_out_labels, predictions, outputs.novelty, run.max_novelty)

    directory = create_output_directory(out, default_directory)
    with closing(TensorBoardLogger(directory, run.classes)) as logger:
        if scored:
            logger.log_test_results(scored.confusion, 0)
        shift = _log_domain_shift(run.reference, outputs, run.classes, directory, logger)
    unknown_fraction = next((score.rejected for score in rejections if score.max_novelty == run.max_novelty), None)
    predicted = dict(zip(run.classes, counts, strict=True))
    evaluation = Evaluation(directory, predicted, scored, shift, unknown_fraction, run.max_novelty, rejections)
    _write_evaluation(evaluation, run)
    return evaluation


class _DatasetOutputs:
    """The logits and novelty of all `samples`, and the features and thumbnails of a subset, from a single pass."""

    def __init__(self, run: Run, samples: list[Sample], skip_bad: bool) -> None:
        embedded_identities = {samples[row].identity for row in sample_rows(len(samples), run.recipe.log.embedded)}
        self.embedded_rows: list[int] = []
        self.paths, self.features, self.thumbnails = [], [], []
        logits, novelty, labels, overlaps = [], [], [], []
        lineage = RunDirectory(run.folder).read_lineage()
        image_count = 0
        for batch in run.read_batches(samples, encode_known_labels(DATA_ROLE, samples, run.classes), skip_bad):
            outputs = run.compute_outputs(batch.images)
            for row, sample in enumerate(batch.samples):
                if sample.identity in embedded_identities or not self.embedded_rows:
                    self.embedded_rows.append(image_count + row)
                    self.paths.append(sample.path)
                    self.features.append(outputs.features[row].clone())
                    self.thumbnails.append(create_thumbnail(batch.images.read(slice(row, row + 1))[0]))
            image_count += len(batch)
            logits.append(outputs.logits)
            novelty.append(run.reference.novelty(outputs))
            labels.append(batch.labels)
            overlaps.append(lineage.find_overlap(batch, run.recipe.data, run.preprocessing))
        if not image_count:
            raise DirlError("DATA: none of its images can be read.")
        self.logits, self.novelty = torch.cat(logits), torch.cat(novelty).double().numpy()
        self.labels, self.overlap = np.concatenate(labels), TrainingOverlap(*np.concatenate(overlaps, axis=1))


def _compute_labelled_metrics(logits: torch.Tensor, outputs: _DatasetOutputs, run: Run) -> LabelledMetrics | None:
    """Score the temperature-scaled `logits` [N, K] on the labels that were not trained on.

    Return None if none of them is a known class.
    """
    is_known = ~outputs.overlap.labelled & (outputs.labels >= 0)
    if not is_known.any():
        return None
    classes, predictions = run.classes, logits.argmax(dim=1).numpy()
    is_labelled = ~outputs.overlap.labelled & (outputs.labels != -1)  # includes the images labelled unknown
    novelty = outputs.novelty / run.max_novelty  # so that the threshold is 1
    open_set = compute_open_set_score(outputs.labels[is_labelled], predictions[is_labelled], novelty[is_labelled])
    confusion = compute_confusion_matrix(outputs.labels[is_known], predictions[is_known], len(classes))
    probabilities = logits[torch.from_numpy(is_known)].softmax(dim=1)
    labels = torch.from_numpy(outputs.labels[is_known])
    test = compute_score(confusion, open_set)
    if open_set or _has_unknown_samples(run):
        known_accuracy = compute_known_accuracy(outputs.labels[is_known], predictions[is_known], novelty[is_known])
        test = replace(test, known_accuracy=known_accuracy)
    return LabelledMetrics(
        test=test,
        classes=compute_class_scores(confusion, classes),
        calibration=measure_calibration(probabilities, labels),
        thresholds=compute_threshold_scores(probabilities, labels, classes),
        confusion=confusion,
        in_target_count=int((is_known & outputs.overlap.target).sum()),
    )


def _has_unknown_samples(run: Run) -> bool:
    """Return whether the user gave `run` negatives, removed one of its classes, or labelled an image as unknown."""
    labels = [*run.recipe.data.class_names.values()]
    if (file := run.folder / LABELLED_FILE).is_file():
        with file.open(encoding="utf-8-sig", errors="replace", newline="") as stream:
            labels += [row.get("label") for row in csv.DictReader(stream)]
    is_unknown_label = (label and label not in run.classes and label.casefold() == UNKNOWN_LABEL for label in labels)
    return bool(run.recipe.data.negatives) or any(is_unknown_label)


def _log_domain_shift(
    reference: Reference, outputs: _DatasetOutputs, classes: list[str], directory: Path, logger: TensorBoardLogger
) -> dict[str, float]:
    """Write the projector files and shift scalars for the source sample and `outputs`, and return the scalars."""
    if not (source_count := len(reference.source_labels)):
        return {}
    sample = EmbeddingSample(
        np.concatenate([reference.source_thumbnails.numpy(), outputs.thumbnails]),
        np.concatenate([reference.source_labels.numpy(), outputs.labels[outputs.embedded_rows]]),
        [""] * source_count + outputs.paths,
        source_count,
    )
    embedding = Embedding(
        torch.cat([reference.source_features, torch.stack(outputs.features)]).numpy(),
        torch.cat([reference.source_predictions, outputs.logits[outputs.embedded_rows].argmax(dim=1)]).numpy(),
    )
    Projector(directory, sample, classes).add_snapshot(f"eval, {directory.name}", embedding)
    shift = sample.measure_shift(embedding)
    assert shift is not None
    logger.log_shift(shift, sample.is_labelled, 0)
    return shift.measures


def _write_evaluation(evaluation: Evaluation, run: Run) -> None:
    directory = evaluation.folder
    metrics: dict[str, Any] = {
        "format": METRICS_FORMAT,
        "temperature": run.temperature,
        "predicted": evaluation.predicted,
        "shift": evaluation.shift,
        "novel": evaluation.novel,
        "max_novelty": evaluation.max_novelty,
    }
    if evaluation.rejections:
        write_csv(directory / "novelty.csv", RejectionScore._fields, evaluation.rejections)
    if scored := evaluation.scored:
        metrics["test"] = asdict(scored.test) | {"interval": scored.test.interval}
        metrics["test_in_target"] = scored.in_target_count
        bins = [calibration_bin._asdict() for calibration_bin in scored.calibration.bins]
        metrics["calibration"] = {"error": scored.calibration.error, "bins": bins}
        write_csv(directory / "classes.csv", ClassScore._fields, scored.classes)
        write_csv(directory / "thresholds.csv", ThresholdScore._fields, scored.thresholds)
        rows = ([name, *counts] for name, counts in zip(run.classes, scored.confusion.tolist(), strict=True))
        write_csv(directory / "confusion.csv", ["true \\ predicted", *run.classes], rows)
        save_png(directory / "confusion.png", draw_confusion_matrix(scored.confusion, run.classes))
    write_json(directory / METRICS_FILE, metrics)

"""The `evaluate` operation for a detector: COCO's average precision on annotated frames."""

import logging
from collections import Counter
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dirl.classification.predictor import DATA_ROLE
from dirl.data.formats.annotated_image import Annotation
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet
from dirl.data.stream import log_and_raise
from dirl.data.validation.report import ValidationReport
from dirl.detection.frames import Frame
from dirl.detection.predictor import DetectorRun
from dirl.detection.run_files import DetectionScore
from dirl.detection.scoring import encode_truths
from dirl.errors import DirlError
from dirl.metrics.average_precision import Matches, OperatingPoint, match_detections
from dirl.runs.directory import METRICS_FILE, METRICS_FORMAT, RunDirectory
from dirl.runs.lineage import Lineage, TrainingOverlap
from dirl.storage.csv_files import write_csv
from dirl.storage.files import create_output_directory, write_json

SCORE_THRESHOLDS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9)

log = logging.getLogger("dirl")


class DetectionClassScore(NamedTuple):
    label: str
    boxes: int  # the true boxes
    ap: float | None  # None without true boxes
    ap50: float | None
    # At the run's threshold and an IoU of 0.5.
    precision: float | None
    recall: float | None


@dataclass(frozen=True)
class AnnotatedMetrics:
    """The metrics that require true boxes."""

    test: DetectionScore
    classes: list[DetectionClassScore]
    in_target_count: int  # the number of scored frames that the run or an ancestor adapted to, without their labels


@dataclass(frozen=True)
class DetectionEvaluation:
    folder: Path
    frame_count: int
    threshold: float
    predicted: dict[str, int]  # the number of boxes of each class at `threshold`
    thresholds: list[OperatingPoint]  # empty if no frame is annotated; frames that are annotated as empty suffice
    scored: AnnotatedMetrics | None  # None without true boxes


def evaluate_detector(
    run: DetectorRun, data: Any, out: str | Path | None, default_directory: Path, skip_bad: bool
) -> DetectionEvaluation:
    """Score `run` on the annotated frames of `data`, and write the files to `out` or else `default_directory`."""
    images, report = run.list_frames(data, skip_bad), ValidationReport()
    all_truths = encode_truths(DATA_ROLE, images, run.classes, run.recipe.data, report)
    log_and_raise(report, skip_bad=False)
    truth_by_image = dict(zip(map(id, images), all_truths, strict=True))
    lineage = RunDirectory(run.folder).read_lineage()
    detections, truths, box_counts = [], [], Counter[int]()
    frame_count = trained_count = in_target_count = 0
    for outputs in run.compute_outputs(run.read_frames(images, skip_bad)):
        frame_count += 1
        box_counts.update(outputs.detected.labels[outputs.detected.scores >= run.threshold].tolist())
        if (truth := truth_by_image[id(outputs.frame.image)]) is None:
            continue
        if (overlap := _find_overlap(lineage, outputs.frame, run)).labelled[0]:
            trained_count += 1
            continue
        in_target_count += int(overlap.target[0])
        detections.append(outputs.detected)
        truths.append(truth)
    if not frame_count:
        raise DirlError("DATA: none of its frames can be read.")
    if trained_count:
        log.warning(
            "%s frames are not scored, because the run or an ancestor trained on their boxes.", f"{trained_count:,}"
        )
    matches = match_detections(detections, truths, len(run.classes))
    thresholds = sorted({*SCORE_THRESHOLDS, run.threshold}) if truths else []
    evaluation = DetectionEvaluation(
        create_output_directory(out, default_directory),
        frame_count,
        run.threshold,
        {name: box_counts[label] for label, name in enumerate(run.classes)},
        [matches.compute_operating_point(threshold) for threshold in thresholds],
        _compute_annotated_metrics(matches, run, in_target_count) if np.any(matches.true_counts) else None,
    )
    _write_evaluation(evaluation)
    return evaluation


def _find_overlap(lineage: Lineage, frame: Frame, run: DetectorRun) -> TrainingOverlap:
    samples, pixels = [frame.image.make_sample(Annotation(None))], ImageStore.from_arrays([frame.pixels])
    config = run.recipe.data.model_copy(update={"image_size": run.model.frame_size, "fit": "pad"})
    return lineage.find_overlap(SampleSet.from_unlabelled(samples, pixels), config, run.preprocessing)


def _compute_annotated_metrics(matches: Matches, run: DetectorRun, in_target_count: int) -> AnnotatedMetrics:
    result, class_scores = matches.compute_average_precision(), []
    for label, name in enumerate(run.classes):
        point, box_count = matches.compute_operating_point(run.threshold, label), int(matches.true_counts[label])
        ap, ap50 = result.class_ap[label], result.class_ap50[label]
        class_scores.append(DetectionClassScore(name, box_count, ap, ap50, point.precision, point.recall))
    class_ap = dict(zip(run.classes, result.class_ap, strict=True))
    test = DetectionScore(result.ap, result.ap50, matches.frame_count, class_ap)
    return AnnotatedMetrics(test, class_scores, in_target_count)


def _write_evaluation(evaluation: DetectionEvaluation) -> None:
    metrics: dict[str, Any] = {
        "format": METRICS_FORMAT,
        "threshold": evaluation.threshold,
        "predicted": evaluation.predicted,
        "frames": evaluation.frame_count,
    }
    if evaluation.thresholds:
        write_csv(evaluation.folder / "thresholds.csv", OperatingPoint._fields, evaluation.thresholds)
    if scored := evaluation.scored:
        metrics |= {"test": asdict(scored.test), "test_in_target": scored.in_target_count}
        write_csv(evaluation.folder / "classes.csv", DetectionClassScore._fields, scored.classes)
    write_json(evaluation.folder / METRICS_FILE, metrics)

"""Score a trained detector, and write its metrics and its report."""

from collections.abc import Iterator
from copy import deepcopy
from dataclasses import replace
from itertools import islice

import numpy as np
import torch

from dirl.data.image_store import ImageStore
from dirl.data.role import TEST
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.decode_report import DecodeReporter
from dirl.data.validation.report import ValidationReport
from dirl.detection.boxes import compute_areas, compute_sizes, crop_windows, make_squares
from dirl.detection.data import DetectionData
from dirl.detection.frames import decode_frames
from dirl.detection.predictor import DetectorRun, FrameOutputs
from dirl.detection.resolve import find_parent_detector
from dirl.detection.run_files import DetectionMetrics, DetectionScore, load_detector
from dirl.detection.scoring import encode_truths
from dirl.detection.task import DetectionTask
from dirl.metrics.average_precision import ScoredBoxes, compute_average_precision
from dirl.report.detection_report import DetectionTestResult, write_detection_report
from dirl.report.detection_summary import DetectedFrame
from dirl.runs.directory import RunDirectory
from dirl.runs.history import History
from dirl.transforms.views import to_float_images, to_uint8_images

MAX_REPORTED_TEST_FRAMES = 300


def evaluate_detector(directory: RunDirectory, task: DetectionTask, history: History) -> DetectionMetrics:
    """Return the metrics of the trained `task`, without its duration, and write its report."""
    recipe, data, model = task.recipe, task.data, task.ema_model.train().eval()
    run = DetectorRun(directory.path, recipe, data.classes, data.preprocessing, model, recipe.detection.threshold)
    notes = [*data.findings.notes, *filter(None, [task.drift_note])]
    metrics = DetectionMetrics(
        method=recipe.method,
        seconds=0,
        test_in_target=data.test_in_target_count,
        object_size=recipe.detection.object_size or task.state.object_size,
        notes=notes,
    )
    frames: list[DetectedFrame] = []
    if data.test:
        metrics.test = score_detector(run, data, frames)
        if "source_only" in recipe.baselines:
            source_model = deepcopy(model, {id(model.encoder): model.encoder})
            source_model.load_state_dict(task.state.source_weights, strict=False)
            is_adapted = task.state.source_weights and not task.drift_note
            source_run = replace(run, model=source_model)
            metrics.test_before_adaptation = score_detector(source_run, data) if is_adapted else metrics.test
        if parent := find_parent_detector(recipe):
            parent_model, parent_classes = load_detector(parent).to(task.device), parent.read_metadata().classes
            metrics.test_of_parent = score_detector(replace(run, model=parent_model, classes=parent_classes), data)
    if recipe.log.report:
        test, initial = metrics.test, metrics.test_before_adaptation
        result = (
            None
            if test is None
            else DetectionTestResult(
                test.ap,
                test.ap50,
                [*test.class_ap.values()],
                test.count,
                initial.ap if initial else None,
                metrics.test_of_parent.class_ap if metrics.test_of_parent else None,
            )
        )
        shown_frames = frames or _detect_in_real_frames(task)
        metrics.verdict = write_detection_report(
            directory.path,
            data.classes,
            shown_frames,
            run.threshold,
            _list_examples(data),
            history.curves,
            result,
            notes,
        )
    return metrics


def score_detector(run: DetectorRun, data: DetectionData, frames: list[DetectedFrame] | None = None) -> DetectionScore:
    """Return the AP of `run` on `data.test`, matching classes by name. The first results are appended to `frames`."""
    config, scale, report = run.recipe.data, data.preprocessing.target_scale, ValidationReport()
    # Loading the data has already reported on these frames.
    test_frames = decode_frames(data.test, config, run.model.frame_size, scale, DecodeReporter(TEST, scale, report))
    labels = np.array([data.classes.index(name) if name in data.classes else -1 for name in run.classes])
    images, detections = [], []
    for outputs in run.compute_outputs(test_frames):
        detected = outputs.detected._replace(labels=labels[outputs.detected.labels])
        images.append(outputs.frame.image)
        is_kept = detected.labels >= 0
        detections.append(ScoredBoxes(detected.boxes[is_kept], detected.labels[is_kept], detected.scores[is_kept]))
        if frames is not None and len(frames) < MAX_REPORTED_TEST_FRAMES:
            frames.append(_to_detected_frame(outputs))
    truths = [truth for truth in encode_truths(TEST, images, data.classes, config, report) if truth]
    result = compute_average_precision(detections, truths, len(data.classes))
    class_ap = {name: ap for name, ap in zip(data.classes, result.class_ap, strict=True) if name in run.classes}
    return DetectionScore(result.ap, result.ap50, len(images), class_ap)


def _to_detected_frame(outputs: FrameOutputs) -> DetectedFrame:
    frame, detected = outputs.frame, outputs.detected
    corners = frame.letterbox.to_input_corners(detected.boxes.tolist())
    boxes = np.concatenate([corners[:, :2], corners[:, 2:] - corners[:, :2]], axis=1)
    return DetectedFrame(frame.image.path, frame.pixels, boxes, detected.labels, detected.scores)


def _detect_in_real_frames(task: DetectionTask) -> Iterator[DetectedFrame]:
    if not task.frames:
        return
    corners, scores, labels = (tensor.cpu() for tensor in islice(task.frames.detect_parts(), 3))
    boxes, frames = torch.cat([corners[..., :2], compute_sizes(corners)], dim=2), task.data.frames
    for image, *tensors in zip(frames.images, frames.pixels, boxes, labels, scores, strict=True):
        yield DetectedFrame(image.path, *(tensor.numpy() for tensor in tensors))


def _list_examples(data: DetectionData) -> SampleSet:
    """Return the renders, and for each class that has none, a crop of its largest box in the simulated scenes."""
    examples, (boxes, labels) = data.renders, data.scenes.annotations
    for label in {*range(len(data.classes))} - {*examples.labels.tolist()}:
        if not (labels == label).any():
            continue
        row, column = divmod(int((compute_areas(boxes) * (labels == label)).argmax()), labels.shape[1])
        window = make_squares(boxes[row, column]).view(1, 1, 4)
        crop = crop_windows(to_float_images(data.scenes.pixels[row : row + 1]), window, examples.images.size)
        images = ImageStore.from_arrays([*to_uint8_images(crop).numpy()])
        examples = examples.concatenate(SampleSet([Sample(data.scenes.images[row].path)], images, np.array([label])))
    return examples

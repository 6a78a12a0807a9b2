"""The label queries for a detector: groups of similar boxes, cropped from the target's frames."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from torchvision.ops import box_convert, box_iou

from dirl.active_learning.cluster_selection import Candidates, select_groups
from dirl.active_learning.groups import build_query, compute_max_group_size, list_labels
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.table import list_table
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.data.samples import Box, Sample
from dirl.data.validation.report import ValidationReport
from dirl.detection.predictor import DetectorRun
from dirl.errors import DirlError
from dirl.report.box_crops import crop_box
from dirl.report.class_thumbnails import read_class_thumbnails
from dirl.report.labelling import LabellingPage
from dirl.runs.directory import LABELLED_FILE
from dirl.runs.holdout import TABLE_SUFFIXES

MAX_FRAMES, CROP_SIDE = 500, 128
# Boxes down to this fraction of the run's threshold are candidates, as they include the parts that it misses.
MIN_THRESHOLD_FRACTION = 0.5
# A box is the same object as a labelled or skipped box above this IoU.
SAME_OBJECT_IOU = 0.5


def build_box_labelling_page(run: DetectorRun, images: Sequence[AnnotatedImage], group_count: int) -> LabellingPage:
    """Return up to `group_count` groups of the boxes that `run` finds in `images`, and that have no answer yet.

    The prediction for a box below `run.threshold` is unknown.
    """
    labels, unknown_index = list_labels(run.classes)
    answered_boxes = _read_answered_boxes(run, images)
    frames = run.read_frames([images[row] for row in sample_rows(len(images), MAX_FRAMES)])
    samples, crops, predictions, probabilities, features, answered_features = [], [], [], [], [], []
    for frame, detected, frame_probabilities, frame_features in run.compute_outputs(frames):
        for row in np.flatnonzero(detected.scores >= MIN_THRESHOLD_FRACTION * run.threshold):
            box = Box(*detected.boxes[row].tolist())
            sample = frame.image.make_sample(Annotation(None, box))
            if overlaps_any(box, answered_boxes[sample.identity[:2]]):
                answered_features.append(frame_features[row])
                continue
            samples.append(sample)
            crops.append(crop_box(frame.pixels, frame.letterbox.to_input_corners([box])[0].tolist(), CROP_SIDE))
            predictions.append(detected.labels[row] if detected.scores[row] >= run.threshold else unknown_index)
            probabilities.append(frame_probabilities[row, : len(labels)])
            features.append(frame_features[row])
    if not samples:
        raise DirlError(
            f"The detector finds no unlabelled box that scores at least {MIN_THRESHOLD_FRACTION * run.threshold:g}. "
            "Pass other frames as --target, or a lower --threshold."
        )

    photos = SampleSet(samples, ImageStore.from_arrays(crops), np.array(predictions))
    logits = torch.from_numpy(np.stack(probabilities)).clamp(min=torch.finfo().tiny).log()
    candidates = Candidates(
        photos.images, torch.from_numpy(np.stack(features)), logits, torch.from_numpy(photos.labels)
    )
    labelled_features = torch.from_numpy(np.stack(answered_features)) if answered_features else None
    groups = select_groups(candidates, labelled_features, group_count, compute_max_group_size(group_count))
    queries = [build_query(candidates, np.array(group.rows), group.size) for group in groups]
    # There is no spot check: a sample of the detector's own boxes cannot show the parts that it misses.
    renders = read_class_thumbnails(run.folder)
    return LabellingPage(photos, labels, unknown_index, renders, queries, spot_check=[], shows_detections=True)


def _read_answered_boxes(run: DetectorRun, images: Sequence[AnnotatedImage]) -> defaultdict[object, list[Box]]:
    """Return the labelled and skipped boxes in the label tables of `run`, by frame. A row number indexes `images`."""
    boxes: defaultdict[object, list[Box]] = defaultdict(list)
    target: list[Sample] = [image.make_sample(Annotation(None)) for image in images]
    for table in (run.folder / LABELLED_FILE, *map(Path, run.recipe.data.labelled or [])):
        # The run's own table has every label, so a user's table that has moved loses only its skipped boxes.
        with suppress(DirlError, OSError):
            for sample in (
                list_table(table, ValidationReport(), target) if table.suffix.lower() in TABLE_SUFFIXES else ()
            ):
                if sample.box:
                    boxes[sample.identity[:2]].append(sample.box)
    return boxes


def overlaps_any(box: Box, other_boxes: list[Box]) -> bool:
    corners = box_convert(torch.tensor([box, *other_boxes], dtype=torch.float32), "xywh", "xyxy")
    return bool((box_iou(corners[:1], corners[1:]) > SAME_OBJECT_IOU).any())

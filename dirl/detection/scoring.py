"""Conversion of annotations and of the network's outputs to the arrays that average precision is computed from."""

from collections.abc import Sequence

import numpy as np

from dirl.data.classes import encode_labels, match_labels_by_value
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.role import Role
from dirl.data.samples import Box, Indices
from dirl.data.validation.report import ValidationReport
from dirl.detection.frames import Letterbox
from dirl.detection.network import Detections
from dirl.errors import format_examples
from dirl.metrics.average_precision import ScoredBoxes, TrueBoxes
from dirl.recipe.data import DataConfig

BOX_DECIMALS = 2


def encode_truths(
    role: Role, images: Sequence[AnnotatedImage], classes: list[str], config: DataConfig, report: ValidationReport
) -> list[TrueBoxes | None]:
    """Return the true boxes of each of `images`, or None for a frame whose objects are not annotated with boxes.

    Like a crowd, a box need not be found if its occlusion exceeds `data.boxes.max_occlusion`, or if its centre is
    outside `data.target_region`. Labels that are not in `classes` are added to the problems of `report`.
    """
    samples = [image.make_sample(annotation) for image in images for annotation in image.boxes]
    if paths := [sample.path for sample in samples if sample.label is None]:
        report.problems.append(
            f"{role.name}: {len(paths):,} boxes have no label ({format_examples([*dict.fromkeys(paths)])}). "
            "Give each a class, or 'unknown'."
        )
    samples = match_labels_by_value(role.name, samples, classes, report)
    labels = encode_labels(role.name, samples, classes, report, "data.source" if role.in_recipe else "the run")
    frame_labels = np.split(labels, np.cumsum([len(image.boxes) for image in images], dtype=int))
    return [
        None
        if image.annotations and not image.boxes
        else TrueBoxes(
            np.array([annotation.box for annotation in image.boxes], float).reshape(-1, 4),
            box_labels,
            np.array([_is_ignored(annotation, config) for annotation in image.boxes], bool),
        )
        for image, box_labels in zip(images, frame_labels[:-1], strict=True)
    ]


def find_visible_boxes(detections: Detections, index: int, letterbox: Letterbox) -> tuple[Indices, ScoredBoxes]:
    """Return the rows and the boxes of frame `index`, in the original frame's pixels.

    Suppressed duplicates are omitted, and so are boxes that lie wholly in the padding.
    """
    corners, scores, labels = (tensor[index].detach().cpu() for tensor in detections[:3])
    boxes = letterbox.to_frame_boxes(corners.float().numpy()).round(BOX_DECIMALS)
    rows = np.flatnonzero((scores > 0).numpy() & (boxes[:, 2:] > 0).all(axis=1))
    return rows, ScoredBoxes(boxes[rows], labels.numpy()[rows], scores.float().numpy()[rows])


def _is_ignored(annotation: Annotation, config: DataConfig) -> bool:
    if annotation.is_crowd or annotation.is_occluded(config.boxes.max_occlusion):
        return True
    if not (config.target_region and (box := annotation.box)):
        return False
    region = Box(*config.target_region)
    return not (0 <= box.x + box.w / 2 - region.x <= region.w and 0 <= box.y + box.h / 2 - region.y <= region.h)

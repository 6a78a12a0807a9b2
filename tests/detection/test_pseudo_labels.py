import pytest
import torch

from dirl.detection.annotations import EMPTY, IGNORED, Annotations
from dirl.detection.network import Detections
from dirl.detection.pseudo_labels import (
    LabellingSettings,
    assign_pseudo_labels,
    describe_drift,
    estimate_object_size,
    measure_drift,
)

SETTINGS = LabellingSettings()
BOXES = torch.tensor([[20.0 * index, 0, 20 * index + 10, 10] for index in range(6)])


def annotate_frames(labels):
    """The same labels of `BOXES` in each of 20 frames."""
    return Annotations(BOXES.expand(20, 6, 4), torch.tensor(labels).expand(20, 6))


def test_boxes_are_accepted_ignored_or_background_and_a_real_label_replaces_its_box():
    scores, labels = torch.tensor([[0.95, 0.9, 0.5, 0.5, 0.05, 0]]), torch.tensor([[0, 0, 0, 1, 1, 1]])
    detections = Detections(BOXES[None], scores, labels, torch.zeros(1, 6, 3), torch.zeros(1, 6, 1))
    labelled = Annotations(BOXES[None, 1:2] + 1, torch.tensor([[2]]))
    # 0.5 is low for class 0, and the best that class 1 has.
    assert assign_pseudo_labels(detections, labelled, 2, SETTINGS).labels.tolist() == [[0, EMPTY, IGNORED, 1, 2, EMPTY]]


@pytest.mark.parametrize(
    ("labels", "reason"),
    [
        ([0, 1, 1, 2, 2, 2], None),
        ([0, IGNORED, 2, 2, 2, 2], None),
        ([0, 2, 2, 2, 2, 2], "kept only"),
        ([0, 0, 2, 2, 2, 2], "kept only"),
        ([0, 1, 0, 1, 0, 1], "grew 2.9 times"),
    ],
    ids=["finds more", "less confident", "loses a class", "merges two classes", "accepts the background"],
)
def test_drift_is_detected_without_labels(labels, reason):
    first, current = annotate_frames([0, 1, IGNORED, 2, 2, 2]), annotate_frames(labels)
    if labels[1] == IGNORED:  # in a few of the frames
        current = current._replace(labels=torch.cat([current.labels[:2], first.labels[2:]]))
    description = describe_drift(measure_drift(first, current, 2, SETTINGS), SETTINGS)
    assert description is None if reason is None else reason in description


def test_the_size_range_brackets_the_parts_and_needs_a_minimum_count():
    annotations = annotate_frames([0, 1, IGNORED, 2, 2, 2])
    low, high = estimate_object_size(annotations, 2, 100, SETTINGS)
    assert 0.05 < low < 0.1 < high < 0.2
    assert estimate_object_size(annotations.take_rows(slice(1)), 2, 100, SETTINGS) is None

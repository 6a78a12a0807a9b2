"""COCO's average precision, against pycocotools."""

import math

import numpy as np
import pytest
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from dirl.metrics.average_precision import ScoredBoxes, TrueBoxes, compute_average_precision, match_detections

CLASS_COUNT = 4


def sample_frame(generator, max_detections):
    """Return detections and true boxes on a coarse grid, so that IoUs and scores tie. The last class has no box."""
    true_count, count = generator.integers(0, 7), generator.integers(0, max_detections)
    true_boxes = generator.integers([0, 0, 4, 4], [8, 8, 14, 14], (true_count, 4)).astype(float)
    true_labels = generator.integers(0, CLASS_COUNT - 1, true_count)
    boxes = generator.integers([0, 0, 0, 4], [8, 8, 14, 14], (count, 4)).astype(float)
    labels = generator.integers(0, CLASS_COUNT, count)
    for row in np.flatnonzero(generator.random(count) < 0.6) if true_count else ():
        index = generator.integers(true_count)
        boxes[row], labels[row] = true_boxes[index] + generator.integers(-1, 2, 4), true_labels[index]
    detections = ScoredBoxes(boxes, labels, generator.random(count).round(1))
    return detections, TrueBoxes(true_boxes, true_labels, generator.random(true_count) < 0.2)


def evaluate_with_pycocotools(detections, truths):
    """Return the AP [T, K] at each IoU threshold, which is −1 for a class without true boxes."""
    annotations = [
        {"image_id": frame, "bbox": box.tolist(), "category_id": int(label), "iscrowd": int(is_crowd), "area": 1}
        for frame, truth in enumerate(truths)
        for box, label, is_crowd in zip(*truth, strict=True)
    ]
    coco = COCO()
    coco.dataset = {
        "images": [{"id": frame} for frame in range(len(truths))],
        "categories": [{"id": label} for label in range(CLASS_COUNT)],
        "annotations": [annotation | {"id": index} for index, annotation in enumerate(annotations, 1)],
    }
    coco.createIndex()
    results = [
        {"image_id": frame, "bbox": box.tolist(), "category_id": int(label), "score": score}
        for frame, detected in enumerate(detections)
        for box, label, score in zip(*detected, strict=True)
    ]
    evaluator = COCOeval(coco, coco.loadRes(results), "bbox")
    evaluator.params.areaRng, evaluator.params.maxDets = evaluator.params.areaRng[:1], [100]
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator.eval["precision"][..., 0, 0].mean(axis=1)


@pytest.mark.parametrize("seed", range(20))
def test_average_precision_equals_that_of_pycocotools(seed):
    generator = np.random.default_rng(seed)
    max_detections = 500 if seed % 10 == 0 else 12
    detections, truths = zip(*(sample_frame(generator, max_detections) for _ in range(10)), strict=True)
    expected = evaluate_with_pycocotools(detections, truths)
    result = compute_average_precision(detections, truths, CLASS_COUNT)
    has_boxes = expected[0] >= 0
    assert result.ap == pytest.approx(expected[:, has_boxes].mean())
    assert result.ap50 == pytest.approx(expected[0, has_boxes].mean())
    assert result.class_ap == pytest.approx([value if value >= 0 else None for value in expected.mean(axis=0)])
    assert result.class_ap50 == pytest.approx([value if value >= 0 else None for value in expected[0]])


def test_average_precision_is_zero_without_detections_and_nan_without_true_boxes():
    nothing = ScoredBoxes(np.empty((0, 4)), np.empty(0, int), np.empty(0))
    truth = TrueBoxes(np.array([[0.0, 0, 5, 5]]), np.array([0]), np.array([False]))
    assert compute_average_precision([nothing], [truth], 2).class_ap == [0, None]
    assert math.isnan(compute_average_precision([nothing], [truth._replace(labels=np.array([-2]))], 2).ap)


def test_operating_point_counts_duplicates_as_false_positives_and_ignores_crowds():
    true_boxes = np.array([[0.0, 0, 10, 10], [20, 0, 10, 10], [40, 0, 30, 30]])
    truth = TrueBoxes(true_boxes, np.zeros(3, int), np.array([False, False, True]))
    boxes = np.array([[0.0, 0, 10, 10], [1, 0, 10, 10], [45, 5, 5, 5], [20, 0, 10, 10]])
    matches = match_detections([ScoredBoxes(boxes, np.zeros(4, int), np.array([0.9, 0.8, 0.7, 0.2]))], [truth], 2)
    assert matches.compute_operating_point(0.5) == (0.5, 0.5, 0.5, 1)
    assert matches.compute_operating_point(0.1, label=0) == (0.1, 2 / 3, 1, 1)
    assert matches.compute_operating_point(0.1, label=1) == (0.1, None, None, 0)

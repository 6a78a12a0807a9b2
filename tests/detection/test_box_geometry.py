"""The fixed-shape box operations, against torchvision's."""

import pytest
import torch
from torchvision import ops

from dirl.detection import boxes as geometry


def make_random_boxes(count):
    return geometry.make_boxes(30 + 40 * torch.rand(count, 2), 10 + 30 * torch.rand(count, 2))


def test_pairwise_iou_equals_torchvision():
    first, second = make_random_boxes(7), make_random_boxes(5)
    torch.testing.assert_close(geometry.compute_pairwise_iou(first, second), ops.box_iou(first, second))


@pytest.mark.parametrize("seed", range(5))
def test_suppression_equals_greedy_nms(seed):
    torch.manual_seed(seed)
    boxes = make_random_boxes(24)
    is_kept = geometry.suppress_duplicates(ops.box_iou(boxes, boxes)[None] > 0.4)[0]
    assert is_kept.nonzero()[:, 0].tolist() == ops.nms(boxes, -torch.arange(24.0), 0.4).tolist()


def test_crops_equal_roi_align():
    images, windows = torch.rand(2, 3, 100, 120), make_random_boxes(6).view(2, 3, 4)
    expected = ops.roi_align(images, [*windows], (8, 12), sampling_ratio=2, aligned=True)
    torch.testing.assert_close(geometry.crop_windows(images, windows, (8, 12)), expected, atol=1e-4, rtol=0)

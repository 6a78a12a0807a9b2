import pytest
import torch

from dirl.transforms.framing import compute_mask_boxes
from dirl.transforms.object_variation import recolour_objects, rotate_objects


def make_bars(count, half_length, half_width, size=(64, 64)):
    """Return layers [count, 4, H, W] of a centred white bar, whose half-extents are in pixels."""
    y, x = (torch.arange(side) + 0.5 - side / 2 for side in size)
    return ((x.abs() < half_length) & (y.abs()[:, None] < half_width)).float().expand(count, 4, *size)


def test_an_object_that_fills_the_image_fills_it_at_every_angle():
    rotated = rotate_objects(make_bars(64, 30, 6), torch.full((64,), 180.0))
    centres, half_extents = compute_mask_boxes(rotated[:, 3])
    torch.testing.assert_close(half_extents.amax(dim=1), torch.full((64,), 30 / 32), atol=0.07, rtol=0)
    assert centres.abs().max() < 0.06
    aspect_ratios = half_extents[:, 0] / half_extents[:, 1]
    assert aspect_ratios.min() < 0.6 < 1.7 < aspect_ratios.max()


@pytest.mark.parametrize("size", [(64, 64), (48, 96)])
def test_a_smaller_object_keeps_its_area(size):
    bars = make_bars(16, 16, 4, size)
    areas = rotate_objects(bars, torch.full((16,), 180.0))[:, 3].sum((1, 2))
    torch.testing.assert_close(areas, bars[:, 3].sum((1, 2)), atol=0, rtol=0.03)


def test_an_angle_of_zero_changes_nothing():
    layer = torch.cat([torch.rand(2, 3, 16, 16), torch.ones(2, 1, 16, 16)], dim=1)
    torch.testing.assert_close(rotate_objects(layer, torch.zeros(2)), layer, atol=1e-5, rtol=0)


def test_recolouring_changes_the_colour_and_keeps_the_shading():
    alpha = make_bars(200, 30, 6)[:, 3:]
    shading = torch.linspace(0.9, 1.1, 64) * alpha
    recoloured = recolour_objects(shading * torch.tensor([0.6, 0.1, 0.1])[:, None, None], alpha)
    colours = recoloured.sum((2, 3), keepdim=True) / shading.sum((2, 3), keepdim=True)
    torch.testing.assert_close(recoloured, colours * shading, atol=1e-4, rtol=0)
    assert colours.flatten(1).argmax(dim=1).bincount().min() > 20

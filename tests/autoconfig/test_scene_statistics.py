import numpy as np
import pytest

from dirl.autoconfig.scene_statistics import (
    compute_overlap_fraction,
    estimate_size_range,
    extract_corner_backgrounds,
    shows_object_size,
)
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Box, Sample


def make_photos(sizes, background):
    """Return photos of red discs, whose diameters are the fractions `sizes` of the image."""
    y, x = (np.mgrid[:64, :64] + 0.5) / 32 - 1
    images = [np.where(np.hypot(x, y)[..., None] < size, (200, 30, 30), background).astype(np.uint8) for size in sizes]
    return SampleSet.from_unlabelled([Sample(f"{size}.png") for size in sizes], ImageStore.from_arrays(images))


@pytest.mark.parametrize("background", [0, 120, 255])
def test_cropped_photos_give_their_margin_and_background_but_no_true_size(background):
    photos = make_photos(np.linspace(0.78, 0.86, 20), background)
    low, high = estimate_size_range(photos)
    assert 0.65 < low < 0.78 < 0.85 < high < 0.95
    assert not shows_object_size(photos)
    assert (extract_corner_backgrounds(photos).read() == background).all()


@pytest.mark.parametrize(("box_count", "tolerance"), [(40, 0), (4000, 0.1)])
def test_the_overlap_fraction_counts_the_boxes_that_intersect_another(box_count, tolerance):
    # Of each four boxes in the row, the first two overlap.
    samples = [Sample("a.png", box=Box(20 * index, 0, 30 if index % 4 == 0 else 10, 10)) for index in range(box_count)]
    assert compute_overlap_fraction(SampleSet.from_unlabelled(samples, None)) == pytest.approx(0.5, abs=tolerance)


def test_photos_from_a_fixed_distance_show_the_true_size():
    assert shows_object_size(make_photos(np.linspace(0.3, 0.8, 20), 120))

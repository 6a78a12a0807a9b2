import cv2
import numpy as np
import pytest

import toy
from dirl.metrics.appearance import AppearanceDifference, measure_appearance

RING = toy.make_shapes(3, side=96)[0][2]
CLEAN = np.where(RING > 80, 180.0, 60.0)


def measure_pixels(pixels, backdrop=0):
    return measure_appearance(
        np.dstack([pixels.round().clip(0, 255), np.broadcast_to(backdrop, (96, 96))]).astype(np.uint8)
    )


def test_brightness_and_colour_are_in_8_bit_levels():
    assert measure_pixels(np.full((96, 96, 3), [200, 100, 40])) == pytest.approx(
        (123.06, 0, 160, 160, -20, 0, 0), abs=0.01
    )
    assert measure_pixels(np.tile([[[50] * 3, [150] * 3]], (96, 48, 1)))[:2] == pytest.approx((100, 50))


@pytest.mark.parametrize("deviation", [3, 12])
def test_noise_is_estimated_and_does_not_affect_sharpness(deviation):
    blurred = cv2.GaussianBlur(CLEAN, (0, 0), 1.5)
    noisy = measure_pixels(blurred + np.random.default_rng(0).normal(0, deviation, CLEAN.shape))
    assert noisy.noise == pytest.approx(deviation, rel=0.1)
    assert noisy.sharpness == pytest.approx(measure_pixels(blurred).sharpness, abs=3)


def test_sharpness_decreases_with_blur_and_is_invariant_to_contrast():
    sharpness = [measure_pixels(cv2.GaussianBlur(CLEAN, (0, 0), blur)).sharpness for blur in (0.1, 1, 2, 4)]
    assert (np.diff(sharpness) < -5).all()
    assert measure_pixels(CLEAN / 3).sharpness == pytest.approx(sharpness[0], abs=1)


def test_transparent_pixels_are_excluded():
    assert measure_pixels(CLEAN, 255 * (CLEAN[..., 0] < 100))[:2] == pytest.approx((180, 0), abs=0.01)


def test_the_effect_size_is_cliffs_delta():
    assert AppearanceDifference("noise", np.array([1.0, 3]), np.array([2.0, 3, 4])).effect_size == pytest.approx(
        (4 - 1) / 6
    )

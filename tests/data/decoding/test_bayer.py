import cv2
import numpy as np
import pytest
from PIL import Image

import toy
from dirl.data.decoding.bayer import is_bayer_mosaic

ROWS, COLUMNS = np.mgrid[:64, :80]
NOISE = np.random.default_rng(0).integers(0, 30, (64, 80, 3))
# One coloured object on a grey background.
SCENE = (np.where((np.hypot(ROWS - 30, COLUMNS - 40) < 20)[..., None], (200, 90, 40), 100) + NOISE).astype(np.uint8)


def sample_mosaic(pattern):
    channels = np.array(["RGB".index(name) for name in pattern]).reshape(2, 2)
    return SCENE[ROWS, COLUMNS, channels[ROWS % 2, COLUMNS % 2]]


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])
def test_mosaics_are_detected_at_any_bit_depth(pattern):
    mosaic = sample_mosaic(pattern)
    assert is_bayer_mosaic(Image.fromarray(mosaic).convert("RGB"))
    assert is_bayer_mosaic(mosaic[..., None].astype(np.uint16) * 16)
    assert is_bayer_mosaic(mosaic[..., None] / 255)


def test_other_images_are_not_mosaics():
    grey = Image.fromarray(SCENE).convert("L")
    stripes, dither = 100 + 50 * (ROWS % 2), 10 + (ROWS + COLUMNS) % 2
    images = [Image.fromarray(pixels.astype(np.uint8)) for pixels in (SCENE, NOISE[..., 0], stripes, dither, 0 * ROWS)]
    assert not any(is_bayer_mosaic(image.convert("RGB")) for image in (grey, grey.convert("1"), *images))


def test_mosaic_is_named_in_a_note(data):
    cv2.imwrite("raw.png", sample_mosaic("RGGB"))
    notes = toy.load_valid_domains("data.source=source.npz", "data.target=raw.png").findings.notes
    assert any("Bayer" in note and "raw.png" in note for note in notes)

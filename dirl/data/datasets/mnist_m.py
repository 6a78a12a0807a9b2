"""MNIST-M (Ganin and Lempitsky, 2015): each MNIST digit blended with a patch of a colour photo."""

import io
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from dirl.data.samples import Pixels

PHOTO_PREFIX = "BSR/BSDS500/data/images/train/"


def blend_with_photos(digits: Pixels, archive: Path, seed: int) -> Pixels:
    """Return |patch − digit| [N, H, W, 3] for `digits` [N, H, W], with patches from the BSDS500 `archive`."""
    with tarfile.open(archive) as tar:
        photos = [
            np.asarray(Image.open(io.BytesIO(file.read())).convert("RGB"))
            for member in tar
            if member.name.startswith(PHOTO_PREFIX)
            and member.name.endswith(".jpg")
            and (file := tar.extractfile(member))
        ]
    rng = np.random.default_rng(seed)
    height, width = digits.shape[1:]
    blended = np.empty((*digits.shape, 3), np.uint8)
    for row, digit in enumerate(digits):
        photo = photos[rng.integers(len(photos))]
        top, left = rng.integers(photo.shape[0] - height + 1), rng.integers(photo.shape[1] - width + 1)
        blended[row] = np.abs(photo[top : top + height, left : left + width].astype(np.int16) - digit[..., None])
    return blended

"""Thumbnails and sprite sheets, for the projector and the HTML pages."""

import io
import math

import numpy as np
from PIL import Image

from dirl.data.image_store import ImageStore
from dirl.data.samples import Pixels

# The minimum and maximum side. TensorBoard limits a sprite to 8192 px a side, which 64 px thumbnails satisfy at the
# maximum of `log.embedded`.
THUMBNAIL_SIDES = (32, 64)


def create_thumbnails(images: ImageStore) -> Pixels:
    """Return the thumbnails [N, side, side, 3] of `images`."""
    return np.stack([create_thumbnail(images.read(slice(row, row + 1))[0]) for row in range(len(images))])


def create_thumbnail(image: Pixels) -> Pixels:
    side = min(max(*image.shape[:2], THUMBNAIL_SIDES[0]), THUMBNAIL_SIDES[1])
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.BILINEAR, reducing_gap=1))


def build_sprite(thumbnails: Pixels) -> Pixels:
    """Tile `thumbnails` [N, side, side, 3] into one square image, in row-major order."""
    column_count, side = count_sprite_columns(len(thumbnails)), thumbnails.shape[1]
    cells = np.pad(thumbnails, [(0, column_count**2 - len(thumbnails)), (0, 0), (0, 0), (0, 0)])
    return (
        cells.reshape(column_count, column_count, side, side, 3)
        .swapaxes(1, 2)
        .reshape(column_count * side, column_count * side, 3)
    )


def count_sprite_columns(count: int) -> int:
    return math.ceil(math.sqrt(count))


def encode_jpeg(pixels: Pixels, max_side: int | None = None) -> bytes:
    """Return `pixels` as a JPEG, downscaled to at most `max_side` px a side."""
    image = Image.fromarray(pixels)
    if max_side:
        image.thumbnail((max_side, max_side), reducing_gap=1)
    image.save(buffer := io.BytesIO(), "JPEG", quality=85, subsampling=0, optimize=bool(max_side))
    return buffer.getvalue()

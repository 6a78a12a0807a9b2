"""Axis-aligned bounding boxes of polygons, rotated rectangles, ellipses and masks."""

import cmath
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dirl.data.samples import Box

MAX_COORDINATE = 1e7  # pixels


def make_box(x: float, y: float, w: float, h: float) -> Box:
    """Return a box with a non-negative size, rounded to 3 decimals so that it round-trips through text.

    `w` or `h` is negative if the box was drawn from another corner than the top left.
    """
    if not all(abs(value) < MAX_COORDINATE for value in (x, y, w, h)):
        raise ValueError(f"the box {x, y, w, h} is not four numbers of pixels")
    return Box._make(round(float(value), 3) for value in (min(x, x + w), min(y, y + h), abs(w), abs(h)))


def polygon_to_box(coordinates: Sequence[float]) -> Box:
    """Return the bounding box of the points in `coordinates`, which is x0, y0, x1, y1 and so on."""
    if not coordinates or len(coordinates) % 2 or not math.isfinite(sum(coordinates)):
        raise ValueError("a shape's points are not pairs of numbers")
    xs, ys = coordinates[::2], coordinates[1::2]
    return make_box(min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))


def denormalise_box(box: Iterable[float], size: tuple[int, int]) -> Box:
    """Convert `box`, (x, y, w, h), from fractions of the image `size`, (width, height), to pixels."""
    return make_box(*(fraction * side for fraction, side in zip(box, size * 2, strict=True)))


def rotate_box(box: Box, degrees: float, about_corner: bool = False) -> Box:
    """Return the bounding box of `box` rotated clockwise about its centre or, with `about_corner`, its top left."""
    if not degrees:
        return box
    pivot = complex(box.x, box.y) + (0 if about_corner else complex(box.w, box.h) / 2)
    corners = (complex(x, y) for x in (box.x, box.x + box.w) for y in (box.y, box.y + box.h))
    rotated = [pivot + (corner - pivot) * cmath.rect(1, math.radians(degrees)) for corner in corners]
    return polygon_to_box([coordinate for point in rotated for coordinate in (point.real, point.imag)])


def ellipse_to_box(x: float, y: float, radius_x: float, radius_y: float, degrees: float = 0) -> Box:
    """Return the bounding box of the ellipse with centre (`x`, `y`), rotated by `degrees`."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    half_width, half_height = math.hypot(radius_x * cos, radius_y * sin), math.hypot(radius_x * sin, radius_y * cos)
    return make_box(x - half_width, y - half_height, 2 * half_width, 2 * half_height)


def mask_to_box(mask: NDArray[Any]) -> Box | None:
    """Return the bounding box of the non-zero pixels of `mask` [H, W], or None if there are none."""
    rows, columns = np.flatnonzero(mask.any(axis=1)).tolist(), np.flatnonzero(mask.any(axis=0)).tolist()
    return polygon_to_box([columns[0], rows[0], columns[-1] + 1, rows[-1] + 1]) if rows else None


def rle_to_box(counts: Iterable[int], width: int) -> Box | None:
    """Return the bounding box of a row-major, run-length encoded mask. `counts` alternate, starting with background."""
    if width < 1:
        raise ValueError("a mask has no width")
    corners: list[float] = []
    start = 0
    for index, count in enumerate(counts):
        if index % 2 and count > 0:
            (top, left), (bottom, right) = divmod(start, width), divmod(start + count - 1, width)
            corners += [left, top, right + 1, bottom + 1] if top == bottom else [0, top, width, bottom + 1]
        start += count
    return polygon_to_box(corners) if corners else None


def coco_rle_to_box(mask: dict[str, Any]) -> Box:
    """Return the bounding box of a `mask` in COCO's run-length encoding, which is column-major."""
    counts = _decompress_counts(mask["counts"]) if isinstance(mask["counts"], str) else mask["counts"]
    y, x, h, w = rle_to_box(counts, mask["size"][0]) or [0] * 4
    return Box(x, y, w, h)


def _decompress_counts(text: str) -> list[int]:
    """Decode COCO's compressed counts: signed integers at 5 bits per character, each a delta from `counts[-2]`."""
    counts: list[int] = []
    value = shift = 0
    for character in text:
        bits = ord(character) - 48
        value, shift = value | (bits & 31) << shift, shift + 5
        if shift > 64:
            raise ValueError("a mask's counts are damaged")
        if not bits & 32:
            counts.append(value - (1 << shift if bits & 16 else 0) + (counts[-2] if len(counts) > 2 else 0))
            value = shift = 0
    return counts

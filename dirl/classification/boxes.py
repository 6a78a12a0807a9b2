"""Conversion of the `boxes` argument of `Run.predict` to samples."""

from typing import Any

import numpy as np

from dirl.data.formats.python_objects import as_array
from dirl.data.samples import Box, Sample
from dirl.errors import DirlError

BOX_FORMAT_HINT = "Pass (x, y, w, h) in pixels: a list of boxes for one image, or one such list per image"


def expand_boxes(images: list[Sample], boxes: Any) -> list[Sample]:
    """Return one sample per box. An image whose boxes are None is used whole, and one with an empty list is omitted."""
    if any(image.box for image in images):
        raise DirlError("boxes: the data already has boxes. Pass the whole images.")
    if not hasattr(boxes, "__len__") or (len(images) != 1 and len(boxes) != len(images)):
        raise DirlError(f"boxes: expected a list of boxes for each of {len(images):,} images. {BOX_FORMAT_HINT}.")
    # For one image, the outer list is optional.
    if len(images) == 1 and len(boxes) != 1:
        boxes = [boxes]
    return [
        image._replace(box=box)
        for image, image_boxes in zip(images, boxes, strict=True)
        for box in _parse_boxes(image_boxes)
    ]


def _parse_boxes(boxes: Any) -> list[Box | None]:
    if boxes is None:
        return [None]
    try:
        coordinates = as_array([*map(as_array, boxes)] if isinstance(boxes, list | tuple) else boxes).astype(float)
    except TypeError, ValueError:
        raise DirlError(f"boxes: {boxes!r:.60} is not a numeric array of boxes. {BOX_FORMAT_HINT}.") from None
    if not coordinates.size:
        return []
    if coordinates.ndim not in (1, 2) or coordinates.shape[-1] != 4 or not np.isfinite(coordinates).all():
        raise DirlError(f"boxes: {boxes!r:.60} is not four numbers for each box. {BOX_FORMAT_HINT}.")
    if (coordinates[..., 2:] < 0).any() or coordinates.max() <= 1:
        raise DirlError(f"boxes: {boxes!r:.60} has negative sizes, or fractions of the image size. {BOX_FORMAT_HINT}.")
    return [Box(*row) for row in coordinates.reshape(-1, 4).tolist()]

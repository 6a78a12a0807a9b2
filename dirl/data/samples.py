"""A sample is one image, or one box in an image. Every format is listed as samples."""

import hashlib
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
Indices = NDArray[np.int64]


class Box(NamedTuple):
    """A bounding box, in pixels from the top left corner of the image after EXIF orientation.

    Its `repr` is part of the pixel cache's keys.
    """

    x: float
    y: float
    w: float
    h: float


class ArrayRow(NamedTuple):
    """The pixels of a sample that is a row of an array."""

    digest: str  # of the whole array
    pixels: NDArray[Any]  # [H, W, C]
    offset: int = 0  # the number of rows in the earlier arrays of the same recipe key

    @property
    def checksum(self) -> str:
        """A content hash that identifies the row in a table. Its prefix stops spreadsheets parsing it as a number."""
        return "px" + hashlib.sha256(self.pixels.tobytes()).hexdigest()[:14]


class Sample(NamedTuple):
    """An image or a box, not yet decoded. Its label belongs to its `identity`, which is independent of its index."""

    source: str  # the file, or the name of an array
    label: str | None = None
    box: Box | None = None
    frame: int | None = None  # the row of an array, or the frame of a file that holds several
    row: ArrayRow | None = None  # the pixels, if they are in memory
    frame_size: tuple[int, int] | None = None  # the image's width and height according to the annotation

    @property
    def identity(self) -> tuple[str, int | None, Box | None]:
        """The file, frame and box. An array is identified by its digest, as it may be renamed or never saved."""
        return self.row.digest if self.row else self.source, self.frame, self.box

    @property
    def path(self) -> str:
        """The image's identifier in tables: its file, `clip.mp4#12`, or its row number in an array."""
        if self.frame is None:
            return self.source
        return str(self.row.offset + self.frame) if self.row else f"{self.source}#{self.frame}"

    @property
    def display_name(self) -> str:
        """The image's name in messages."""
        return f"row {self.path}" if self.row else self.path

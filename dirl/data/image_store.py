"""Decoded uint8 images, on disk or in memory, with random access by row."""

import hashlib
import threading
import weakref
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.value_statistics import ValueStatistics
from dirl.data.samples import Indices, Pixels
from dirl.errors import DirlError

# The pixel cache stores these records as raw bytes, so a change of order or type needs a new `CACHE_VERSION`.
RECORD_DTYPE = np.dtype(
    [
        ("key", "<u8", 2),  # a hash of the file's path and status, and of the box
        ("offset", "<i8"),  # in bytes, into the pixel file
        ("channels", "u1"),  # 0 if no pixels are stored
        ("coloured", "?"),
        ("digest", "<u8"),  # of the pixels
        ("shrink", "<f4"),  # the downscale factor from the original
        ("warnings", "<u2"),  # `DecodeWarning` flags
        ("values", "<f8", len(ValueStatistics._fields)),  # NaN for an 8-bit image
        ("mapping", "<f8", 4),  # `ValueScale.get_mapping` for a high-bit-depth image
    ]
)


class PixelFile:
    """A file of raw images. It is not memory-mapped, as that would count the whole file as this process's memory."""

    def __init__(self, path: Path, cache_entry: object = None) -> None:
        self._cache_entry = cache_entry  # this reference protects the entry from eviction
        self._file = path.open("rb", buffering=0)
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def read(self, offsets: list[int], shape: tuple[int, ...]) -> Pixels:
        """Return the images [len(offsets), *shape] that start at the byte `offsets`."""
        images = np.empty((len(offsets), *shape), np.uint8)
        with self._lock:
            for offset, image in zip(offsets, images, strict=True):
                self._file.seek(offset)
                if self._file.readinto(image.data) != image.nbytes:
                    raise DirlError(
                        f"The cache file {self._file.name} was truncated while in use. Run the command again."
                    )
        return images


class PixelBuffer:
    """One image in memory, with the interface of `PixelFile`."""

    def __init__(self, pixels: Pixels) -> None:
        self._pixels = pixels

    def read(self, offsets: list[int], shape: tuple[int, ...]) -> Pixels:
        """Return the image, broadcast to [len(offsets), *shape]."""
        return np.broadcast_to(self._pixels, (len(offsets), *shape))


@dataclass(frozen=True)
class ImageStore:
    """N images of one `size` (height, width). Each has a record, and a file or buffer that holds its pixels."""

    size: tuple[int, int]
    records: NDArray[Any]  # [N] of RECORD_DTYPE
    files: NDArray[np.object_]  # [N] of PixelFile or PixelBuffer

    @classmethod
    def from_arrays(cls, images: Sequence[Pixels]) -> ImageStore:
        """Return an in-memory store of one or more `images` [H, W, C] of the same size."""
        records = np.zeros(len(images), RECORD_DTYPE)
        records["channels"] = [image.shape[2] for image in images]
        records["digest"] = [compute_pixel_digest(image) for image in images]
        return cls(images[0].shape[:2], records, np.array([PixelBuffer(image) for image in images], object))

    @classmethod
    def concatenate(cls, size: tuple[int, int], stores: Sequence[ImageStore]) -> ImageStore:
        """Return one store with the rows of all `stores`, which may be an empty sequence."""
        records = np.concatenate([np.empty(0, RECORD_DTYPE), *(store.records for store in stores)])
        return cls(size, records, np.concatenate([np.empty(0, object), *(store.files for store in stores)]))

    def __len__(self) -> int:
        return len(self.records)

    @property
    def channels(self) -> int:
        """4 if any image has transparency (see `resize_image`), else 3."""
        return int(self.records["channels"].max(initial=3))

    def take(self, rows: Indices | slice) -> ImageStore:
        """Return a store of `rows`, without copying their pixels."""
        return replace(self, records=self.records[rows], files=self.files[rows])

    def read(self, rows: Indices | slice = slice(None), channels: int = 3) -> Pixels:
        """Return the images [len(rows), H, W, channels]. A channel that an image lacks is 0."""
        records = self.records[rows]
        images = np.zeros((len(records), *self.size, channels), np.uint8)
        groups = defaultdict(list)
        for index, file_and_channels in enumerate(zip(self.files[rows], records["channels"].tolist(), strict=True)):
            groups[file_and_channels].append(index)
        for (file, stored_channels), indices in groups.items():
            pixels = file.read(records["offset"][indices].tolist(), (*self.size, stored_channels))
            images[indices, ..., :stored_channels] = pixels[..., :channels]
        return images


def compute_pixel_digest(pixels: Pixels) -> int:
    """Return the first 64 bits of the SHA-256 hash of `pixels`."""
    return int.from_bytes(hashlib.sha256(pixels.tobytes()).digest()[:8])

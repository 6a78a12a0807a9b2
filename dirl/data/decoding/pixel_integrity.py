"""Verification of a cached pixel file against the digests in its records.

Hashing a whole data set at every start would be slow. So it is hashed only if its file's status differs from the one
saved after dirl's last write, or if a sample of its images fails.
"""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from dirl.data.image_store import compute_pixel_digest

MAX_SAMPLED_IMAGES, MAX_SAMPLED_BYTES = 2048, 32 << 20


def find_intact_images(pixels_path: Path, records: NDArray[Any], area: int) -> NDArray[np.bool_]:
    """Return whether each of `records` [N] matches its image of `area` pixels in `pixels_path`."""
    sample_count = max(1, min(MAX_SAMPLED_IMAGES, MAX_SAMPLED_BYTES // (4 * area)))
    stride = max(1, math.ceil(len(records) / sample_count))
    with pixels_path.open("rb") as stream:
        if _has_saved_status(pixels_path) and _verify_digests(stream, records[::-stride], area).all():
            return np.ones(len(records), bool)
        return _verify_digests(stream, records, area)


def save_file_status(pixels_path: Path) -> None:
    """Record that every record of `pixels_path` matches the file as it is now."""
    if not _has_saved_status(pixels_path):
        pixels_path.with_suffix(".status").write_bytes(_encode_status(pixels_path))


def _has_saved_status(pixels_path: Path) -> bool:
    with suppress(FileNotFoundError):
        return pixels_path.with_suffix(".status").read_bytes() == _encode_status(pixels_path)
    return False


def _encode_status(file: Path) -> bytes:
    stat = file.stat()
    return repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()


def _verify_digests(stream: BinaryIO, records: NDArray[Any], area: int) -> NDArray[np.bool_]:
    is_intact = records["channels"] == 0
    for row, (offset, channels, digest) in enumerate(records[["offset", "channels", "digest"]].tolist()):
        if channels:
            stream.seek(offset)
            is_intact[row] = compute_pixel_digest(np.frombuffer(stream.read(area * channels), np.uint8)) == digest
    return is_intact

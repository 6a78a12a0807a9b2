"""The disk cache of decoded images. It detects changed files, and resumes after an interruption.

Each entry is a directory with two append-only files: the pixels, and the records that point into them.
A record is written only after its pixels are on disk, so a reader never sees a partial image.
Images whose record or pixels are damaged later are decoded again.
"""

import hashlib
import os
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray

from dirl.data.decoding.pixel_integrity import find_intact_images, save_file_status
from dirl.data.decoding.sample_decoder import DecodedSample, Framing, decode_samples
from dirl.data.decoding.value_range import ValueScale
from dirl.data.decoding.value_statistics import ValueStatistics
from dirl.data.image_store import RECORD_DTYPE, ImageStore, PixelFile, compute_pixel_digest
from dirl.data.samples import Pixels, Sample
from dirl.errors import DirlError
from dirl.ops.progress import track_progress
from dirl.storage.cache import CacheEntry, get_cache_directory
from dirl.storage.record_files import append_records, read_records

# Increment it whenever the same file and settings would decode to different pixels or records.
CACHE_VERSION = 3
FLUSH_INTERVAL_SECONDS = 2
# JPEG compression adds slight colour to a grey image.
GREY_TOLERANCE = 4


def load_cached_images(
    scope: tuple[str, ...], samples: Sequence[Sample], framing: Framing, scale: ValueScale | None
) -> tuple[ImageStore, dict[int, str]]:
    """Return a store with one row per sample, and the error message of each bad image by row.

    `scope` is the entry's name, followed by anything else that selected `samples` from it.
    Without `scale`, images of over 8 bits are only measured.
    """
    try:
        entry = CacheEntry("images", (CACHE_VERSION, scope, framing))
        directory = entry.directory
        with FileLock(directory / "lock"):
            keys = np.frombuffer(b"".join(map(_compute_sample_key, samples)), "<u8").reshape(-1, 2)
            records, missing_rows = _look_up_records(directory, keys, framing, scale)
            errors = _decode_missing(directory, Path(scope[0]).name, samples, missing_rows, records, framing, scale)
            save_file_status(directory / "pixels")
            files = np.full(len(samples), PixelFile(directory / "pixels", entry))
            return ImageStore(framing.size, records, files), errors
    except OSError as error:
        raise DirlError(
            f"Cannot cache decoded images in {get_cache_directory()}: {error.strerror or error}. "
            "Free some space, or set DIRL_CACHE to another directory."
        ) from error


def _compute_sample_key(sample: Sample) -> bytes:
    state: object = sample.row.digest if sample.row else None
    if sample.row is None:
        with suppress(OSError, ValueError):
            stat = os.stat(sample.source)
            state = stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
    return hashlib.sha256(
        ascii((str(sample.frame) if sample.row else sample.path, state, sample.box, sample.frame_size)).encode()
    ).digest()[:16]


def _load_intact_records(directory: Path, area: int, sample_count: int) -> NDArray[Any]:
    """Return the records that match their images of `area` pixels, and delete the others from the entry."""
    records_path, pixels_path = directory / "records", directory / "pixels"
    # Stale images are never overwritten, as another run may be reading them. The entry is reset when they dominate it.
    if not pixels_path.exists() or pixels_path.stat().st_size > 2 * 4 * area * sample_count:
        records_path.write_bytes(b"")
        with suppress(PermissionError):  # Windows cannot delete a file that another run has open.
            pixels_path.unlink(missing_ok=True)
        pixels_path.touch()
    records = read_records(records_path, RECORD_DTYPE)
    is_intact = find_intact_images(pixels_path, records, area)
    if not is_intact.all():
        records_path.write_bytes(b"")
        append_records(records_path, records[is_intact])
    return records[is_intact]


def _look_up_records(
    directory: Path, keys: NDArray[np.uint64], framing: Framing, scale: ValueScale | None
) -> tuple[NDArray[Any], list[int]]:
    """Return the latest record for each of `keys`, and the rows that have no valid record."""
    stored_records = _load_intact_records(directory, framing.size[0] * framing.size[1], len(keys))
    latest_rows = {tuple(key): row for row, key in enumerate(stored_records["key"].tolist())}
    rows = np.array([latest_rows.get(tuple(key), -1) for key in keys.tolist()], np.int64)
    records = np.zeros(len(keys), RECORD_DTYPE)
    records["key"], records["values"] = keys, np.nan
    records[rows >= 0] = stored_records[rows[rows >= 0]]
    is_missing = rows < 0
    if scale:
        for row in np.flatnonzero(~np.isnan(records["values"][:, 0])):
            is_missing[row] = tuple(records["mapping"][row]) != scale.get_mapping(
                ValueStatistics(*records["values"][row].tolist())
            )
    return records, np.flatnonzero(is_missing).tolist()


def _decode_missing(
    directory: Path,
    entry_name: str,
    samples: Sequence[Sample],
    missing_rows: list[int],
    records: NDArray[Any],
    framing: Framing,
    scale: ValueScale | None,
) -> dict[int, str]:
    """Decode `missing_rows` into the cache, update `records` in place, and return the error messages by row."""
    required_bytes = len(missing_rows) * framing.size[0] * framing.size[1] * 3
    if required_bytes > shutil.disk_usage(directory).free:
        raise OSError(f"they need {required_bytes / 1e9:.1f} GB, which the disk does not have")
    errors: dict[int, str] = {}
    pending_rows: list[int] = []
    last_flush_time = time.monotonic()
    results = decode_samples([samples[row] for row in missing_rows], framing, scale)
    records_path = directory / "records"
    with (directory / "pixels").open("ab") as pixels_file:
        try:
            for row, result in zip(
                missing_rows, track_progress(results, f"Reading {entry_name}", len(missing_rows)), strict=True
            ):
                if result.error:
                    errors[row] = result.error
                    continue
                records[row] = (
                    records["key"][row],
                    *_append_pixels(pixels_file, result),
                    *_get_value_fields(result, scale),
                )
                pending_rows.append(row)
                if time.monotonic() - last_flush_time > FLUSH_INTERVAL_SECONDS:
                    _flush_records(pixels_file, records_path, records[pending_rows])
                    pending_rows, last_flush_time = [], time.monotonic()
        finally:
            _flush_records(pixels_file, records_path, records[pending_rows])
    return errors


def _append_pixels(file: BinaryIO, result: DecodedSample) -> tuple[int, int, bool, int, float, int]:
    """Append the pixels of `result` to `file`, and return the record's fields from `offset` to `warnings`."""
    if result.pixels is None:
        return 0, 0, False, 0, 0.0, result.warnings
    offset = file.tell()
    file.write(result.pixels.tobytes())
    return (
        offset,
        result.pixels.shape[2],
        _is_coloured(result.pixels),
        compute_pixel_digest(result.pixels),
        result.downscale_factor,
        result.warnings,
    )


def _get_value_fields(
    result: DecodedSample, scale: ValueScale | None
) -> tuple[ValueStatistics | float, tuple[float, ...] | float]:
    """Return the record's fields `values` and `mapping`."""
    if result.statistics is None or not result.statistics.is_high_bit_depth:
        return np.nan, np.nan
    return result.statistics, scale.get_mapping(result.statistics) if scale else np.nan


def _is_coloured(pixels: Pixels) -> bool:
    red, green, blue = pixels[..., 0], pixels[..., 1].astype(np.int16), pixels[..., 2]
    return bool(np.abs(red - green).max() > GREY_TOLERANCE or np.abs(blue - green).max() > GREY_TOLERANCE)


def _flush_records(pixels_file: BinaryIO, records_path: Path, records: NDArray[Any]) -> None:
    if len(records):
        pixels_file.flush()
        os.fsync(pixels_file.fileno())
        append_records(records_path, records)

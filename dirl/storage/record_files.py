"""Append-only files of fixed-size records. Each record has a checksum, so truncated or zeroed ones are detected."""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray


def append_records(file: Path, records: NDArray[Any]) -> None:
    """Append `records` [N] to `file`. The caller must hold a lock that excludes other writers."""
    stored = np.empty(len(records), _get_stored_dtype(records.dtype))
    stored["record"] = records
    stored["checksum"] = _compute_checksums(records)
    with file.open("ab") as stream:
        # An interrupted write may have left part of a record.
        stream.truncate(stream.tell() - stream.tell() % stored.itemsize)
        stream.write(stored.tobytes())


def read_records(file: Path, dtype: np.dtype[Any], digests: NDArray[np.uint64] | None = None) -> NDArray[Any]:
    """Return the intact records of `file`, which may be missing. `digests` selects them by their `digest` field."""
    stored_dtype = _get_stored_dtype(dtype)
    record_count = file.stat().st_size // stored_dtype.itemsize if file.is_file() else 0
    if not record_count:
        return np.empty(0, dtype)
    stored = np.memmap(file, stored_dtype, "r", shape=record_count)
    selected = stored if digests is None else stored[np.isin(stored["record"]["digest"], digests)]
    records = np.array(selected["record"])
    is_intact = _compute_checksums(records) == selected["checksum"]
    return records if is_intact.all() else records[is_intact]


def _get_stored_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.dtype([("record", dtype), ("checksum", "<u4")])


def _compute_checksums(records: NDArray[Any]) -> NDArray[np.uint32]:
    rows = np.ascontiguousarray(records).view(np.uint8).reshape(len(records), records.itemsize)
    return np.fromiter(map(zlib.crc32, rows), np.uint32, len(records))

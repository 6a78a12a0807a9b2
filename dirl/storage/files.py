"""Atomic file writes, and checks of output paths."""

import io
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from dirl.errors import DirlError

PARTIAL_SUFFIX = ".part"
PNG_END_CHUNK = b"\0\0\0\0IEND\xaeB`\x82"


@contextmanager
def atomic_write(file: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `file` on success, so that `file` is never partially written."""
    partial_file = file.with_name(file.name + PARTIAL_SUFFIX)
    try:
        yield partial_file
        with partial_file.open("rb+") as stream:
            os.fsync(stream.fileno())
        partial_file.replace(file)
    finally:
        partial_file.unlink(missing_ok=True)


def write_bytes(file: Path, content: bytes) -> None:
    """Write `content` to `file` atomically."""
    with atomic_write(file) as partial_file:
        partial_file.write_bytes(content)


def write_json(file: Path, content: dict[str, Any]) -> None:
    """Write `content` to `file` as JSON, atomically."""
    write_bytes(file, (json.dumps(content, indent=2) + "\n").encode())


def check_output_file(file: Path, overwrite: bool) -> None:
    """Raise `DirlError` if `file` is not writable, or exists without `overwrite`. Call it before any slow work."""
    if file.is_dir():
        raise DirlError(f"--out: {file} is a directory. Give a file name.")
    if file.exists() and not overwrite:
        raise DirlError(f"--out: {file} exists. Choose another name, or pass --overwrite.")
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DirlError(f"--out: cannot write {file} ({error.strerror}). Choose another path.") from None
    if not os.access(file.parent, os.W_OK):
        raise DirlError(f"--out: cannot write in {file.parent}. Choose another path.")


def create_unique_directory(base_path: Path) -> Path:
    """Create and return the first of `base_path`, `base_path`-2, ... that does not exist."""
    base_path.parent.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        directory = base_path.with_name(f"{base_path.name}-{number}") if number > 1 else base_path
        try:
            directory.mkdir()
        except FileExistsError:
            continue
        break
    return directory


def check_output_directory(out: str | Path | None) -> None:
    """Raise `DirlError` if `out` exists and is not an empty directory. Call it before any slow work."""
    if out and Path(out).exists() and not (Path(out).is_dir() and not any(Path(out).iterdir())):
        raise DirlError(f"--out: {out} exists and is not an empty directory. Choose another.")


def create_output_directory(out: str | Path | None, default: Path) -> Path:
    """Create and return `out`, or without it a new directory named after `default`."""
    try:
        directory = Path(out) if out else create_unique_directory(default)
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise DirlError(f"Cannot write to {error.filename} ({error.strerror}). Set --out to another path.") from None
    return directory


def is_intact_png(file: Path) -> bool:
    """Return whether `file` is a complete PNG whose chunks match their checksums. The pixels are not decoded."""
    from PIL import Image

    try:
        content = file.read_bytes()
        with Image.open(io.BytesIO(content), formats=["PNG"]) as image:
            image.verify()
    except OSError, SyntaxError, ValueError, IndexError:
        return False
    return content.endswith(PNG_END_CHUNK)

"""The checkpoint file, from which a stopped run continues exactly."""

import zipfile
from collections.abc import Collection
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch

from dirl.errors import DirlError, format_examples
from dirl.runs.migrations import CHECKPOINT_FORMAT, migrate_checkpoint
from dirl.storage.files import atomic_write

Checkpoint = dict[str, Any]

TRAINER_KEYS = {"model", "loss", "optimiser", "step", "metrics", "accuracies", "random", "device"}
RUN_KEYS = {"format", "method", "seconds", "history", "data"}


def write_checkpoint(checkpoint: Checkpoint, file: Path) -> None:
    """Replace `file` atomically."""
    with atomic_write(file) as partial_file, partial_file.open("wb") as stream:
        try:
            torch.save(checkpoint | {"format": CHECKPOINT_FORMAT}, stream)
        except RuntimeError as error:
            # torch's own clean-up fails after a failed write, and hides the cause.
            raise (error.__context__ if isinstance(error.__context__, OSError) else error) from None


def read_checkpoint(file: Path, data_fingerprint: str) -> Checkpoint:
    """Read `file`. Refuse it if it is damaged, has an unknown key, or was not trained on `data_fingerprint`."""
    try:
        with zipfile.ZipFile(file) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile
        checkpoint = migrate_checkpoint(torch.load(file, map_location="cpu", weights_only=True))
        stored_fingerprint = checkpoint["data"]
    except zipfile.BadZipFile, UnpicklingError, RuntimeError, EOFError, LookupError:
        raise DirlError(f"{file} is damaged. Copy it again, or delete it to train from the start.") from None
    if checkpoint["format"] > CHECKPOINT_FORMAT:
        raise DirlError(
            f"{file} has format {checkpoint['format']}, and this dirl reads up to {CHECKPOINT_FORMAT}. Upgrade dirl."
        )
    require_same_keys(checkpoint, checkpoint.keys() & (TRAINER_KEYS | RUN_KEYS))
    if stored_fingerprint != data_fingerprint:
        raise DirlError(
            f"The training images or labels have changed since {file} was saved. "
            "Restore them, or train without --resume."
        )
    return checkpoint


def require_same_keys(stored_keys: Collection[str], expected_keys: Collection[str]) -> None:
    """Refuse a checkpoint with an unknown or a missing key, which would resume with part of its state reset."""
    unknown_keys, missing_keys = sorted({*stored_keys} - {*expected_keys}), sorted({*expected_keys} - {*stored_keys})
    if unknown_keys or missing_keys:
        kind = "unknown" if unknown_keys else "missing"
        raise DirlError(
            f"The checkpoint has {kind} keys: {format_examples(unknown_keys or missing_keys)}. "
            "Resume it with the code that wrote it, or train without --resume."
        )

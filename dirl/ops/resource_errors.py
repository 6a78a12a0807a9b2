"""Translate disk-full and out-of-memory errors into a `DirlError` that suggests a fix."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager

from dirl.errors import DirlError

OUT_OF_MEMORY_MESSAGES = ("out of memory", "can't allocate memory", "not enough memory")


def is_disk_full_error(error: BaseException | None) -> bool:
    """Return whether `error` reports a full disk, an exceeded quota or a file size limit."""
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def translate_resource_errors(disk_hint: str, memory_hint: str) -> Iterator[None]:
    """Raise a `DirlError` with `disk_hint` if the disk is full, or with `memory_hint` if memory runs out."""
    try:
        yield
    except OSError as error:
        if not is_disk_full_error(error):
            raise
        location = f" at {error.filename}" if error.filename else ""
        raise DirlError(f"The disk is full{location}. {disk_hint}") from None
    except (MemoryError, RuntimeError) as error:
        # On a CPU or MPS, torch raises a plain RuntimeError.
        if not (isinstance(error, MemoryError) or any(message in str(error) for message in OUT_OF_MEMORY_MESSAGES)):
            raise
        raise DirlError(f"There is not enough memory. {memory_hint}") from None

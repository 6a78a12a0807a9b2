"""Translate the network errors of a weights download to `DirlError`."""

from collections.abc import Iterator
from contextlib import contextmanager

from dirl.errors import DirlError, get_first_line

# Matched by package, because the HTTP client is an indirect dependency that changes with huggingface_hub's version.
NETWORK_PACKAGES = {
    "http",
    "httpcore",
    "httpcore2",
    "httpx",
    "httpx2",
    "requests",
    "socket",
    "ssl",
    "urllib",
    "urllib3",
}
# torch.hub, huggingface_hub and hf_xet raise plain RuntimeError or OSError for an incomplete transfer.
INCOMPLETE_TRANSFER_MESSAGES = ("invalid hash value", "Consistency check failed", "CAS service error")


@contextmanager
def translate_download_errors(key: str, name: str, offline_remedy: str) -> Iterator[None]:
    """Re-raise a network error as a `DirlError` about the weights `name`, which the recipe's `key` needs."""
    try:
        yield
    except Exception as error:
        if not _is_network_error(error):
            raise
        raise DirlError(
            f"{key}: the download of {name} failed ({get_first_line(error) or type(error).__name__}). "
            f"Check the network connection, and run the same command again. Offline, {offline_remedy}."
        ) from error


def _is_network_error(error: BaseException) -> bool:
    """Return whether `error`, or an exception that caused it, comes from a failed connection or transfer."""
    return (
        isinstance(error, ConnectionError | TimeoutError)
        or any(base.__module__.partition(".")[0] in NETWORK_PACKAGES for base in type(error).__mro__)
        or any(message in str(error) for message in INCOMPLETE_TRANSFER_MESSAGES)
        or (error.__cause__ is not None and _is_network_error(error.__cause__))
    )

"""IEEE fp32 convolutions on CUDA, where cuDNN by default rounds their inputs to TF32's 10 bits of mantissa."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_lock = threading.Lock()
# The setting that each open context found. It is global, so only the last context to close restores the first.
_saved_precisions: list[str] = []


@contextmanager
def use_exact_fp32(device: torch.device) -> Iterator[None]:
    """Disable TF32 in convolutions if `device` is a CUDA device. Matrix products do not use it by default."""
    if device.type != "cuda":
        yield
        return
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    with _lock:
        _saved_precisions.append(convolutions.fp32_precision)
        convolutions.fp32_precision = "ieee"
    try:
        yield
    finally:
        with _lock:
            convolutions.fp32_precision = _saved_precisions.pop()

"""Validate the per-row arguments of a loss. A wrong shape or dtype would otherwise broadcast to a wrong result."""

import torch
from torch import Tensor


def require_rows(features: Tensor, *, source: Tensor | None = None, labels: Tensor | None = None) -> None:
    """Raise `ValueError` unless `features` is [M, D], `source` is a bool tensor [M] and `labels` an int64 one [M]."""
    if features.ndim != 2:
        raise ValueError(f"features must have the shape [M, D], not {list(features.shape)}. Pool or flatten them.")
    for name, values, dtype in (("source", source, torch.bool), ("labels", labels, torch.int64)):
        if values is not None and (values.shape != features.shape[:1] or values.dtype != dtype):
            raise ValueError(
                f"{name} must be a {dtype} tensor of shape [{len(features)}], with one value for each row of "
                f"features, not a {values.dtype} tensor of shape {list(values.shape)}."
            )

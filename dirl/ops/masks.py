"""Select rows with masks, so that shapes stay fixed and the host never synchronises with the device."""

import torch
from torch import Tensor


def masked_mean(values: Tensor, mask: Tensor, dim: int = 0) -> Tensor:
    """Return the mean over `dim` of `values` where `mask` is true, or 0 if it is all false.

    A floating-point `mask` gives a weighted mean.
    """
    if mask.is_floating_point():
        return (values * mask).sum(dim) / mask.sum(dim).clamp(min=1e-6)
    return torch.where(mask, values, 0).sum(dim) / mask.sum(dim).clamp(min=1)


def make_class_mask(labels: Tensor, class_count: int) -> Tensor:
    """Return the boolean one-hot encoding [M, K] of `labels` [M]. A row labelled −1 is all false."""
    return labels[:, None] == torch.arange(class_count, device=labels.device)

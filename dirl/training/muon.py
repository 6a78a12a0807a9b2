"""Muon (Jordan et al. 2024): momentum, with each filter bank's update made orthogonal.

A few directions dominate a convolution's gradient. Orthogonal updates move as far along the weak ones, such as
the strokes that distinguish two similar classes. `torch.optim.Muon` accepts neither filters nor a tensor `lr`.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
# A quintic polynomial that maps every singular value to between about 0.7 and 1.2.
COEFFICIENTS, ITERATIONS = (3.4445, -4.775, 2.0315), 5
# The root mean square of an AdamW update, so that the two share `lr` and `weight_decay` (Liu et al. 2025).
UPDATE_RMS = 0.2


class Muon(torch.optim.Optimizer):
    def __init__(self, groups: Iterable[dict[str, Any]], bf16: bool) -> None:
        """Each group has filters [out, in, h, w] as `params`, a tensor `lr` and a `weight_decay`."""
        super().__init__(groups, {})
        self.dtype = torch.bfloat16 if bf16 else torch.float32

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in (parameter for parameter in group["params"] if parameter.grad is not None):
                if not (state := self.state[weight]):
                    state["momentum"] = torch.zeros_like(weight)
                nesterov = weight.grad.lerp(state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)
                # In the order that the filters are stored in, this makes no copy.
                filters = weight.permute(0, 2, 3, 1)
                update = orthogonalise_matrix(nesterov.permute(0, 2, 3, 1).flatten(1).to(self.dtype))
                step_size = group["lr"] * UPDATE_RMS * max(update.shape) ** 0.5
                filters.mul_(1 - group["lr"] * group["weight_decay"]).addcmul_(
                    update.reshape(filters.shape), -step_size
                )


def is_filter_bank(weight: Tensor) -> bool:
    """Return whether `weight` holds filters, rather than a four-dimensional gain or position embedding."""
    return weight.ndim == 4 and 1 < len(weight) < weight.numel()


def orthogonalise_matrix(matrix: Tensor) -> Tensor:
    """Return approximately U Vᵀ for `matrix` = U S Vᵀ, by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise_matrix(matrix.T).T
    (a, b, c), matrix = COEFFICIENTS, matrix / (matrix.norm() + 1e-7)
    for _ in range(ITERATIONS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix

"""Gradient reversal, scaled by the weight that the objective applies to the encoder's loss."""

from typing import Any

import torch
from torch import Tensor


class _GradientReversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor) -> tuple[Tensor, Tensor]:
        return features.view_as(features), features.new_zeros(())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, weight: Tensor) -> Tensor:
        return -weight * gradient


def reverse_gradient(features: Tensor) -> tuple[Tensor, Tensor]:
    """Return `features` unchanged, and a scalar zero to add to the encoder's loss.

    If a loss L is computed from the returned features and the total is L + w · zero, then the encoder receives
    the gradient of −w · L. The discriminator thus needs only one forward and one backward pass.
    """
    return _GradientReversal.apply(features)

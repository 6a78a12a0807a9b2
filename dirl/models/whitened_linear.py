"""A linear layer whose optimiser steps are taken in whitened input coordinates."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from dirl.models.regularised import RegularisedModule


@dataclass(frozen=True)
class WhiteningConfig:
    rank: int = 128  # the number of principal directions that are rescaled
    shrinkage: float = 0.1  # ε, as a fraction of the mean eigenvalue
    max_rows: int = 1000  # of each domain, to estimate the covariance from


class Whitening(NamedTuple):
    """The symmetric matrix P [C, C] that scales each principal direction of eigenvalue λ by (1 + λ/ε)^−½."""

    directions: Tensor  # [R, C], orthonormal
    scales: Tensor  # [R]

    @classmethod
    def from_domains(cls, domains: list[Tensor], config: WhiteningConfig = WhiteningConfig()) -> Self:
        """Return the whitening of an equal mixture of `domains`, which are inputs [N, C], on their device."""
        samples = [rows[:: -(-len(rows) // config.max_rows)].detach().float().cpu() for rows in domains]
        mean = torch.stack([rows.mean(dim=0) for rows in samples]).mean(dim=0)
        centred = torch.cat([(rows - mean) / len(rows) ** 0.5 for rows in samples])
        _, singular_values, directions = torch.linalg.svd(centred, full_matrices=False)
        epsilon = (config.shrinkage * centred.square().sum() / len(mean)).clamp(min=1e-12)
        scales = (1 + singular_values[: config.rank].square() / epsilon).rsqrt()
        return cls(directions[: config.rank].to(domains[0].device), scales.to(domains[0].device))

    def multiply_rows(self, rows: Tensor) -> Tensor:
        """Return `rows` [N, C] times P."""
        return torch.addmm(rows, rows @ self.directions.T * (self.scales - 1), self.directions)


class WhitenedLinear(nn.Linear, RegularisedModule):
    """An `nn.Linear` that trains as V does in W = W₀ + V P: the gradient and the update are each multiplied by P.

    A frozen backbone's domains differ along one long direction. Adam moves every weight by about the learning rate, so
    without P one step shifts the domains by a large part of their distance, and the adversarial terms overshoot.
    The outputs and the state dict are those of `nn.Linear`.
    """

    whitening: Whitening | None = None  # None trains as `nn.Linear`
    _weight_before_step: Tensor | None = None

    @classmethod
    def from_linear(cls, layer: nn.Linear) -> Self:
        """Return a layer that shares the parameters of `layer`."""
        whitened = cls(layer.in_features, layer.out_features, device="meta")
        whitened.weight, whitened.bias = layer.weight, layer.bias
        return whitened

    def forward(self, input: Tensor) -> Tensor:
        if self.whitening is None or not (torch.is_grad_enabled() and self.weight.requires_grad):
            return super().forward(input)
        weight = self.weight.clone()
        weight.register_hook(self.whitening.multiply_rows)
        self._weight_before_step = weight.detach()
        return linear(input, weight, self.bias)

    @torch.no_grad()
    def apply_constraints(self, step: Tensor) -> None:
        if self.whitening and (before := self._weight_before_step) is not None:
            self.weight.copy_(before + self.whitening.multiply_rows(self.weight - before))
        self._weight_before_step = None

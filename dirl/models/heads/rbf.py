"""The RBF-Softmax head (Zhang et al., ECCV 2020)."""

import math

import torch
from pydantic import PositiveFloat, PositiveInt, validate_call
from torch import Tensor, nn

from dirl.models.heads.head import Head
from dirl.models.regularised import ParameterOptions

MOMENTUM = 0.9


class RbfHead(Head):
    """logit_k = s · exp(−‖z − w_k‖² / γ), for features z [M, D] and class centres w [K, D].

    Every gradient vanishes when distances far exceed γ, so by default `gamma` tracks the running mean of ‖z‖².
    The top probability is at most eˢ/(eˢ + K − 1), so by default `scale` is s = 6 + 2.5 log K.
    """

    gamma: Tensor
    scale: Tensor

    @validate_call
    def __init__(
        self,
        features: PositiveInt,
        classes: PositiveInt,
        gamma: PositiveFloat | None = None,
        scale: PositiveFloat | None = None,
    ) -> None:
        super().__init__()
        self.adaptive_gamma = gamma is None
        self.centres = nn.Parameter(torch.randn(classes, features) * 0.1)
        self.register_buffer("gamma", torch.tensor(float(gamma or features)))
        self.register_buffer("scale", torch.tensor(float(scale or 6 + 2.5 * math.log(classes))))

    def forward(self, features: Tensor) -> Tensor:
        z_squared, w_squared = features.square().sum(dim=1, keepdim=True), self.centres.square().sum(dim=1)
        if self.training and self.adaptive_gamma:
            # Features of much smaller norm than the centres are also far from all of them.
            self.gamma.lerp_(torch.maximum(z_squared.mean(), w_squared.mean()).detach(), 1 - MOMENTUM)
        squared_distances = (z_squared + w_squared - 2 * features @ self.centres.T).clamp(min=0)
        return self.scale * torch.exp(squared_distances * (-1 / self.gamma))

    def get_parameter_options(self) -> dict[str, ParameterOptions]:
        return {"centres": ParameterOptions(decay=False)}

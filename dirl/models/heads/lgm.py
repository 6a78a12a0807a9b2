"""The large-margin Gaussian mixture head, L-GM (Wan et al., CVPR 2018)."""

import math
import warnings
from typing import Annotated

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dirl.errors import DirlError
from dirl.models.heads.head import Head
from dirl.models.regularised import ParameterOptions

VARIANCE_LR_SCALE = 0.1


class LgmHead(Head):
    """Models class k as a Gaussian over the features z [M, D], with mean μ_k, diagonal variance v_k and prior p(k).

    d_k = ½ Σ_j (z_j − μ_kj)² / v_kj
    logit_k = log p(k) − ½ Σ_j log v_kj − d_k, where `loss` scales d_y of the true class y by 1 + α
    loss = cross-entropy + λ (d_y + ½ Σ_j log v_yj)

    `margin` is α and `likelihood_weight` is λ. Both act only through `compute_loss` or `loss`, so training on the
    logits alone gives a warning.
    """

    log_priors: Tensor

    @validate_call
    def __init__(
        self,
        features: PositiveInt,
        classes: PositiveInt,
        margin: NonNegativeFloat = 0.1,
        likelihood_weight: NonNegativeFloat = 0.01,
        priors: list[PositiveFloat] | None = None,
        learn_variances: bool = False,
        variance_floor: Annotated[float, Field(gt=0, lt=1)] = 0.05,
    ) -> None:
        super().__init__()
        if priors is not None and len(priors) != classes:
            raise DirlError(
                f"model.head_options.priors has {len(priors)} numbers. List one for each of {classes} classes."
            )
        self.margin, self.likelihood_weight, self.variance_floor = margin, likelihood_weight, variance_floor
        self._is_loss_pending = bool(margin or likelihood_weight)
        self.means = nn.Parameter(torch.randn(classes, features) / math.sqrt(features))
        # The log of the scaled variance above the floor. Weights files store it under this name.
        self.spread = nn.Parameter(torch.zeros(classes, features)) if learn_variances else None
        prior_weights = torch.tensor(priors or [1.0] * classes)
        self.register_buffer("log_priors", (prior_weights / prior_weights.sum()).log())

    @property
    def variances(self) -> Tensor:
        """v [K, D]. It is 1 unless learnt, in which case it starts at 1 and stays above `variance_floor`."""
        if self.spread is None:
            return torch.ones_like(self.means)
        return self.variance_floor + (1 - self.variance_floor) * self.spread.exp()

    def forward(self, features: Tensor) -> Tensor:
        precision = self.variances.reciprocal()
        scaled_means = self.means * precision
        # Expanding d_k = ½ Σ_j (z_j² + μ_kj²) / v_kj − Σ_j z_j μ_kj / v_kj avoids an [M, K, D] tensor.
        square_terms = (features.square() @ precision.T + (self.means * scaled_means).sum(dim=1)) / 2
        logits = self._compute_peak_logits() - square_terms + features @ scaled_means.T
        if not torch.compiler.is_compiling() and self._is_loss_pending and self.training and logits.requires_grad:
            logits.register_hook(self._warn_if_loss_is_unused)
        return logits

    def loss(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        self._is_loss_pending = False
        label_index = labels[:, None]
        true_logit = logits.gather(1, label_index)
        true_distance = self._compute_peak_logits().expand_as(logits).gather(1, label_index) - true_logit
        margin_logits = logits.scatter_add(1, label_index, -self.margin * true_distance)
        regulariser = self.log_priors[labels] - true_logit[:, 0]
        return cross_entropy(margin_logits, labels, reduction="none") + self.likelihood_weight * regulariser

    def log_likelihood(self, features: Tensor) -> Tensor:
        """Return log N(z; μ, v) [M] of `features` under each row's predicted class. It is low for an unknown sample."""
        logit, predicted = self(features).max(dim=1)
        return logit - self.log_priors[predicted] - features.shape[1] / 2 * math.log(2 * math.pi)

    def get_parameter_options(self) -> dict[str, ParameterOptions]:
        return {"means": ParameterOptions(decay=False), "spread": ParameterOptions(VARIANCE_LR_SCALE, decay=False)}

    def _warn_if_loss_is_unused(self, gradient: Tensor) -> None:
        if self._is_loss_pending:
            self._is_loss_pending = False
            warnings.warn(
                "LgmHead is training on its logits alone, so `margin` and `likelihood_weight` have no effect. "
                "Replace the cross-entropy by head.compute_loss(features, labels), or set both to 0.",
                stacklevel=1,
            )

    def _compute_peak_logits(self) -> Tensor:
        """Return log p(k) − ½ Σ_j log v_kj [K], each class's logit at its mean."""
        return self.log_priors if self.spread is None else self.log_priors - self.variances.log().sum(dim=1) / 2

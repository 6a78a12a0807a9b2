"""The adversarial losses of DIRL's two alignment terms. A discriminator's D(z) is the probability of the source."""

import warnings
from typing import NamedTuple

import torch
from pydantic import NonNegativeFloat
from pydantic.dataclasses import dataclass
from torch import Tensor, nn
from torch.func import functional_call
from torch.nn.functional import softplus

from dirl.adapt.term import Losses
from dirl.models.regularised import RegularisedModule
from dirl.ops.masks import masked_mean

# Far more forward passes than gradient accumulation makes before its first step.
MAX_CALLS_BEFORE_FIRST_STEP = 100


class AdversarialLosses(NamedTuple):
    """Add the two losses and call `backward` once: each one updates only the network that it is named for."""

    encoder: Tensor
    discriminator: Tensor
    accuracy: Tensor  # the discriminator's balanced accuracy, so chance is 0.5; NaN if no output has both domains

    def compute_total(self, weight: Tensor | float) -> Tensor:
        """Return the scalar to add to a training loss: `weight` · `encoder` + `discriminator`."""
        return weight * self.encoder + self.discriminator

    def to_losses(self) -> Losses:
        """Return the two losses and the accuracy as the result of a `Term`."""
        return Losses(
            {"encoder": self.encoder},
            {"discriminator": self.discriminator},
            {"discriminator_accuracy": self.accuracy},
        )


@dataclass(frozen=True)
class DiscriminatorRegulariser:
    """Two optional regularisers. Both are relative to s², the features' mean variance in the batch.

    `gradient_penalty` γ adds γ s² E‖∇_z logit D(z)‖² to the discriminator's loss (after Mescheder et al., ICML 2018).
    It damps the two networks' oscillation about their equilibrium, which otherwise can grow until the domains separate.

    `noise` σ adds N(0, σ² s²) to the discriminator's inputs in training, so that it cannot memorise a small data set.
    """

    gradient_penalty: NonNegativeFloat = 0.0
    noise: NonNegativeFloat = 0.0

    def add_noise(self, network: nn.Module, features: Tensor) -> Tensor:
        """Return `features` [M, D] as the inputs of `network`."""
        if not (self.noise and network.training):
            return features
        return features + self.noise * _compute_mean_variance(features).sqrt() * torch.randn_like(features)

    def compute_penalty(self, network: nn.Module, features: Tensor, mask: Tensor) -> Tensor | float:
        """Return the penalty, averaged over the outputs in `mask` [M, G], which has at most one in each row."""
        if not (self.gradient_penalty and torch.is_grad_enabled()):
            return 0.0
        inputs = features.detach().requires_grad_()
        (gradients,) = torch.autograd.grad((network(inputs) * mask).sum(), inputs, create_graph=True)
        mean_squared_norm = masked_mean(gradients.square().sum(dim=1), mask.any(dim=1))
        return self.gradient_penalty * _compute_mean_variance(features) * mean_squared_norm


class AdversarialModule(RegularisedModule):
    """The base class of the modules that own a discriminator. It warns if training never updates that discriminator."""

    def __init__(self, gradient_penalty: float, noise: float) -> None:
        super().__init__()
        self.regulariser = DiscriminatorRegulariser(gradient_penalty=gradient_penalty, noise=noise)
        self._call_count, self._has_stepped = 0, False

    def apply_constraints(self, step: Tensor) -> None:
        self._has_stepped = True

    def count_training_call(self) -> None:
        if torch.compiler.is_compiling() or self._has_stepped or not (self.training and torch.is_grad_enabled()):
            return
        self._call_count += 1
        if self._call_count == MAX_CALLS_BEFORE_FIRST_STEP:
            warnings.warn(
                f"No optimiser has updated the discriminator of {type(self).__name__} in {self._call_count} calls. "
                "Pass its parameters to the optimiser, and add compute_total(weight) of its result to the loss.",
                stacklevel=2,
            )


def _compute_mean_variance(features: Tensor) -> Tensor:
    return features.detach().var(dim=0, correction=0).mean()


def compute_adversarial_losses(
    network: nn.Module,
    regulariser: DiscriminatorRegulariser,
    features: Tensor,
    source: Tensor,
    target: Tensor,
    class_weights: Tensor | None = None,
) -> AdversarialLosses:
    """Return the losses of G discriminators, the outputs of `network`, on `features` [M, D].

    discriminator loss = −E_s log D(z) − E_t log(1 − D(z)), on detached features
    encoder loss       = −E_t log D(z), through detached weights

    `source` and `target` [M, G] mask or weight each discriminator's rows. Both losses are averaged over the
    discriminators that have rows from both domains. `class_weights` [G] weight the encoder's average.
    """
    is_active = source.any(0) & target.any(0)
    encoder_weights = is_active if class_weights is None else is_active * class_weights
    penalty = regulariser.compute_penalty(network, features, ((source > 0) | target) & is_active)
    discriminator_logits, encoder_logits = compute_isolated_logits(network, regulariser.add_noise(network, features))
    return AdversarialLosses(
        encoder=masked_mean(masked_mean(softplus(-encoder_logits), target), encoder_weights),
        discriminator=masked_mean(compute_domain_loss(discriminator_logits, source, target), is_active) + penalty,
        accuracy=(compute_domain_accuracy(discriminator_logits, source, target) * is_active).sum() / is_active.sum(),
    )


def compute_isolated_logits(network: nn.Module, features: Tensor) -> tuple[Tensor, Tensor]:
    """Return `network(features)` twice: the first has gradients only for `network`, the second only for `features`."""
    detached_parameters = {name: parameter.detach() for name, parameter in network.named_parameters()}
    return network(features.detach()), functional_call(network, detached_parameters, features)


def compute_domain_loss(logits: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return −E_s log D(z) − E_t log(1 − D(z)), where D(z) is the sigmoid of `logits`."""
    return masked_mean(softplus(-logits), source) + masked_mean(softplus(logits), target)


@torch.no_grad()
def compute_domain_accuracy(logits: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return the mean of the discriminator's accuracies on the `source` rows and on the `target` rows."""
    predicts_source = (logits > 0).float()
    return (masked_mean(predicts_source, source) + masked_mean(1 - predicts_source, target)) / 2

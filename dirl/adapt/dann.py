"""DANN (Ganin and Lempitsky, 2015): a domain discriminator behind gradient reversal."""

import torch
from torch import Tensor

from dirl.adapt.discriminator import AdversarialLosses, compute_domain_accuracy, compute_domain_loss
from dirl.adapt.marginal import MarginalAlignment, MarginalTerm
from dirl.adapt.reversal import reverse_gradient
from dirl.models.shapes import require_rows


class DomainAdversarial(MarginalAlignment):
    """The discriminator minimises L = −E_s log D(z) − E_t log(1 − D(z)), and the encoder maximises it.

    Both losses must go through one backward pass together, the discriminator's with weight 1.
    """

    def forward(self, features: Tensor, source: Tensor, weights: Tensor | None = None) -> AdversarialLosses:
        self.count_training_call()
        require_rows(features, source=source)
        penalty = self.regulariser.compute_penalty(self.discriminator, features, torch.ones_like(source)[:, None])
        features, zero_loss = reverse_gradient(features)
        logits = self.discriminator(self.regulariser.add_noise(self.discriminator, features))[:, 0]
        loss = compute_domain_loss(logits, source if weights is None else source * weights, ~source)
        return AdversarialLosses(
            zero_loss - loss.detach(), loss + penalty, compute_domain_accuracy(logits, source, ~source)
        )


class DannTerm(MarginalTerm):
    """`DomainAdversarial` between the source and the target rows."""

    alignment_class = DomainAdversarial

"""DIRL's second term (Tanwani, CoRL 2020): marginal alignment."""

from pydantic import NonNegativeFloat, PositiveInt, validate_call
from torch import Tensor

from dirl.adapt.discriminator import AdversarialLosses, AdversarialModule, compute_adversarial_losses
from dirl.adapt.term import Batch, Losses, Stream, Term
from dirl.models.mlp import build_mlp
from dirl.models.shapes import require_rows


class MarginalAlignment(AdversarialModule):
    """Align the feature distributions of the two domains, with one domain discriminator D.

    discriminator loss = −E_s log D(z) − E_t log(1 − D(z))
    encoder loss       = −E_t log D(z), an inverted label on the target rows rather than gradient reversal

    `gradient_penalty` and `noise` are those of `DiscriminatorRegulariser`.
    """

    @validate_call
    def __init__(
        self,
        features: PositiveInt,
        hidden: tuple[PositiveInt, ...] = (128, 128),
        gradient_penalty: NonNegativeFloat = 0.0,
        noise: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(gradient_penalty, noise)
        self.discriminator = build_mlp(features, hidden, 1)

    def forward(self, features: Tensor, source: Tensor, weights: Tensor | None = None) -> AdversarialLosses:
        """Return the losses for `features` [M, D]. `source` [M] is true on source rows and false on target rows.

        `weights` [M] reweight the source rows to the target's class proportions.
        """
        self.count_training_call()
        require_rows(features, source=source)
        source_weights = source if weights is None else source * weights
        return compute_adversarial_losses(
            self.discriminator, self.regulariser, features, source_weights[:, None], ~source[:, None]
        )


class MarginalTerm(Term):
    """`MarginalAlignment` between the source and the target rows."""

    streams = Stream.SOURCE | Stream.UNLABELLED
    ramped = True
    capturable = True
    alignment_class = MarginalAlignment

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: tuple[PositiveInt, ...] = (128, 128),
        gradient_penalty: NonNegativeFloat = 0.0,
        noise: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(features, classes)
        self.alignment = self.alignment_class(features, hidden, gradient_penalty, noise)

    def forward(self, batch: Batch) -> Losses:
        weights = None if batch.proportions is None else batch.proportions[batch.labels.clamp(min=0)]
        losses = self.alignment(batch.features, batch.source, weights)
        return losses._replace(encoder=losses.encoder * batch.readiness).to_losses()

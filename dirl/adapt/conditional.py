"""DIRL's third term (Tanwani, CoRL 2020): conditional alignment."""

from pydantic import NonNegativeFloat, PositiveInt, validate_call
from torch import Tensor

from dirl.adapt.discriminator import AdversarialLosses, AdversarialModule, compute_adversarial_losses
from dirl.adapt.term import Batch, Losses, Term
from dirl.models.mlp import build_mlp
from dirl.models.shapes import require_rows
from dirl.ops.masks import make_class_mask


class ConditionalAlignment(AdversarialModule):
    """Marginal alignment within each class k, with one domain discriminator C_k per class.

    discriminator loss = mean_k [ −E_{s,k} log C_k(z) − E_{t,k} log(1 − C_k(z)) ]
    encoder loss       = mean_k [ −E_{t,k} log C_k(z) ]

    The means are over the classes that the batch has in both domains. The C_k are the K outputs of one network.
    `gradient_penalty` and `noise` are those of `DiscriminatorRegulariser`.
    """

    @validate_call
    def __init__(
        self,
        features: PositiveInt,
        classes: PositiveInt,
        hidden: tuple[PositiveInt, ...] = (128, 128),
        gradient_penalty: NonNegativeFloat = 0.0,
        noise: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(gradient_penalty, noise)
        self.class_count = classes
        self.discriminators = build_mlp(features, hidden, classes)

    def forward(
        self, features: Tensor, source: Tensor, labels: Tensor, proportions: Tensor | None = None
    ) -> AdversarialLosses:
        """Return the losses for `features` [M, D]. `source` [M] masks the source rows; `labels` [M] of −1 are ignored.

        `proportions` [K] weight the classes in the encoder loss: a rare class's few rows are often mislabelled.
        """
        self.count_training_call()
        require_rows(features, source=source, labels=labels)
        class_mask = make_class_mask(labels, self.class_count)
        source_mask, target_mask = class_mask & source[:, None], class_mask & ~source[:, None]
        return compute_adversarial_losses(
            self.discriminators, self.regulariser, features, source_mask, target_mask, proportions
        )


class ConditionalTerm(Term):
    """`ConditionalAlignment` on the rows that have a label or a pseudo-label."""

    ramped = True
    capturable = True

    def __init__(
        self,
        features: int,
        classes: int,
        hidden: tuple[PositiveInt, ...] = (128, 128),
        gradient_penalty: NonNegativeFloat = 0.0,
        noise: NonNegativeFloat = 0.0,
    ) -> None:
        super().__init__(features, classes)
        self.alignment = ConditionalAlignment(features, classes, hidden, gradient_penalty, noise)

    def forward(self, batch: Batch) -> Losses:
        return self.alignment(batch.features, batch.source, batch.labels, batch.proportions).to_losses()

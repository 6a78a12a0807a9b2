"""Minimax entropy, MME (Saito et al., ICCV 2019)."""

from dirl.adapt.term import Batch, Losses, Stream, Term
from dirl.ops.masks import masked_mean


class MmeTerm(Term):
    """The head maximises the entropy of its predictions on the unlabelled rows, and the encoder minimises it.

    loss = mean_i Σ_k p_ik log p_ik, with p = softmax(head(z)) [U, K] and the gradient of z reversed
    """

    streams = Stream.UNLABELLED
    ramped = True
    capturable = True

    def forward(self, batch: Batch) -> Losses:
        # The same values with a negated gradient.
        features = 2 * batch.features.detach() - batch.features
        log_p = batch.head(features).log_softmax(dim=1)
        return Losses({"negative_entropy": masked_mean((log_p.exp() * log_p).sum(dim=1), batch.strong)})

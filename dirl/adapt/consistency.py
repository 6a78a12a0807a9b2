"""Consistency regularisation: the pseudo-label of an unaugmented image is the target for its augmented view."""

from dirl.adapt.term import Batch, Losses, Stream, Term
from dirl.ops.masks import masked_mean


class Consistency(Term):
    """The head's loss against the accepted pseudo-labels.

    The mean is over all unlabelled rows, so the term is small while few pseudo-labels are accepted.
    """

    streams = Stream.PSEUDO_LABELLED
    ramped = True
    capturable = True

    def forward(self, batch: Batch) -> Losses:
        return Losses({"classification": masked_mean(batch.head_loss, batch.strong)})

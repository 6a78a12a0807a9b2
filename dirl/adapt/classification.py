"""DIRL's first term (Tanwani, CoRL 2020): classification of the source and of the labelled target."""

from dirl.adapt.term import Batch, Losses, Stream, Term
from dirl.ops.masks import masked_mean


class SourceClassification(Term):
    """The mean of the head's loss over the source rows."""

    streams = Stream.SOURCE
    capturable = True

    def forward(self, batch: Batch) -> Losses:
        return Losses({"classification": masked_mean(batch.head_loss, batch.source)})


class LabelledClassification(Term):
    """The mean of the head's loss over the labelled target rows."""

    streams = Stream.LABELLED
    capturable = True

    def forward(self, batch: Batch) -> Losses:
        return Losses({"classification": masked_mean(batch.head_loss, batch.labelled)})

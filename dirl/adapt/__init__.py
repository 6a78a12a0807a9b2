"""The loss terms. Each loss is an ordinary module that works in any training loop."""

from dirl.adapt.conditional import ConditionalAlignment
from dirl.adapt.dann import DomainAdversarial
from dirl.adapt.marginal import MarginalAlignment
from dirl.adapt.term import Batch, Losses, Stream, Term
from dirl.adapt.triplet import TripletDistributionLoss
from dirl.ops.masks import masked_mean
from dirl.pseudo_labels.confidence import PseudoLabeller

__all__ = [
    "Batch",
    "ConditionalAlignment",
    "DomainAdversarial",
    "Losses",
    "MarginalAlignment",
    "PseudoLabeller",
    "Stream",
    "Term",
    "TripletDistributionLoss",
    "masked_mean",
]

"""CDAN (Long et al., NeurIPS 2018): DANN on the outer product of predictions and features."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor

from dirl.adapt.dann import DomainAdversarial
from dirl.adapt.term import Batch, Losses, Stream, Term

# As in the paper, a larger outer product is replaced by a random projection.
MAX_OUTER_PRODUCT_DIM = 4096
PROJECTION_DIM = 1024


class CdanTerm(Term):
    """DANN on a joint representation of the detached probabilities p [M, K] and the features z [M, D].

    joint = p ⊗ z                   [M, K·D], if K·D ≤ `MAX_OUTER_PRODUCT_DIM`
    joint = (p R_p) ⊙ (z R_z) / √d  [M, d] otherwise, with fixed Gaussian R_p [K, d] and R_z [D, d]
    """

    streams = Stream.SOURCE | Stream.UNLABELLED
    ramped = True
    capturable = True
    projection: Tensor | None  # [K + D, d]: R_p above R_z

    def __init__(self, features: int, classes: int, hidden: tuple[PositiveInt, ...] = (128, 128)) -> None:
        super().__init__(features, classes)
        is_projected = features * classes > MAX_OUTER_PRODUCT_DIM
        self.register_buffer("projection", torch.randn(classes + features, PROJECTION_DIM) if is_projected else None)
        self.alignment = DomainAdversarial(PROJECTION_DIM if is_projected else features * classes, hidden)

    def forward(self, batch: Batch) -> Losses:
        p, z = batch.logits.detach().softmax(dim=1), batch.features
        if self.projection is None:
            joint = (p[:, :, None] * z[:, None]).flatten(1)
        else:
            class_projection, feature_projection = self.projection.split([p.shape[1], z.shape[1]])
            joint = (p @ class_projection) * (z @ feature_projection) / math.sqrt(PROJECTION_DIM)
        return self.alignment(joint, batch.source).to_losses()

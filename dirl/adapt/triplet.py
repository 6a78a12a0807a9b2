"""DIRL's fourth term (Tanwani, CoRL 2020): the triplet distribution loss."""

from functools import reduce
from typing import Any

import torch
from pydantic import NonNegativeFloat, PositiveFloat, validate_call
from pytorch_metric_learning.losses import BaseMetricLossFunction
from pytorch_metric_learning.reducers import MeanReducer
from pytorch_metric_learning.types import IndicesTuple, LossDict
from pytorch_metric_learning.utils.indexing import convert_to_weights
from torch import Tensor
from torch.nn.functional import normalize

from dirl.adapt.term import Batch, Losses, Term
from dirl.ops.masks import masked_mean


class TripletDistributionLoss(BaseMetricLossFunction):
    """A pytorch-metric-learning loss: `loss(embeddings [M, D], labels [M])`.

    u = z / ‖z‖
    q_a(i) = softmax_i(−‖u_i − u_a‖² / σ²)
    loss_a = [ mean_p KL(q_a‖q_p) − mean_n KL(q_a‖q_n) + margin ]₊

    The positives p ≠ a have the class of anchor a, and the negatives n do not. The result is the mean over the
    anchors that have both. Rows labelled −1 are ignored.

    The authors' released code differs from their paper: it sums kernels of several σ², and divides both inner
    sums by the batch size. A tuple for `sigma_squared` and `divide_by_batch=True` select that form.
    """

    @validate_call
    def __init__(
        self,
        sigma_squared: PositiveFloat | tuple[PositiveFloat, ...] = 0.5,
        margin: NonNegativeFloat = 1.0,
        divide_by_batch: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_widths = sigma_squared if isinstance(sigma_squared, tuple) else (sigma_squared,)
        self.margin, self.divide_by_batch = margin, divide_by_batch

    def compute_loss(
        self,
        embeddings: Tensor,
        labels: Tensor | None,
        indices_tuple: IndicesTuple | None,
        ref_emb: Tensor | None,
        ref_labels: Tensor | None,
    ) -> LossDict:
        if labels is None or ref_emb is not None:
            raise ValueError("TripletDistributionLoss needs labels, and takes no ref_emb")
        has_label = labels >= 0
        kl = self._compute_pairwise_kl(embeddings, has_label)
        is_positive, is_negative, is_anchor = _make_triplet_masks(labels)
        if self.divide_by_batch:
            difference = ((kl * is_positive).sum(dim=1) - (kl * is_negative).sum(dim=1)) / has_label.sum().clamp(min=1)
        else:
            difference = masked_mean(kl, is_positive, dim=1) - masked_mean(kl, is_negative, dim=1)
        losses = (difference + self.margin).relu() * is_anchor
        if indices_tuple is not None:
            losses = losses * convert_to_weights(indices_tuple, labels, dtype=losses.dtype)
        return {"loss": {"losses": losses, "indices": torch.arange(len(labels), device=labels.device)}}

    def default_reducer(self) -> MeanReducer:
        return _AnchorMeanReducer()

    def _compute_pairwise_kl(self, embeddings: Tensor, has_label: Tensor) -> Tensor:
        """Return [M, M] with KL(q_a‖q_b) at [a, b], as rowsum(Q ⊙ log Q) − Q (log Q)ᵀ: M² memory, not M³."""
        u = normalize(embeddings, dim=1)
        squared_distances = 2 - 2 * u @ u.T
        log_kernel = reduce(torch.logaddexp, [squared_distances / -width for width in self.kernel_widths])
        # The fill value is far below any real entry, but finite: −inf would give 0 · inf in the products.
        log_q = log_kernel.masked_fill(~has_label, -1e4 - 4 / min(self.kernel_widths)).log_softmax(dim=1)
        q = log_q.exp()
        return (q * log_q).sum(dim=1, keepdim=True) - q @ log_q.T


class _AnchorMeanReducer(MeanReducer):
    """A masked mean over the anchors. The library's reducers skip rows by indexing, which prevents graph capture."""

    def element_reduction(self, losses: Tensor, indices: Tensor, embeddings: Tensor, labels: Tensor | None) -> Tensor:
        assert labels is not None
        _, _, is_anchor = _make_triplet_masks(labels)
        return masked_mean(losses, is_anchor)


def _make_triplet_masks(labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return masks of each row's positives [M, M] and negatives [M, M], and of the rows [M] that have both."""
    is_labelled_pair = (labels >= 0)[:, None] & (labels >= 0)
    is_same_class = labels[:, None] == labels
    is_diagonal = torch.eye(len(labels), dtype=torch.bool, device=labels.device)
    is_positive = is_labelled_pair & is_same_class & ~is_diagonal
    is_negative = is_labelled_pair & ~is_same_class
    return is_positive, is_negative, is_positive.any(dim=1) & is_negative.any(dim=1)


class TripletTerm(Term):
    """`TripletDistributionLoss` on the rows that have a label or a pseudo-label."""

    capturable = True

    def __init__(
        self,
        features: int,
        classes: int,
        sigma_squared: PositiveFloat | tuple[PositiveFloat, ...] = 0.5,
        margin: NonNegativeFloat = 1.0,
        divide_by_batch: bool = False,
    ) -> None:
        super().__init__(features, classes)
        self.loss = TripletDistributionLoss(sigma_squared, margin, divide_by_batch)

    def forward(self, batch: Batch) -> Losses:
        return Losses({"metric": self.loss(batch.features, batch.labels)})

"""Minimum class confusion, MCC (Jin et al., ECCV 2020)."""

from pydantic import PositiveFloat

from dirl.adapt.term import Batch, Losses, Stream, Term


class MccTerm(Term):
    """Minimise the confusion between classes in the predictions for the U unlabelled rows.

    P = softmax(logits / temperature)  [U, K]
    w_i = 1 + exp(−H(P_i))             [U], detached
    C = Pᵀ diag(w) P                   [K, K], with each row then normalised to sum to 1
    loss = Σ_{j≠k} C_jk / K
    """

    streams = Stream.UNLABELLED
    ramped = True
    capturable = True

    def __init__(self, features: int, classes: int, temperature: PositiveFloat = 2.5) -> None:
        super().__init__(features, classes)
        self.temperature = temperature

    def forward(self, batch: Batch) -> Losses:
        log_p = (batch.logits / self.temperature).log_softmax(dim=1)
        p = log_p.exp()
        weights = (1 + (p * log_p).sum(dim=1, keepdim=True).exp()).detach() * batch.strong[:, None]
        confusion = (p * weights).T @ p
        row_sums = confusion.sum(dim=1)
        return Losses({"confusion": ((row_sums - confusion.diagonal()) / row_sums.clamp(min=1e-12)).mean()})

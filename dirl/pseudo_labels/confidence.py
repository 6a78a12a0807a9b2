"""Pseudo-labels from one batch's confident predictions, for use in a custom training loop."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

MOMENTUM = 0.99
RARE_CLASS_EXPONENT = 3


class PseudoLabeller(nn.Module):
    """Rescale each class's probability, then accept the confident predictions.

    Let r be a class's running mean prediction divided by its proportion in `prior`, which is uniform by default. The
    class's factor is r^−balance · max(1, starved/r)³. The second term recovers a class whose images are all predicted
    as another.

    A prediction is accepted at `threshold` times the median confidence on the source, which suits heads whose
    probabilities never approach 1.
    """

    expected: Tensor  # [K]: the normalised `prior`
    mean_prediction: Tensor  # [K]

    def __init__(
        self,
        classes: int,
        threshold: float = 0.97,
        balance: float = 0.5,
        starved: float = 0.0,
        prior: Sequence[float] | None = None,
    ) -> None:
        super().__init__()
        self.threshold, self.balance, self.starved = threshold, balance, starved
        class_weights = torch.tensor([1.0] * classes if prior is None else prior)
        self.register_buffer("expected", class_weights / class_weights.sum())
        self.register_buffer("mean_prediction", class_weights / class_weights.sum())

    @torch.no_grad()
    def forward(self, target_logits: Tensor, source_logits: Tensor | None) -> Tensor:
        """Return labels [U] for the `target_logits` [U, K] of weakly augmented views, with −1 where none is accepted.

        The median confidence comes from `source_logits` [S, K], or from `target_logits` if that is None.
        """
        reference_logits = target_logits if source_logits is None else source_logits
        median_confidence = reference_logits.softmax(dim=1).amax(dim=1).median(dim=0).values
        if self.training:
            self.mean_prediction.lerp_(target_logits.softmax(dim=1).mean(dim=0), 1 - MOMENTUM)
        ratio = (self.mean_prediction / self.expected.clamp(min=1e-12)).clamp(min=1e-5)
        log_factors = RARE_CLASS_EXPONENT * (self.starved / ratio).clamp(min=1).log() - self.balance * ratio.log()
        adjusted_logits = (target_logits + log_factors).masked_fill(self.expected == 0, -torch.inf)
        confidence, labels = adjusted_logits.softmax(dim=1).max(dim=1)
        return torch.where(confidence >= self.threshold * median_confidence, labels, -1)

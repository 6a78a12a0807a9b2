"""Hard-class sampling: draw more source images of the classes that the model still misclassifies."""

import torch
from torch import Tensor, nn

from dirl.ops.masks import make_class_mask

# The factor on the accumulated errors after each round.
ERROR_DECAY = 0.3


class HardClassWeights(nn.Module):
    """Allocates the fraction `strength` of the source rows by each class's squared error, and the rest uniformly."""

    error_sums: Tensor  # [K]: the sum of 1 − p(true class)
    row_counts: Tensor  # [K]: the number of rows in each sum
    class_proportions: Tensor  # [K]: of the source rows in this round

    def __init__(self, class_count: int, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("error_sums", torch.zeros(class_count))
        self.register_buffer("row_counts", torch.zeros(class_count))
        self.register_buffer("class_proportions", torch.full((class_count,), 1 / class_count))

    @torch.no_grad()
    def add_errors(self, logits: Tensor, labels: Tensor) -> None:
        """Accumulate the errors of one step's source rows, from `logits` [S, K] and `labels` [S]."""
        if self.strength:
            class_mask = make_class_mask(labels, len(self.class_proportions))
            self.error_sums += (class_mask * (1 - logits.softmax(dim=1))).sum(dim=0)
            self.row_counts += class_mask.sum(dim=0)

    def start_round(self) -> None:
        squared_errors = ((self.error_sums + 1e-3) / (self.row_counts + 1e-3)).square().nan_to_num(1)
        uniform_part = (1 - self.strength) / len(squared_errors)
        self.class_proportions.copy_(uniform_part + self.strength * squared_errors / squared_errors.sum())
        self.error_sums *= ERROR_DECAY
        self.row_counts *= ERROR_DECAY

"""The interface of a head."""

from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dirl.models.regularised import RegularisedModule
from dirl.models.shapes import require_rows
from dirl.ops.masks import masked_mean


class Head(RegularisedModule):
    """Maps features [M, D] to logits [M, K]. It is built as `Head(features, classes, **options)`, from D and K."""

    def compute_loss(self, features: Tensor, labels: Tensor) -> Tensor:
        """Return the mean of `loss` over the rows of `features` [M, D]. Rows whose `labels` [M] are −1 are ignored."""
        require_rows(features, labels=labels)
        return masked_mean(self.loss(features, self(features), labels.clamp(min=0)), labels >= 0)

    def loss(self, features: Tensor, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the classification loss [M] of each row. Override it to add a margin or a regulariser."""
        return cross_entropy(logits, labels, reduction="none")


class HeadAdapter(Head):
    """Wraps any `module` that outputs logits as a `Head` with the cross-entropy loss."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module, self.capturable = module, getattr(module, "capturable", False)

    def forward(self, features: Tensor) -> Tensor:
        return self.module(features)

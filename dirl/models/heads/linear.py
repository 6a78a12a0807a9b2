"""The standard softmax head."""

from pydantic import PositiveInt, validate_call
from torch import Tensor

from dirl.models.heads.head import Head
from dirl.models.mlp import build_mlp


class LinearHead(Head):
    """A linear layer from features [M, D] to logits [M, K], after hidden layers of the widths in `hidden`."""

    @validate_call
    def __init__(self, features: PositiveInt, classes: PositiveInt, hidden: tuple[PositiveInt, ...] = ()) -> None:
        super().__init__()
        self.layers = build_mlp(features, hidden, classes)

    def forward(self, features: Tensor) -> Tensor:
        return self.layers(features)

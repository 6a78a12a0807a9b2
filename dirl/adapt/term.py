"""The interface of a loss term: it takes a `Batch` and returns `Losses`."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Flag, auto

from torch import Tensor, nn


class Stream(Flag):
    """The images that a term needs. A stream that no term needs is left out of the forward pass."""

    SOURCE = auto()
    LABELLED = auto()
    UNLABELLED = auto()
    # Unlabelled images with pseudo-labels.
    PSEUDO_LABELLED = auto()


@dataclass(frozen=True)
class Batch:
    """The outputs of one forward pass over M rows. Select rows with the boolean masks, so that shapes stay fixed."""

    features: Tensor  # [M, D]
    logits: Tensor  # [M, K]
    labels: Tensor  # [M]: the label or the accepted pseudo-label; −1 where there is neither
    head_loss: Tensor  # [M]: the head's loss against `labels`; 0 where the label is −1
    source: Tensor  # [M]: mask of the simulated rows
    labelled: Tensor  # [M]: mask of the real rows that have a true label
    strong: Tensor  # [M]: mask of the unlabelled real rows
    head: Callable[[Tensor], Tensor]  # the model's head, from features to logits
    proportions: Tensor | None = None  # [K]: each class's target proportion over its source proportion, if known
    readiness: Tensor | float = 1.0  # the confidence in `proportions` at this step, from 0 to 1


@dataclass(frozen=True)
class Losses:
    """The result of a term: scalars by name."""

    model: dict[str, Tensor]  # losses that train the model, multiplied by the term's weight
    own: dict[str, Tensor] = field(default_factory=dict)  # unweighted losses that train only the term's parameters
    statistics: dict[str, Tensor] = field(default_factory=dict)  # only logged; NaN where undefined


class Term(nn.Module):
    """A loss term, built as `Term(features, classes, **options)` from the feature dimension D and class count K."""

    streams: Stream = Stream.SOURCE | Stream.LABELLED | Stream.PSEUDO_LABELLED
    # Whether the weight grows from zero over the fraction `train.ramp` of the run.
    ramped: bool = False
    # Whether `forward` has fixed shapes and never synchronises with the host, as CUDA graph capture requires.
    capturable: bool = False

    def __init__(self, features: int, classes: int) -> None:
        super().__init__()

    def forward(self, batch: Batch) -> Losses:
        raise NotImplementedError

"""The two protocols that `Trainer` calls: the task that it trains, and the monitor that records the training."""

from collections.abc import Iterator, Mapping
from typing import Protocol

from torch import Tensor, nn

from dirl.recipe.schema import Recipe
from dirl.training.checkpoint import Checkpoint


class Task[Batch: tuple[Tensor, ...]](Protocol):
    """A model, its loss and its data. `Batch` is a named tuple of tensors on the model's device."""

    @property
    def recipe(self) -> Recipe:
        """The resolved recipe of this method."""

    @property
    def model(self) -> nn.Module:
        """The network that is optimised."""

    @property
    def ema_model(self) -> nn.Module:
        """A copy of `model` that receives its exponential moving average. The two share their frozen modules."""

    @property
    def loss(self) -> nn.Module:
        """Maps `(batch, ramp)` to the total loss and the values to log. It contains `model` and all the task's state.

        Its forward pass has fixed shapes and reads nothing back to the host.
        """

    @property
    def pretrained_modules(self) -> list[nn.Module]:
        """The submodules of `model` that start from trained weights, and get `train.pretrained_lr`."""

    @property
    def stages(self) -> list[range]:
        """Consecutive ranges of steps. The batches of one stage all have the same shapes."""

    @property
    def round_length(self) -> int:
        """The number of steps between two calls of `start_round`."""

    @property
    def class_count(self) -> int: ...

    def load_batches(self, steps: range) -> Iterator[Batch]:
        """Yield a batch for each of `steps`, which lie within one stage."""

    def has_converged(self, step: int) -> bool:
        """Return whether to skip the rest of the stage, at the round that would start at `step`."""

    def start_round(self, step: int) -> None:
        """Update whatever needs the host, such as pseudo-labels, in place, before the batch of `step` is sampled."""

    def select_accuracy(self, logged: Mapping[str, Tensor]) -> Tensor | None:
        """Return the training accuracy that reveals a collapse, from one step's `logged` values, if there is one."""

    def list_uncapturable_modules(self) -> list[str]:
        """Describe each module of `loss` that a CUDA graph may not replay."""


class Monitor[Batch](Protocol):
    """Records a training. It does not affect the weights."""

    def log_first_batch(self, batch: Batch) -> None: ...

    def log_metrics(self, means: Mapping[str, Tensor], step: int) -> None: ...

    def log_embeddings(self, step: int) -> None: ...

    def save_checkpoint(self, checkpoint: Checkpoint) -> None: ...

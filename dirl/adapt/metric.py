"""An adapter from any pytorch-metric-learning loss to a `Term`."""

import inspect
from copy import deepcopy
from typing import Any

import torch
from pytorch_metric_learning import losses

from dirl.adapt.term import Batch, Losses, Term
from dirl.errors import DirlError

ABSTRACT_LOSSES = ("BaseProxyLoss", "GenericPairLoss")
METRIC_LOSSES = {
    name: loss_class
    for name, loss_class in inspect.getmembers(losses, inspect.isclass)
    if issubclass(loss_class, losses.BaseMetricLossFunction) and name.endswith("Loss") and name not in ABSTRACT_LOSSES
}
# Recipes may use the option names of pytorch-metric-learning 2.
RENAMED_OPTIONS = {
    "CircleLoss": {"m": "margin"},
    "HistogramLoss": {"n_bins": "num_bins"},
    "P2SGradLoss": {"descriptors_dim": "embedding_size"},
    "RankedListLoss": {"Tn": "neg_temperature", "Tp": "pos_temperature"},
}


def is_metric_loss(factory: object) -> bool:
    """Return whether `factory` is a loss class of pytorch-metric-learning."""
    return isinstance(factory, type) and issubclass(factory, losses.BaseMetricLossFunction)


class MetricTerm(Term):
    """A metric loss on the rows that have a label or a pseudo-label. Indexing those rows prevents graph capture."""

    def __init__(self, key: str, loss_class: type, feature_dim: int, class_count: int, options: dict[str, Any]) -> None:
        super().__init__(feature_dim, class_count)
        size_arguments = _get_size_arguments(loss_class, feature_dim, class_count)
        try:
            self.loss = loss_class(**size_arguments | _migrate_options(loss_class.__name__, options))
            # Real batches have classes of unequal sizes, which a few losses reject.
            deepcopy(self.loss)(torch.randn(7, feature_dim), torch.tensor([0, 0, 0, 0, 1, 1, 1]))
        except (TypeError, ValueError, AssertionError, RuntimeError) as error:
            raise DirlError(
                f"{key}: {loss_class.__name__} cannot be used on labelled features with these options ({error}). "
                "Correct the options, or choose another loss."
            ) from error

    def forward(self, batch: Batch) -> Losses:
        has_label = batch.labels >= 0
        return Losses({"metric": self.loss(batch.features[has_label], batch.labels[has_label]).reshape(())})


def _get_size_arguments(loss_class: type, feature_dim: int, class_count: int) -> dict[str, int]:
    """Return those of `num_classes` and `embedding_size` that `loss_class` needs."""
    # Some losses forward them to a base class through **kwargs.
    parameter_names = {name for base in loss_class.__mro__ for name in inspect.signature(base.__init__).parameters}  # type: ignore[misc]
    sizes = {"num_classes": class_count, "embedding_size": feature_dim}
    if issubclass(loss_class, losses.MarginLoss | losses.DynamicArcFaceLoss):
        # MarginLoss would get one margin per class, and DynamicArcFaceLoss infers the count from `class_counts`.
        del sizes["num_classes"]
    return {name: size for name, size in sizes.items() if name in parameter_names}


def _migrate_options(loss_name: str, options: dict[str, Any]) -> dict[str, Any]:
    """Translate `options` from the names of pytorch-metric-learning 2 to the current ones."""
    options = {RENAMED_OPTIONS.get(loss_name, {}).get(name, name): value for name, value in options.items()}
    if loss_name == "HistogramLoss" and (bin_width := options.pop("delta", None)):
        options["num_bins"] = round(2 / bin_width)
    return options

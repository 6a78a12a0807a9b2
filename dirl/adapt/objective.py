"""Build a method's terms from the recipe, and sum them into one loss."""

from collections.abc import Mapping
from functools import reduce
from operator import or_
from pkgutil import resolve_name
from typing import Any

import torch
from torch import Tensor, nn

from dirl.adapt.discriminator import AdversarialModule
from dirl.adapt.metric import METRIC_LOSSES, MetricTerm, is_metric_loss
from dirl.adapt.term import Batch, Stream, Term
from dirl.errors import DirlError
from dirl.recipe.components import find_factory, validate_options
from dirl.recipe.methods import TERMS
from dirl.recipe.training import TermConfig


class Objective(nn.Module):
    """The weighted sum of the terms. A term of weight 0 is not built."""

    def __init__(self, term_configs: Mapping[str, TermConfig], feature_dim: int, class_count: int) -> None:
        super().__init__()
        term_configs = resolve_terms(term_configs)
        self.weights = {name: config.weight for name, config in term_configs.items() if config.weight}
        if not self.weights:
            raise DirlError("terms: every weight is 0, so nothing would train. Set terms.source.weight above 0.")
        self.terms = {name: _build_term(name, term_configs[name], feature_dim, class_count) for name in self.weights}
        # Checkpoints store the terms' state under this attribute's name.
        self.registered = nn.ModuleList(self.terms.values())
        self.streams = reduce(or_, (term.streams for term in self.terms.values()), Stream.SOURCE)
        self.is_adversarial = any(isinstance(module, AdversarialModule) for module in self.modules())

    def forward(self, batch: Batch, ramp: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the total loss, and every loss and statistic by its TensorBoard tag. `ramp` scales ramped terms."""
        weighted_losses = []
        scalars: dict[str, Tensor] = {}
        for name, term in self.terms.items():
            losses = term(batch)
            weight = self.weights[name] * (ramp if term.ramped else 1)
            weighted_losses += [weight * loss for loss in losses.model.values()] + list(losses.own.values())
            scalars |= {f"loss/{name}_{key}": loss for key, loss in (losses.model | losses.own).items()}
            scalars |= {f"{key}/{name}": value for key, value in losses.statistics.items()}
        total = torch.stack(weighted_losses).sum()
        return total, scalars | {"loss/total": total}


def resolve_terms(term_configs: Mapping[str, TermConfig]) -> dict[str, TermConfig]:
    """Validate each term's options and fill in their defaults, as the run directory stores them."""
    resolved = {}
    for name, config in term_configs.items():
        factory, options = _find_term_factory(name, config), config.model_extra or {}
        if not is_metric_loss(factory):
            options = validate_options(f"terms.{name}", factory, options, positional_count=2)
        resolved[name] = TermConfig(weight=config.weight, loss=config.loss, **options)
    return resolved


def _find_term_factory(name: str, config: TermConfig) -> Any:
    built_in_terms = {term_name: resolve_name(term.path) for term_name, term in TERMS.items()}
    return find_factory(f"terms.{name}.loss", config.loss or name, built_in_terms | METRIC_LOSSES)


def _build_term(name: str, config: TermConfig, feature_dim: int, class_count: int) -> Term:
    factory, options = _find_term_factory(name, config), config.model_extra or {}
    if is_metric_loss(factory):
        return MetricTerm(f"terms.{name}", factory, feature_dim, class_count, options)
    term = factory(feature_dim, class_count, **options)
    if not isinstance(term, Term):
        raise DirlError(f"terms.{name}.loss: {config.loss} is not a term. Make it a subclass of dirl.adapt.Term.")
    return term

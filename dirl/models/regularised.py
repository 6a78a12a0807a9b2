"""Modules that have their own optimiser options, penalty or constraints, and the hooks that apply them in any loop."""

from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook, register_optimizer_step_pre_hook

# The hooks skip a parameter group in which this key is true, as its owner applies the penalties and constraints.
SKIP_HOOKS_KEY = "skip_regularisation_hooks"

# The live modules that have a penalty or constraints, and the number of optimiser steps of each.
_step_counts: WeakKeyDictionary[RegularisedModule, Tensor | int] = WeakKeyDictionary()


class ParameterOptions(NamedTuple):
    """One parameter's learning rate multiplier, and whether weight decay applies to it."""

    lr_scale: float = 1.0
    decay: bool = True


class RegularisedModule(nn.Module):
    """Every `torch.optim` optimiser that updates such a module also applies its penalty and its constraints.

    Step hooks do so, rather than `forward`, so that the result is independent of the number of forward passes in a
    step and of the loss scale.
    """

    def __init__(self) -> None:
        super().__init__()
        self._register_for_hooks()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Register a copied or unpickled module, for which `__init__` does not run."""
        super().__setstate__(state)
        self._register_for_hooks()

    def get_parameter_options(self) -> dict[str, ParameterOptions]:
        """Return the optimiser options of this module's direct parameters, by parameter name."""
        return {}

    def compute_penalty(self) -> Tensor | None:
        """Return the scalar, a function of the parameters alone, whose gradient each step adds; or None."""
        return None

    def apply_constraints(self, step: Tensor) -> None:
        """Modify the parameters in place after optimiser step number `step`, which counts from 1."""

    def _register_for_hooks(self) -> None:
        methods = ("compute_penalty", "apply_constraints")
        if any(getattr(type(self), name) is not getattr(RegularisedModule, name) for name in methods):
            _install_hooks()
            _step_counts[self] = 0


def collect_parameter_options(module: nn.Module) -> dict[nn.Parameter, ParameterOptions]:
    """Return the options of each trainable parameter of `module`."""
    options = {
        getattr(child, name): child_options
        for child in module.modules()
        if isinstance(child, RegularisedModule)
        for name, child_options in child.get_parameter_options().items()
    }
    return {
        parameter: options.get(parameter, ParameterOptions())
        for parameter in module.parameters()
        if parameter.requires_grad
    }


def build_parameter_groups(module: nn.Module, lr: float, weight_decay: float = 0.0) -> list[dict[str, Any]]:
    """Return the parameters of `module` as groups for a `torch.optim` optimiser, with the papers' exceptions.

    DCNet's parameters and the heads' class centres have no weight decay, and L-GM's variances have a tenth of `lr`.
    """
    groups: dict[ParameterOptions, list[nn.Parameter]] = {}
    for parameter, options in collect_parameter_options(module).items():
        groups.setdefault(options, []).append(parameter)
    return [
        {"params": parameters, "lr": lr * options.lr_scale, "weight_decay": weight_decay * options.decay}
        for options, parameters in groups.items()
    ]


@cache
def _install_hooks() -> None:
    register_optimizer_step_pre_hook(_add_penalties_before_step)
    register_optimizer_step_post_hook(_apply_constraints_after_step)


def _iterate_updated_modules(optimiser: Optimizer) -> Iterator[RegularisedModule]:
    """Yield the registered modules whose first trainable parameter is in `optimiser` and has a gradient.

    So a module whose parameters are divided between two optimisers is regularised once.
    """
    groups = (group for group in optimiser.param_groups if not group.get(SKIP_HOOKS_KEY))
    updated = {parameter for group in groups for parameter in group["params"] if parameter.grad is not None}
    for module in list(_step_counts) if updated else ():
        if next((parameter for parameter in module.parameters() if parameter.requires_grad), None) in updated:
            yield module


@torch.enable_grad()
def _backpropagate_penalties(optimiser: Optimizer) -> Tensor | float:
    """Add the gradients of the penalties to those of the parameters. Return the sum of the penalties."""
    modules = _iterate_updated_modules(optimiser)
    penalties = [penalty for module in modules if (penalty := module.compute_penalty()) is not None]
    if not penalties or not (total := sum(penalties[1:], penalties[0])).requires_grad:
        return 0.0
    # `GradScaler` sets `grad_scale` on a fused optimiser, whose gradients are still scaled at this point.
    grad_scale = getattr(optimiser, "grad_scale", None)
    (total if grad_scale is None else total * grad_scale).backward()
    return total.detach()


def _add_penalties_before_step(
    optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    """`args` start with the optimiser. A closure, as in Lightning and L-BFGS, computes the gradients in the step."""
    closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")
    if closure is None:
        _backpropagate_penalties(optimiser)
        return None

    def run_closure_with_penalties() -> Any:
        loss, penalty = closure(), _backpropagate_penalties(optimiser)
        return None if loss is None else loss + penalty

    if len(args) > 1:
        return (args[0], run_closure_with_penalties, *args[2:]), kwargs
    return args, kwargs | {"closure": run_closure_with_penalties}


def _apply_constraints_after_step(optimiser: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for module in _iterate_updated_modules(optimiser):
        step = _step_counts[module] = torch.as_tensor(_step_counts[module] + 1, device=next(module.parameters()).device)
        module.apply_constraints(step)

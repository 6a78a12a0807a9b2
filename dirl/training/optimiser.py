"""One optimiser over the model and the loss terms' own parameters."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dirl.models.regularised import SKIP_HOOKS_KEY, RegularisedModule, collect_parameter_options
from dirl.recipe.training import TrainConfig
from dirl.training.muon import Muon, is_filter_bank

SGD_MOMENTUM = 0.9


class Optimiser:
    """Fused AdamW or SGD, whose learning rates are tensors that a CUDA graph reads at each replay.

    With `train.optimiser=muon`, Muon updates the filters that start untrained, and AdamW the rest.
    """

    def __init__(
        self,
        module: nn.Module,
        pretrained_modules: Sequence[nn.Module],
        config: TrainConfig,
        device: torch.device,
        bf16: bool,
    ) -> None:
        """Optimise `module`. The learning rate of its `pretrained_modules` is scaled by `config.pretrained_lr`."""
        self.regularised_modules = [child for child in module.modules() if isinstance(child, RegularisedModule)]
        pretrained_parameters = {parameter for child in pretrained_modules for parameter in child.parameters()}
        parameters_by_setting: dict[tuple[bool, float, float], list[nn.Parameter]] = defaultdict(list)
        for parameter, options in collect_parameter_options(module).items():
            is_pretrained = parameter in pretrained_parameters
            peak_lr = config.lr * options.lr_scale * ((config.pretrained_lr or 1) if is_pretrained else 1)
            uses_muon = config.optimiser == "muon" and is_filter_bank(parameter) and not is_pretrained
            parameters_by_setting[uses_muon, peak_lr, config.weight_decay * options.decay].append(parameter)
        self.parameters = [parameter for group in parameters_by_setting.values() for parameter in group]
        self.clip_norm = config.clip_norm

        main_groups: list[dict[str, Any]] = []
        muon_groups: list[dict[str, Any]] = []
        for (uses_muon, peak_lr, weight_decay), parameters in parameters_by_setting.items():
            lr = torch.tensor(peak_lr, device=device)
            group = {
                "params": parameters,
                "lr": lr,
                "peak_lr": peak_lr,
                "weight_decay": weight_decay,
                SKIP_HOOKS_KEY: True,
            }
            (muon_groups if uses_muon else main_groups).append(group)
        self.optimisers: list[torch.optim.Optimizer] = [
            torch.optim.SGD(main_groups, momentum=SGD_MOMENTUM, nesterov=True, fused=True)
            if config.optimiser == "sgd"
            else torch.optim.AdamW(main_groups, fused=True, capturable=device.type == "cuda")
        ]
        if muon_groups:
            self.optimisers.append(Muon(muon_groups, bf16))

    def minimise_loss(self, loss: Tensor, lr_factor: Tensor, step: Tensor) -> dict[str, Tensor]:
        """Make update number `step`, at `lr_factor` times each peak learning rate. Return the values to log."""
        penalties = [
            penalty for module in self.regularised_modules if (penalty := module.compute_penalty()) is not None
        ]
        logged = {"loss/penalty": torch.stack(penalties).sum()} if penalties else {}
        for optimiser in self.optimisers:
            optimiser.zero_grad()
        sum(logged.values(), loss).backward()
        if self.clip_norm:
            logged["gradient/norm"] = nn.utils.clip_grad_norm_(self.parameters, self.clip_norm)
        for optimiser in self.optimisers:
            for group in optimiser.param_groups:
                group["lr"].copy_(lr_factor * group["peak_lr"])
            optimiser.step()
        for module in self.regularised_modules:
            module.apply_constraints(step)
        return {tag: value.detach() for tag, value in logged.items()}

    def list_indexed_parameters(self) -> list[nn.Parameter]:
        """List the parameters whose moments have the indices 0, 1, ... in `state_dict`."""
        return [parameter for group in self.optimisers[0].param_groups for parameter in group["params"]]

    def state_dict(self) -> dict[int, Any]:
        """Return the moments, with Muon's at the indices −1, −2, ... The learning rates follow from the step."""
        main_state, *muon_states = (optimiser.state_dict()["state"] for optimiser in self.optimisers)
        return main_state | {~index: moments for state in muon_states for index, moments in state.items()}

    def load_state_dict(self, state: dict[int, Any]) -> None:
        main_state = {index: moments for index, moments in state.items() if index >= 0}
        muon_state = {~index: moments for index, moments in state.items() if index < 0}
        for optimiser, own_state in zip(self.optimisers, (main_state, muon_state), strict=False):
            optimiser.load_state_dict(optimiser.state_dict() | {"state": own_state})

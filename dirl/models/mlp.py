"""Multilayer perceptrons, with optional bf16 training."""

import torch
from torch import Tensor, nn

# Below this parameter count, casting costs more time than bf16 saves.
MIN_BF16_PARAMETERS = 200_000


class AutocastSequential(nn.Sequential):
    """An `nn.Sequential` that runs under bf16 autocast in training mode, if `bf16` is set."""

    bf16 = False

    def forward(self, input: Tensor) -> Tensor:
        if not (self.bf16 and self.training):
            return super().forward(input)
        with torch.autocast(input.device.type, torch.bfloat16, cache_enabled=False):
            return super().forward(input).to(input.dtype)


def enable_bf16(network: nn.Module) -> None:
    """Set `bf16` on each `AutocastSequential` in `network` that has at least `MIN_BF16_PARAMETERS` parameters."""
    for module in network.modules():
        if isinstance(module, AutocastSequential):
            module.bf16 = sum(parameter.numel() for parameter in module.parameters()) >= MIN_BF16_PARAMETERS


def build_mlp(input_dim: int, hidden_dims: tuple[int, ...], output_dim: int) -> AutocastSequential:
    """Build linear layers from [N, `input_dim`] to [N, `output_dim`], with a ReLU after each hidden layer."""
    layers: list[nn.Module] = []
    for hidden_dim in hidden_dims:
        layers += [nn.Linear(input_dim, hidden_dim), nn.ReLU()]
        input_dim = hidden_dim
    return AutocastSequential(*layers, nn.Linear(input_dim, output_dim))

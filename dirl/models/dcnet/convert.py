"""Convert the convolutions of any network to decoupled ones."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from dirl.models.dcnet.layers import DecoupledConv2d


def decouple(network: nn.Module, **options: Any) -> nn.Module:
    """Return a copy of `network` in which every `nn.Conv2d` is a `DecoupledConv2d` with the same weight and bias.

    Subclasses that override `forward` are not converted. `options` are the keys of `model.dcnet`.
    """
    # The wrapper lets `network` itself be replaced, if it is a convolution.
    wrapper = nn.Sequential(deepcopy(network))
    converted: dict[nn.Module, nn.Module] = {}
    for name, module in list(wrapper.named_modules(remove_duplicate=False)):
        if isinstance(module, nn.Conv2d) and type(module).forward is nn.Conv2d.forward:
            if module not in converted:
                converted[module] = _convert_conv(module, options)
            wrapper.set_submodule(name, converted[module])
    return wrapper[0]


@torch.no_grad()
def _convert_conv(conv: Any, options: dict[str, Any]) -> DecoupledConv2d:
    names = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation", "groups", "padding_mode")
    layer = DecoupledConv2d(**{name: getattr(conv, name) for name in names}, bias=conv.bias is not None, **options)
    layer.to(conv.weight).train(conv.training)
    layer.weight, layer.bias = conv.weight, conv.bias
    return layer

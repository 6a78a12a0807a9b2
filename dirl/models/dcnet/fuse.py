"""Compile the elementwise operations of decoupled layers. In eager mode, they cost several times the convolution."""

import logging

import torch
from torch import nn

from dirl.errors import get_first_line
from dirl.models.dcnet.functions import apply_operator, compute_squared_norm
from dirl.models.dcnet.layers import DecoupledLayer

log = logging.getLogger("dirl")


def fuse_decoupled_layers(network: nn.Module) -> None:
    """Make the decoupled layers of `network` use `torch.compile`, which takes some seconds on first use.

    Shapes are dynamic, so all the layers share the same kernels.
    """
    layers = [module for module in network.modules() if isinstance(module, DecoupledLayer)]
    if not layers:
        return
    compiled_squared_norm = torch.compile(compute_squared_norm, dynamic=True)
    compiled_operator = torch.compile(apply_operator, dynamic=True)
    try:
        compiled_squared_norm(torch.ones(4, 2, device=layers[0].weight.device))
    except RuntimeError as error:
        log.warning("Decoupled layers run unfused and slower: torch.compile failed (%s).", get_first_line(error))
        return
    for layer in layers:
        layer.compute_squared_norm, layer.apply_operator = compiled_squared_norm, compiled_operator

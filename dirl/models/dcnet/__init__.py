"""Decoupled networks, DCNet (Liu et al., CVPR 2018): the inner product becomes h(‖x‖) · g(θ)."""

from dirl.models.dcnet.convert import decouple
from dirl.models.dcnet.layers import DecoupledConv2d, DecoupledLinear

__all__ = ["DecoupledConv2d", "DecoupledLinear", "decouple"]

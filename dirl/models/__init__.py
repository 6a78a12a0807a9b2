"""The networks that map images to features and logits. The heads and layers exported here work in any training loop."""

from dirl.models.dcnet import DecoupledConv2d, DecoupledLinear, decouple
from dirl.models.heads import Head, LgmHead, LinearHead, RbfHead
from dirl.models.regularised import build_parameter_groups

__all__ = [
    "DecoupledConv2d",
    "DecoupledLinear",
    "Head",
    "LgmHead",
    "LinearHead",
    "RbfHead",
    "build_parameter_groups",
    "decouple",
]

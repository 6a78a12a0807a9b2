"""The heads, which map features to logits. Each is an ordinary module that works on any network's features."""

from collections.abc import Callable

from torch import nn

from dirl.models.heads.head import Head
from dirl.models.heads.lgm import LgmHead
from dirl.models.heads.linear import LinearHead
from dirl.models.heads.rbf import RbfHead

__all__ = ["HEADS", "Head", "LgmHead", "LinearHead", "RbfHead"]

HEADS: dict[str, Callable[..., nn.Module]] = {"linear": LinearHead, "lgm": LgmHead, "rbf": RbfHead}

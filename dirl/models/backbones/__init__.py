"""The built-in backbones, which map images [N, 3, H, W] to vectors [N, C] or feature maps [N, C, h, w]."""

from collections.abc import Callable
from typing import NamedTuple

from torch import nn

from dirl.models.backbones.chroma_net import build_chroma_net
from dirl.models.backbones.contrast_net import build_contrast_net
from dirl.models.backbones.convnet import build_convnet
from dirl.models.backbones.dirl_digits import build_dirl_digits
from dirl.models.backbones.lenet import build_lenet
from dirl.models.backbones.resnet32 import build_resnet32


class BuiltInBackbone(NamedTuple):
    factory: Callable[[int], nn.Module]
    default_width: int  # the default of `model.width`
    decoupled: bool = False


BACKBONES = {
    "convnet": BuiltInBackbone(build_convnet, 16),
    "contrast_net": BuiltInBackbone(build_contrast_net, 16),
    "chroma_net": BuiltInBackbone(build_chroma_net, 16),
    "dcnet": BuiltInBackbone(build_convnet, 16, decoupled=True),
    "resnet32": BuiltInBackbone(build_resnet32, 96),
    "dcnet_resnet32": BuiltInBackbone(build_resnet32, 96, decoupled=True),
    "dirl_digits": BuiltInBackbone(build_dirl_digits, 32),
    "lenet": BuiltInBackbone(build_lenet, 20),
}

"""LeNet, as the digits benchmarks of domain adaptation use it."""

from torch import nn


def build_lenet(width: int) -> nn.Sequential:
    """Build two 5×5 convolutions of 1 and 2.5 times `width` channels, each with a max-pool and ReLU."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in ((3, width), (width, width * 5 // 2)):
        layers += [nn.Conv2d(in_channels, out_channels, 5), nn.MaxPool2d(2), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten())

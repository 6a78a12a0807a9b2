"""A small network for images of about 16 to 64 px, trained from scratch."""

from torch import nn


def build_convnet(width: int) -> nn.Sequential:
    """Build six 3×3 convolutions of 1, 1, 2, 2, 4 and 4 times `width` channels.

    A max-pool follows the second and fourth.
    """
    return build_conv_stack(3, [width * factor for factor in (1, 1, 2, 2, 4, 4)], pool_indices=(1, 3))


def build_conv_stack(in_channels: int, widths: list[int], pool_indices: tuple[int, ...]) -> nn.Sequential:
    """Build a 3×3 convolution with batch norm for each of `widths`, with a max-pool after those at `pool_indices`."""
    layers: list[nn.Module] = []
    for index, out_channels in enumerate(widths):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
        # Pooling first leaves a quarter of the pixels for batch norm and the activation.
        if index in pool_indices:
            layers.append(nn.MaxPool2d(2))
        # In bf16 on a CPU, hard swish takes a fraction of ReLU's time.
        layers += [nn.BatchNorm2d(out_channels), nn.Hardswish()]
        in_channels = out_channels
    return nn.Sequential(*layers)

"""The encoder of DIRL's released digits protocol."""

from torch import nn


def build_dirl_digits(width: int) -> nn.Sequential:
    """Build three stages of 1, 2 and 4 times `width` channels, without batch norm.

    Each stage is three 3×3 convolutions with leaky ReLU, then a max-pool.
    """
    layers: list[nn.Module] = []
    in_channels = 3
    for out_channels in (width, 2 * width, 4 * width):
        for _ in range(3):
            convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1)
            # Without batch norm, torch's default initialisation would shrink the activations at each of nine layers.
            nn.init.kaiming_normal_(convolution.weight, a=0.2)
            layers += [convolution, nn.LeakyReLU(0.2, inplace=True)]
            in_channels = out_channels
        layers.append(nn.MaxPool2d(2))
    return nn.Sequential(*layers, nn.Flatten())

"""The ResNet-32 of the DCNet paper (Liu et al., CVPR 2018)."""

from torch import Tensor, nn

BLOCKS_PER_STAGE = 5


def _build_conv_bn(in_channels: int, out_channels: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False), nn.BatchNorm2d(out_channels)]


class _Shortcut(nn.Conv2d):
    """A projection of stride 2. It overrides `forward`, so `decouple` leaves it unconverted, as in the paper."""

    def forward(self, input: Tensor) -> Tensor:
        # With AVX2 and under 8 channels, the gradient of a strided 1×1 convolution crashes oneDNN.
        return super().forward(input[..., ::2, ::2])


class _ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.residual = nn.Sequential(
            *_build_conv_bn(in_channels, out_channels, stride),
            nn.ReLU(inplace=True),
            *_build_conv_bn(out_channels, out_channels, 1),
        )
        self.shortcut = nn.Identity() if stride == 1 else _Shortcut(in_channels, out_channels, 1, bias=False)

    def forward(self, maps: Tensor) -> Tensor:
        return (self.residual(maps) + self.shortcut(maps)).relu()


def build_resnet32(width: int) -> nn.Sequential:
    """Build a stem, then five two-layer residual blocks at each of 1, 2 and 4 times `width` channels."""
    stem = [*_build_conv_bn(3, width, 1), nn.ReLU(inplace=True)]
    widths = [width * factor for factor in (1, 2, 4) for _ in range(BLOCKS_PER_STAGE)]
    return nn.Sequential(*stem, *map(_ResidualBlock, [width, *widths], widths, strict=False))

"""A small network for images of about 16 to 64 px, which also detects objects that differ only in hue."""

import torch
from torch import Tensor, nn

from dirl.models.backbones.contrast_net import compute_local_contrast
from dirl.models.backbones.convnet import build_conv_stack
from dirl.models.normalise import standardise_images

# Added to the chroma's standard deviation, so that the colour noise of a nearly grey image is not amplified.
CHROMA_STD_EPSILON = 0.1


def compute_chroma(images: Tensor) -> Tensor:
    """Return the two opponent colour channels [N, 2, H, W] of `images` [N, 3, H, W], jointly standardised per image.

    In a photo the RGB channels are strongly correlated, so a change of hue is small compared with the shading.
    """
    red, green, blue = images.unbind(dim=1)
    opponents = torch.stack([(red - blue) / 2**0.5, (2 * green - red - blue) / 6**0.5], dim=1)
    return standardise_images(opponents, mean_dims=(2, 3), std_dims=(1, 2, 3), epsilon=CHROMA_STD_EPSILON)


class AppendContrastAndChroma(nn.Module):
    """Maps [N, 3, H, W] to [N, 8, H, W]: the image, its local contrast, then its chroma."""

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous()
        channels = torch.cat([images, compute_local_contrast(images), compute_chroma(images)], dim=1)
        return channels.contiguous(memory_format=torch.channels_last)


class Residual(nn.Sequential):
    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def build_chroma_net(width: int) -> nn.Sequential:
    """Build seven 3×3 convolutions of 1, 2, 2, 4, 4, 8 and 8 times `width` channels.

    A max-pool follows the first, third and fifth, and the last is residual.
    """
    stages = build_conv_stack(8, [width * factor for factor in (1, 2, 2, 4, 4, 8)], pool_indices=(0, 2, 4))
    residual = Residual(*build_conv_stack(8 * width, [8 * width], pool_indices=()))
    return nn.Sequential(AppendContrastAndChroma(), *stages, residual)

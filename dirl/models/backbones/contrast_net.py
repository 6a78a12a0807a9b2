"""A small network for images of about 16 to 64 px, with local contrast normalisation for dark or faint objects."""

import torch
from torch import Tensor, nn

from dirl.models.backbones.convnet import build_conv_stack
from dirl.ops.gaussian import gaussian_blur

BLUR_SIGMA = 2.0
# Added to the local standard deviation, so that flat regions stay flat.
CONTRAST_STD_EPSILON = 0.03


def compute_local_contrast(images: Tensor) -> Tensor:
    """Return the high-pass component of `images` [N, 3, H, W], divided by its local standard deviation."""
    with torch.autocast(images.device.type, enabled=False):
        high_pass = images - gaussian_blur(images, BLUR_SIGMA)
        local_std = (gaussian_blur(high_pass.square().mean(dim=1, keepdim=True), BLUR_SIGMA) + 1e-12).sqrt()
        return high_pass / (local_std + CONTRAST_STD_EPSILON)


class AppendLocalContrast(nn.Module):
    """Maps [N, 3, H, W] to [N, 6, H, W]: the image, then its local contrast."""

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous()
        return torch.cat([images, compute_local_contrast(images)], dim=1).contiguous(memory_format=torch.channels_last)


def build_contrast_net(width: int) -> nn.Sequential:
    """Build six 3×3 convolutions of 1, 2, 2, 4, 4 and 6 times `width` channels.

    A max-pool follows the first, third and fifth.
    """
    stages = build_conv_stack(6, [width * factor for factor in (1, 2, 2, 4, 4, 6)], pool_indices=(0, 2, 4))
    return nn.Sequential(AppendLocalContrast(), *stages)

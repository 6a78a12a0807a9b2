"""Photometric augmentation. `images` are [N, 3, H, W] in [0, 1]; `enabled` [N, 1, 1, 1] is 1 for those to augment."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from dirl.ops.gaussian import gaussian_blur
from dirl.recipe.augment import AugmentConfig
from dirl.transforms.random_parameters import sample_bernoulli, sample_symmetric, sample_uniform

SCALAR_SHAPE = (1, 1, 1)
# The blur's sigma is 1 px at this image side. It grows with larger images so that the blur stays visible.
BLUR_REFERENCE_SIDE = 32


def jitter_colour(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """Apply colour, greyscale, contrast, brightness and inversion as one affine RGB transform per image."""
    if not (config.colour or config.grey or config.contrast or config.brightness or config.invert):
        return images
    enabled, pixels = enabled[:, 0], images.flatten(2)
    identity = torch.eye(3, device=images.device)
    saturation = 1 + enabled * config.colour * sample_symmetric(images, 1, 1)
    saturation = saturation * (1 - enabled * sample_bernoulli(images, config.grey, 1, 1))
    gains = 1 + enabled * config.colour * sample_symmetric(images, 1, 3)
    matrix = (saturation * identity + (1 - saturation) / 3) * gains
    contrast = 1 + enabled * config.contrast * sample_symmetric(images, 1, 1)
    # Brightness is multiplicative, like exposure: an additive offset would clip a dark photo to black.
    exposure = 1 + enabled * config.brightness * sample_symmetric(images, 1, 1)
    matrix, offset = matrix * contrast * exposure, (1 - contrast) * exposure * pixels.mean((1, 2), keepdim=True)
    if config.invert:
        is_inverted = enabled * sample_bernoulli(images, 0.5, 1, 1)
        matrix, offset = matrix * (1 - 2 * is_inverted), offset * (1 - 2 * is_inverted) + is_inverted
    return torch.baddbmm(offset, matrix, pixels).view_as(images).clamp_(0, 1)


def dilate_or_erode(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """Blend `images` with their 3×3 dilation or erosion, to simulate glare or a different stroke width."""
    if not config.thickness:
        return images
    weight = enabled * config.thickness * sample_symmetric(images, *SCALAR_SHAPE)
    # On a CPU, two 1-D maximum filters are several times as fast as `max_pool2d`.
    dilated = pad(images * weight.sign(), (1, 1, 1, 1), mode="replicate")
    dilated = dilated[..., :-2].maximum(dilated[..., 1:-1]).maximum(dilated[..., 2:])
    dilated = dilated[..., :-2, :].maximum(dilated[..., 1:-1, :]).maximum(dilated[..., 2:, :])
    return images.lerp(dilated * weight.sign(), weight.abs())


def blur_or_sharpen(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """Interpolate towards a Gaussian-blurred copy of `images`, or extrapolate away from it (unsharp masking)."""
    if not (config.blur or config.sharpen):
        return images
    choice = sample_uniform(images, *SCALAR_SHAPE) * max(1, config.blur + config.sharpen)
    is_blurred = (choice < config.blur).float()
    is_sharpened = (choice < config.blur + config.sharpen).float() - is_blurred
    weight = enabled * (is_blurred - is_sharpened) * (0.5 + 0.5 * sample_uniform(images, *SCALAR_SHAPE))
    sigma = max(1, min(images.shape[2:]) / BLUR_REFERENCE_SIDE) ** 0.5
    return images.lerp(gaussian_blur(images, sigma), weight)


def add_noise(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """Add Gaussian noise of up to `config.noise` times each image's standard deviation.

    The scale is relative so that the noise does not dominate a low-contrast image.
    """
    if not config.noise:
        return images
    # Random number generation dominates augmentation time on a CPU, so each image takes a window of one buffer.
    value_count = images[0].numel()
    windows = torch.randn(2 * value_count, device=images.device).unfold(0, value_count, 1)
    noise = windows[torch.randint(value_count, (len(images),), device=images.device)].view(images.shape)
    image_std = (images - images.mean((2, 3), keepdim=True)).square().mean((1, 2, 3), keepdim=True).sqrt()
    return images.addcmul(noise, enabled * config.noise * image_std * sample_symmetric(images, *SCALAR_SHAPE))


def apply_cutout(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """With probability 0.5, fill a box of up to `config.cutout` of each side with the image's mean colour."""
    if not config.cutout:
        return images
    half_side = config.cutout / 2 * (0.5 + 0.5 * sample_uniform(images, 1))
    row_mask, column_mask = (
        ((torch.arange(side, device=images.device) + 0.5) / side - sample_uniform(images, 1)).abs() < half_side
        for side in images.shape[2:]
    )
    has_cutout = enabled * sample_bernoulli(images, 0.5, *SCALAR_SHAPE)
    mask = has_cutout * row_mask[:, None, :, None] * column_mask[:, None, None, :]
    return images.lerp(images.mean((2, 3), keepdim=True), mask)

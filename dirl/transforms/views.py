"""Weakly and strongly augmented views of a batch."""

from torch import Tensor

from dirl.recipe.augment import AugmentConfig
from dirl.transforms.photometric import add_noise, apply_cutout, blur_or_sharpen, dilate_or_erode, jitter_colour
from dirl.transforms.random_parameters import sample_bernoulli
from dirl.transforms.warp import apply_random_affine

PHOTOMETRIC_KEYS = ("colour", "grey", "contrast", "brightness", "thickness", "blur", "sharpen", "noise", "cutout")


def to_float_images(images: Tensor) -> Tensor:
    """Convert uint8 `images` [N, H, W, C] to float [N, C, H, W] in [0, 1]."""
    return images.permute(0, 3, 1, 2).contiguous() / 255


def to_uint8_images(images: Tensor) -> Tensor:
    """Convert float `images` [N, C, H, W] in [0, 1] to uint8 [N, H, W, C]."""
    return (images * 255).round().byte().permute(0, 2, 3, 1).contiguous()


def make_views(images: Tensor, config: AugmentConfig) -> Tensor:
    """Augment float `images` [N, 3, H, W]: strongly with probability `config.strong_share`, and otherwise weakly."""
    is_strong = sample_bernoulli(images, config.strong_share)
    images = apply_random_affine(images, is_strong + (1 - is_strong) * config.weak, config)
    if not (config.invert or any(getattr(config, key) for key in PHOTOMETRIC_KEYS)):
        return images
    return apply_photometric(images, is_strong[:, None, None, None], config)


def apply_photometric(images: Tensor, enabled: Tensor, config: AugmentConfig) -> Tensor:
    """Apply every photometric operation to the `images` [N, 3, H, W] for which `enabled` [N, 1, 1, 1] is 1."""
    for operation in (jitter_colour, dilate_or_erode, blur_or_sharpen, add_noise, apply_cutout):
        images = operation(images, enabled, config)
    return images.clamp(0, 1)


def make_strong_views(images: Tensor, config: AugmentConfig) -> Tensor:
    """Return a strongly augmented view of each of the float `images` [N, 3, H, W]."""
    return make_views(images, config.model_copy(update={"strong_share": 1.0}))

"""Domain randomisation: composite each transparent render into a new random scene.

A layer is [N, 4, H, W] with premultiplied alpha. Empty space is zero in all channels, which matches zero padding.
"""

import torch
from torch import Tensor

from dirl.ops.gaussian import gaussian_blur
from dirl.recipe.augment import AugmentConfig
from dirl.recipe.data import DataConfig
from dirl.recipe.fields import BACKGROUND_GREY
from dirl.transforms.backgrounds import generate_textures, sample_photo_crops
from dirl.transforms.framing import compute_mask_boxes, crop_to_box
from dirl.transforms.object_variation import recolour_objects, rotate_objects
from dirl.transforms.random_parameters import sample_bernoulli, sample_symmetric, sample_uniform
from dirl.transforms.views import to_float_images
from dirl.transforms.warp import build_scale_shift_matrices, resample_affine

# A distractor's scale, and its distance from the object's centre relative to the sizes of the two.
CLUTTER_SIZE_RANGE, CLUTTER_DISTANCE_RANGE = (0.6, 1.2), (0.85, 1.5)
RESOLUTION_LEVEL_COUNT = 3


def composite_source(
    source: Tensor,
    config: AugmentConfig,
    photos: Tensor | None = None,
    data_config: DataConfig | None = None,
    is_recoloured: Tensor | None = None,
) -> Tensor:
    """Convert uint8 `source` [N, H, W, 3 or 4] to float [N, 3, H, W], compositing the transparent images only.

    The other arguments are passed to `composite_scene`.
    """
    images = to_float_images(source)
    return (
        composite_scene(images, config, photos, data_config, is_recoloured)[:, :3] if source.shape[3] == 4 else images
    )


def composite_scene(
    renders: Tensor,
    config: AugmentConfig,
    photos: Tensor | None = None,
    data_config: DataConfig | None = None,
    is_recoloured: Tensor | None = None,
) -> Tensor:
    """Return scenes [N, 4, H, W] with random object size, position, lighting, background and clutter.

    The fourth channel of `renders` [N, 4, H, W] is transparency, as `resize_image` stores it. That of the result is
    the object's visibility mask. `photos` are uint8 backgrounds [P, h, w, 3]. `data_config` specifies how the real
    boxes are cropped, for `framing: box`. The objects where `is_recoloured` [N] is true get a new colour.
    """
    is_transparent = renders[:, 3].amax((1, 2))[:, None] > 0
    crop_config = data_config if config.framing == "box" else None
    # With the stored background colour subtracted, empty space is zero in all four channels.
    layer = torch.cat([renders[:, :3] - BACKGROUND_GREY / 255, 1 - renders[:, 3:]], dim=1)
    if config.object_rotation:
        layer = rotate_objects(layer, config.object_rotation * is_transparent[:, 0])
    if crop_config:
        layer = _centre_objects(layer, crop_config.boxes.margin)
    else:
        layer = _randomise_placement(layer, is_transparent, config)
    alpha = layer[:, 3:]
    foreground = layer[:, :3] + alpha * (BACKGROUND_GREY / 255)
    if is_recoloured is not None:
        is_recoloured = (is_recoloured[:, None] & is_transparent)[:, :, None, None]
        foreground = recolour_objects(foreground, alpha).where(is_recoloured, foreground)
    background = _sample_backgrounds(renders, config, photos)
    # Independent gains, so that an object can be dark on a bright background or bright on a dark one.
    gains = 1 - config.object_shade * sample_uniform(renders, 2, 1, 1) * is_transparent[:, :, None, None]
    foreground = gains[:, :1] * foreground
    images = foreground + gains[:, 1:] * (1 - alpha) * background
    if config.clutter:
        images, alpha = _add_clutter(images, torch.cat([foreground, alpha], dim=1), is_transparent, config)
    scenes = torch.cat([images.clamp(0, 1), alpha], dim=1)
    if crop_config:
        scenes = crop_to_box(scenes, crop_config.boxes.margin, crop_config.fit)
    if config.resolution != (1, 1):
        scenes = _reduce_resolution(scenes, *config.resolution)
    if crop_config or config.resolution != (1, 1):
        originals = torch.cat([renders[:, :3], 1 - renders[:, 3:]], dim=1)
        scenes = scenes.where(is_transparent[:, :, None, None], originals)
    return scenes


def _randomise_placement(layer: Tensor, is_transparent: Tensor, config: AugmentConfig) -> Tensor:
    min_size, max_size = config.object_size
    if (min_size, max_size) == (1, 1):
        return layer
    sizes = torch.where(is_transparent, min_size + (max_size - min_size) * sample_uniform(layer, 1), 1)
    # A triangular distribution, because objects in photos are near the centre more often than near the edge.
    centres = sample_symmetric(layer, 2, 2).mean(dim=2) * (1 - sizes).clamp(min=0)
    return _scale_and_shift(layer, 1 / sizes, -centres / sizes)


def _centre_objects(layer: Tensor, margin: float) -> Tensor:
    """Centre and scale each object so that its bounding box, extended by `margin`, just fits the image."""
    centres, half_extents = compute_mask_boxes(layer[:, 3])
    return _scale_and_shift(layer, half_extents.amax(dim=1, keepdim=True) * (1 + 2 * margin), centres)


def _scale_and_shift(layer: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    return resample_affine(layer, build_scale_shift_matrices(scale, shift), (layer.shape[2], layer.shape[3]), "zeros")


def _sample_backgrounds(images: Tensor, config: AugmentConfig, photos: Tensor | None) -> Tensor | float:
    if not config.backgrounds:
        return BACKGROUND_GREY / 255
    if photos is None:
        return generate_textures(images)
    if config.background_folder or config.real_backgrounds in (0, 1):
        return sample_photo_crops(images, photos)
    textures, crops = generate_textures(images), sample_photo_crops(images, photos)
    return textures.lerp(crops, sample_bernoulli(images, config.real_backgrounds, 1, 1, 1))


def _add_clutter(images: Tensor, layer: Tensor, is_transparent: Tensor, config: AugmentConfig) -> tuple[Tensor, Tensor]:
    """Paste up to two objects from `layer` next to each object as distractors, one behind it and one in front.

    Return the images [N, 3, H, W] and the objects' visibility masks [N, 1, H, W].
    """
    centres, half_extents = compute_mask_boxes(layer[:, 3])
    visibility = layer[:, 3:]
    for is_in_front in (False, True):
        indices = torch.randint(len(layer), (len(layer),), device=layer.device)
        sizes, distances = (
            low + (high - low) * sample_uniform(layer, 1) for low, high in (CLUTTER_SIZE_RANGE, CLUTTER_DISTANCE_RANGE)
        )
        angles = torch.pi * sample_symmetric(layer, 1)
        directions = torch.cat([angles.cos(), angles.sin()], dim=1)
        offsets = directions * distances * (half_extents + sizes * half_extents[indices]) * 0.75
        is_present = sample_bernoulli(layer, config.clutter, 1) * is_transparent * is_transparent[indices]
        distractors = _scale_and_shift(layer[indices], 1 / sizes, centres[indices] - (centres + offsets) / sizes)
        distractors = distractors * is_present[:, :, None, None]
        if is_in_front:
            visibility = visibility * (1 - distractors[:, 3:])
        else:
            distractors = distractors * (1 - visibility)
        images = images * (1 - distractors[:, 3:]) + distractors[:, :3]
    return images, visibility


def _reduce_resolution(images: Tensor, min_fraction: float, max_fraction: float) -> Tensor:
    """Blur `images` as if they were upsampled from between `min_fraction` and `max_fraction` of their side."""
    blurred = images.clone()
    for level in range(RESOLUTION_LEVEL_COUNT):
        fraction = min_fraction + (max_fraction - min_fraction) * (level + 0.5) / RESOLUTION_LEVEL_COUNT
        if fraction < 1:
            # Approximates the point spread of a lens and bilinear upsampling, minus that already in the render.
            sigma = 0.6 * (fraction**-2 - 1) ** 0.5
            blurred[level::RESOLUTION_LEVEL_COUNT] = gaussian_blur(images[level::RESOLUTION_LEVEL_COUNT], sigma)
    return blurred

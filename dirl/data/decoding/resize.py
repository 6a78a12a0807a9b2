"""Resizing to the run's image size, shared by training and inference."""

import numpy as np
from PIL import Image, ImageOps

from dirl.data.samples import Pixels
from dirl.recipe.fields import BACKGROUND_GREY, FitMode


def resize_image(image: Image.Image, size: tuple[int, int], fit: FitMode, pixel_aspect_ratio: float = 1.0) -> Pixels:
    """Return an RGB or RGBA `image` as [height, width, 3], or as [height, width, 4] if it has transparency.

    A transparent image is composited over grey, and its fourth channel is 255 − alpha. So the first three channels
    are always a complete image, and a training step can still replace the grey with another background.
    The result has square pixels. Those of `image` are `pixel_aspect_ratio` times as wide as they are high.
    """
    if image.mode == "RGBA" and image.getchannel("A").getextrema() == (255, 255):
        image = image.convert("RGB")
    pixels = _fit_to_size(image, size, fit, pixel_aspect_ratio)
    if image.mode == "RGB":
        return pixels
    transparency = 255 - pixels[..., 3:]
    colour = pixels[..., :3] + (BACKGROUND_GREY - pixels[..., :3].astype(np.float32)) * (transparency / 255)
    return np.concatenate([colour.round().astype(np.uint8), transparency], axis=2)


def _fit_to_size(image: Image.Image, size: tuple[int, int], fit: FitMode, pixel_aspect_ratio: float) -> Pixels:
    height, width = size
    display_width = image.width * pixel_aspect_ratio
    if image.size == (width, height) and pixel_aspect_ratio == 1:
        return np.asarray(image)
    if fit == "crop" and pixel_aspect_ratio == 1:
        return np.asarray(ImageOps.fit(image, (width, height), Image.Resampling.BILINEAR))
    if fit == "crop":
        scale = max(width / display_width, height / image.height)
        left = max(0, image.width - width / scale / pixel_aspect_ratio) / 2
        top = max(0, image.height - height / scale) / 2
        corners = (left, top, image.width - left, image.height - top)
        return np.asarray(image.resize((width, height), Image.Resampling.BILINEAR, corners))
    content_size = (width, height)
    if fit == "pad":
        scale = min(width / display_width, height / image.height)
        content_size = (max(1, round(display_width * scale)), max(1, round(image.height * scale)))
    pixels = np.asarray(image.resize(content_size, Image.Resampling.BILINEAR))
    pad_width, pad_height = width - content_size[0], height - content_size[1]
    if not (pad_width or pad_height):
        return pixels
    padding = [(pad_height // 2, pad_height - pad_height // 2), (pad_width // 2, pad_width - pad_width // 2), (0, 0)]
    return np.pad(pixels, padding, "edge") if image.mode == "RGB" else np.pad(pixels, padding)

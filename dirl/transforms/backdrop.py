"""Detect a uniform backdrop and replace it with transparency."""

from dataclasses import replace
from functools import cache, partial
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from dirl.data.image_store import ImageStore, compute_pixel_digest
from dirl.data.sample_set import sample_rows
from dirl.data.samples import Pixels
from dirl.recipe.fields import BACKGROUND_GREY
from dirl.transforms.enclosed_regions import (
    NO_COLOURS,
    Colours,
    dilate_images,
    find_enclosed_regions,
    find_surface_mask,
    find_surface_rim_colours,
    get_border_pixels,
)

SAMPLE_IMAGE_COUNT = 96
# A backdrop is uniform if MIN_BORDER_FRACTION of the border pixels are within a tolerance of one colour.
RENDER_TOLERANCE, PHOTO_TOLERANCE, MIN_BORDER_FRACTION = 3, 32, 0.6
MIN_IMAGE_FRACTION = 0.75
# JPEG ringing: its amplitude as a fraction of the edge's, and the ratio of the image's shorter side to its radius.
RINGING_STRENGTH, RINGING_RADIUS_DIVISOR = 0.2, 36
MIN_OBJECT_FRACTION, MAX_OBJECT_FRACTION = 0.002, 0.97
PIXELS_PER_CHUNK = 1 << 17
# XORed into an image's digest, so that the image has different cache keys with and without its backdrop.
MATTED_DIGEST_SALT = np.uint64(0x9E3779B97F4A7C15)


def has_source_only_backdrop(source: ImageStore, real: ImageStore) -> bool:
    """Return whether most opaque `source` images have a uniform backdrop that the `real` images do not have."""
    opaque = source.take(np.flatnonzero(source.records["channels"] == 3))
    if not (len(opaque) and len(real)):
        return False
    renders = read_image_sample(opaque)
    uniform_renders = renders[remove_backdrop(renders)[..., 3].any(axis=(1, 2))]
    if len(uniform_renders) < MIN_IMAGE_FRACTION * len(renders):
        return False
    photos = read_image_sample(real)
    matching_fractions = [
        (get_border_pixels(_compute_colour_distances(photos, colour[None])) <= PHOTO_TOLERANCE).mean(axis=1)
        for colour in np.unique(_estimate_backdrop_colours(uniform_renders), axis=0)
    ]
    has_same_backdrop = np.max(matching_fractions, axis=0) >= MIN_BORDER_FRACTION
    return bool(np.mean(has_same_backdrop) < MIN_IMAGE_FRACTION)


def remove_backdrop_lazily(images: ImageStore, real: ImageStore | None = None) -> ImageStore:
    """Return a copy of `images` that applies `remove_backdrop` to each opaque image when it is read.

    An enclosed region that has the backdrop's colour in the `real` images too stays opaque.
    """
    is_opaque = images.records["channels"] == 3
    opaque = images.take(np.flatnonzero(is_opaque))
    rim_colours = _estimate_surface_rim_colours(opaque, real) if opaque and real else NO_COLOURS
    records, files = images.records.copy(), images.files.copy()
    records["channels"][is_opaque] = 4
    records["digest"][is_opaque] ^= MATTED_DIGEST_SALT
    if len(rim_colours):
        records["digest"][is_opaque] ^= np.uint64(compute_pixel_digest(rim_colours.astype(np.uint8)))
    wrap_file = cache(partial(_BackdropRemovingReader, surface_rim_colours=rim_colours))
    files[is_opaque] = [*map(wrap_file, files[is_opaque])]
    return replace(images, records=records, files=files)


def remove_backdrop(images: Pixels, surface_rim_colours: Colours = NO_COLOURS) -> Pixels:
    """Convert `images` [N, H, W, 3] to [N, H, W, 4], in the layout of `dirl.data.decoding.resize`.

    The fourth channel is transparency (255 − alpha). An image without a uniform backdrop stays opaque. So does an
    enclosed region that has a marking, a soft edge, or a rim of one of `surface_rim_colours` [K, 3].
    """
    backdrop_colours, distances, tolerances, foreground = _segment_foreground(images)
    foreground |= find_surface_mask(images, distances, foreground, surface_rim_colours)
    matted = np.empty((*foreground.shape, 4), np.uint8)
    matted[..., :3], matted[..., 3] = images, 0
    matted[~foreground] = BACKGROUND_GREY, BACKGROUND_GREY, BACKGROUND_GREY, 255
    # An edge pixel blends object and backdrop. Its alpha is its distance relative to its neighbours' maximum.
    edge = np.nonzero(foreground & dilate_images(~foreground, 1))
    opaque_distances = np.maximum(dilate_images(distances, 1)[edge], 4 * tolerances[edge[0], 0, 0])
    transparency = 1 - (distances[edge] / opaque_distances)[:, None]
    edge_colours = images[edge] + transparency * (BACKGROUND_GREY - backdrop_colours[edge[0]].astype(np.float32))
    matted[edge] = np.concatenate([edge_colours, 255 * transparency], axis=1).round().clip(0, 255)
    return matted


def estimate_object_mask(image: Pixels) -> NDArray[np.bool_] | None:
    """Return the mask [H, W] of the object in `image` [H, W, 3], a photo with a roughly uniform background.

    Return None if the background is not uniform or no object is detected.
    """
    blurred = cv2.GaussianBlur(image, (3, 3), 0.7).astype(np.uint8)[None]
    distances = _compute_colour_distances(blurred, _estimate_backdrop_colours(blurred))
    noise, contrast = np.quantile(get_border_pixels(distances), 0.8), np.quantile(distances, 0.99)
    mask = distances[0] > max(2 * noise, 0.35 * contrast)
    is_reliable = noise <= PHOTO_TOLERANCE and contrast > 4 * max(noise, 2)
    return mask if is_reliable and MIN_OBJECT_FRACTION < mask.mean() < MAX_OBJECT_FRACTION else None


def read_image_sample(images: ImageStore, channels: int = 3) -> Pixels:
    """Read a fixed random sample of at most `SAMPLE_IMAGE_COUNT` of `images`."""
    return images.read(sample_rows(len(images), SAMPLE_IMAGE_COUNT), channels)


def _segment_foreground(images: Pixels) -> tuple[Pixels, Pixels, NDArray[np.float32], NDArray[np.bool_]]:
    """Return the backdrop colours [N, 3], the distances [N, H, W] from them, their tolerances and the foreground."""
    backdrop_colours = _estimate_backdrop_colours(images)
    distances = _compute_colour_distances(images, backdrop_colours)
    border_distances = get_border_pixels(distances)
    # Dithering and compression give the backdrop's own pixels a small non-zero distance.
    tolerances = 1 + 2 * np.quantile(border_distances, MIN_BORDER_FRACTION, axis=1).astype(np.float32)[:, None, None]
    foreground = distances > tolerances
    object_fractions = foreground.mean(axis=(1, 2))
    has_backdrop = (
        ((border_distances <= RENDER_TOLERANCE).mean(axis=1) >= MIN_BORDER_FRACTION)
        & (object_fractions > MIN_OBJECT_FRACTION)
        & (object_fractions < MAX_OBJECT_FRACTION)
    )
    # JPEG leaves faint ringing in the backdrop next to a strong edge.
    if radius := min(images.shape[1:3]) // RINGING_RADIUS_DIVISOR:
        is_faint = (distances < RINGING_STRENGTH * dilate_images(distances, radius)) & (distances < PHOTO_TOLERANCE)
        foreground &= ~(is_faint & dilate_images(~foreground, radius))
    foreground[~has_backdrop] = True
    return backdrop_colours, distances, tolerances, foreground


def _estimate_surface_rim_colours(source: ImageStore, real: ImageStore) -> Colours:
    renders, photos = read_image_sample(source), read_image_sample(real)
    backdrop_colours, distances, _, foreground = _segment_foreground(renders)
    colours, counts = np.unique(backdrop_colours, axis=0, return_counts=True)
    photo_distances = _compute_colour_distances(photos, colours[[counts.argmax()]])
    return find_surface_rim_colours(find_enclosed_regions(renders, distances, foreground), photos, photo_distances)


class _BackdropRemovingReader:
    """Wraps an `ImageStore` file, and removes the backdrop from the images that it reads."""

    def __init__(self, file: Any, surface_rim_colours: Colours) -> None:
        self._file, self._surface_rim_colours = file, surface_rim_colours

    def read(self, offsets: list[int], shape: tuple[int, ...]) -> Pixels:
        images = self._file.read(offsets, (*shape[:2], 3))
        chunk_size = max(1, PIXELS_PER_CHUNK // (shape[0] * shape[1]))
        chunks = (images[start : start + chunk_size] for start in range(0, len(images), chunk_size))
        return np.concatenate([remove_backdrop(chunk, self._surface_rim_colours) for chunk in chunks])


def _estimate_backdrop_colours(images: Pixels) -> Pixels:
    return np.median(get_border_pixels(images), axis=1).round().astype(np.uint8)


def _compute_colour_distances(images: Pixels, colours: Pixels) -> Pixels:
    """Return the Chebyshev distance [N, H, W] of each pixel from its image's colour in `colours` [N or 1, 3]."""
    planes, levels = np.ascontiguousarray(np.moveaxis(images, 3, 0)), colours.T[..., None, None]
    return (np.maximum(planes, levels) - np.minimum(planes, levels)).max(axis=0)

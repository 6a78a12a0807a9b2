"""Decide whether a region that has the backdrop's colour, and that the object encloses, is a hole or a surface."""

from typing import Any, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dirl.data.samples import Pixels

Mask = NDArray[np.bool_]
Colours = NDArray[np.float64]  # [K, 3]

# The rim of a region is the foreground within this radius: the image's shorter side divided by RIM_RADIUS_DIVISOR.
MIN_RIM_RADIUS, RIM_RADIUS_DIVISOR = 2, 24
# A marking is foreground that does not touch the rim. It needs this contrast and area, which JPEG noise lacks.
MIN_MARKING_CONTRAST, MIN_MARKING_PIXELS, MIN_MARKING_FRACTION = 64, 4, 0.01
# Anti-aliasing joins a marking to its rim, so coloured images are searched again with foreground of CORE_CONTRAST.
# A region of that search counts only if MIN_BACKDROP_FRACTION of it has the backdrop's colour.
CORE_CONTRAST, MIN_BACKDROP_FRACTION = 128, 0.15
# A highlight or a shadow fades into its rim, whose contrast is below this level and this fraction of the silhouette's.
MAX_SOFT_CONTRAST, MAX_SOFT_RATIO = 48, 0.5
# Lighting changes a colour in a real image by up to this Chebyshev distance.
COLOUR_TOLERANCE = 64
# A real image is evidence only if at most this fraction of its border has the backdrop's colour.
MAX_BORDER_FRACTION, MIN_REAL_IMAGES = 0.1, 4
# Two regions match if they have this IoU, on a grid of about IOU_GRID_SIDE, and this ratio of rim contrasts.
MIN_IOU, IOU_GRID_SIDE, MIN_CONTRAST_RATIO = 0.4, 48, 0.5
# The minimum fraction of real images with a matching region: in absolute terms, and relative to that in the source.
MIN_FREQUENCY, MIN_FREQUENCY_RATIO = 0.15, 0.5
NO_COLOURS: Colours = np.empty((0, 3))


class EnclosedRegions(NamedTuple):
    """The K enclosed regions of N images. Index 0 stands for the pixels outside all regions."""

    labels: NDArray[np.int32]  # [N, H, W]; a region includes the markings inside it
    image_indices: NDArray[np.int64]  # [K]
    areas: NDArray[np.int64]  # [K]
    rim_colours: Colours
    rim_contrasts: NDArray[np.float64]  # [K], the distance of the rim from the backdrop's colour
    has_marking: Mask  # [K]
    has_soft_edge: Mask  # [K]


def find_enclosed_regions(images: Pixels, distances: Pixels, foreground: Mask) -> EnclosedRegions:
    """Return the regions that `foreground` [N, H, W] encloses. `distances` [N, H, W] are from the backdrop's colour."""
    # The padding joins the backdrop at every border of every image into one component.
    padding = [(0, 0), (1, 1), (1, 1)]
    background_labels = _label_components(np.pad(~foreground, padding, constant_values=True), connectivity=4)
    is_outside = background_labels == background_labels[0, 0, 0]
    # The object is the foreground that is connected to the outside. Any other foreground is a marking.
    object_labels = _label_components(np.pad(foreground, padding) | is_outside, connectivity=8)
    labels = _label_components((object_labels != object_labels[0, 0, 0])[:, 1:-1, 1:-1], connectivity=4)
    is_outside, region_count = is_outside[:, 1:-1, 1:-1], int(labels.max()) + 1

    is_enclosed = labels > 0
    enclosed_labels = labels[is_enclosed]
    image_indices = np.zeros(region_count, np.int64)
    image_indices[enclosed_labels] = np.nonzero(is_enclosed)[0]
    areas = np.bincount(enclosed_labels, minlength=region_count)
    is_marking = is_enclosed & foreground & (distances >= MIN_MARKING_CONTRAST)
    marking_areas = np.bincount(labels[is_marking], minlength=region_count)

    radius, is_object = max(MIN_RIM_RADIUS, min(labels.shape[1:]) // RIM_RADIUS_DIVISOR), foreground & ~is_enclosed
    rim_labels = dilate_images(labels.astype(np.float32), radius)
    rim = np.nonzero(is_object & (rim_labels > 0))
    rim_values = np.column_stack([images[rim], distances[rim]])
    rim_means = _average_by_group(rim_values, distances[rim], rim_labels[rim].astype(np.int64), region_count)
    edge = np.nonzero(is_object & dilate_images(is_outside, radius))
    silhouette_contrasts = _average_by_group(distances[edge][:, None], distances[edge], edge[0], len(images))[:, 0]

    has_marking = marking_areas >= np.maximum(MIN_MARKING_PIXELS, MIN_MARKING_FRACTION * areas)
    rim_colours, rim_contrasts = rim_means[:, :3], rim_means[:, 3]
    has_soft_edge = rim_contrasts < np.minimum(MAX_SOFT_CONTRAST, MAX_SOFT_RATIO * silhouette_contrasts[image_indices])
    return EnclosedRegions(labels, image_indices, areas, rim_colours, rim_contrasts, has_marking, has_soft_edge)


def find_surface_mask(images: Pixels, distances: Pixels, foreground: Mask, surface_rim_colours: Colours) -> Mask:
    """Return a mask [N, H, W] of the enclosed regions with a marking, a soft edge or one of `surface_rim_colours`."""
    regions = find_enclosed_regions(images, distances, foreground)
    has_surface_rim = _match_colours(regions.rim_colours, surface_rim_colours, COLOUR_TOLERANCE / 2).any(axis=1)
    is_surface = regions.has_marking | regions.has_soft_edge | has_surface_rim
    is_surface[0] = False
    mask = is_surface[regions.labels]

    is_coloured_hole = ~is_surface & (np.ptp(regions.rim_colours, axis=1) > COLOUR_TOLERANCE / 2)
    if len(rows := np.unique(regions.image_indices[is_coloured_hole])):
        core = find_enclosed_regions(images[rows], distances[rows], distances[rows] >= CORE_CONTRAST)
        backdrop_areas = np.bincount(core.labels[~foreground[rows]], minlength=len(core.areas))
        is_marked = core.has_marking & (backdrop_areas >= MIN_BACKDROP_FRACTION * core.areas)
        mask[rows] |= is_marked[core.labels] & (regions.labels[rows] > 0)
    return mask


def find_surface_rim_colours(source: EnclosedRegions, photos: Pixels, photo_distances: Pixels) -> Colours:
    """Return the rim colours of the `source` regions that have the backdrop's colour in `photos` too.

    A hole shows the scene's background in a photo, and a surface keeps its colour. `photo_distances` [N, H, W] are
    from the colour of the source's backdrop.
    """
    is_foreground = photo_distances > COLOUR_TOLERANCE
    is_usable = get_border_pixels(~is_foreground).mean(axis=1) <= MAX_BORDER_FRACTION
    if (photo_count := int(is_usable.sum())) < MIN_REAL_IMAGES:
        return NO_COLOURS
    real = find_enclosed_regions(photos[is_usable], photo_distances[is_usable], is_foreground[is_usable])
    # A patch that lies directly on the scene's background is not enclosed by an object.
    scene_colours = np.median(get_border_pixels(photos[is_usable]), axis=1)[real.image_indices]
    is_in_object = np.abs(real.rim_colours - scene_colours).max(axis=1) > COLOUR_TOLERANCE / 2
    # Only the largest region of each source image is a candidate, which bounds the cost.
    by_area = 1 + np.argsort(-source.areas[1:], kind="stable")
    candidates = by_area[np.unique(source.image_indices[by_area], return_index=True)[1]]

    stride = max(1, min(photos.shape[1:3]) // IOU_GRID_SIDE)

    def count_matching_images(regions: EnclosedRegions, candidate: int, is_eligible: Mask | bool = True) -> int:
        candidate_mask = source.labels[source.image_indices[candidate], ::stride, ::stride] == candidate
        overlapping_labels = regions.labels[:, ::stride, ::stride][:, candidate_mask]
        intersections = stride**2 * np.bincount(overlapping_labels.ravel(), minlength=len(regions.areas))
        is_match = (
            is_eligible
            & (intersections >= MIN_IOU * (regions.areas + source.areas[candidate] - intersections))
            & _match_colours(regions.rim_colours, source.rim_colours[[candidate]], COLOUR_TOLERANCE)[:, 0]
            & (regions.rim_contrasts >= MIN_CONTRAST_RATIO * source.rim_contrasts[candidate])
        )
        return len(np.unique(regions.image_indices[1:][is_match[1:]]))

    def is_surface_in_photos(candidate: int) -> bool:
        source_frequency = count_matching_images(source, candidate) / len(source.labels)
        min_count = max(MIN_REAL_IMAGES, photo_count * max(MIN_FREQUENCY, MIN_FREQUENCY_RATIO * source_frequency))
        return count_matching_images(real, candidate, is_in_object) >= min_count

    return np.unique(source.rim_colours[[*filter(is_surface_in_photos, candidates)]].round(), axis=0)


def get_border_pixels(images: NDArray[Any]) -> NDArray[Any]:
    """Return the outermost pixels [N, 2H + 2W − 4, ...] of `images` [N, H, W, ...]."""
    return np.concatenate([images[:, 0], images[:, -1], images[:, 1:-1, 0], images[:, 1:-1, -1]], axis=1)


def dilate_images(images: NDArray[Any], radius: int) -> NDArray[Any]:
    """Return the maximum within `radius` of each pixel of `images` [N, H, W], which are bool, uint8 or float32."""
    # One call dilates the vertically stacked images. The padding rows separate them.
    padded = np.pad(images.view(np.uint8) if images.dtype == bool else images, [(0, 0), (0, radius), (0, 0)])
    dilated = cv2.dilate(padded.reshape(-1, padded.shape[2]), np.ones((2 * radius + 1,) * 2, np.uint8))
    return dilated.reshape(padded.shape)[:, :-radius].view(images.dtype)


def _label_components(masks: Mask, connectivity: int) -> NDArray[np.int32]:
    """Return the connected components of the vertically stacked `masks` [N, H, W], numbered from 1."""
    stacked = np.ascontiguousarray(masks).view(np.uint8).reshape(-1, masks.shape[2])
    return np.asarray(cv2.connectedComponents(stacked, connectivity=connectivity)[1], np.int32).reshape(masks.shape)


def _average_by_group(values: Pixels, distances: Pixels, groups: NDArray[Any], group_count: int) -> NDArray[np.float64]:
    """Return the means [group_count, C] of `values` [P, C], weighted by `distances`² to discount edge pixels."""
    weights = distances.astype(np.float64) ** 2
    sums = np.stack([np.bincount(groups, weights * column, group_count) for column in values.T], axis=1)
    return sums / np.maximum(np.bincount(groups, weights, group_count), 1)[:, None]


def _match_colours(first: Colours, second: Colours, tolerance: float) -> Mask:
    """Return a mask [len(first), len(second)] of the pairs within the Chebyshev distance `tolerance`."""
    return np.abs(first[:, None] - second).max(axis=2) <= tolerance

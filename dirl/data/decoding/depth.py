"""Depth maps. A part's depth variation is tiny beside its distance, so the camera's full range would hide it."""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.value_range import Range
from dirl.data.decoding.value_statistics import ValueStatistics
from dirl.data.samples import Sample

DEPTH_PATH_PATTERN = re.compile(r"(?<![a-z])(depths?|distance|heightmaps?)(?![a-z])", re.IGNORECASE)
MAX_RELATIVE_SPREAD = 0.08  # a depth map's spread, as a fraction of its median
HOLE_FRACTION_RANGE = (0.002, 0.4)  # the fraction of a depth camera's pixels that have no reading
RANGE_MARGIN = 1.25


def detect_depth_maps(images: Sequence[ValueStatistics], samples: Sequence[Sample]) -> bool:
    """Return whether most `images` look like depth maps: by their paths, holes, or small relative spread."""
    if not images:
        return False
    path_tails = ("/".join(sample.source.replace("\\", "/").split("/")[-3:]) for sample in samples)
    has_depth_name = [bool(DEPTH_PATH_PATTERN.search(path)) for path in path_tails]
    min_holes, max_holes = HOLE_FRACTION_RANGE
    has_holes = [min_holes < image.hole_fraction < max_holes and image.low > 0.3 * image.high for image in images]
    has_small_spread = [0 < image.spread < MAX_RELATIVE_SPREAD * image.centre for image in images]
    return any(np.mean(flags) > 0.5 for flags in (has_depth_name, has_holes, has_small_spread))


def compute_depth_ranges(
    source: Sequence[ValueStatistics], labels: Sequence[str | None], real: Sequence[ValueStatistics]
) -> tuple[Range, Range]:
    """Return the source and the real value range, in which equal depth differences have equal contrast.

    The ranges are relative to each crop's median, unless absolute distance separates the source's `labels`.
    """
    domains = source, real or source
    source_centres, real_centres = (np.array([image.centre for image in images]) for images in domains)
    source_spread, real_spread = (np.quantile([image.spread for image in images], 0.9) for images in domains)
    source_distance = float(np.median(source_centres))
    unit_ratio = _estimate_unit_ratio(source_distance, float(np.median(real_centres)))
    half_extent = RANGE_MARGIN * max(source_spread, real_spread / unit_ratio, 0.005 * abs(source_distance), 1e-6)
    low, high = -half_extent, half_extent
    if _is_distance_discriminative(source_centres, labels):
        pooled = np.concatenate([source_centres, real_centres / unit_ratio])
        low, high = max(0, np.quantile(pooled, 0.02) - half_extent), max(np.quantile(pooled, 0.98), 0) + half_extent
    return (float(low), float(high)), (float(low * unit_ratio), float(high * unit_ratio))


def _estimate_unit_ratio(source_distance: float, real_distance: float) -> float:
    """Return the number of camera units per simulator unit, rounded to a power of ten if it is near one."""
    if min(source_distance, real_distance) <= 0:
        return 1.0
    ratio = real_distance / source_distance
    power = 10.0 ** round(math.log10(ratio))
    return power if 0.4 < ratio / power < 2.5 else ratio


def _is_distance_discriminative(centres: NDArray[np.float64], labels: Sequence[str | None]) -> bool:
    """Return whether `labels` explain most of the variance of the crops' median distances, `centres`."""
    _, classes, counts = np.unique([*map(str, labels)], return_inverse=True, return_counts=True)
    if len(counts) == len(centres):
        return False
    class_means = np.bincount(classes, centres) / counts
    within_class_variance = np.square(centres - class_means[classes]).sum() / (len(centres) - len(counts))
    return bool(within_class_variance < 0.5 * centres.var())

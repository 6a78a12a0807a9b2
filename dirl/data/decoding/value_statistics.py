"""Statistics of one image's values that are robust to hot pixels and holes."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SUBSAMPLE_SIDE = 64  # pixels
# Limits on the number and the fraction of hot pixels that may survive the median filter, in clusters.
MAX_HOT_PIXELS, MAX_HOT_FRACTION = 100, 0.002
# The usual divisors in a conversion of integer pixels to floating point.
DIVISORS = (1, 255, 256, 1000, 1023, 1024, 4095, 4096, 16383, 16384, 65535, 65536)
MIN_VALUES_FOR_STEP = 12  # distinct values
# Renderers write at least this distance where a ray hits nothing.
NO_HIT_DISTANCE = 1e9


class ValueStatistics(NamedTuple):
    """One image's robust minimum and maximum, and more. The pixel cache stores the fields in this order."""

    low: float  # NaN for an 8-bit image
    high: float
    step: float = 0  # the quantisation step: 16 for 12 bits left-aligned in 16; 0 if undetermined
    hole_fraction: float = 0  # the fraction of pixels with no reading
    centre: float = math.nan  # the median of the sample's crop, for a single-channel image
    spread: float = math.nan  # the half-width of that crop's values about its median

    @property
    def is_high_bit_depth(self) -> bool:
        return not math.isnan(self.low)


def is_hole(values: NDArray[Any]) -> NDArray[np.bool_]:
    """Return a mask of the `values` that cameras and renderers write for a missing reading."""
    return ~(np.abs(values) < NO_HIT_DISTANCE) | (values == 0) | (values == 65535)


def measure_values(pixels: NDArray[Any]) -> ValueStatistics:
    """Return the statistics of the colour channels of `pixels` [H, W, C]."""
    import cv2

    colour = np.ascontiguousarray(pixels[..., :3], np.float32)
    holes, subsample = is_hole(colour), _subsample_pixels(colour)
    valid_values = np.sort(subsample[~is_hole(subsample)])
    # A 3 × 3 median removes hot pixels and columns. It also removes thin lines, so the 95th percentile is a floor.
    filtered = cv2.medianBlur(np.where(holes, valid_values[0] if len(valid_values) else 0, colour), 3).ravel()
    rank = len(filtered) - 1 - min(MAX_HOT_PIXELS, int(MAX_HOT_FRACTION * len(filtered)))
    low, high = (
        (_get_quantile(valid_values, 0.01), _get_quantile(valid_values, 0.95)) if len(valid_values) else (0.0, 0.0)
    )
    high = max(high, float(np.partition(filtered, rank)[rank]))
    if not high and not low:
        high = float(colour[np.abs(colour) < NO_HIT_DISTANCE].max(initial=0))
    return ValueStatistics(
        low, high, _estimate_step(valid_values[valid_values <= high]), 1 - len(valid_values) / subsample.size
    )


def add_depth_statistics(statistics: ValueStatistics, crop: NDArray[Any]) -> ValueStatistics:
    """Return `statistics` with the centre and spread of `crop` [H, W, C], if it has one channel."""
    if crop.shape[2] > 1:
        return statistics
    subsample = _subsample_pixels(crop).astype(np.float32)
    if not len(valid_values := np.sort(subsample[~is_hole(subsample)])):
        return statistics._replace(centre=statistics.high, spread=0.0)
    near, centre, far = (_get_quantile(valid_values, fraction) for fraction in (0.02, 0.5, 0.98))
    return statistics._replace(centre=centre, spread=max(centre - near, far - centre))


def fill_holes(values: NDArray[np.float32], holes: NDArray[np.bool_], fill_value: float) -> NDArray[np.float32]:
    """Fill small `holes` by morphological closing, and large ones, such as an empty background, with `fill_value`."""
    import cv2

    if not holes.any():
        return values
    kernel_side = 5 + 2 * (min(values.shape[:2]) // 100)
    marked = np.where(holes, np.float32(-NO_HIT_DISTANCE), values)
    closed = cv2.morphologyEx(marked, cv2.MORPH_CLOSE, np.ones((kernel_side, kernel_side), np.uint8)).reshape(
        values.shape
    )
    return np.where(holes, np.where(closed > -NO_HIT_DISTANCE, closed, np.float32(fill_value)), values)


def _subsample_pixels(pixels: NDArray[Any]) -> NDArray[Any]:
    """Return a flat, regular subsample of `pixels`. Odd strides cover every colour of a Bayer mosaic."""
    return pixels[:: pixels.shape[0] // SUBSAMPLE_SIDE | 1, :: pixels.shape[1] // SUBSAMPLE_SIDE | 1].ravel()


def _get_quantile(sorted_values: NDArray[Any], fraction: float) -> float:
    return float(sorted_values[round(fraction * (len(sorted_values) - 1))])


def _estimate_step(sorted_values: NDArray[np.float32]) -> float:
    """Return the quantisation step of `sorted_values`, or 0 if it cannot be determined."""
    distinct = sorted_values[np.diff(sorted_values, prepend=-np.inf) > 0].astype(np.float64)
    if not len(distinct):
        return 0.0
    for divisor in DIVISORS:
        integers = (distinct * divisor).round()
        if np.abs(distinct * divisor - integers).max() < 0.01 and np.abs(integers).max() < 1 << 17 and integers.all():
            step = int(np.gcd.reduce(integers.astype(np.int64)))
            if len(distinct) >= MIN_VALUES_FOR_STEP:
                return step / divisor
            # A few values can have a common factor by chance, but rarely 257, which widens 8 bits to 16.
            return 257.0 if divisor == 1 and not step % 257 else 0.0
    return 0.0

"""The mapping of 16-bit and floating-point pixels to 8 bits. Each domain has one scale for all its images."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.alpha import convert_alpha_to_uint8
from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.value_statistics import ValueStatistics, fill_holes, is_hole
from dirl.data.samples import Pixels

Range = tuple[float, float]

# The maximum values of the usual camera bit depths.
STANDARD_MAXIMA = (255, 1023, 4095, 16383, 65535)
# The factor by which an image may be brighter or darker than every training image. Bit depths differ by 4 times.
BRIGHTNESS_TOLERANCE = 2
# Ratios between consecutive sorted peak values. Images beyond a gap of `OUTLIER_RATIO` do not set the range, and
# those beyond a gap of `INCOMPATIBLE_RATIO` do not count towards the levels either.
OUTLIER_RATIO, INCOMPATIBLE_RATIO = 3, 12
MAX_OUTLIER_FRACTION = 0.1
MIN_IMAGES_FOR_MEDIAN = 5
BYTE_STEPS = (256, 257, 1 / 255)  # the quantisation steps of 8-bit values in a wider dtype


class PeakLevels(NamedTuple):
    """The distribution of the per-image maxima of a domain. An image of another bit depth or alignment is far from it.

    The run's metadata stores the fields as a list, in this order.
    """

    minimum: float = 0
    p10: float = 0  # the 10th percentile
    p90: float = 1e30  # the 90th percentile
    maximum: float = 1e30
    step: float = 0
    max_low: float = 1e30  # the maximum of the images' minima
    eight_bit: Literal["none", "some", "all"] = "some"  # how many of the images are 8-bit, or converted from 8-bit


class ValueScale(NamedTuple):
    """The value range that maps to 0–255, and the levels that an image must be compatible with."""

    range: Range | None  # None for a domain of 8-bit images
    levels: PeakLevels | None = None  # None if the user set the range, which then applies to every image
    depth: bool = False  # holes are filled and, if the range starts below 0, values are relative to the crop's median

    @property
    def centred(self) -> bool:
        return self.depth and self.range is not None and self.range[0] < 0

    def get_conversion_factor(self, statistics: ValueStatistics) -> float | None:
        """Return the factor from an image's values to this domain's units, or None if the image is incompatible."""
        if self.range is None:
            return _get_8bit_factor(statistics) if statistics.is_high_bit_depth else 1.0
        if not statistics.is_high_bit_depth:
            widening_factor = (self.range[1] - self.range[0]) / 255
            if self.levels is None or self.levels.eight_bit != "none" or not statistics.high:
                return widening_factor
            is_compatible = (
                not self.depth
                and self.range[0] <= 0
                and self._is_compatible(statistics.high * widening_factor + self.range[0])
            )
            return widening_factor if is_compatible else None
        if self.levels is None or statistics.low == statistics.high == 0:
            return 1.0
        factors = [1.0]
        if statistics.step and self.levels.step and not math.isclose(statistics.step, self.levels.step):
            is_from_8bit = any(math.isclose(statistics.step, candidate) for candidate in BYTE_STEPS)
            fills_range = (
                is_from_8bit and self.range[1] in STANDARD_MAXIMA and self.levels.step < 256 and not self.depth
            )
            factors.append(
                self.range[1] / (255 * statistics.step) if fills_range else self.levels.step / statistics.step
            )
        compatible = [
            candidate
            for candidate in factors
            if self._is_compatible(statistics.high * candidate, statistics.low * candidate)
        ]
        # If both factors are compatible, they must agree.
        return compatible[0] if compatible and math.isclose(compatible[0], compatible[-1], rel_tol=0.05) else None

    def _is_compatible(self, high: float, low: float | None = None) -> bool:
        assert self.range
        assert self.levels
        bottom, top = (0, math.inf) if self.centred else self.range
        base, margin = min(bottom, 0), (top - bottom) / 3
        if low is not None and (low < bottom - margin or (bottom < 0 and low > self.levels.max_low + margin)):
            return False
        if bottom > 0 and not (high > bottom and (low or 0) < top):
            return False
        min_peak = (self.levels.minimum - base) / BRIGHTNESS_TOLERANCE
        max_peak = (self.levels.maximum - base) * BRIGHTNESS_TOLERANCE
        return min_peak <= high - base <= max_peak

    def get_peak_level(self, statistics: ValueStatistics) -> float:
        """Return an image's maximum in this domain's units."""
        offset = 0 if statistics.is_high_bit_depth or not self.range else self.range[0]
        return statistics.high * (self.get_conversion_factor(statistics) or 1) + offset

    def describe_median_mismatch(self, peak_levels: Sequence[float]) -> str | None:
        """Return a message if the median of a set's `peak_levels` is far from the training images', else None.

        One image may merely be dark or bright, but most of a set cannot be.
        """
        if not self.range or not self.levels or self.levels.p10 <= 0 or len(peak_levels) < MIN_IMAGES_FOR_MEDIAN:
            return None
        median = float(np.median(peak_levels))
        if self.levels.p10 / BRIGHTNESS_TOLERANCE <= median <= self.levels.p90 * BRIGHTNESS_TOLERANCE:
            return None
        return f"its median peak value is {median:g}, where {self.expected_levels_text}"

    @property
    def expected_levels_text(self) -> str:
        if not self.range or not self.levels:
            return "the run was trained on 8 bits"
        return f"the training images have peak values of {self.levels.p10:g} to {self.levels.p90:g}"

    def describe_incompatibility(self, statistics: ValueStatistics) -> str:
        """Return the reason why an image has no conversion factor, worded to follow the image's name."""
        if not statistics.is_high_bit_depth:
            return f"has 8 bits, and is not a rescaling of the run's images, which span {format_range(self.range)}"
        hint = ". Was it normalised?" if statistics.low < 0 else ""
        extent = format_range((statistics.low, statistics.high))
        return f"has over 8 bits, with values from {extent}, where {self.expected_levels_text}{hint}"

    def get_mapping(self, statistics: ValueStatistics) -> tuple[float, ...]:
        """Return (low, high, depth, factor), which determine the 8-bit pixels of a high-bit-depth image."""
        return (*(self.range or (0, 255)), self.depth, self.get_conversion_factor(statistics) or 0)

    def get_warnings(self, statistics: ValueStatistics) -> DecodeWarning:
        """Return the flags `CONVERTED` and `CLIPPED` that apply to an image with `statistics`."""
        if not (statistics.is_high_bit_depth and self.range and (factor := self.get_conversion_factor(statistics))):
            return DecodeWarning.NONE
        low, high = self.range
        tolerance = 0.02 * (high - low)
        clipped = not self.depth and (
            statistics.low * factor < low - tolerance or statistics.high * factor > high + tolerance
        )
        return DecodeWarning(DecodeWarning.CONVERTED * (factor != 1) | DecodeWarning.CLIPPED * clipped)

    def convert_to_uint8(self, pixels: NDArray[Any], statistics: ValueStatistics) -> Pixels:
        """Return a crop `pixels` [H, W, C] as uint8. Its image must have a conversion factor."""
        low, high, _, factor = self.get_mapping(statistics)
        colour = pixels[..., :3].astype(np.float32)
        holes = is_hole(colour) if self.depth else ~np.isfinite(colour)
        if factor != 1:
            colour *= factor
        if self.centred:
            colour -= statistics.centre * factor if math.isfinite(statistics.centre) else 0
        colour = fill_holes(colour, holes, high if self.depth else low).clip(low, high)
        scaled = ((colour - low) * (255 / (high - low))).round().astype(np.uint8)
        return np.dstack([scaled, convert_alpha_to_uint8(pixels[..., 3])]) if pixels.shape[2] == 4 else scaled


def _get_8bit_factor(statistics: ValueStatistics) -> float | None:
    """Return the factor to 0–255 for a widened 8-bit image or a full-range 16-bit image, else None."""
    if statistics.low < -0.1 * max(statistics.high, 1):
        return None
    if statistics.step and statistics.step % 257 == 0:
        return 1 / 257
    if statistics.step == 256:
        return 1 / 256
    if statistics.high <= 1.5 and statistics.step != 1:
        return None if 0 < statistics.step < 1 / 256 and statistics.high < 1 / 16 else 255.0
    if statistics.high <= 1.02 * 255:
        return 1.0 if statistics.step in (0, 1) else None
    return 1 / 257 if STANDARD_MAXIMA[-2] < statistics.high <= 65535 else None


def fit_scale(images: Sequence[ValueStatistics], eight_bit: bool, configured_range: Range | None = None) -> ValueScale:
    """Return a domain's scale from its high-bit-depth `images`. `eight_bit` is whether it also has 8-bit ones."""
    if not images:
        return ValueScale(configured_range, PeakLevels(eight_bit="some" if configured_range else "all"))
    inliers, compatible, step = select_inliers(images)
    low, high = min(image.low for image in inliers), max(image.high for image in inliers)
    peaks = [image.high for image in compatible]
    p10, p90 = np.quantile(peaks, (0.1, 0.9)).tolist()
    max_low = max(image.low if not image.hole_fraction else min(image.low, 0) for image in compatible)
    levels = PeakLevels(min(peaks), p10, p90, max(peaks), step, max_low, "some" if eight_bit else "none")
    fitted_range = (0.0, 65535.0) if step in (256, 257) else find_standard_range(low, high)
    # Images converted from 8 bits, such as torchvision's tensors, fix the scale of any later image, however dark.
    if not configured_range and fitted_range[0] == 0 and math.isclose(255 * step, fitted_range[1]) and step != 1:
        levels = levels._replace(eight_bit="all")
    return ValueScale(configured_range or fitted_range, levels)


def select_inliers(images: Sequence[ValueStatistics]) -> tuple[list[ValueStatistics], list[ValueStatistics], float]:
    """Return the `images` that set the range, all those compatible with them, and their quantisation step."""
    steps = Counter(image.step for image in images if image.step)
    step = max(sorted(steps), key=steps.__getitem__) if 2 * steps.total() > len(images) else 0
    same_step = [image for image in images if not step or image.step in (0, step)]
    by_peak = sorted((image for image in same_step if image.high > 0), key=lambda image: image.high)
    if not by_peak or min(image.low for image in same_step) < -0.1 * by_peak[-1].high:
        return same_step, same_step, step
    ratios = {index: by_peak[index].high / by_peak[index - 1].high for index in range(1, len(by_peak))}
    middle = (len(by_peak) - 1) // 2
    start = max(
        (index for index, ratio in ratios.items() if ratio >= INCOMPATIBLE_RATIO and index <= middle), default=0
    )
    stop = min(
        (index for index, ratio in ratios.items() if ratio >= INCOMPATIBLE_RATIO and index > middle),
        default=len(by_peak),
    )
    min_outlier_index = max(middle + 1, stop - max(1, int(MAX_OUTLIER_FRACTION * stop)), MIN_IMAGES_FOR_MEDIAN)
    first_outlier = min(
        (index for index in range(min_outlier_index, stop) if ratios[index] >= OUTLIER_RATIO), default=stop
    )
    return by_peak[start:first_outlier], by_peak[start:stop], step


def find_standard_range(low: float, high: float) -> Range:
    """Return the narrowest standard range that contains `low` to `high`, so that later, brighter images also fit."""
    # A thermal camera's values lie in a narrow band far above 0.
    if low > 0 and 0 < high - low < low / 8:
        return low - (high - low) / 2, high + (high - low) / 2
    # Resampling and noise leave floating-point images slightly outside their range, hence the tolerances.
    if low >= -0.1 * high and (high == 0 or 1 / 32 < high <= 1.5):
        return 0.0, 1.0
    for maximum in STANDARD_MAXIMA:
        if low >= -0.1 * high and maximum / 8 < high <= maximum:
            return 0.0, float(maximum)
    return min(low, 0.0), max(high, 0.0)


def format_range(value_range: Range | None) -> str:
    """Return `value_range` as 'LOW to HIGH'. None means 0 to 255."""
    low, high = value_range or (0, 255)
    return f"{low:g} to {high:g}"

"""Image statistics that correspond to simulator settings: lighting, colour, focus and noise."""

from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dirl.data.image_store import ImageStore
from dirl.data.samples import Pixels

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
# The product of two second differences, which is 0 on ramps and straight edges (Immerkær, 1996). Its norm is 1.
NOISE_KERNEL = np.outer([1, -2, 1], [1, -2, 1]).astype(np.float32) / 6
# A Gaussian's standard deviation is this many times its median absolute value.
MEDIAN_TO_DEVIATION = 1.4826
EDGE_FRACTION, BLUR_SIGMA = 0.1, 1.5

Values = NDArray[np.float64]


class Appearance(NamedTuple):
    """The statistics of one image, in 8-bit levels (0 to 255) except for `sharpness`."""

    brightness: float  # the mean luma
    contrast: float  # the standard deviation of luma
    saturation: float  # the mean of each pixel's maximum minus minimum channel, after a blur that removes noise
    warmth: float  # red minus blue
    tint: float  # green minus the mean of red and blue
    sharpness: float  # the percentage of the strongest edges' gradient that a blur removes
    noise: float  # the standard deviation of white noise in a channel


class AppearanceDifference(NamedTuple):
    """The values of the `Appearance` field `name`, for each image of sets A and B."""

    name: str
    a: Values
    b: Values

    @property
    def medians(self) -> tuple[float, float]:
        return float(np.median(self.a)), float(np.median(self.b))

    @property
    def effect_size(self) -> float:
        """Cliff's delta: 1 if every value of B exceeds every value of A, −1 for the reverse, and 0 for no ordering."""
        return float(np.sign(self.b[:, None] - self.a).mean())


def compare_appearance(a: ImageStore, b: ImageStore) -> list[AppearanceDifference]:
    """Compare the sets `a` and `b` in each `Appearance` field, in order of decreasing absolute effect size."""
    values_a, values_b = (
        np.array([measure_appearance(store.read(slice(row, row + 1), 4)[0]) for row in range(len(store))])
        for store in (a, b)
    )
    differences = map(AppearanceDifference, Appearance._fields, values_a.T, values_b.T, strict=True)
    return sorted(differences, key=lambda difference: -abs(difference.effect_size))


def measure_appearance(image: Pixels) -> Appearance:
    """Measure a stored `image` [H, W, 4], excluding transparent pixels and the object's boundary pixels."""
    foreground = cv2.erode((image[..., 3] < 128).astype(np.uint8), np.ones((3, 3), np.uint8)) > 0
    foreground |= ~foreground.any()
    colour = image[..., :3].astype(np.float32)
    luma, (red, green, blue) = colour @ LUMA, np.ascontiguousarray(_blur_image(colour)[foreground].T)
    return Appearance(
        brightness=float(luma[foreground].mean()),
        contrast=float(luma[foreground].std()),
        saturation=float((np.maximum(red, np.maximum(green, blue)) - np.minimum(red, np.minimum(green, blue))).mean()),
        warmth=float((red - blue).mean()),
        tint=float((green - (red + blue) / 2).mean()),
        sharpness=_measure_sharpness(luma, foreground),
        noise=MEDIAN_TO_DEVIATION * float(np.median(np.abs(cv2.filter2D(colour, -1, NOISE_KERNEL)[foreground]))),
    )


def _blur_image(image: NDArray[np.float32]) -> NDArray[np.float32]:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), BLUR_SIGMA), np.float32)


def _measure_sharpness(luma: NDArray[np.float32], foreground: NDArray[np.bool_]) -> float:
    """Return the percentage of the gradient of `luma` that a blur removes, at the strongest edges in `foreground`.

    Gradients are projected onto those of the blurred image, so noise averages out. The ratio is invariant to contrast.
    """
    gradients, blurred_gradients = (
        np.stack([cv2.Sobel(image, -1, *axis, ksize=1)[foreground] for axis in ((1, 0), (0, 1))])
        for image in (luma, _blur_image(luma))
    )
    squared_norms = (blurred_gradients**2).sum(axis=0)
    edges = squared_norms >= np.quantile(squared_norms, 1 - EDGE_FRACTION)
    projection = float((gradients * blurred_gradients)[:, edges].sum())
    return 100 * (1 - float(squared_norms[edges].sum()) / projection) if projection > 0 else 0.0

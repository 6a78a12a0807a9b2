"""Detection of raw Bayer frames, which are stored as grey images with no tag that identifies them.

Wherever the scene has colour, a mosaic has a component with a period of two pixels and a locally constant phase.
"""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MIN_IMAGE_SIDE = 32
TILE_SIDE, MAX_TILES_PER_AXIS = 10, 12
# A tile is a mosaic if the component's mean exceeds this multiple of its standard deviation, and this fraction of the
# image's peak value.
MIN_COHERENCE, MIN_RELATIVE_AMPLITUDE = 1.5, 0.01
MIN_TILE_FRACTION, MIN_TILE_COUNT = 0.02, 2


def is_bayer_mosaic(image: Image.Image | NDArray[Any]) -> bool:
    """Return whether `image`, in mode RGB or as an array [H, W, C], is grey and looks like a Bayer mosaic."""
    if min(image.size if isinstance(image, Image.Image) else image.shape[:2]) < MIN_IMAGE_SIDE:
        return False
    if not isinstance(image, Image.Image):
        return _has_mosaic_tiles(image[..., 0]) and _is_grey(image)
    # A few pixels rule out nearly every colour image, without a copy of it.
    thumbnail = image.resize((4, 4), Image.Resampling.NEAREST)
    red, green, blue = (thumbnail.tobytes("raw", band) for band in "RGB")
    return red == green == blue and _has_mosaic_tiles(np.asarray(image.getchannel(0))) and _is_grey(np.asarray(image))


def _is_grey(pixels: NDArray[Any]) -> bool:
    return bool((pixels[..., 1:3] == pixels[..., :1]).all())


def _has_mosaic_tiles(pixels: NDArray[Any]) -> bool:
    """Return whether enough tiles of `pixels` [H, W] have a coherent component with a period of two pixels."""
    windows = np.lib.stride_tricks.sliding_window_view(pixels, (TILE_SIDE, TILE_SIDE))
    tiles = windows[_compute_tile_origins(*pixels.shape)].reshape(-1, TILE_SIDE**2).astype(np.float32)
    if not 0 < (peak := np.abs(tiles).max()) < np.inf:
        return False
    tiles /= peak
    amplitudes = (tiles @ _build_demodulation_matrix()).reshape(len(tiles), 3, -1)
    squared_means = np.square(amplitudes.mean(axis=2))
    variances = np.vecdot(amplitudes, amplitudes) / amplitudes.shape[2] - squared_means
    # Dithering to integers has an amplitude of up to 0.5.
    min_amplitude = max(MIN_RELATIVE_AMPLITUDE, 0 if pixels.dtype.kind == "f" else 0.75 / peak)
    horizontal, vertical, diagonal = (squared_means > np.maximum(MIN_COHERENCE**2 * variances, min_amplitude**2)).T
    # Red minus blue appears along both axes, unlike stripes. Green minus magenta is a checkerboard.
    if ((horizontal & vertical) | diagonal).sum() < max(MIN_TILE_COUNT, MIN_TILE_FRACTION * len(tiles)):
        return False
    is_bilevel = ((tiles == 0) | (tiles == 1)).all()  # dithered black and white
    return not is_bilevel


@lru_cache(maxsize=16)
def _compute_tile_origins(height: int, width: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the first rows [R, 1] and the first columns [C] of evenly spaced tiles."""
    rows, columns = (
        np.linspace(0, side - TILE_SIDE, min(MAX_TILES_PER_AXIS, side // (TILE_SIDE // 2) - 1), dtype=int)
        for side in (height, width)
    )
    return rows[:, None], columns


@cache
def _build_demodulation_matrix() -> NDArray[np.float32]:
    """Return the matrix [S², 3 (S − 2)²] from a tile to the local amplitudes of (−1)^x, (−1)^y and (−1)^(x + y)."""
    shifts = [np.eye(TILE_SIDE, TILE_SIDE - 2, -shift) for shift in range(3)]
    low_pass = (shifts[0] + 2 * shifts[1] + shifts[2]) / 4
    high_pass = low_pass * (-1.0) ** np.arange(TILE_SIDE)[:, None]
    filter_pairs = (low_pass, high_pass), (high_pass, low_pass), (high_pass, high_pass)
    return np.hstack([np.kron(along_y, along_x) for along_y, along_x in filter_pairs]).astype(np.float32)

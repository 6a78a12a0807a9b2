"""Detection of transparency. Simulators and RGB-D cameras also store depth, or zeros, in the fourth channel."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.samples import Pixels

TRANSPARENT_BELOW, OPAQUE_FROM = 16, 250


def resolve_alpha(image: Image.Image, mode: str) -> tuple[Image.Image, DecodeWarning]:
    """Return `image`, without its fourth channel if that is not transparency, and any warning.

    `mode` is `data.alpha`. A true alpha mask is fully transparent or opaque everywhere except at its edges.
    """
    if image.mode != "RGBA" or mode == "transparency":
        return image, DecodeWarning.NONE
    if mode == "ignore":
        return image.convert("RGB"), DecodeWarning.NONE
    histogram = np.array(image.getchannel("A").histogram()) / (image.width * image.height)
    transparent = histogram[:TRANSPARENT_BELOW].sum()
    partial = histogram[TRANSPARENT_BELOW:OPAQUE_FROM].sum()
    opaque = histogram[OPAQUE_FROM:].sum()
    is_empty = not partial + opaque
    if is_empty or (not transparent and partial > 0.01) or (transparent < 0.25 and partial > max(transparent, 0.25)):
        return image.convert("RGB"), DecodeWarning.CHANNEL_IGNORED
    return image, DecodeWarning.TRANSLUCENT if partial > max(0.05, 4 * opaque) else DecodeWarning.NONE


def convert_alpha_to_uint8(alpha: NDArray[Any]) -> Pixels:
    """Scale a high-bit-depth `alpha` channel, which has its own range, to uint8. Values above that range become 128."""
    alpha = np.nan_to_num(alpha)
    maximum = float(alpha.max())
    dtype_maximum = 65535 if alpha.dtype.kind in "ui" else 1
    opaque_value = maximum if maximum in (1, 255, 1023, 4095, 16383) else dtype_maximum
    return (
        np.where(alpha > 1.01 * opaque_value, 128, alpha.clip(0, opaque_value) * (255 / opaque_value))
        .round()
        .astype(np.uint8)
    )

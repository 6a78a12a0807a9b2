"""A detected box with its surroundings, as a square thumbnail."""

from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from dirl.data.samples import Pixels

# The thumbnail's side, as a multiple of the box's longer side.
CONTEXT_FACTOR = 1.4
OUTLINE_COLOUR = (255, 221, 0)


def crop_box(frame: Pixels, corners: Sequence[float], side: int) -> Pixels:
    """Return a crop [side, side, 3] of `frame` around `corners` (x1, y1, x2, y2), with that box outlined."""
    x1, y1, x2, y2 = corners
    window_side = max(1, round(CONTEXT_FACTOR * max(x2 - x1, y2 - y1)))
    left, top, scale = round((x1 + x2 - window_side) / 2), round((y1 + y2 - window_side) / 2), side / window_side
    window = Image.fromarray(frame).crop((left, top, left + window_side, top + window_side)).resize((side, side))
    outline = [scale * offset for offset in (x1 - left, y1 - top, x2 - left, y2 - top)]
    ImageDraw.Draw(window).rectangle(outline, outline=OUTLINE_COLOUR, width=max(1, side // 64))
    return np.asarray(window)

"""Frames with their boxes drawn, alone or as a sheet."""

import colorsys
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from dirl.data.samples import Pixels
from dirl.report.figures import build_image_grid, format_caption, load_font

# Successive multiples of the golden ratio are far apart on the hue circle, for any number of classes.
HUE_STEP = 0.618034
# The frame's longer side, divided by the line width and by the font size.
LINE_DIVISOR, FONT_DIVISOR, MIN_FONT_SIZE = 320, 52, 9
MIN_TILE_SIDE, SHEET_COLUMN_COUNT = 480, 3


class LabelledBox(NamedTuple):
    corners: Sequence[float]  # (x1, y1, x2, y2) in pixels
    class_index: int  # selects the colour
    name: str
    score: float | None = None


def draw_boxes(pixels: Pixels, boxes: Sequence[LabelledBox]) -> Pixels:
    """Return a copy of `pixels` [H, W, 3] with `boxes` outlined and captioned. The first box is drawn on top."""
    image = Image.fromarray(pixels)
    draw, font = ImageDraw.Draw(image), load_font(max(MIN_FONT_SIZE, max(image.size) // FONT_DIVISOR))
    colours = [
        tuple(round(255 * value) for value in colorsys.hsv_to_rgb(box.class_index * HUE_STEP % 1, 0.6, 1))
        for box in boxes
    ]
    for box, colour in zip(reversed(boxes), reversed(colours), strict=True):
        draw.rectangle(box.corners, outline=colour, width=max(1, max(image.size) // LINE_DIVISOR))
    for box, colour in zip(reversed(boxes), reversed(colours), strict=True):
        caption = format_caption(box.name) + ("" if box.score is None else f" {box.score:.2f}")
        width, height = font.getlength(caption) + 4, sum(font.getmetrics())
        left, top = max(0, min(box.corners[0], image.width - width)), max(0, box.corners[1] - height)
        draw.rectangle((left, top, left + width, top + height), colour)
        draw.text((left + 2, top), caption, "black", font)
    return np.asarray(image)


def draw_scene_sheet(scenes: Sequence[Pixels], boxes: Sequence[Sequence[LabelledBox]]) -> Pixels:
    """Return a grid of the equally sized `scenes` with their `boxes`. Small scenes are enlarged, to fit captions."""
    factor = max(1, MIN_TILE_SIDE // max(scenes[0].shape[:2]))
    tiles = [
        draw_boxes(
            scene.repeat(factor, axis=0).repeat(factor, axis=1),
            [box._replace(corners=[factor * value for value in box.corners]) for box in scene_boxes],
        )
        for scene, scene_boxes in zip(scenes, boxes, strict=True)
    ]
    return build_image_grid(torch.from_numpy(np.stack(tiles)).permute(0, 3, 1, 2) / 255, SHEET_COLUMN_COUNT)

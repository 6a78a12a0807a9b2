"""A contact sheet of the images to label, each captioned with its line number in the CSV."""

import math
import os

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from dirl.data.image_store import ImageStore
from dirl.data.samples import Pixels, Sample
from dirl.report.figures import load_font
from dirl.storage.plain_text import escape_control_characters

TILE_SIZE, CAPTION_HEIGHT, GAP, MAX_NAME_LENGTH = 128, 34, 8, 19


def draw_contact_sheet(samples: list[Sample], images: ImageStore) -> Pixels:
    column_count = min(len(samples), max(10, math.isqrt(len(samples))))
    width, height = TILE_SIZE + GAP, TILE_SIZE + CAPTION_HEIGHT + GAP
    sheet = Image.new(
        "RGB", (column_count * width + GAP, math.ceil(len(samples) / column_count) * height + GAP), "white"
    )
    draw, font = ImageDraw.Draw(sheet), load_font(11)
    for row, sample in enumerate(samples):
        left, top = GAP + row % column_count * width, GAP + row // column_count * height
        image = Image.fromarray(images.read(slice(row, row + 1))[0])
        sheet.paste(ImageOps.pad(image, (TILE_SIZE, TILE_SIZE), color="white"), (left, top))
        name = escape_control_characters(os.path.basename(sample.path))
        # Line 1 is the header.
        text = f"line {row + 2}\n{name if len(name) <= MAX_NAME_LENGTH else '…' + name[1 - MAX_NAME_LENGTH :]}"
        draw.text((left, top + TILE_SIZE + 3), text, "black", font)
    return np.asarray(sheet)

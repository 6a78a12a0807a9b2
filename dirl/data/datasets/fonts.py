"""Simulated digits, drawn with the fonts that matplotlib ships."""

from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from dirl.data.samples import Indices, Pixels

IMAGE_SIDE = 32
# Matplotlib's other font families have symbols at the digits' code points.
FONT_FAMILIES = ("DejaVu*", "STIXGeneral*", "cmb10*", "cmr10*", "cmss10*", "cmti10*", "cmtt10*")


def render_digits(count: int, seed: int) -> tuple[Pixels, Indices]:
    """Return `count` light-on-dark digits [N, 32, 32] of varied font, weight, width and slant, and their labels [N]."""
    import matplotlib

    directory = Path(matplotlib.get_data_path(), "fonts", "ttf")
    files = sorted(file for family in FONT_FAMILIES for file in directory.glob(family) if "Display" not in file.name)
    glyphs = [[glyph for file in files for glyph in _render_glyphs(file, str(digit))] for digit in range(10)]
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % 10
    return np.stack([_distort_glyph(glyphs[label][rng.integers(len(glyphs[label]))], rng) for label in labels]), labels


def _render_glyphs(file: Path, digit: str) -> list[Image.Image]:
    """Return `digit` in the font `file` at three stroke widths, cropped to its bounding box."""
    font = ImageFont.truetype(file, 64)
    glyphs = []
    for stroke in (0, 1, 2):
        canvas = Image.new("L", (96, 96))
        ImageDraw.Draw(canvas).text((48, 48), digit, 255, font, anchor="mm", stroke_width=stroke)
        glyphs.append(canvas.crop(canvas.getbbox()))
    return glyphs


def _distort_glyph(glyph: Image.Image, rng: np.random.Generator) -> Pixels:
    width = min(IMAGE_SIDE, round(IMAGE_SIDE * glyph.width / glyph.height * rng.uniform(0.75, 1.15)))
    canvas = Image.new("L", (IMAGE_SIDE, IMAGE_SIDE))
    canvas.paste(glyph.resize((width, IMAGE_SIDE), Image.Resampling.BILINEAR), ((IMAGE_SIDE - width) // 2, 0))
    slant = rng.uniform(-0.15, 0.15)
    matrix = (1, slant, -slant * IMAGE_SIDE / 2, 0, 1, 0)
    return np.asarray(canvas.transform(canvas.size, Image.Transform.AFFINE, matrix, Image.Resampling.BILINEAR))

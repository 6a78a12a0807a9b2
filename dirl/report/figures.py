"""Raster figures: the confusion matrix, the comparison plot and image grids."""

import math
import warnings
from importlib.metadata import distribution
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo
from torch import Tensor
from torchvision.utils import make_grid

from dirl.data.formats.own_outputs import FIGURE_TEXT_CHUNK
from dirl.data.samples import Indices, Pixels
from dirl.storage.files import atomic_write
from dirl.storage.plain_text import escape_control_characters

# Matplotlib is imported lazily: training does not use it, and the import takes half a second.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

MATRIX_SIDE, MAX_CELL_SIDE = 1000, 56
LIGHT_BLUE, DARK_BLUE = (247, 251, 255), (8, 48, 107)
MAX_CLASSES_WITH_NAMES = 70
MAX_CLASSES_WITH_COUNTS = 20
MAX_CAPTION_LENGTH = 24


def format_caption(name: str) -> str:
    name = escape_control_characters(name)
    return name if len(name) <= MAX_CAPTION_LENGTH else name[: MAX_CAPTION_LENGTH - 1] + "…"


def load_font(size: int) -> ImageFont.FreeTypeFont:
    """Return DejaVu Sans at `size`. It covers far more scripts than Pillow's default font."""
    file = distribution("matplotlib").locate_file("matplotlib/mpl-data/fonts/ttf/DejaVuSans.ttf")
    return ImageFont.truetype(str(file), size)


def rasterise_figure(figure: Figure) -> Pixels:
    from matplotlib.backends.backend_agg import FigureCanvasAgg

    canvas = FigureCanvasAgg(figure)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        canvas.draw()
    return np.asarray(canvas.buffer_rgba())[..., :3]


def save_png(file: Path, image: Pixels) -> None:
    """Write `image` to `file`, with the text chunk that excludes it from directory listings."""
    (metadata := PngInfo()).add_text(*FIGURE_TEXT_CHUNK)
    with atomic_write(file) as temporary_file:
        Image.fromarray(image).save(temporary_file, "PNG", pnginfo=metadata)


def plot_comparison(accuracies: dict[tuple[str, str], list[float]]) -> Pixels:
    """Plot `accuracies` with a line for each (recipe, method), a point for each seed and a bar at the mean."""
    from matplotlib.figure import Figure

    figure = Figure((8, 1.2 + 0.4 * len(accuracies)), dpi=120, layout="constrained")
    axes, methods = figure.subplots(), list(dict.fromkeys(method for _, method in accuracies))
    for line, ((_, method), seed_accuracies) in enumerate(accuracies.items()):
        percentages, colour = 100 * np.array(seed_accuracies), f"C{methods.index(method)}"
        axes.plot(percentages, [line] * len(seed_accuracies), "o-", color=colour, alpha=0.6)
        axes.plot(percentages.mean(), line, "|", color=colour, markersize=18, markeredgewidth=2.5)
    names = [f"{format_caption(recipe)}: {method}" for recipe, method in accuracies]
    axes.set_yticks(range(len(names)), names, parse_math=False)
    axes.set(xlabel="test accuracy (%): each seed, and their mean", ylim=(len(names) - 0.5, -0.5))
    axes.grid(alpha=0.25)
    return rasterise_figure(figure)


def draw_confusion_matrix(confusion: Indices, classes: list[str]) -> Pixels:
    """Return an image of `confusion` with a row for each true class, shaded by the row-normalised counts."""
    class_count, names = len(classes), [*map(format_caption, classes)] if len(classes) <= MAX_CLASSES_WITH_NAMES else []
    cell_side, font = max(1, min(MAX_CELL_SIDE, MATRIX_SIDE // class_count)), load_font(12)
    margin = 28 + math.ceil(max(map(font.getlength, names), default=0))
    fractions = confusion / confusion.sum(axis=1, keepdims=True).clip(min=1)
    colours = (LIGHT_BLUE + fractions[..., None] * np.subtract(DARK_BLUE, LIGHT_BLUE)).astype(np.uint8)
    heatmap = colours.repeat(cell_side, 0).repeat(cell_side, 1)
    side = len(heatmap)
    image = Image.new("RGB", (margin + side + 8, margin + side + 8), "white")
    image.paste(Image.fromarray(heatmap), (margin, margin))
    draw = ImageDraw.Draw(image)
    for row, column in np.argwhere(confusion).tolist() if class_count <= MAX_CLASSES_WITH_COUNTS else ():
        position = margin + (column + 0.5) * cell_side, margin + (row + 0.5) * cell_side
        draw.text(
            position, str(confusion[row, column]), "white" if fractions[row, column] > 0.5 else "black", font, "mm"
        )
    column_labels = Image.new("RGB", (margin, side), "white")
    for row, name in enumerate(names):
        draw.text((margin - 4, margin + (row + 0.5) * cell_side), name, "black", font, "rm")
        ImageDraw.Draw(column_labels).text((4, (row + 0.5) * cell_side), name, "black", font, "lm")
    image.paste(column_labels.rotate(90, expand=True), (margin, 0))
    draw.text((4, 4), "↓ true    → predicted", "black", font)
    return np.asarray(image)


def build_image_grid(images: Tensor, column_count: int) -> Pixels:
    """Tile `images` [N, 3, H, W], with values in [0, 1], into one uint8 image."""
    return (make_grid(images.cpu(), column_count, pad_value=1) * 255).round().byte().permute(1, 2, 0).numpy()

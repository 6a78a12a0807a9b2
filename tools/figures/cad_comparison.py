"""Draw renders next to photo-like images of the same parts.

    python -m tools.figures.cad_comparison HARDWARE BRICKS docs/pictures/cad.jpg

HARDWARE and BRICKS are directories that `tools.synthetic_data.similar_parts` wrote.
"""

import tempfile
from pathlib import Path

import typer
from PIL import Image, ImageDraw

import dirl
from dirl.report.figures import load_font

TILE_SIZE, TILE_GAP, TITLE_HEIGHT = 128, 4, 34  # in pixels
IMAGES_PER_PART = 4
PANEL_TITLES = "Rendered by dirl from CAD files", "The photos to classify (synthetic here)"


def main(hardware_directory: Path, bricks_directory: Path, output_file: Path) -> None:
    parts = [(hardware_directory, "plate_3_thick"), (hardware_directory, "nut_thick"), (bricks_directory, "2x4_tall")]
    stride = TILE_SIZE + TILE_GAP
    panel_offsets = TILE_GAP, IMAGES_PER_PART * stride + 6 * TILE_GAP
    canvas_size = panel_offsets[1] + IMAGES_PER_PART * stride, TITLE_HEIGHT + len(parts) * stride
    canvas = Image.new("RGB", canvas_size, "white")
    for left, title in zip(panel_offsets, PANEL_TITLES, strict=True):
        ImageDraw.Draw(canvas).text((left, 7), title, "#222", load_font(18))
    for row, (family_directory, name) in enumerate(parts):
        with tempfile.TemporaryDirectory() as render_directory:
            mesh_file = family_directory / "meshes" / f"{name}.stl"
            dirl.render(mesh_file, render_directory, views=IMAGES_PER_PART, resting=True, seed=row)
            image_directories = Path(render_directory, name), family_directory / "photos" / name
            for left, directory in zip(panel_offsets, image_directories, strict=True):
                for column, file in enumerate(sorted(directory.iterdir())[:IMAGES_PER_PART]):
                    tile = Image.open(file).convert("RGBA").resize((TILE_SIZE, TILE_SIZE), Image.Resampling.LANCZOS)
                    canvas.paste(tile, (left + column * stride, TITLE_HEIGHT + row * stride), tile)
    canvas.save(output_file, quality=92)


if __name__ == "__main__":
    typer.run(main)

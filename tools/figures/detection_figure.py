"""Draw the sample scenes in docs/detection.md, from generated meshes and generated frames of an empty table.

python -m tools.figures.detection_figure docs/pictures/detection.jpg
"""

import tempfile
from pathlib import Path

import numpy as np
import trimesh
import typer
from PIL import Image
from scipy.ndimage import gaussian_filter
from trimesh.creation import annulus, box, cylinder
from trimesh.util import concatenate

import dirl

FRAME_SHAPE = (480, 640)
TABLE_COLOURS = [(170, 125, 80), (150, 155, 160), (90, 120, 105), (195, 175, 140)]


def build_meshes() -> dict[str, trimesh.Trimesh]:
    return {
        "bolt": concatenate([cylinder(0.9, 0.6, sections=6), cylinder(0.45, 3).apply_translation((0, 0, 1.5))]),
        "bracket": concatenate([box((2, 1.2, 0.2)), box((0.2, 1.2, 1.6)).apply_translation((0.9, 0, 0.7))]),
        "nut": annulus(0.55, 1, 0.7, sections=6),
        "washer": annulus(0.5, 1, 0.12),
    }


def draw_table(colour: tuple[int, int, int], generator: np.random.Generator) -> Image.Image:
    """Return a frame of a surface with a horizontal grain."""
    grain = gaussian_filter(generator.normal(size=FRAME_SHAPE), (1.5, 40))
    return Image.fromarray(((1 + 0.06 * grain / grain.std())[..., None] * colour).clip(0, 255).astype(np.uint8))


def draw_figure(output_file: Path) -> None:
    generator = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as directory:
        for name in ("meshes", "frames"):
            Path(directory, name).mkdir()
        for name, mesh in build_meshes().items():
            mesh.export(Path(directory, "meshes", f"{name}.stl"))
        for index, colour in enumerate(TABLE_COLOURS):
            draw_table(colour, generator).save(Path(directory, "frames", f"{index}.png"))
        overrides = {
            "data": {"source": Path(directory, "meshes"), "target": Path(directory, "frames")},
            "render": {"views": 12, "distractors": 12},
            "detection.object_size": [0.12, 0.28],
        }
        result = dirl.check(dirl.load_recipe("recipes/detection.yaml", overrides))
    result.findings.require_sound()
    assert result.sheet is not None
    sheet = Image.fromarray(result.sheet)
    sheet.thumbnail((1500, 1500))
    sheet.save(output_file, quality=82)


if __name__ == "__main__":
    typer.run(draw_figure)

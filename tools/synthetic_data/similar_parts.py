"""Write a synthetic benchmark of similar parts: meshes without colour, and photo-like images of them.

    python -m tools.synthetic_data.similar_parts hardware OUT     # or bricks

The images share no scene code with `dirl render`. They have other materials, an area light, a table that receives
shadows, distractor objects, and a camera's blur, colour cast, noise and JPEG artefacts. They are still not photos.
"""

import colorsys
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import mitsuba as mi
import numpy as np
import trimesh
import typer
from PIL import Image, ImageFilter
from scipy.spatial import Delaunay
from trimesh.creation import box, cylinder, extrude_triangulation

from dirl.ops.progress import track_progress

mi.set_variant("scalar_rgb")
mi.set_log_level(mi.LogLevel.Error)
Transform = mi.ScalarTransform4f

BRICK_LAYOUTS = [(1, 2), (1, 4), (2, 2), (2, 3), (2, 4)]  # rows and columns of studs
BRICK_HEIGHTS = {"flat": 3.2, "tall": 9.6}


def build_polygon(radius: float, vertex_count: int = 32) -> Any:
    """Return the vertices of a regular polygon, as complex numbers."""
    return radius * np.exp(2j * np.pi * np.arange(vertex_count) / vertex_count)


def extrude_with_holes(outline: Any, centres: Sequence[complex], radius: float, height: float) -> trimesh.Trimesh:
    """Extrude the convex `outline`, with a hole of `radius` at each of `centres`. Points are complex numbers."""
    hole = build_polygon(radius)
    points = np.concatenate([outline, *(centre + hole for centre in centres)])
    vertices = np.stack([points.real, points.imag], axis=1)
    faces = Delaunay(vertices).simplices
    hole_indices = (faces - len(outline)) // len(hole)  # negative for a vertex of the outline
    is_solid = (hole_indices[:, 0] < 0) | (np.ptp(hole_indices, axis=1) > 0)
    return extrude_triangulation(vertices, faces[is_solid], height)


def build_hardware() -> dict[str, trimesh.Trimesh]:
    """Return plates with 2, 3 or 4 holes, a nut and a washer, each in two thicknesses."""
    parts, plate = {}, np.array([30 + 13j, -30 + 13j, -30 - 13j, 30 - 13j])
    for name, height in {"thin": 2.5, "thick": 8}.items():
        for hole_count in (2, 3, 4):
            centres = np.linspace(-21, 21, hole_count).tolist()
            parts[f"plate_{hole_count}_{name}"] = extrude_with_holes(plate, centres, 4, height)
        parts[f"nut_{name}"] = extrude_with_holes(build_polygon(12, 6), [0], 6, height)
        parts[f"washer_{name}"] = extrude_with_holes(build_polygon(12, 48), [0], 6, height)
    return parts


def build_bricks() -> dict[str, trimesh.Trimesh]:
    """Return a hollow toy brick for each of `BRICK_LAYOUTS` and `BRICK_HEIGHTS`."""
    parts: dict[str, Any] = {}
    for (row_count, column_count), (name, height) in product(BRICK_LAYOUTS, BRICK_HEIGHTS.items()):
        x, y = 8 * column_count, 8 * row_count
        pieces = [box(bounds=[[0, 0, height - 1], [x, y, height]])]
        walls = [(0, 0, x, 1.4), (0, y - 1.4, x, y), (0, 1.4, 1.4, y - 1.4), (x - 1.4, 1.4, x, y - 1.4)]
        pieces += [box(bounds=[[x0, y0, 0], [x1, y1, height - 1]]) for x0, y0, x1, y1 in walls]
        for column, row in product(range(column_count), range(row_count)):
            pieces.append(cylinder(2.4, 1.8).apply_translation([8 * column + 4, 8 * row + 4, height + 0.9]))
            if column and (row or row_count == 1):
                if row_count == 1:
                    post = cylinder(1.6, height - 1)
                else:
                    post = extrude_with_holes(build_polygon(3.2), [0], 2.4, height - 1)
                pieces.append(post.apply_translation([8 * column, y / 2, -post.bounds[0, 2]]))
        parts[f"{row_count}x{column_count}_{name}"] = trimesh.util.concatenate(pieces)
    return parts


FAMILY_BUILDERS = {"hardware": build_hardware, "bricks": build_bricks}


def sample_material(rng: np.random.Generator) -> dict[str, Any]:
    """Return a Mitsuba BSDF of rough metal or coloured plastic."""
    if rng.random() < 0.3:
        metal = str(rng.choice(["Al", "Cr", "Cu", "Au"]))
        return {"type": "roughconductor", "material": metal, "alpha": rng.uniform(0.2, 0.4)}
    colour = np.array(colorsys.hsv_to_rgb(rng.random(), rng.random() ** 0.5, rng.uniform(0.3, 0.95))) ** 2.2
    return {"type": "plastic", "diffuse_reflectance": {"type": "rgb", "value": colour.tolist()}}


def sample_table(rng: np.random.Generator) -> dict[str, Any]:
    """Return a table top with an anisotropic (wood) or isotropic (stone) noise texture."""
    resolution = (int(rng.integers(2, 6)), 128) if rng.random() < 0.5 else (int(rng.integers(8, 128)),) * 2
    tint = colorsys.hsv_to_rgb(rng.uniform(0, 0.6), rng.uniform(0, 0.6), rng.uniform(0.1, 0.8))
    grain = np.exp(rng.normal(0, rng.uniform(0.05, 0.35), (*resolution, 1)))
    texture = {"type": "bitmap", "bitmap": mi.Bitmap((grain * tint).clip(0, 1).astype(np.float32)), "raw": True}
    pose = Transform().rotate([0, 0, 1], rng.uniform(0, 360)).scale(8)
    return {"type": "rectangle", "to_world": pose, "bsdf": {"type": "diffuse", "reflectance": texture}}


def sample_direction(rng: np.random.Generator, min_elevation: float, max_elevation: float) -> Any:
    """Return a unit vector with a uniform azimuth. The elevations are in degrees."""
    azimuth, elevation = rng.uniform(0, 2 * np.pi), np.radians(rng.uniform(min_elevation, max_elevation))
    return np.array([np.cos(azimuth) * np.cos(elevation), np.sin(azimuth) * np.cos(elevation), np.sin(elevation)])


def render_photo(mesh_file: Path, height: float, image_size: int, rng: np.random.Generator) -> Image.Image:
    """Render the part in `mesh_file`, which is centred and has radius 1, resting on a table."""
    part_pose = Transform().translate([0, 0, height / 2]).rotate([1, 0, 0], 180 * (rng.random() < 0.2))
    look_at = np.array([*rng.normal(0, 0.15, 2), height / 2])
    scene = {
        "type": "scene",
        "integrator": {"type": "path", "max_depth": 3, "block_size": 16},
        "table": sample_table(rng),
        "part": {
            "type": "ply",
            "filename": str(mesh_file),
            "face_normals": True,
            "to_world": part_pose,
            "bsdf": sample_material(rng),
        },
        "room": {"type": "constant", "radiance": rng.uniform(0.3, 0.7)},
        "lamp": {
            "type": "sphere",
            "center": (12 * sample_direction(rng, 35, 80)).tolist(),
            "radius": 2,
            "emitter": {"type": "area", "radiance": rng.uniform(8, 25)},
        },
        "camera": {
            "type": "perspective",
            "fov": rng.uniform(21, 29),
            "to_world": Transform().look_at(
                (look_at + 6 * sample_direction(rng, 35, 70)).tolist(), look_at.tolist(), [0, 0, 1]
            ),
            "film": {"type": "hdrfilm", "width": image_size, "height": image_size, "rfilter": {"type": "tent"}},
            "sampler": {"type": "multijitter", "sample_count": 9},
        },
    }
    for index in range(rng.integers(3)):
        half_extent, position = rng.uniform(0.15, 0.35), rng.uniform(1.5, 1.9) * sample_direction(rng, 0, 0)
        pose = Transform().translate([*position[:2], half_extent]).rotate([0, 0, 1], rng.uniform(0, 90))
        shape = str(rng.choice(["cube", "sphere"]))
        scene[f"distractor{index}"] = {"type": shape, "to_world": pose.scale(half_extent), "bsdf": sample_material(rng)}
    radiance = np.array(mi.render(mi.load_dict(scene), seed=mi.UInt32(rng.integers(2**31))))
    pixels = (radiance * rng.uniform(0.85, 1.15, 3)).clip(0, 1) ** (1 / rng.uniform(1.8, 2.4))
    image = Image.fromarray((255 * pixels).astype(np.uint8)).filter(ImageFilter.GaussianBlur(rng.uniform(0.4, 0.9)))
    return Image.fromarray((image + rng.normal(0, 2, pixels.shape)).clip(0, 255).astype(np.uint8))


def main(
    family: str,
    output_directory: Path,
    photo_count: Annotated[int, typer.Option("--photos")] = 30,
    image_size: Annotated[int, typer.Option("--size")] = 128,
    seed: int = 0,
) -> None:
    """Write meshes/PART.stl and photos/PART/*.jpg in OUTPUT_DIRECTORY, for FAMILY `hardware` or `bricks`."""
    parts, rng = FAMILY_BUILDERS[family](), np.random.default_rng(seed)
    with tempfile.TemporaryDirectory() as temporary_directory:
        for name, part in track_progress(parts.items(), "Parts", len(parts)):
            mesh_directory, photo_directory = output_directory / "meshes", output_directory / "photos" / name
            mesh_directory.mkdir(parents=True, exist_ok=True)
            photo_directory.mkdir(parents=True, exist_ok=True)
            part.export(mesh_directory / f"{name}.stl")
            part.apply_translation(-part.bounds.mean(axis=0))
            part.apply_scale(1 / np.linalg.norm(part.vertices, axis=1).max())
            normalised_file = Path(temporary_directory, f"{name}.ply")
            part.export(normalised_file)
            for index in range(photo_count):
                image = render_photo(normalised_file, part.extents[2], image_size, rng)
                image.save(photo_directory / f"{index:03}.jpg", quality=int(rng.integers(70, 95)))


if __name__ == "__main__":
    typer.run(main)

"""Procedural shapes that belong to no class. Their renders are the negatives that cost the user nothing."""

from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from dirl.data.samples import Sample
from dirl.recipe.render import RenderConfig
from dirl.rendering.mesh_files import MeshFile
from dirl.rendering.render_cache import render_meshes
from dirl.storage.cache import pin_cache_entry
from dirl.storage.files import atomic_write

if TYPE_CHECKING:
    import trimesh

# Part of the cache key. Increment it whenever the same index would produce a different shape.
SHAPE_VERSION = 1
VIEWS_PER_SHAPE = 2
# A single primitive is too often the shape of a real part.
PRIMITIVE_COUNT_RANGE = (2, 5)
COAXIAL_PROBABILITY, AXIS_ALIGNED_PROBABILITY = 0.4, 0.7


def render_distractors(shape_count: int, size: int | None) -> list[Sample]:
    """Return unlabelled RGBA renders of `shape_count` shapes, in random poses and colours. All projects share them."""
    if not shape_count:
        return []
    directory = pin_cache_entry("renders", ("distractors", SHAPE_VERSION))
    meshes = [MeshFile(_write_shape(directory, index), "distractor") for index in range(shape_count)]
    config = RenderConfig(views=VIEWS_PER_SHAPE * shape_count, size=size, colours="random", scale="each")
    return [Sample(str(view.file), None) for view in render_meshes(meshes, config, [])[1]]


def generate_shape(rng: np.random.Generator) -> trimesh.Trimesh:
    """Return overlapping primitives: on one axis, as in a turned part, or attached to each other's surfaces."""
    import trimesh

    parts, is_coaxial = [_generate_primitive(rng)], rng.random() < COAXIAL_PROBABILITY
    for _ in range(rng.integers(*PRIMITIVE_COUNT_RANGE, endpoint=True) - 1):
        part = _generate_primitive(rng).apply_scale(rng.uniform(0.4, 1))
        if is_coaxial:
            part.apply_translation((0, 0, parts[-1].bounds[1, 2] - 0.9 * part.bounds[0, 2]))
        else:
            is_aligned = rng.random() < AXIS_ALIGNED_PROBABILITY
            angles = rng.integers(4, size=3) * np.pi / 2 if is_aligned else rng.uniform(0, 2 * np.pi, 3)
            part.apply_transform(trimesh.transformations.euler_matrix(*angles))
            part.apply_translation(rng.choice(parts[rng.integers(len(parts))].triangles_center))
        parts.append(part)
    return sum(parts[1:], parts[0])


def _generate_primitive(rng: np.random.Generator) -> trimesh.Trimesh:
    from trimesh import creation

    width, depth, height = np.exp(rng.uniform(np.log(0.2), np.log(1.5), 3))
    side_count = int(rng.choice([3, 6, 24, 24, 24]))
    match rng.integers(7):
        case 0 | 1:
            return creation.box((width, depth, height))
        case 2:
            return creation.cylinder(width / 2, height, sections=side_count)
        case 3:
            return creation.annulus(rng.uniform(0.3, 0.9) * width / 2, width / 2, height, sections=side_count)
        case 4:
            return creation.torus(width / 2, rng.uniform(0.05, 0.2) * width, major_sections=24, minor_sections=12)
        case 5:
            return creation.icosphere(2, 0.5).apply_scale((width, depth, height))
        case _:
            radii = [0, *rng.uniform(0.1, 0.6, 4) * width, 0]
            heights = np.array([-3, -3, -1, 1, 3, 3]) * height / 6
            return creation.revolve(np.column_stack([radii, heights]), sections=side_count)


def _write_shape(directory: Path, index: int) -> Path:
    if not (file := directory / f"{index:05}.stl").exists():
        with atomic_write(file) as temporary_path:
            generate_shape(np.random.default_rng(index)).export(temporary_path, "stl")
    return file

"""Read a mesh file as triangles with normals, colours and textures."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import trimesh
from scipy.spatial import ConvexHull

from dirl.errors import DirlError, get_first_line
from dirl.rendering.readers import dae, gltf, obj, off, ply, step, stl, three_mf
from dirl.rendering.readers.model import (
    EXPORT_HINT,
    Body,
    FloatArray,
    MeshError,
    Model,
    check_byte_count,
    collect_bodies,
)
from dirl.rendering.readers.resources import GIT_LFS_SIGNATURE, Resources

READERS: dict[str, Callable[[bytes, Resources], Model]] = {
    ".3mf": three_mf.read_3mf,
    ".dae": dae.read_dae,
    ".glb": gltf.read_gltf,
    ".gltf": gltf.read_gltf,
    ".obj": obj.read_obj,
    ".off": off.read_off,
    ".ply": ply.read_ply,
    ".step": step.read_step,
    ".stl": stl.read_stl,
    ".stp": step.read_step,
}
# Adjacent faces whose normals differ by less than this angle are shaded as one smooth surface.
CREASE_ANGLE = np.radians(32)
# A larger coordinate is corrupt data, and would overflow in the computation of areas.
MAX_COORDINATE = 1e30


class Surface(NamedTuple):
    """F triangles of one material, with three unshared vertices each. Colours are linear RGB.

    The render cache hashes the fields in this order.
    """

    vertices: FloatArray  # [3F, 3]
    normals: FloatArray  # [3F, 3]
    colours: FloatArray | None = None  # [3F, 3]
    texture: FloatArray | None = None  # [H, W, 3]
    uv: FloatArray | None = None  # [3F, 2]
    wrap_mode: str = "repeat"


@dataclass(frozen=True)
class Mesh:
    """A part, centred and scaled to the unit ball. `radius` is its original radius, in mm if `has_unit`."""

    surfaces: list[Surface]
    radius: float
    has_unit: bool

    @cached_property
    def merged_mesh(self) -> trimesh.Trimesh:
        vertices = np.concatenate([surface.vertices for surface in self.surfaces])
        return trimesh.Trimesh(vertices, np.arange(len(vertices)).reshape(-1, 3))

    @cached_property
    def hull_vertices(self) -> FloatArray:
        """The vertices [P, 3] of the convex hull. Qhull's joggle option lets a planar part have a hull too."""
        points = np.concatenate([self.merged_mesh.vertices, self.merged_mesh.triangles_center[:1]])
        points = np.resize(points, (max(len(points), 4), 3))  # The vertices of a sliver may have been merged.
        return points[ConvexHull(points, qhull_options="QJ").vertices]


def read_mesh(file: Path, resources: Resources | None = None) -> Mesh:
    """Read every body in `file`, and apply its transform in the assembly. `resources` receives the warnings."""
    try:
        with np.errstate(all="ignore"):  # `_build_mesh` reports values that are not finite.
            return _build_mesh(_read_model(file, resources or Resources(file)))
    except MeshError as error:
        raise DirlError(f"{file} {str(error).encode(errors='replace').decode()}") from error


def _read_model(file: Path, resources: Resources) -> Model:
    check_byte_count(file.stat().st_size)
    content = file.read_bytes()
    if not content.strip():
        raise MeshError(f"is empty. {EXPORT_HINT}")
    if not content.strip(b"\0"):
        raise MeshError(f"is damaged: it has only NUL bytes. {EXPORT_HINT}")
    if content.startswith(GIT_LFS_SIGNATURE):
        raise MeshError("is a Git LFS pointer, not the mesh. Run: git lfs pull")
    if re.match(rb"(?i)\s*<(!doctype html|html)", content):
        raise MeshError("is a web page, not the mesh. Download the raw file.")
    if file.suffix.lower() != ".3mf" and content.startswith((b"PK\3\4", b"\x1f\x8b\x08")):
        raise MeshError("is a compressed archive. Extract it.")
    try:
        return READERS[file.suffix.lower()](content, resources)
    except MeshError, MemoryError, PermissionError:
        raise
    except Exception as error:  # A value of the wrong type, or a missing key, at any depth of the file's structure.
        cause = f"{type(error).__name__}: {get_first_line(error)}"
        raise MeshError(f"is damaged or is not a mesh ({cause}). {EXPORT_HINT}") from error


def _build_mesh(model: Model) -> Mesh:
    bodies = collect_bodies(body for body in model.bodies if len(body.vertices))
    if any(body.vertices.shape[1:] != (3,) for body in bodies):
        raise MeshError(f"is damaged: its vertices do not have three coordinates. {EXPORT_HINT}")
    points = np.concatenate([np.empty((0, 3)), *(body.vertices for body in bodies)])
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise MeshError(f"has NaN or infinite vertex coordinates. {EXPORT_HINT}")
    if not trimesh.triangles.area(points.reshape(-1, 3, 3)).sum() > 0:
        raise MeshError(
            "has no triangle with non-zero area: its scene is empty, or has only points or lines. Export it as a solid."
        )
    centre = (points.min(axis=0) + points.max(axis=0)) / 2
    radius = float(np.linalg.norm(points - centre, axis=1).max())
    surfaces = [_build_surface(body._replace(vertices=(body.vertices - centre) / radius)) for body in bodies]
    return Mesh(surfaces, radius * (model.millimetres_per_unit or 1), model.millimetres_per_unit is not None)


def _build_surface(body: Body) -> Surface:
    vertices, colours, texture, uv, wrap_mode = body
    # Exporters write a tiny uniform texture for a plain colour.
    if texture is not None and texture.shape[:2] == (2, 2) and (texture == texture[0, 0]).all():
        colours, texture, uv = texture[0, 0], None, None
    if colours is not None:
        if colours.shape not in ((3,), vertices.shape):
            raise MeshError(f"is damaged: its colours do not have three channels. {EXPORT_HINT}")
        colours = np.broadcast_to(np.nan_to_num(colours).clip(0, 1), vertices.shape).astype(float)
    uv = None if uv is None else np.nan_to_num(uv, posinf=0, neginf=0)
    return Surface(vertices, _compute_normals(vertices), colours, texture, uv, wrap_mode)


def _compute_normals(vertices: FloatArray) -> FloatArray:
    """Return the normals [3F, 3] of `vertices` [3F, 3]: smooth on curved surfaces, and discontinuous at creases.

    CAD formats often store no normals, or only face normals.
    """
    mesh = trimesh.Trimesh(vertices, np.arange(len(vertices)).reshape(-1, 3))
    smooth_pairs = mesh.face_adjacency[mesh.face_adjacency_angles < CREASE_ANGLE]
    patch_ids = trimesh.graph.connected_component_labels(smooth_pairs, len(mesh.faces)).astype(np.int64)
    # One normal for each combination of smooth patch and vertex.
    normal_indices = np.unique(patch_ids.repeat(3) * len(mesh.vertices) + mesh.faces.ravel(), return_inverse=True)[1]
    sums = np.zeros((normal_indices.max() + 1, 3))
    np.add.at(sums, normal_indices, mesh.triangles_cross.repeat(3, axis=0))
    lengths = np.linalg.norm(sums, axis=1, keepdims=True)
    return np.where(lengths > 0, sums / np.maximum(lengths, 1e-300), [0, 0, 1])[normal_indices]

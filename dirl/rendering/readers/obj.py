"""Read Wavefront OBJ files."""

import re
from dataclasses import dataclass, field
from functools import cache

import numpy as np

from dirl.rendering.readers.model import (
    EXPORT_HINT,
    Body,
    FloatArray,
    IndexArray,
    MeshError,
    Model,
    decode_colours,
    flip_uv,
    gather_rows,
)
from dirl.rendering.readers.mtl import Material, read_material_libraries
from dirl.rendering.readers.polygons import triangulate_polygons
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text, parse_rows

# Statements that do not affect the shape or colour of a surface. `dirl.rendering.mesh` computes the normals.
IGNORED_KEYWORDS = frozenset(
    "vn vp g s o l p mg lod bevel c_interp d_interp maplib usemap shadow_obj trace_obj ctech stech "  # noqa: SIM905
    "cstype deg bmat step curv curv2 parm trim hole scrv sp end con".split()
)
# The colour that trimesh exports for a mesh that has none.
PLACEHOLDER_COLOUR = decode_colours([0.4] * 3)


@dataclass
class _FaceGroup:
    """The faces of one material."""

    lines: list[str] = field(default_factory=list)
    # The numbers of `v` and `vt` statements before each face, to which its negative indices are relative.
    preceding_counts: list[tuple[int, int]] = field(default_factory=list)


def read_obj(content: bytes, resources: Resources) -> Model:
    vertex_lines, uv_lines, groups, materials = _parse_statements(decode_text(content), resources)
    vertices = parse_rows(vertex_lines, 3, 6, "vertex")
    uv = np.nan_to_num(parse_rows(uv_lines, 1, 2, "texture coordinate"), posinf=0)
    has_colour = np.isfinite(vertices[:, 3:]).all(axis=1)
    colours = decode_colours(np.where(has_colour[:, None], vertices[:, 3:], 0))
    load_texture, bodies = cache(resources.load_texture), []
    for name, group in groups.items():
        vertex_indices, uv_indices = _triangulate_group(group, vertices[:, :3])
        if not (material := materials.get(name)):
            material = Material(resources.mesh_file.parent)
            if name and name.lower() not in ("(null)", "none", "default") and not resources.warnings:
                resources.add_warning(f"is drawn without its material '{name}', which no MTL file defines.")
        if material.is_transparent:
            resources.add_warning("has transparent materials, which are drawn opaque.")
        body = Body(vertices[vertex_indices, :3], material.colour)
        if (is_coloured := has_colour[vertex_indices, None]).any():
            default_colour = PLACEHOLDER_COLOUR if material.colour is None else material.colour
            body = body._replace(colours=np.where(is_coloured, colours[vertex_indices], default_colour))
        elif len(groups) == 1 and np.array_equal(material.colour, PLACEHOLDER_COLOUR):  # type: ignore[arg-type]
            body = Body(body.vertices)
        texture = load_texture(material.texture_reference, material.directory) if material.texture_reference else None
        if texture is None:
            bodies.append(body)
            continue
        # Exporters write a black or grey Kd that they do not apply to the texture, so only a hue tints it.
        if material.colour is not None and np.ptp(material.colour) > 0:
            texture = texture * material.colour
        has_uv = (uv_indices != -1).reshape(-1, 3).all(axis=1).repeat(3)
        body_uv = gather_rows(uv, uv_indices[has_uv], "texture coordinate") * material.uv_scale + material.uv_offset
        bodies.append(Body(body.vertices[has_uv], None, texture, flip_uv(body_uv), material.wrap_mode))
        if not has_uv.all():
            resources.add_warning(f"has faces with no texture coordinates for {material.texture_reference}.")
            bodies.append(Body(body.vertices[~has_uv], texture.mean(axis=(0, 1))))
    if vertex_lines and not groups:
        raise MeshError("has vertices but no triangle: it is a point cloud, or is truncated. Export it with faces.")
    return Model(bodies)


def _parse_statements(
    text: str, resources: Resources
) -> tuple[list[str], list[str], dict[str, _FaceGroup], dict[str, Material]]:
    """Return the arguments of the `v` and `vt` statements, the faces by material name, and the materials."""
    vertex_lines, uv_lines, groups = list[str](), list[str](), dict[str, _FaceGroup]()
    materials, material_name, unknown_lines = dict[str, Material](), "", []
    # A backslash continues a statement, but not a comment, which may end in a Windows path.
    text = re.sub(r"\\[ \t]*\n", " ", re.sub(r"(?m)^[ \t]*#.*", "", text))
    for line in text.split("\n"):
        if not (fields := line.split(maxsplit=1)):
            continue
        keyword, argument = fields[0].lower(), fields[1] if len(fields) > 1 else ""
        if keyword == "v":
            vertex_lines.append(argument.partition("#")[0])
        elif keyword == "vt":
            uv_lines.append(argument.partition("#")[0])
        elif keyword in ("f", "fo"):
            group = groups.get(material_name) or groups.setdefault(material_name, _FaceGroup())
            group.lines.append(argument.partition("#")[0])
            group.preceding_counts.append((len(vertex_lines), len(uv_lines)))
        elif keyword == "usemtl":
            material_name = " ".join(re.sub(r"\s#\s.*", "", argument).split())
        elif keyword == "mtllib":
            materials = read_material_libraries(re.sub(r"\s#\s.*", "", argument).strip(), resources) | materials
        elif keyword == "surf":
            raise MeshError("has free-form (NURBS) surfaces. Export it as polygons, or as STEP.")
        elif keyword not in IGNORED_KEYWORDS:
            unknown_lines.append(line.strip()[:40])
    last_fields = text.rstrip().rpartition("\n")[2].partition("#")[0].split()
    if last_fields[:1] == ["f"] and (len(last_fields) < 4 or last_fields[-1].count("/") < last_fields[1].count("/")):
        raise MeshError(f"is truncated: its last face is incomplete. {EXPORT_HINT}")
    if unknown_lines and not vertex_lines:
        raise MeshError(f"is not a Wavefront OBJ file: it has no vertices, and has the line {unknown_lines[0]!r}.")
    if unknown_lines:
        resources.add_warning(f"has {len(unknown_lines):,} lines that are not OBJ statements: {unknown_lines[0]!r}.")
    return vertex_lines, uv_lines, groups, materials


def _triangulate_group(group: _FaceGroup, positions: FloatArray) -> tuple[IndexArray, IndexArray]:
    """Return the zero-based position and texture coordinate indices [3F] of `group`. An absent one is -1."""
    corner_counts = np.array([len(line.split()) for line in group.lines])
    indices = np.zeros((corner_counts.sum(), 2), np.int64)
    try:
        corners = " ".join(group.lines).split()
        indices[:, 0] = [corner.partition("/")[0] for corner in corners]
        indices[:, 1] = [corner.partition("/")[2].partition("/")[0] or "0" for corner in corners]
    except ValueError, OverflowError:
        raise MeshError(f"is damaged: a face has an index that is not an integer. {EXPORT_HINT}") from None
    indices += np.where(indices < 0, np.repeat(group.preceding_counts, corner_counts, axis=0), -1)
    corner_indices, _ = triangulate_polygons(gather_rows(positions, indices[:, 0]), corner_counts)
    return indices[corner_indices, 0], indices[corner_indices, 1]

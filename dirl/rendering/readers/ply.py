"""Read PLY files, with vertex colours, face colours or MeshLab's textures."""

import re

import numpy as np

from dirl.rendering.readers.model import (
    EXPORT_HINT,
    Body,
    FloatArray,
    MeshError,
    Model,
    decode_colours,
    flip_uv,
    gather_rows,
)
from dirl.rendering.readers.ply_elements import Column, parse_ply
from dirl.rendering.readers.polygons import triangulate_polygons
from dirl.rendering.readers.resources import Resources

COLOUR_NAMES = (("red", "green", "blue"), ("diffuse_red", "diffuse_green", "diffuse_blue"), ("r", "g", "b"))
UV_NAMES = (("texture_u", "texture_v"), ("u", "v"), ("s", "t"), ("texture_s", "texture_t"))
TEXTURE_COMMENT = re.compile(r"\s*comment\s+TextureFile\s+(.*\S)", re.IGNORECASE)


def read_ply(content: bytes, resources: Resources) -> Model:
    elements, header = parse_ply(content)
    vertices, faces = elements.get("vertex", {}), elements.get("face", {})
    if (positions := _stack_columns(vertices, ("x", "y", "z"))) is None:
        raise MeshError(f"is empty or damaged: it has no vertices with x, y and z. {EXPORT_HINT}")
    if vertices["x"].declared_type == np.float32:
        positions = positions.astype(np.float32).astype(float)
    if not (polygons := faces.get("vertex_indices") or faces.get("vertex_index")):
        if not (strips := elements.get("tristrips", {}).get("vertex_indices")):
            raise MeshError("has no triangle: it is a point cloud. Reconstruct its surface, and export it with faces.")
        polygons, faces = _split_strips(strips), {}
    corners = gather_rows(positions, polygons.values)
    corner_indices, face_indices = triangulate_polygons(corners, polygons.lengths)
    vertex_indices = polygons.values[corner_indices].astype(np.int64)

    colours = _read_colours(vertices)
    colours = None if colours is None else colours[vertex_indices]
    if (face_colours := _read_colours(faces)) is None and "material_index" in faces:
        palette = _read_colours(elements.get("material", {}))
        face_colours = None if palette is None else gather_rows(palette, faces["material_index"].values, "material")
    # Exporters that write both kinds of colour fill the unused kind with a constant.
    if face_colours is not None and (colours is None or (colours == colours[:1]).all()):
        colours = face_colours[face_indices]

    uv = _stack_columns(vertices, *UV_NAMES)
    uv = None if uv is None else uv[vertex_indices]
    if (corner_uv := faces.get("texcoord")) and np.array_equal(corner_uv.lengths, 2 * polygons.lengths):
        uv = corner_uv.values.reshape(-1, 2)[corner_indices].astype(float)
    references = [match[1] for line in header if (match := TEXTURE_COMMENT.match(line))]
    if references and uv is None:
        resources.add_warning(f"is drawn without its texture {references[0]}: it has no texture coordinates.")
    texture_indices = faces["texnumber"].values[face_indices] if "texnumber" in faces else np.zeros(len(face_indices))
    bodies, is_untextured = [], np.ones(len(vertex_indices), bool)
    for index, reference in enumerate(references):
        is_selected = texture_indices == index
        if uv is not None and is_selected.any() and (texture := resources.load_texture(reference)) is not None:
            bodies.append(Body(positions[vertex_indices[is_selected]], None, texture, flip_uv(uv[is_selected])))
            is_untextured &= ~is_selected
    bodies.append(Body(positions[vertex_indices[is_untextured]], None if colours is None else colours[is_untextured]))
    return Model(bodies)


def _stack_columns(element: dict[str, Column], *alternatives: tuple[str, ...]) -> FloatArray | None:
    """Return the columns of the first of `alternatives` whose names are all in `element`."""
    for names in alternatives:
        if all(name in element for name in names):
            return np.stack([element[name].values for name in names], axis=1).astype(float)
    return None


def _read_colours(element: dict[str, Column]) -> FloatArray | None:
    for names in COLOUR_NAMES:
        if (srgb := _stack_columns(element, names)) is not None:
            is_float = element[names[0]].declared_type.kind == "f"
            return decode_colours(srgb, None if is_float else 65535 if srgb.max() > 255 else 255)
    return None


def _split_strips(strips: Column) -> Column:
    """Return the triangles of `strips`, in which the index -1 starts a new strip."""
    indices = np.insert(strips.values.astype(np.int64), strips.lengths.cumsum() - strips.lengths, -1)
    offsets = np.arange(len(indices))
    is_odd = (offsets - np.maximum.accumulate(np.where(indices == -1, offsets, 0)))[:-2] % 2 == 0
    triangles = np.stack([indices[:-2], indices[1:-1], indices[2:]], axis=1)
    triangles = np.where(is_odd[:, None], triangles[:, ::-1], triangles)[(triangles != -1).all(axis=1)]
    return Column(triangles.ravel(), np.full(len(triangles), 3), strips.declared_type)

"""Read OFF files, with vertex or face colours."""

import re

import numpy as np

from dirl.rendering.readers.model import EXPORT_HINT, Body, MeshError, Model, decode_colours, gather_rows
from dirl.rendering.readers.polygons import triangulate_polygons
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text, parse_numbers, parse_rows

# The keyword is optional. ModelNet has no line break between it and the counts.
HEADER_PATTERN = re.compile(r"\s*(?:(?:ST)?(C?)(N?)(C?)OFF\s*)?(\d+)\s+(\d+).*", re.IGNORECASE)


def read_off(content: bytes, resources: Resources) -> Model:
    if re.match(rb"\s*\w*(OFF\s+BINARY|[4n]OFF)", content):
        raise MeshError("is a binary or higher-dimensional OFF file. Export it as ASCII OFF or as PLY.")
    text = re.sub(r"#.*", "", decode_text(content))
    if not (header := HEADER_PATTERN.match(text)):
        raise MeshError("is not an OFF file: it does not start with its vertex and face counts.")
    vertex_count, face_count = int(header[4]), int(header[5])
    lines = [line for line in text[header.end() :].split("\n") if line.strip()]
    if len(lines) < vertex_count + face_count:
        raise MeshError(
            f"is truncated: it has {len(lines):,} lines for {vertex_count:,} vertices and {face_count:,} faces. "
            f"{EXPORT_HINT}"
        )
    if not face_count:
        raise MeshError("has no triangle: it is a point cloud. Export it with faces.")
    if extra_count := len(lines) - vertex_count - face_count:
        resources.add_warning(f"has {extra_count:,} lines after the {face_count:,} faces that its header declares.")
    colour_start = 6 if header[2] else 3
    vertices = parse_rows(lines[:vertex_count], 3, colour_start + 3, "vertex")
    face_lines = lines[vertex_count : vertex_count + face_count]
    values, widths = parse_numbers(" ".join(face_lines)), np.array([len(line.split()) for line in face_lines])
    starts = widths.cumsum() - widths
    if not ((values[starts] >= 0) & (values[starts] < widths)).all():
        raise MeshError(f"is truncated or damaged: a face has fewer indices than it declares. {EXPORT_HINT}")
    corner_counts = values[starts].astype(int)
    columns = np.arange(len(values)) - starts.repeat(widths)
    corners = gather_rows(vertices, values[(columns > 0) & (columns <= corner_counts.repeat(widths))])
    corner_indices, face_indices = triangulate_polygons(corners[:, :3], corner_counts)
    positions, colour_widths = corners[corner_indices, :3], widths - corner_counts - 1
    vertex_colours = None
    if (header[1] or header[3]) and np.isfinite(vertices[:, colour_start:]).all():
        vertex_colours = decode_colours(corners[corner_indices, colour_start:])
    elif header[1] or header[3] or (colour_widths == 1).any():
        resources.add_warning("is drawn without the colours that are indices of a colour map. Export them as RGB.")
    has_colour = (colour_widths >= 3)[face_indices]
    face_colours = values[(starts + corner_counts + 1)[face_indices[has_colour], None] + np.arange(3)]
    return Model(
        [
            Body(positions[has_colour], decode_colours(face_colours)),
            Body(positions[~has_colour], None if vertex_colours is None else vertex_colours[~has_colour]),
        ]
    )

"""Read ASCII and binary STL files, with the facet colours of VisCAM and of Materialise Magics."""

import json
import re

import numpy as np

from dirl.rendering.readers.model import EXPORT_HINT, Body, MeshError, Model, decode_colours
from dirl.rendering.readers.polygons import triangulate_polygons
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text, parse_numbers

HEADER_SIZE = 84
FACET_DTYPE = np.dtype([("normal", "<f4", 3), ("vertices", "<f4", (3, 3)), ("attribute", "<u2")])


def read_stl(content: bytes, resources: Resources) -> Model:
    facet_count = int.from_bytes(content[HEADER_SIZE - 4 : HEADER_SIZE], "little")
    stored_count, remainder = divmod(len(content) - HEADER_SIZE, FACET_DTYPE.itemsize)
    if (stored_count, remainder) != (facet_count, 0):
        # A binary header may start with "solid" too, but the data after it has control characters.
        start = content[:1000].decode(json.detect_encoding(content), "replace")
        if not re.search("[\0-\x08]", start.removesuffix("\0")):
            return _read_ascii(decode_text(content).lower())
        if stored_count < facet_count:
            raise MeshError(
                f"is truncated, or is not an STL file: it has {max(stored_count, 0):,} of the {facet_count:,} "
                f"triangles that its header declares. {EXPORT_HINT}"
            )
        # Streaming exporters leave the count at 0. Other exporters append padding.
        if facet_count and stored_count > facet_count and content[-50:].strip(b"\0 \r\n"):
            resources.add_warning(f"has data after the {facet_count:,} triangles that its header declares.")
        facet_count = facet_count or stored_count
    return _read_binary(content, facet_count)


def _read_ascii(text: str) -> Model:
    # The name of a solid may contain any keyword.
    loops = re.split(r"outer\s+loop", re.sub(r"(?m)^[ \t]*(end ?)?solid(?!.*endloop).*", "", text))[1:]
    if not loops and "solid" not in text:
        raise MeshError("is not an STL file: it is text with no facets.")
    if not re.search(r"end ?solid", re.split(r"outer\s+loop|facet\s+normal", text)[-1]):
        raise MeshError(f"is truncated: it does not end with 'endsolid'. {EXPORT_HINT}")
    loops = [loop.partition("endloop")[0] for loop in loops]
    corner_counts = np.array([loop.count("vertex") for loop in loops], dtype=int)
    values = parse_numbers(" ".join(loops).replace("vertex", " "))
    if (corner_counts < 3).any() or len(values) != 3 * corner_counts.sum() or text.count("endloop") > len(loops):
        raise MeshError(f"is damaged: a facet does not have three vertices of three coordinates. {EXPORT_HINT}")
    corners = values.reshape(-1, 3)
    return Model([Body(corners[triangulate_polygons(corners, corner_counts)[0]])])


def _read_binary(content: bytes, facet_count: int) -> Model:
    facets = np.frombuffer(content, FACET_DTYPE, facet_count, HEADER_SIZE)
    triangles, attributes = facets["vertices"].astype(float), facets["attribute"]
    channels, has_flag = attributes[:, None] >> np.array([0, 5, 10]) & 31, attributes >= 1 << 15
    default_colour = None
    if match := re.search(rb"COLOR=(...)", content[: HEADER_SIZE - 4], re.DOTALL):
        # Magics: red is in the low bits, and the flag selects the header's colour. All zeros mean no facet colours.
        has_colour, default_colour = ~has_flag & attributes.any(), decode_colours(list(match[1]), 255)
    else:
        has_colour, channels = has_flag, channels[:, ::-1]
    colours = decode_colours(channels[has_colour], 31).repeat(3, axis=0)
    return Model(
        [
            Body(triangles[has_colour].reshape(-1, 3), colours),
            Body(triangles[~has_colour].reshape(-1, 3), default_colour),
        ]
    )

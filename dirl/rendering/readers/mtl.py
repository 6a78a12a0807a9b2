"""Read the diffuse colours and textures of Wavefront MTL files."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from dirl.rendering.readers.model import FloatArray, MeshError, check_byte_count, decode_colours
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text, parse_numbers

# An option of a texture statement, with its arguments.
OPTION_PATTERN = re.compile(
    r"-(?:([ost]|mm|bm|boost|texres)((?:\s+[-+]?[\d.,]+(?:e[-+]?\d+)?(?=\s)){1,3})"
    r"|(blendu|blendv|cc|clamp|imfchan|type|colorspace)\s+(\S+))\s+",
    re.IGNORECASE,
)


@dataclass
class Material:
    directory: Path  # of the MTL file
    colour: FloatArray | None = None
    texture_reference: str | None = None
    uv_scale: FloatArray = field(default_factory=lambda: np.ones(2))
    uv_offset: FloatArray = field(default_factory=lambda: np.zeros(2))
    wrap_mode: str = "repeat"
    is_transparent: bool = False


def read_material_libraries(argument: str, resources: Resources) -> dict[str, Material]:
    """Return the materials of an `mtllib` statement, whose `argument` is several names or one name with spaces."""
    references = [argument] if resources.find_file(argument) else re.split(r"(?i)(?<=\.mtl)\s+", argument)
    materials: dict[str, Material] = {}
    for reference in references:
        # A mesh and its library are often renamed together, which leaves the old name in the statement.
        file = resources.find_file(reference) or resources.find_file(f"{resources.mesh_file.stem}.mtl")
        if not file:
            resources.add_warning(f"is drawn without its materials: {reference} is missing. Put it beside the mesh.")
            continue
        try:
            check_byte_count(file.stat().st_size)
            materials = _parse_materials(decode_text(file.read_bytes()), file.parent, resources) | materials
        except MeshError as error:
            resources.add_warning(f"is drawn without its materials: {file.name} {error}")
    return materials


def _parse_materials(text: str, directory: Path, resources: Resources) -> dict[str, Material]:
    materials, material = {}, Material(directory)
    for line in text.split("\n"):
        keyword, argument, *_ = [*re.sub(r"\s#\s.*", "", line).strip().split(maxsplit=1), "", ""]
        match keyword.lower():
            case "newmtl":
                material = materials[" ".join(argument.split())] = Material(directory)
            case "kd" if argument.startswith(("spectral", "xyz")):
                resources.add_warning(f"is drawn without the colour 'Kd {argument}'. Export its colours as RGB.")
            case "kd":
                values = parse_numbers(argument.partition("#")[0])
                if len(values) in (0, 2) or not np.isfinite(values).all():
                    raise MeshError(f"is damaged: 'Kd {argument}' is not a colour.")
                material.colour = decode_colours(np.resize(values, 3))
            case "map_kd":
                _parse_texture_statement(argument, material)
            case "d":
                material.is_transparent |= bool(re.match(r"0[.,]\d*[1-9]", argument))
            case "map_d":
                material.is_transparent = True
    return materials


def _parse_texture_statement(argument: str, material: Material) -> None:
    while match := OPTION_PATTERN.match(argument):
        argument = argument[match.end() :]
        if match[1] in ("s", "o"):
            values = parse_numbers(match[2])[:2]
            (material.uv_scale if match[1] == "s" else material.uv_offset)[: len(values)] = values
        elif (match[3], match[4]) == ("clamp", "on"):
            material.wrap_mode = "clamp"
    material.texture_reference = argument or None

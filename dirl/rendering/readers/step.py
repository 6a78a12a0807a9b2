"""Read STEP files with Open CASCADE, which skips whatever it cannot parse, so each file is validated first."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import trimesh

from dirl.errors import format_examples
from dirl.rendering.readers.gltf import read_gltf
from dirl.rendering.readers.model import EXPORT_HINT, Body, MeshError, Model
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text

STRING_OR_COMMENT = re.compile(r"'[^']*'|/\*.*?(?:\*/|\Z)", re.DOTALL)
ENTITY = re.compile(r"#(\d+)=([\w!]*\([\w#$*.,()'\"+\-!@]*\))")
# The entities that define shape or placement. Valid parts often have dangling references in their other entities.
GEOMETRY_TYPE = re.compile(
    r"\(?(?!\w*(STYLE|ANNOTATION|DRAUGHTING))"
    r"\w*(FACE|SHELL|LOOP|EDGE|VERTEX|CURVE|PLANE|AXIS|LINE|CIRCLE|ELLIPSE|VECTOR|BREP|POINT|DIRECTION"
    r"|SHAPE_REPRESENTATION|SHAPE_DEFINITION|ASSEMBLY_USAGE|TRANSFORMATION|REPRESENTATION_RELATIONSHIP|MAPPED_ITEM)"
)
EXTERNAL_REFERENCE = re.compile(
    r"(?:DOCUMENT_FILE|APPLIED_EXTERNAL_IDENTIFICATION_ASSIGNMENT)\s*\(\s*(?:'[^']*'\s*,\s*)??"
    r"'([^']+\.(?:ste?p|stpz|p21|jt|catpart|sldprt|prt))'",
    re.IGNORECASE,
)
# As a fraction of the diagonal of the bounding box. Shorter open boundaries are slivers between faces.
MAX_OPEN_BOUNDARY_LENGTH = 0.1
TIMEOUT_SECONDS = 900
# cascadio's optional import of trimesh would take longer than most conversions.
CONVERSION_SCRIPT = """
import pathlib, sys
sys.modules["trimesh"] = None
import cascadio
pathlib.Path(sys.argv[1]).write_bytes(cascadio.load(sys.stdin.buffer.read()))
"""


def read_step(content: bytes, resources: Resources) -> Model:
    text = decode_text(content).lstrip()
    # Line breaks have no meaning, and may fall inside a token.
    unwrapped = text.replace("\n", "")
    syntax = "".join(STRING_OR_COMMENT.sub(lambda match: "''" * (match[0][0] == "'"), unwrapped).upper().split())
    if not syntax.startswith("ISO-10303-21;"):
        raise MeshError("is not a STEP file: it does not start with 'ISO-10303-21;'. Export it as STEP AP214 or AP242.")
    if "END-ISO-10303-21" not in unwrapped.upper():
        raise MeshError(f"is truncated: it does not end with 'END-ISO-10303-21;'. {EXPORT_HINT}")
    has_faces = bool(re.search(r"(ADVANCED_FACE|FACE_SURFACE|[=)(]FACE|TRIANGULATED_\w+|BOUNDED_SURFACE)\(", syntax))
    names = [*dict.fromkeys(EXTERNAL_REFERENCE.findall(unwrapped))]
    if has_faces:
        # A complete file may name itself, or the native CAD files that it was exported from.
        own_name = resources.mesh_file.name.lower()
        names = [name for name in names if name.lower() != own_name and name.lower().endswith((".step", ".stp"))]
    if names and ("NEXT_ASSEMBLY_USAGE_OCCURRENCE" in syntax or not has_faces):
        raise MeshError(
            f"is an assembly with external references: its parts are in {format_examples(names)}. "
            "Export it as a single STEP file with its parts included, or move it out of the directory."
        )
    _validate_entities(syntax)
    glb = _convert_to_glb(text.encode(errors="replace"))
    model = read_gltf(glb, resources) if glb else Model([])
    if not model.bodies:
        if has_faces:
            raise MeshError("has faces that Open CASCADE cannot tessellate. Export it again, or as STL or GLB.")
        raise MeshError("has no solid or surface, only curves, points or product data. Export it as a solid.")
    if "OPEN_SHELL" not in syntax and "CLOSED_SHELL" in syntax and _has_open_boundary(model.bodies):
        resources.add_warning(
            "is drawn with holes: it is damaged, or has faces that Open CASCADE cannot tessellate. "
            "Export it again, or as STL or GLB."
        )
    return model


def _convert_to_glb(content: bytes) -> bytes:
    """Tessellate the STEP file `content` in a child process, because invalid geometry can crash Open CASCADE."""
    with tempfile.TemporaryDirectory() as directory:
        command = [sys.executable, "-P", "-c", CONVERSION_SCRIPT, str(glb_file := Path(directory, "part.glb"))]
        try:
            process = subprocess.run(command, input=content, capture_output=True, timeout=TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            raise MeshError(f"was not tessellated within {TIMEOUT_SECONDS} s. Export it as STL or GLB.") from None
        if process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise MeshError(
                f"stopped Open CASCADE ({last_line or f'exit code {process.returncode}'}), which invalid geometry "
                "can cause. Export it again, or as STL or GLB."
            )
        return glb_file.read_bytes()


def _validate_entities(syntax: str) -> None:
    """Raise for a malformed entity, or for geometry that refers to an undefined one. `syntax` has no strings."""
    entities, is_data = {}, False
    for record in syntax.split(";"):
        if record == "ENDSEC" or re.fullmatch(r"DATA(\(.*\))?", record):
            is_data = record != "ENDSEC"
        elif is_data and record:
            if (match := ENTITY.fullmatch(record)) and record.count("(") == record.count(")"):
                entities[int(match[1])] = match[2]
            else:
                raise MeshError(f"is damaged: the entity {record[:40]!r} is malformed. {EXPORT_HINT}")
    for entity_id, definition in entities.items():
        for reference in map(int, re.findall(r"#(\d+)", definition)):
            if reference and reference not in entities and GEOMETRY_TYPE.match(definition):
                raise MeshError(f"is damaged: #{entity_id} refers to #{reference}, which is missing. {EXPORT_HINT}")


def _has_open_boundary(bodies: list[Body]) -> bool:
    vertices = np.concatenate([body.vertices for body in bodies])
    vertices = (vertices - vertices.min(axis=0)) / np.linalg.norm(np.ptp(vertices, axis=0))
    mesh = trimesh.Trimesh(vertices, np.arange(len(vertices)).reshape(-1, 3), process=False)
    mesh.merge_vertices(digits_vertex=5)
    is_open = np.bincount(mesh.edges_unique_inverse) % 2 == 1
    return bool(mesh.edges_unique_length[is_open].sum() > MAX_OPEN_BOUNDARY_LENGTH)

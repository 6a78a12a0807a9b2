"""Summarise a mesh file. Summaries are cached, so a mesh whose views are cached is hashed but never parsed."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from dirl.rendering.readers.resources import Resources, resolve_reference
from dirl.storage.cache import pin_cache_entry
from dirl.storage.files import atomic_write

# Part of the cache key. Increment it whenever the same files would produce a different summary.
SUMMARY_VERSION = 1


class MeshSummary(NamedTuple):
    """The properties needed from every mesh before rendering starts, so that only one mesh is in memory at a time."""

    digest: str
    radius: float
    has_unit: bool
    shape_descriptor: list[float]
    colour: tuple[float, ...] | Literal["none", "many"]  # RGB if the mesh has a single colour
    warnings: list[str]
    references: list[tuple[str, str]]  # the arguments of `resolve_reference`, for each file that the mesh refers to
    reference_digests: list[str | None]


def pin_summary_directory() -> Path:
    """Return the one cache entry that holds all summaries."""
    return pin_cache_entry("renders", ("summaries", SUMMARY_VERSION))


def load_summary(file: Path, cache_directory: Path) -> MeshSummary:
    """Return the summary of `file`, from `cache_directory` unless it or a file that it refers to has changed."""
    key = ascii((str(file.absolute()), _hash_file(file)))
    cache_file = cache_directory / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
    with suppress(OSError, ValueError, TypeError):  # A missing or corrupt cache file is written again.
        summary = MeshSummary(**json.loads(cache_file.read_bytes()))
        if summary.reference_digests == _hash_references(summary.references):
            return summary._replace(colour=tuple(summary.colour)) if isinstance(summary.colour, list) else summary
    summary = _compute_summary(file)
    with atomic_write(cache_file) as temporary_path:
        temporary_path.write_text(json.dumps(summary._asdict()), "ascii")
    return summary


def _compute_summary(file: Path) -> MeshSummary:
    from dirl.rendering.mesh import read_mesh
    from dirl.rendering.shared_scale import compute_shape_descriptor

    resources, digest = Resources(file), hashlib.sha256()
    mesh = read_mesh(file, resources)
    # Hash the loaded arrays rather than `file`, so that a copy or a new export of the same mesh shares its renders.
    for *arrays, wrap_mode in mesh.surfaces:
        digest.update(wrap_mode.encode())
        for array in arrays:
            digest.update(b"-" if array is None else np.ascontiguousarray(array).data)
    vertex_colours = [surface.colours for surface in mesh.surfaces if surface.colours is not None]
    colour: tuple[float, ...] | Literal["none", "many"]
    if any(surface.texture is not None for surface in mesh.surfaces):
        colour = "many"
    elif not vertex_colours:
        colour = "none"
    else:
        first_colour = vertex_colours[0][0]
        is_uniform = all((colours == first_colour).all() for colours in vertex_colours)
        colour = tuple(first_colour.round(2).tolist()) if is_uniform else "many"
    references = list(dict.fromkeys(resources.references))
    return MeshSummary(
        digest=digest.hexdigest(),
        radius=mesh.radius,
        has_unit=mesh.has_unit,
        shape_descriptor=compute_shape_descriptor(mesh).tolist(),
        colour=colour,
        warnings=resources.warnings,
        references=references,
        reference_digests=_hash_references(references),
    )


def _hash_references(references: list[tuple[str, str]]) -> list[str | None]:
    files = (resolve_reference(reference, Path(directory)) for reference, directory in references)
    return [_hash_file(file) if file else None for file in files]


def _hash_file(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()

"""The result of a mesh reader, its error type and its size limits."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.floating[Any]]
IndexArray = NDArray[np.integer[Any]]

MAX_BYTES, MAX_FACES, MAX_INSTANCES = 250_000_000, 2_000_000, 100_000
SIMPLIFY_HINT = "Export it with a coarser tolerance, or decimate it."
EXPORT_HINT = "Copy or export it again."


class MeshError(Exception):
    """The reason that a file cannot be read. The message is a predicate, which follows the file's name."""


class Body(NamedTuple):
    """F triangles of one material, with three unshared vertices each. Colours are linear RGB."""

    vertices: FloatArray  # [3F, 3]
    colours: FloatArray | None = None  # [3F, 3], or [3] for a uniform colour
    texture: FloatArray | None = None  # [H, W, 3]
    uv: FloatArray | None = None  # [3F, 2], with the origin at the texture's top left corner
    wrap_mode: str = "repeat"  # or "clamp" or "mirror"

    def apply_transform(self, matrix: FloatArray) -> Body:
        """Return this body with its vertices transformed by `matrix` [4, 4]."""
        return self._replace(vertices=self.vertices @ matrix[:3, :3].T + matrix[:3, 3])


class Model(NamedTuple):
    bodies: list[Body]
    millimetres_per_unit: float | None = None  # None if the format has no unit


def collect_bodies(bodies: Iterable[Body]) -> list[Body]:
    """Return `bodies` as a list. Stop at MAX_FACES, because instancing lets a small file have any number."""
    collected, face_count = [], 0
    for body in bodies:
        collected.append(body)
        face_count += len(body.vertices) // 3
        check_face_count(face_count)
    return collected


def check_face_count(face_count: int) -> None:
    if face_count > MAX_FACES:
        raise MeshError(f"has at least {face_count:,} triangles, over the limit of {MAX_FACES:,}. {SIMPLIFY_HINT}")


def check_instance_count(instance_count: int) -> None:
    if instance_count > MAX_INSTANCES:
        raise MeshError(f"has a cyclic scene graph, or over {MAX_INSTANCES:,} instances. Export it as a single mesh.")


def check_byte_count(byte_count: int) -> None:
    if byte_count > MAX_BYTES:
        raise MeshError(f"has {byte_count / 1e6:,.0f} MB, over the limit of {MAX_BYTES / 1e6:.0f}. {SIMPLIFY_HINT}")


def gather_rows(rows: NDArray[Any], indices: NDArray[Any], name: str = "vertex") -> NDArray[Any]:
    """Return `rows[indices]`. Raise for an index that is negative, fractional or out of range."""
    if not ((indices >= 0) & (indices < len(rows)) & (indices % 1 == 0)).all():
        raise MeshError(f"is damaged: a face refers to a {name} that is not among its {len(rows):,}. {EXPORT_HINT}")
    return rows[indices.astype(np.int64)]


def flip_uv(uv: FloatArray) -> FloatArray:
    """Move the origin of `uv` [N, 2] from the texture's bottom left corner to its top left corner."""
    return uv * [1, -1] + [0, 1]


def srgb_to_linear(srgb: Any) -> FloatArray:
    """Convert `srgb` values in [0, 1] to linear RGB."""
    return np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)


def quantise_colours(colours: Any) -> FloatArray:
    """Round `colours` in [0, 1] to 8 bits, so that one colour compares equal across exporters and formats."""
    return np.round(np.clip(np.asarray(colours, float), 0, 1) * 255) / 255


def decode_colours(srgb: Any, max_value: float | None = None) -> FloatArray:
    """Convert `srgb` in [0, `max_value`] to linear RGB. By default, `max_value` is 1 or 255 according to the values."""
    srgb = np.asarray(srgb, float)
    return srgb_to_linear(quantise_colours(srgb / (max_value or (255 if srgb.max(initial=0) >= 2 else 1))))

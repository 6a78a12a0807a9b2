"""Triangulate polygons, which may be concave."""

import mapbox_earcut
import numpy as np

from dirl.rendering.readers.model import FloatArray, IndexArray, check_face_count


def triangulate_polygons(corners: FloatArray, corner_counts: IndexArray) -> tuple[IndexArray, IndexArray]:
    """Triangulate consecutive polygons of `corners` [C, 3]. One with fewer than three corners has no triangle.

    Return the index in `corners`, and the index of the polygon, of each of the triangles' vertices: [3F] each.
    """
    check_face_count(int(np.maximum(corner_counts - 2, 0).sum()))
    starts, triangles = corner_counts.cumsum() - corner_counts, [np.empty(0, np.int64)]
    for count in np.unique(corner_counts[corner_counts >= 3]):
        polygon_starts = starts[corner_counts == count]
        fan = np.stack([np.zeros(count - 2, int), np.arange(1, count - 1), np.arange(2, count)], axis=1)
        is_fan = np.ones(len(polygon_starts), bool)
        if count > 3:
            spokes = corners[polygon_starts[:, None] + np.arange(1, count)] - corners[polygon_starts, None]
            normals = np.cross(spokes[:, :-1], spokes[:, 1:])
            # A fan covers exactly its polygon if none of its triangles is inverted.
            is_fan = ~((normals * normals.sum(axis=1, keepdims=True)).sum(axis=2) < 0).any(axis=1)
        triangles.append((polygon_starts[is_fan, None] + fan.ravel()).ravel())
        triangles += [
            start + triangulate_rings(corners[start : start + count], [int(count)]) for start in polygon_starts[~is_fan]
        ]
    corner_indices = np.concatenate(triangles)
    return corner_indices, np.arange(len(corner_counts)).repeat(corner_counts)[corner_indices]


def triangulate_rings(corners: FloatArray, ring_sizes: list[int]) -> IndexArray:
    """Return the triangles [3F] of one polygon. `corners` [C, 3] holds its outline, and then each of its holes."""
    corners = corners - corners[0]
    outline = corners[: ring_sizes[0]]
    normal = np.cross(outline[:-1], outline[1:]).sum(axis=0)
    projected = np.ascontiguousarray(np.delete(corners, np.abs(normal).argmax(), axis=1), float)
    if not np.isfinite(projected).all():
        return np.arange(3)  # `read_mesh` reports the coordinates.
    ring_ends = np.cumsum(ring_sizes).astype(np.uint32)
    triangles = mapbox_earcut.triangulate_float64(projected, ring_ends).astype(np.int64).reshape(-1, 3)
    first, second, third = corners[triangles.T]
    is_inverted = np.cross(second - first, third - first).sum(axis=0) @ normal < 0
    return (triangles[:, ::-1] if is_inverted else triangles).ravel()

"""Choose the meshes that are rendered at a common scale, so that their size distinguishes their classes."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import trimesh
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from dirl.rendering.mesh import CREASE_ANGLE, FloatArray, Mesh

SURFACE_POINT_COUNT = 8192
RADIUS_QUANTILES = np.linspace(0.05, 0.95, 10)
# Descriptors closer than this are the same shape. It groups a series such as the M6, M8 and M10 washers.
SAME_SHAPE_THRESHOLD = 0.06
EDGE_WEIGHT = 0.6
# A smaller size ratio is not visible, and a larger one is assumed to be a difference of units.
SIZE_RATIO_RANGE = (1.03, 9)


def compute_shape_descriptor(mesh: Mesh) -> FloatArray:
    """Return a scale- and pose-invariant descriptor of `mesh`: principal spreads, crease length, radius quantiles."""
    merged = mesh.merged_mesh
    points = trimesh.sample.sample_surface(merged, SURFACE_POINT_COUNT, seed=0)[0]
    points = points - points.mean(axis=0)
    rms_radius = np.sqrt((points**2).sum(axis=1).mean())
    points /= rms_radius
    principal_stds = np.linalg.svd(points, compute_uv=False) / np.sqrt(SURFACE_POINT_COUNT)
    # Holes and studs barely change the distribution of surface points, but add much crease length.
    endpoints = merged.vertices[merged.face_adjacency_edges[merged.face_adjacency_angles > CREASE_ANGLE]]
    crease_length = np.linalg.norm(endpoints[:, 0] - endpoints[:, 1], axis=1).sum() / rms_radius
    radius_quantiles = np.quantile(np.linalg.norm(points, axis=1), RADIUS_QUANTILES)
    return np.concatenate([principal_stds, [EDGE_WEIGHT * np.log(10 + crease_length)], radius_quantiles])


def compute_frame_radii(
    labels: Sequence[str], radii: FloatArray, descriptors: FloatArray, scale: Literal["auto", "shared", "each"]
) -> list[float | None]:
    """Return the radius that each mesh's views cover, in its file's units, or None if the mesh fills the frame."""
    if scale != "auto":
        return [float(radii.max()) if scale == "shared" else None] * len(radii)
    min_ratio, max_ratio = SIZE_RATIO_RANGE
    ratios = np.maximum(radii[:, None] / radii, radii / radii[:, None])
    is_same_shape = (cdist(descriptors, descriptors, "chebyshev") < SAME_SHAPE_THRESHOLD) & (ratios < max_ratio)
    differs_by_size = is_same_shape & (ratios > min_ratio) & np.not_equal.outer(labels, labels)
    groups = connected_components(is_same_shape)[1]
    return [float(radii[groups == group].max()) if differs_by_size[groups == group].any() else None for group in groups]

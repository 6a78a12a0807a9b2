"""Sample the camera pose for each view of a mesh."""

from typing import NamedTuple

import numpy as np
import trimesh
from scipy.spatial.transform import Rotation
from scipy.stats import qmc

from dirl.recipe.render import RenderConfig
from dirl.rendering.mesh import FloatArray, Mesh

UPRIGHT_ELEVATION_RANGE, RESTING_ELEVATION_RANGE = (0.0, 90.0), (25.0, 90.0)
# trimesh computes stable poses in a Python loop over faces, so the convex hull is simplified to this many vertices.
MAX_HULL_VERTICES = 300
MAX_DROPPED_PROBABILITY = 0.02


class Pose(NamedTuple):
    """Unit vectors in the mesh's coordinate system."""

    towards_camera: FloatArray
    image_up: FloatArray
    zenith: FloatArray


def sample_poses(mesh: Mesh, config: RenderConfig, count: int, seed: int) -> list[Pose]:
    """Return `count` poses from a Halton sequence. For one `seed`, a smaller `count` returns a prefix of a larger."""
    azimuth_samples, elevation_samples, roll_samples, resting_samples = qmc.Halton(4, seed=seed).random(count).T
    has_up_axis = bool(config.up or config.resting)
    elevation_range = config.elevation or (
        RESTING_ELEVATION_RANGE if config.resting else UPRIGHT_ELEVATION_RANGE if has_up_axis else (-90, 90)
    )
    # Uniform in the sine of the elevation is uniform in area on the sphere.
    elevations = np.arcsin(np.interp(elevation_samples, (0, 1), np.sin(np.radians(elevation_range))))
    rolls = (2 * roll_samples - 1) * np.radians(config.roll if has_up_axis else 180)
    rotations = Rotation.from_euler("ZYX", np.stack([2 * np.pi * azimuth_samples, -elevations, rolls], axis=1))
    if config.resting:
        up_vectors, probabilities = compute_stable_up_vectors(mesh)
        up_vectors = up_vectors[np.searchsorted(probabilities.cumsum()[:-1], resting_samples)]
    else:
        axis = config.up or "z"
        up_vectors = np.tile(np.eye(3)["xyz".index(axis[-1])] * (-1 if "-" in axis else 1), (count, 1))
    poses = []
    for rotation, up in zip(rotations.as_matrix(), up_vectors, strict=True):
        towards_camera, _, image_up = (trimesh.geometry.align_vectors([0, 0, 1], up)[:3, :3] @ rotation).T
        # Without an up axis, the light is above and behind the camera, as in most photos.
        poses.append(Pose(towards_camera, image_up, up if has_up_axis else (towards_camera + image_up) / 2**0.5))
    return poses


def compute_stable_up_vectors(mesh: Mesh) -> tuple[FloatArray, FloatArray]:
    """Return the up vectors [R, 3] of the stable poses of `mesh` on a plane, and their probabilities [R]."""
    directions = Rotation.random(MAX_HULL_VERTICES, 0).apply([0, 0, 1])
    vertices = mesh.hull_vertices[np.unique((mesh.hull_vertices @ directions.T).argmax(axis=0))]
    # Thicken the hull along its thinnest axis, so that a planar mesh has two faces to rest on.
    offset = np.linalg.svd(vertices - vertices.mean(axis=0))[2][-1] * 1e-3
    hull = trimesh.convex.convex_hull(np.concatenate([vertices + offset, vertices - offset]))
    centre_of_mass = mesh.merged_mesh.center_mass if mesh.merged_mesh.is_volume else hull.center_mass
    transforms, probabilities = trimesh.poses.compute_stable_poses(hull, centre_of_mass)
    # Truncate by cumulative probability, because each of a rod's many facets has a low probability of its own.
    is_retained = probabilities.cumsum() - probabilities < 1 - MAX_DROPPED_PROBABILITY
    return transforms[is_retained, 2, :3], probabilities[is_retained] / probabilities[is_retained].sum()

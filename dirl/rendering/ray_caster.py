"""Intersection of rays with triangles. Origins and directions are float32 [3, N]."""

from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.rendering.shading import Float32Array


class Hits(NamedTuple):
    faces: NDArray[np.integer]  # [N]: the index of the nearest triangle, or -1
    distances: Float32Array  # [N]
    barycentrics: Float32Array  # [2, N]: the weights of its second and third corners


class EmbreeRayCaster:
    def __init__(self, triangles: NDArray[np.floating]) -> None:
        from embreex.mesh_construction import TriangleMesh
        from embreex.rtcore_scene import EmbreeScene

        self.scene = EmbreeScene()
        TriangleMesh(self.scene, triangles.astype(np.float32))

    def find_hits(self, origins: Float32Array, directions: Float32Array) -> Hits:
        hits = self.scene.run(origins.T, directions.T, output=1)
        return Hits(hits["primID"], hits["tfar"], np.stack([hits["u"], hits["v"]]))

    def find_occluded(self, origins: Float32Array, directions: Float32Array) -> NDArray[np.bool_]:
        return self.scene.run(origins.T, directions.T, query="OCCLUDED") != -1


class IglRayCaster:
    """A slower equivalent for Linux on ARM, for which embreex has no wheel."""

    def __init__(self, triangles: NDArray[np.floating]) -> None:
        import igl

        self.mesh = triangles.reshape(-1, 3).astype(float), np.arange(3 * len(triangles)).reshape(-1, 3)
        self.tree = igl.AABB()
        self.tree.init(*self.mesh)

    def find_hits(self, origins: Float32Array, directions: Float32Array) -> Hits:
        rays = (np.ascontiguousarray(array.T, float) for array in (origins, directions))
        faces, distances, barycentrics = self.tree.intersect_ray_first(*self.mesh, *rays)
        return Hits(faces, distances.astype(np.float32), barycentrics.T.astype(np.float32))

    def find_occluded(self, origins: Float32Array, directions: Float32Array) -> NDArray[np.bool_]:
        return self.find_hits(origins, directions).faces >= 0


def build_ray_caster(triangles: NDArray[np.floating]) -> EmbreeRayCaster | IglRayCaster:
    """Return the acceleration structure of `triangles` [F, 3, 3]."""
    return EmbreeRayCaster(triangles) if find_spec("embreex") else IglRayCaster(triangles)

"""A path tracer for one mesh, over arrays of rays. Points and directions are float32 [3, N]."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from dirl.rendering.denoising import Buffers
from dirl.rendering.mesh import Surface
from dirl.rendering.ray_caster import build_ray_caster
from dirl.rendering.shading import (
    Float32Array,
    Lighting,
    Material,
    compute_cosines,
    dot,
    make_directions,
    normalise_vectors,
    reflect_vectors,
)

# Secondary rays start this far above the surface, in units of the mesh's radius.
RAY_OFFSET = 2e-4
BORDER_MODES = {"repeat": cv2.BORDER_WRAP, "clamp": cv2.BORDER_REPLICATE, "mirror": cv2.BORDER_REFLECT}
# OpenCV's `remap` takes fewer than 2¹⁵ points in a row.
MAX_RAY_COUNT = 32_000


class Appearance(NamedTuple):
    """What varies between views. `material` is that of the uncoloured surfaces; the others take its roughness."""

    lighting: Lighting
    material: Material


class PathTracer:
    def __init__(self, surfaces: Sequence[Surface]) -> None:
        def join_corners(arrays: list[NDArray[np.floating]]) -> Float32Array:
            """Return per-vertex `arrays` [3F, C] as [3, C, F]."""
            corners = np.concatenate(arrays, dtype=np.float32)
            return np.ascontiguousarray(corners.reshape(-1, 3, corners.shape[1]).transpose(1, 2, 0))

        triangles = np.concatenate([surface.vertices for surface in surfaces]).reshape(-1, 3, 3)
        self.ray_caster = build_ray_caster(triangles)
        face_normals = np.cross(triangles[:, 1] - triangles[:, 0], triangles[:, 2] - triangles[:, 0])
        self.face_normals = np.ascontiguousarray(normalise_vectors(face_normals.T), np.float32)
        self.normals = join_corners([surface.normals for surface in surfaces])
        self.attributes = join_corners([_get_vertex_attributes(surface) for surface in surfaces])
        face_counts = [len(surface.vertices) // 3 for surface in surfaces]
        self.surface_indices = np.arange(len(surfaces)).repeat(face_counts)
        is_coloured = [surface.colours is not None or surface.texture is not None for surface in surfaces]
        self.is_coloured = np.repeat(is_coloured, face_counts)
        self.textures = {
            index: (np.ascontiguousarray(surface.texture, np.float32), BORDER_MODES[surface.wrap_mode])
            for index, surface in enumerate(surfaces)
            if surface.texture is not None
        }

    def trace_rays(
        self, origins: Float32Array, directions: Float32Array, appearance: Appearance, uniforms: Float32Array
    ) -> Iterator[tuple[NDArray[np.intp], Buffers]]:
        """For each kind of material, yield the indices of the rays that hit it, and their buffers.

        There are at most `MAX_RAY_COUNT` rays. `uniforms` [B, 2, N], between 0 and 1, choose the directions of B
        bounces. Only the sky lights the last.
        """
        hits = self.ray_caster.find_hits(origins, directions)
        hit_rows = np.flatnonzero(hits.faces >= 0)
        for is_coloured in (False, True):
            if not len(rows := hit_rows[self.is_coloured[hits.faces[hit_rows]] == is_coloured]):
                continue
            faces, weights, views = hits.faces[rows], hits.barycentrics.take(rows, 1), -directions.take(rows, 1)
            # Both sides reflect, because exported triangles often face inwards.
            face_normals = self.face_normals.take(faces, 1)
            sides = np.copysign(np.float32(1), dot(face_normals, views))
            points = origins.take(rows, 1) - hits.distances[rows] * views + RAY_OFFSET * sides * face_normals
            normals = sides * normalise_vectors(_interpolate_corners(self.normals, faces, weights))
            material = appearance.material
            if is_coloured:
                material = Material(self._look_up_colours(faces, weights), material.roughness, is_metal=False)
            direct = self._compute_direct_radiance(points, normals, views, material, appearance.lighting)
            ambient = self._sample_ambient_radiance(
                points, normals, views, material, appearance, uniforms.take(rows, 2)
            )
            planes = np.vstack([normals, dot(normals, points)])
            yield rows, Buffers(direct, ambient, np.broadcast_to(material.colours, direct.shape), planes)

    def _compute_direct_radiance(
        self, points: Float32Array, normals: Float32Array, views: Float32Array, material: Material, lighting: Lighting
    ) -> Float32Array:
        is_lit = dot(normals, lighting.towards_sun) > 0
        rows = np.flatnonzero(is_lit)
        is_lit[rows] = ~self.ray_caster.find_occluded(points.take(rows, 1), lighting.towards_sun.repeat(len(rows), 1))
        return material.compute_reflectance(normals, views, lighting.towards_sun) * is_lit * lighting.sun_irradiance

    def _sample_ambient_radiance(
        self,
        points: Float32Array,
        normals: Float32Array,
        views: Float32Array,
        material: Material,
        appearance: Appearance,
        uniforms: Float32Array,
    ) -> Float32Array:
        """Estimate the radiance [3, N] from the sky and the mesh, with one sample of the material's dominant lobe."""
        lighting = appearance.lighting
        if material.is_metal:
            microfacets = material.sample_microfacets(normals, views, uniforms[0])
            directions = reflect_vectors(views, microfacets)
            masking = material.compute_masking(compute_cosines(normals, directions))
            weights = material.compute_fresnel(dot(views, microfacets)) * masking
            radiance = weights * lighting.compute_sky_radiance(directions)
        else:
            # The sky is integrated in closed form and the ray only tests its visibility, so convex parts have no noise.
            directions, weights = (
                make_directions(normals, np.sqrt(1 - uniforms[0, 0]), uniforms[0, 1]),
                material.colours,
            )
            gloss = material.compute_specular_albedo(compute_cosines(normals, views))
            radiance = weights * lighting.compute_diffuse_sky_radiance(normals)
            radiance += gloss * lighting.compute_sky_radiance(reflect_vectors(views, normals))
        if len(uniforms) == 1:
            return radiance * ~self.ray_caster.find_occluded(points, directions)
        weights = np.broadcast_to(weights, radiance.shape)
        for rows, buffers in self.trace_rays(points, directions, appearance, uniforms[1:]):
            radiance[:, rows] = weights[:, rows] * (buffers.direct + buffers.ambient)
        return radiance

    def _look_up_colours(self, faces: NDArray[np.integer], barycentrics: Float32Array) -> Float32Array:
        values, surface_indices = (
            _interpolate_corners(self.attributes, faces, barycentrics),
            self.surface_indices[faces],
        )
        for index, (texture, border_mode) in self.textures.items():
            if len(rows := np.flatnonzero(surface_indices == index)):
                uv = values[:2, rows].clip(0, 1) if border_mode == cv2.BORDER_REPLICATE else values[:2, rows] % 2
                x, y = uv[:1] * texture.shape[1] - 0.5, uv[1:] * texture.shape[0] - 0.5
                values[:, rows] = cv2.remap(texture, x, y, cv2.INTER_LINEAR, borderMode=border_mode)[0].T
        return values


def _get_vertex_attributes(surface: Surface) -> NDArray[np.floating]:
    """Return (u, v, 0) [3F, 3] if `surface` has a texture, and otherwise its colours, or zeros."""
    if surface.texture is not None and surface.uv is not None:
        return np.pad(surface.uv, ((0, 0), (0, 1)))
    return np.zeros_like(surface.vertices) if surface.colours is None else surface.colours


def _interpolate_corners(corners: Float32Array, faces: NDArray[np.integer], barycentrics: Float32Array) -> Float32Array:
    """Return `corners` [3, C, F] as [C, N], at the weights `barycentrics` [2, N] of the second and third corners."""
    first, second, third = corners.take(faces, 2)
    return first + barycentrics[0] * (second - first) + barycentrics[1] * (third - first)

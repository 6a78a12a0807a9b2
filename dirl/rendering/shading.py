"""The lights and the reflectance model of the path tracer. Directions are unit float32 vectors [3, N]."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Float32Array = NDArray[np.float32]

# The sky's radiance is proportional to 1 + SKY_GRADIENT · cos(angle to the zenith), plus its waves.
SKY_GRADIENT = 0.375
DIELECTRIC_REFLECTANCE = 0.04  # at normal incidence, for a refractive index of 1.5
MIN_COSINE = 1e-3


class Lighting(NamedTuple):
    """A directional light, and a sky with W plane waves that show as reflections in metal."""

    towards_sun: Float32Array  # [3, 1]
    sun_irradiance: Float32Array  # RGB [3, 1]
    zenith: Float32Array  # [3, 1]
    mean_sky_radiance: Float32Array  # RGB [3, 1]
    wave_vectors: Float32Array  # [W, 3]
    wave_phases: Float32Array  # [W, 1]
    wave_amplitude: float

    def compute_sky_radiance(self, directions: Float32Array) -> Float32Array:
        """Return the RGB radiance [3, N] that arrives from `directions`."""
        waves = np.cos(np.einsum("wi,in->wn", self.wave_vectors, directions) + self.wave_phases).sum(axis=0)
        return self.mean_sky_radiance * (1 + SKY_GRADIENT * dot(directions, self.zenith) + self.wave_amplitude * waves)

    def compute_diffuse_sky_radiance(self, normals: Float32Array) -> Float32Array:
        """Return the cosine-weighted mean radiance [3, N] around `normals`, in which the waves cancel out."""
        return self.mean_sky_radiance * (1 + 2 / 3 * SKY_GRADIENT * dot(normals, self.zenith))


class Material(NamedTuple):
    """Disney's BRDF (Burley, 2012) at N points that are all metal or all dielectric: a diffuse and a GGX lobe."""

    colours: Float32Array  # linear RGB [3, N] or [3, 1]
    roughness: float
    is_metal: bool

    def compute_reflectance(self, normals: Float32Array, views: Float32Array, lights: Float32Array) -> Float32Array:
        """Return the BRDF times the cosine [3, N], for light that arrives from `lights` and leaves towards `views`."""
        cos_view, cos_light = compute_cosines(normals, views), compute_cosines(normals, lights)
        halfway = normalise_vectors(views + lights)
        cos_halfway, cos_difference, alpha = dot(normals, halfway), dot(views, halfway), self.roughness**2
        distribution = alpha**2 / (np.pi * (cos_halfway**2 * (alpha**2 - 1) + 1) ** 2)
        masking = self.compute_masking(cos_view) * self.compute_masking(cos_light)
        specular = self.compute_fresnel(cos_difference) * (distribution * masking / (4 * cos_view))
        if self.is_metal:
            return specular
        grazing_gain = 2 * self.roughness * cos_difference**2 - 0.5
        gain = (1 + grazing_gain * _schlick_weight(cos_view)) * (1 + grazing_gain * _schlick_weight(cos_light))
        return specular + self.colours * (gain * cos_light / np.pi)

    def compute_fresnel(self, cosines: Float32Array) -> Float32Array:
        reflectance = self.colours if self.is_metal else DIELECTRIC_REFLECTANCE
        return reflectance + (1 - reflectance) * _schlick_weight(cosines)

    def compute_specular_albedo(self, cosines: Float32Array) -> Float32Array:
        """Approximate the integral of the GGX lobe. Roughness lowers it, most of all at grazing angles."""
        return self.compute_fresnel(1 - (1 - cosines) * (1 - self.roughness / 2)) * (1 - 0.4 * self.roughness**2)

    def compute_masking(self, cosines: Float32Array) -> Float32Array:
        """Return Smith's G1 for GGX: the fraction of the microfacets that is visible at `cosines` to the normal."""
        alpha = self.roughness**2
        return 2 * cosines / (cosines + np.sqrt(alpha**2 + (1 - alpha**2) * cosines**2))

    def sample_microfacets(self, normals: Float32Array, views: Float32Array, uniforms: Float32Array) -> Float32Array:
        """Sample GGX normals that are visible from `views`, given `uniforms` [2, N] (Dupuy and Benyoub, 2023)."""

        def scale_tangents(vectors: Float32Array) -> Float32Array:
            alpha = self.roughness**2
            return normalise_vectors(alpha * vectors + (1 - alpha) * dot(vectors, normals) * normals)

        stretched_views = scale_tangents(views)
        heights = 1 - uniforms[0] * (1 + dot(stretched_views, normals))
        return scale_tangents(stretched_views + make_directions(normals, heights, uniforms[1]))


def dot(first: Float32Array, second: Float32Array) -> Float32Array:
    return first[0] * second[0] + first[1] * second[1] + first[2] * second[2]


def compute_cosines(normals: Float32Array, directions: Float32Array) -> Float32Array:
    return np.maximum(dot(normals, directions), MIN_COSINE)


def normalise_vectors(vectors: Float32Array) -> Float32Array:
    return vectors / np.sqrt(dot(vectors, vectors) + 1e-30)


def reflect_vectors(vectors: Float32Array, normals: Float32Array) -> Float32Array:
    return 2 * dot(vectors, normals) * normals - vectors


def make_directions(normals: Float32Array, heights: Float32Array, turns: Float32Array) -> Float32Array:
    """Return the unit vectors with the components `heights` along `normals`, at azimuths of 2π · `turns`."""
    radii = np.sqrt(np.maximum(1 - heights**2, 0))
    local = np.stack([radii * np.cos(2 * np.pi * turns), radii * np.sin(2 * np.pi * turns), heights])
    # A Householder reflection maps the z axis, with the sign that keeps it well conditioned, to each normal.
    signs, axes = np.copysign(np.float32(1), normals[2]), normals.copy()
    local[2] *= signs
    axes[2] += signs
    return reflect_vectors(local, normalise_vectors(axes))


def _schlick_weight(cosines: Float32Array) -> Float32Array:
    complement = 1 - cosines
    return np.square(np.square(complement)) * complement

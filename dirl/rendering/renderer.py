"""Render views of a mesh, with random lighting and materials for each view."""

import colorsys
from itertools import chain

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dirl.rendering.denoising import CHANNEL_COUNTS, Buffers, denoise_buffers
from dirl.rendering.mesh import FloatArray, Mesh, Surface
from dirl.rendering.path_tracer import MAX_RAY_COUNT, Appearance, PathTracer
from dirl.rendering.poses import Pose
from dirl.rendering.readers.model import srgb_to_linear
from dirl.rendering.shading import Float32Array, Lighting, Material, normalise_vectors

# The positions (x, y) of a pixel's samples: a rotated grid, which gives five levels to near-axial edges too.
SAMPLE_OFFSETS = np.array([[3, 1], [7, 3], [5, 7], [1, 5]], np.float32) / 8
BOUNCE_COUNT = 2
GOLDEN_RATIO = (1 + 5**0.5) / 2
# The sky's waves: their number, their amplitude, and the standard deviation of their wave vectors' components.
WAVE_COUNT, WAVE_AMPLITUDE, WAVE_NUMBER = 4, 0.12, 3.0
# In units of the mesh's radius.
CAMERA_DISTANCE_RANGE, FIXED_CAMERA_DISTANCE = (4, 10), 8
FRAME_FILL_FRACTION = 0.97
METAL_PROBABILITY, GREY_PROBABILITY = 0.25, 0.3


class MeshRenderer:
    """Renders views of `mesh` at `size` × `size` pixels.

    `frame_radius` is the radius that every view covers, in units of the mesh's radius. If it is None, the mesh fills
    each view.
    """

    def __init__(self, mesh: Mesh, size: int, use_mesh_colours: bool, frame_radius: float | None) -> None:
        self.mesh, self.size, self.frame_radius = mesh, size, frame_radius
        surfaces = mesh.surfaces
        if not use_mesh_colours:
            surfaces = [Surface(surface.vertices, surface.normals) for surface in surfaces]
        self.path_tracer = PathTracer(surfaces)

    def render_view(self, pose: Pose, rng: np.random.Generator) -> Image.Image:
        """Return an RGBA image of the mesh from `pose`, with lighting and materials sampled from `rng`."""
        appearance = Appearance(sample_lighting(pose, rng), sample_material(rng))
        origin, axes, half_extent = self._sample_camera(pose, rng)
        rows, columns = self._find_hull_pixels(self._project_hull(origin, axes) / half_extent)
        (x_axis, y_axis, forward), position = axes[..., None].astype(np.float32), _to_column(origin)

        top, left, chunk_size = rows.min(), columns.min(), MAX_RAY_COUNT // len(SAMPLE_OFFSETS)
        pixels = np.zeros((1 + sum(CHANNEL_COUNTS), np.ptp(rows) + 1, np.ptp(columns) + 1), np.float32)
        for start in range(0, len(rows), chunk_size):
            y, x = rows[start : start + chunk_size], columns[start : start + chunk_size]
            samples = (np.stack([x, y], dtype=np.float32)[:, None] + SAMPLE_OFFSETS.T[..., None]).reshape(2, -1)
            samples = (samples * (2 / self.size) - 1) * half_extent
            directions = normalise_vectors(forward + samples[0] * x_axis + samples[1] * y_axis)
            origins, uniforms = position.repeat(directions.shape[1], 1), _stratify_uniforms(x, y, rng)
            channels = np.zeros((len(pixels), directions.shape[1]), np.float32)
            for hit_rows, buffers in self.path_tracer.trace_rays(origins, directions, appearance, uniforms):
                for channel, values in zip(channels, chain([1], *buffers), strict=True):
                    channel[hit_rows] = values
            pixels[:, y - top, x - left] = channels.reshape(len(pixels), len(SAMPLE_OFFSETS), -1).mean(axis=1)
        image = Image.new("RGBA", (self.size, self.size))
        image.paste(_develop_image(pixels), (int(left), int(top)))
        return image

    def _sample_camera(self, pose: Pose, rng: np.random.Generator) -> tuple[FloatArray, FloatArray, float]:
        """Return the camera's origin, its axes, and half the side of the visible region at distance 1."""
        axes = _build_camera_axes(-pose.towards_camera, pose.image_up)
        if self.frame_radius:
            origin = pose.towards_camera * (FIXED_CAMERA_DISTANCE * self.frame_radius)
            return origin, axes, (FIXED_CAMERA_DISTANCE**2 - 1) ** -0.5 / FRAME_FILL_FRACTION
        origin = pose.towards_camera * rng.uniform(*CAMERA_DISTANCE_RANGE)
        projected = self._project_hull(origin, axes)
        centre = (projected.min(axis=0) + projected.max(axis=0)) / 2
        axes = _build_camera_axes(axes[2] + centre @ axes[:2], pose.image_up)
        return origin, axes, float(np.abs(self._project_hull(origin, axes)).max()) / FRAME_FILL_FRACTION

    def _find_hull_pixels(self, projected: FloatArray) -> tuple[NDArray[np.intp], ...]:
        """Return the rows and columns of the pixels near the hull of `projected` [P, 2], which spans from -1 to 1."""
        mask, points = np.zeros((self.size, self.size), np.uint8), ((projected + 1) * self.size / 2).astype(np.int32)
        cv2.fillConvexPoly(mask, cv2.convexHull(points), 1)
        return cv2.dilate(mask, np.ones((3, 3), np.uint8)).nonzero()

    def _project_hull(self, origin: FloatArray, axes: FloatArray) -> FloatArray:
        """Return the hull's vertices [P, 2] projected onto an image plane at distance 1."""
        camera_points = (self.mesh.hull_vertices - origin) @ axes.T
        return camera_points[:, :2] / camera_points[:, 2:]


def sample_lighting(pose: Pose, rng: np.random.Generator) -> Lighting:
    """Sample a sky and a directional light, from mostly diffuse to mostly direct lighting."""
    exposure, direct_fraction = rng.uniform(0.65, 1.2), rng.uniform(0.2, 0.75)
    colour = exposure * np.exp(rng.normal(0, 0.06) * np.array([1, 0, -1]))
    towards_sun = 0.7 * (pose.zenith + pose.towards_camera) + rng.normal(0, 0.5, 3)
    return Lighting(
        towards_sun=normalise_vectors(_to_column(towards_sun)),
        sun_irradiance=_to_column(np.pi * direct_fraction * colour),
        zenith=_to_column(pose.zenith),
        mean_sky_radiance=_to_column((1 - direct_fraction) * colour),
        wave_vectors=rng.normal(0, WAVE_NUMBER, (WAVE_COUNT, 3)).astype(np.float32),
        wave_phases=_to_column(rng.uniform(0, 2 * np.pi, WAVE_COUNT)),
        wave_amplitude=WAVE_AMPLITUDE,
    )


def sample_material(rng: np.random.Generator) -> Material:
    """Sample a plastic or a metal of one colour."""
    is_metal, is_grey = rng.random(2) < (METAL_PROBABILITY, GREY_PROBABILITY)
    saturation = rng.uniform(0, 0.1 if is_grey else 0.4 if is_metal else 1)
    colour = colorsys.hsv_to_rgb(rng.random(), saturation, rng.uniform(0.55 if is_metal else 0.15, 0.95))
    roughness = rng.uniform(0.25, 0.55 if is_metal else 0.9)
    return Material(_to_column(srgb_to_linear(np.array(colour))), roughness, bool(is_metal))


def _to_column(values: FloatArray) -> Float32Array:
    return values[:, None].astype(np.float32)


def _build_camera_axes(forward: FloatArray, up: FloatArray) -> FloatArray:
    """Return the unit vectors [3, 3] to the image's right, to its bottom, and along `forward`."""
    right = np.cross(forward, up)
    axes = np.stack([right, np.cross(forward, right), forward])
    return axes / np.linalg.norm(axes, axis=1, keepdims=True)


def _stratify_uniforms(x: NDArray[np.intp], y: NDArray[np.intp], rng: np.random.Generator) -> Float32Array:
    """Return the uniform variates [BOUNCE_COUNT, 2, S · P] for the S samples of the pixels at `x` and `y` [P].

    The samples of each 2 × 2 block of pixels form a Fibonacci lattice, so their errors cancel in the denoising filter.
    """
    stratum_count = 4 * len(SAMPLE_OFFSETS)
    strata = (4 * np.arange(len(SAMPLE_OFFSETS))[:, None] + 2 * ((x ^ y) & 1) + (y & 1)).ravel()
    lattice = np.arange(stratum_count) * np.array([[1 / stratum_count], [GOLDEN_RATIO]]) + rng.random((2, 1))
    uniforms = rng.random((BOUNCE_COUNT, 2, len(strata)), np.float32)
    first_bounce = (lattice % 1).astype(np.float32).take(strata, 1) + uniforms[0] / stratum_count
    uniforms[0] = first_bounce - np.floor(first_bounce)
    return uniforms


def _develop_image(channels: Float32Array) -> Image.Image:
    """Return the 8-bit sRGB image of `channels` [C, H, W]: alpha, and then the `Buffers`, premultiplied by it."""
    alpha = channels[0]
    buffers = Buffers(*np.split(channels[1:] / np.maximum(alpha, 1e-6), np.cumsum(CHANNEL_COUNTS)[:-1]))
    linear = denoise_buffers(buffers, alpha).clip(0, 1)
    srgb = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return Image.fromarray((np.dstack([*srgb, alpha]) * 255).round().astype(np.uint8))

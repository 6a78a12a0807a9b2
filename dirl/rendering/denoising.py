"""Removal of the sampling noise of ambient light, which leaves edges, textures and shadows sharp."""

from typing import NamedTuple

import numpy as np

from dirl.rendering.shading import Float32Array

CHANNEL_COUNTS = (3, 3, 3, 4)  # of the fields of `Buffers`
# The differences between two pixels' planes at which a neighbour's weight falls by a factor of e: in the normal, and
# in the offset, in units of the mesh's radius.
PLANE_SCALES = np.array([0.45, 0.45, 0.45, 0.15], np.float32)[:, None, None]
# Black surfaces reflect some light too.
MIN_ALBEDO = 0.02
PASS_COUNT = 2


class Buffers(NamedTuple):
    """The values [C, ...] of rays or pixels. Colours are linear RGB."""

    direct: Float32Array  # the radiance due to the sun, which has no noise
    ambient: Float32Array  # the radiance due to the sky and the mesh
    albedo: Float32Array
    planes: Float32Array  # the tangent plane: its normal and its offset from the origin


def denoise_buffers(buffers: Buffers, alpha: Float32Array) -> Float32Array:
    """Return the radiance [3, H, W]. The ambient irradiance is averaged over neighbours that lie in a similar plane."""
    albedo, planes = buffers.albedo + MIN_ALBEDO, buffers.planes / PLANE_SCALES
    # The ratio of the two filtered quantities is the irradiance, so the filter needs no normalisation.
    sums = np.concatenate([buffers.ambient, albedo]) * alpha
    for before, after in ((np.s_[..., :-1], np.s_[..., 1:]), (np.s_[..., :-1, :], np.s_[..., 1:, :])):
        weights = 0.5 * np.exp(-np.square(planes[before] - planes[after]).sum(axis=0))
        for _ in range(PASS_COUNT):
            from_after, from_before = weights * sums[after], weights * sums[before]
            sums[before] += from_after
            sums[after] += from_before
    return buffers.direct + albedo * sums[:3] / np.maximum(sums[3:], 1e-9)

from contextlib import ExitStack
from pathlib import Path

import joblib
import numpy as np
import pytest
import trimesh
from PIL import Image

import dirl
from dirl.rendering import path_tracer, render_jobs
from dirl.rendering.mesh import read_mesh
from dirl.rendering.poses import Pose
from dirl.rendering.ray_caster import IglRayCaster
from dirl.rendering.renderer import MeshRenderer, sample_lighting
from dirl.rendering.shading import Material, make_directions, normalise_vectors

POSE = Pose(*np.array([[0, -0.6, 0.8], [0, 0.8, 0.6], [0, 0, 1]]))
COLOUR = np.array([[0.8], [0.4], [0.2]], np.float32)


def load_mesh(*parts):
    trimesh.util.concatenate(parts).export("part.stl")
    return read_mesh(Path("part.stl"))


def make_table():
    """Return a floor with a plate above its centre."""
    return load_mesh(trimesh.creation.box([4, 4, 0.1]), trimesh.creation.box(bounds=[[-1, -1, 0.9], [1, 1, 1]]))


def trace_mean(mesh, origin, direction, appearance):
    """Return the mean direct and ambient radiance of one ray, over many random bounces."""
    rays = [np.array(vector, np.float32)[:, None].repeat(20_000, 1) for vector in (origin, direction)]
    uniforms = np.random.default_rng(0).random((2, 2, 20_000), np.float32)
    ((_, buffers),) = path_tracer.PathTracer(mesh.surfaces).trace_rays(*rays, appearance, uniforms)
    return buffers.direct.mean(axis=1), buffers.ambient.mean(axis=1)


@pytest.mark.parametrize(("is_metal", "tolerance"), [(True, 0.02), (False, 0.12)])
@pytest.mark.parametrize("roughness", [0.3, 0.6])
def test_ambient_light_on_a_plane_is_the_integral_of_the_brdf(is_metal, tolerance, roughness):
    lighting, material = sample_lighting(POSE, np.random.default_rng(1)), Material(COLOUR, roughness, is_metal)
    # The diffuse lobe ignores the waves.
    lighting = lighting._replace(wave_amplitude=lighting.wave_amplitude * is_metal)
    heights, turns = (np.mgrid[:400, :400].reshape(2, -1) + 0.5) / 400
    normals = np.broadcast_to(POSE.zenith[:, None], (3, len(heights)))
    lights = make_directions(normals, heights, turns)
    reflectance = material.compute_reflectance(normals, POSE.towards_camera[:, None], lights)
    expected = 2 * np.pi * (reflectance * lighting.compute_sky_radiance(lights)).mean(axis=1)
    plate, appearance = load_mesh(trimesh.creation.box([4, 4, 0.1])), path_tracer.Appearance(lighting, material)
    _, ambient = trace_mean(plate, 3 * POSE.towards_camera, -POSE.towards_camera, appearance)
    assert ambient == pytest.approx(expected, rel=tolerance)


def test_an_overhang_casts_a_shadow_and_hides_its_form_factor_of_the_sky():
    lighting = sample_lighting(POSE, np.random.default_rng(1))
    zenith, horizon = np.eye(3, dtype=np.float32)[[2, 0], :, None]
    # The sky is uniform on average about the vertical, and a black surface reflects next to nothing back.
    lighting = lighting._replace(towards_sun=zenith, zenith=horizon, wave_amplitude=0)
    appearance = path_tracer.Appearance(lighting, Material(0 * COLOUR, 0.9, is_metal=False))
    ray = (0, 0, 0.05), (0, 0, -1)
    direct, ambient = trace_mean(make_table(), *ray, appearance)
    open_direct, open_ambient = trace_mean(load_mesh(trimesh.creation.box([4, 4, 0.1])), *ray, appearance)
    side = 1 / np.hypot(1, 0.85)
    assert not direct.any()
    assert open_direct.all()
    assert ambient / open_ambient == pytest.approx([1 - 4 / np.pi * side * np.arctan(side)] * 3, abs=0.02)


def test_directions_have_the_given_height_above_any_normal():
    rng = np.random.default_rng(0)
    normals = normalise_vectors(np.hstack([rng.normal(size=(3, 50)), np.eye(3), -np.eye(3)]))
    heights, turns = rng.uniform(-1, 1, (2, 56))
    directions = make_directions(normals, heights, turns)
    assert (directions * normals).sum(axis=0) == pytest.approx(heights)
    assert np.linalg.norm(directions, axis=0) == pytest.approx(1)


def test_a_flat_face_has_no_grain():
    renderer = MeshRenderer(load_mesh(trimesh.creation.box([4, 4, 0.1])), 48, False, None)
    for seed in range(8):
        pixels = np.asarray(renderer.render_view(POSE, np.random.default_rng(seed)), float)[18:30, 18:30, :3]
        assert np.abs(np.diff(pixels, 2, axis=1)).mean() < 1.5


def test_chunks_and_the_hull_mask_lose_no_pixel(monkeypatch):
    renderer = MeshRenderer(make_table(), 40, False, None)
    expected = np.asarray(renderer.render_view(POSE, np.random.default_rng(0)))
    monkeypatch.setattr("dirl.rendering.renderer.MAX_RAY_COUNT", 1000)
    monkeypatch.setattr(renderer, "_find_hull_pixels", lambda _: np.ones((40, 40)).nonzero())
    np.testing.assert_equal(np.asarray(renderer.render_view(POSE, np.random.default_rng(0)))[..., 3], expected[..., 3])


def test_both_ray_casters_give_the_same_image(monkeypatch):
    def render_table():
        return np.asarray(MeshRenderer(make_table(), 32, False, None).render_view(POSE, np.random.default_rng(0)), int)

    expected = render_table()
    monkeypatch.setattr(path_tracer, "build_ray_caster", IglRayCaster)
    assert np.abs(render_table() - expected).mean() < 0.1


def test_workers_render_the_same_pixels_as_one_process(monkeypatch):
    make_table()
    dirl.render("part.stl", "serial", views=25, size=16)
    monkeypatch.setenv("DIRL_CACHE", "second_cache")
    monkeypatch.setattr(render_jobs, "reserve_cores", lambda *_: 2)
    monkeypatch.delattr(MeshRenderer, "render_view")
    dirl.render("part.stl", "parallel", views=25, size=16)
    serial, parallel = ([*map(Image.open, sorted(Path(name).rglob("*.png")))] for name in ("serial", "parallel"))
    np.testing.assert_equal(np.stack(parallel), np.stack(serial))


def test_concurrent_renders_share_the_cores(monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda: 4)
    with ExitStack() as locks:
        assert [render_jobs.reserve_cores(3, locks) for _ in range(3)] == [3, 1, 0]
    with ExitStack() as locks:
        assert render_jobs.reserve_cores(9, locks) == 4

import shutil
from pathlib import Path

import numpy as np
import pytest
import trimesh
from PIL import Image

import dirl
import toy
from dirl import DirlError
from dirl.recipe.render import RenderConfig
from dirl.rendering import mesh as mesh_module
from dirl.rendering import render_cache
from dirl.rendering.mesh import read_mesh
from dirl.rendering.mesh_files import is_mesh_source, list_meshes
from dirl.rendering.poses import Pose, sample_poses
from dirl.rendering.readers import model as model_module
from dirl.rendering.renderer import MeshRenderer
from dirl.rendering.source import list_mesh_entries, render_source_samples

RED = [200, 20, 20, 255]


def save_mesh(mesh, name):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    mesh.export(name)
    return Path(name)


def render_by_class(meshes, out="out", **settings):
    """Return the RGBA renders [N, H, W, 4] of each class."""
    result = dirl.render(meshes, out, **{"views": 6, "size": 24} | settings)
    return {name: np.stack([*map(Image.open, sorted((result.folder / name).iterdir()))]) for name in result.counts}


def compute_chromaticity(renders):
    """Return the fractions [N, 3] of red, green and blue in the opaque pixels of `renders`."""
    sums = (renders[..., :3] * (renders[..., 3:] == 255)).sum((1, 2))
    return sums / sums.sum(1, keepdims=True)


@pytest.fixture
def parts():
    """A directory with two uncoloured meshes."""
    save_mesh(trimesh.creation.box([3, 2, 1]), "parts/block.stl")
    save_mesh(trimesh.creation.annulus(0.6, 1, 0.3), "parts/ring.STL")
    return "parts"


@pytest.mark.parametrize("suffix", ["ply", "obj", "glb", "dae"])
def test_mesh_colour_is_rendered(suffix):
    ball = trimesh.creation.icosphere(1)
    ball.visual.vertex_colors = RED
    if suffix == "dae":
        ball.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial(baseColorFactor=RED))
    renders = render_by_class(save_mesh(ball, f"ball.{suffix}"))["ball"]
    assert compute_chromaticity(renders)[:, 0].min() > 0.5


@pytest.mark.parametrize("suffix", ["obj", "glb"])
def test_texture_is_rendered_upright_and_unmirrored(suffix):
    texture = np.zeros((16, 16, 3), np.uint8)
    texture[:8, :8, 0] = texture[:8, 8:, 1] = texture[8:, :, 2] = 255
    uv = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    quad = trimesh.Trimesh(np.insert(uv, 1, 0, axis=1), [[0, 1, 2], [0, 2, 3]])
    quad.visual = trimesh.visual.TextureVisuals(uv, image=Image.fromarray(texture))
    mesh = read_mesh(save_mesh(quad, f"quad.{suffix}"))
    front_pose = Pose(*np.array([[0, -1.0, 0], [0, 0, 1], [0, -0.6, 0.8]]))
    image = np.asarray(MeshRenderer(mesh, 24, True, None).render_view(front_pose, np.random.default_rng(0)))
    assert image[[6, 6, 18], [6, 18, 12], :3].argmax(1).tolist() == [0, 1, 2]


def test_uncoloured_meshes_get_the_same_random_colours_on_a_transparent_background(parts):
    block, ring = render_by_class(parts, views=16).values()
    assert compute_chromaticity(block).std(0).min() > 0.04
    assert np.abs(compute_chromaticity(block) - compute_chromaticity(ring)).mean() < 0.02
    assert not ring[:, 0, 0, 3].any()


def test_default_exporter_grey_is_replaced_with_random_colours(caplog):
    ball = trimesh.creation.icosphere(1)
    ball.visual.vertex_colors = [180, 180, 180, 255]
    save_mesh(ball, "ball.ply")
    assert compute_chromaticity(render_by_class("ball.ply", views=16)["ball"]).std(0).max() > 0.04
    assert "--colours own" in caplog.text
    assert compute_chromaticity(render_by_class("ball.ply", "own", views=16, colours="own")["ball"]).std(0).max() < 0.02


def test_only_meshes_of_the_same_shape_keep_their_relative_scale():
    save_mesh(trimesh.creation.icosphere(2, 1), "parts/small.stl")
    save_mesh(trimesh.creation.icosphere(2, 2), "parts/large.stl")
    save_mesh(trimesh.creation.box([0.3, 0.1, 0.1]), "parts/bar.stl")
    masks = {name: renders[..., 3] > 127 for name, renders in render_by_class("parts", size=48).items()}
    sizes = {name: np.maximum(mask.any(1).sum(1), mask.any(2).sum(1)).mean() for name, mask in masks.items()}
    assert sizes == pytest.approx({"small": 23, "large": 46.5, "bar": 46}, abs=2)


def test_similar_meshes_with_different_stud_counts_are_scaled_separately():
    for count in (1, 2):
        positions = [
            [x + 0.5 - count, y + 0.5 - count / 2, 0.25 * count + 0.1] for x, y in np.ndindex(2 * count, count)
        ]
        studs = [trimesh.creation.cylinder(0.3, 0.2).apply_translation(position) for position in positions]
        save_mesh(sum(studs, trimesh.creation.box([2 * count, count, 0.5 * count])), f"parts/{count}.stl")
    assert all((renders[..., 3] > 0).any(1).sum(1).max() > 21 for renders in render_by_class("parts").values())


def test_poses_cover_the_sphere_or_the_configured_range(parts):
    block = read_mesh(Path("parts/block.stl"))

    def sample_pose_array(**settings):
        return np.array(sample_poses(block, RenderConfig(**settings), 400, 0))

    assert np.cov(sample_pose_array()[:, 0].T) == pytest.approx(np.eye(3) / 3, abs=0.02)
    upright = sample_pose_array(up="-y", elevation=(30, 60), roll=0)
    assert np.quantile(np.degrees(np.arcsin(-upright[:, 0, 1])), [0, 1]) == pytest.approx([30, 60], abs=0.5)
    assert np.abs(np.cross(upright[:, 0], upright[:, 1])[:, 1]).max() < 1e-6
    # A block rests on a face, with a higher probability for a larger face.
    axis_fractions = (np.abs(sample_pose_array(resting=True)[:, 2]) > 0.99).mean(0)
    assert axis_fractions.sum() == pytest.approx(1)
    assert axis_fractions[0] < axis_fractions[1] < axis_fractions[2]


def test_renders_are_seeded_cached_and_resumed(parts, monkeypatch):
    expected, calls, render_view = render_by_class(parts), [], MeshRenderer.render_view
    assert not np.array_equal(expected["ring"], render_by_class(parts, "other", seed=1)["ring"])
    shutil.rmtree(".cache")
    render_by_class(parts, "partial", views=4)
    monkeypatch.setattr(MeshRenderer, "render_view", lambda *args: calls.append(1) or render_view(*args))
    Path("out/ring/00002.png").unlink()
    np.testing.assert_equal(render_by_class(parts), expected)
    assert len(calls) == 2 * (6 - 4)


def test_overwrite_replaces_renders_but_never_user_files(parts):
    render_by_class(parts)
    with pytest.raises(DirlError, match="--overwrite"):
        render_by_class(parts, seed=1)
    assert len(render_by_class(parts, overwrite=True, views=2)["ring"]) == 2
    Path("out/ring/mine.png").touch()
    with pytest.raises(DirlError, match=r"other files: ring/mine\.png"):
        render_by_class(parts, overwrite=True)


@pytest.mark.parametrize(
    ("files", "expected_labels"),
    [
        (["a.stl", "b/1.obj", "b/2.obj", "b/2.mtl", "a.sldprt"], ["a", "b", "b"]),
        (["zip/a.stl", "zip/b.stl", "__MACOSX/zip/._a.stl"], ["a", "b"]),
        (["obj_000005.ply", "M6.1 nut.stp"], ["M6.1 nut", "5"]),
    ],
)
def test_label_is_the_file_stem_or_the_subdirectory_name(files, expected_labels):
    for file in map(Path("parts").joinpath, files):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.touch()
    assert [mesh.label for mesh in list_meshes(Path("parts"), [])] == expected_labels


def test_referenced_textures_do_not_count_as_dataset_images(parts):
    for index in range(20):
        Path(f"parts/wood {index}.png").touch()
    assert not is_mesh_source(Path(parts))
    Path("parts/all.mtl").write_text("".join(f"map_Kd maps\\wood {index}.png\r\n" for index in range(20)))
    assert is_mesh_source(Path(parts))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("bad.stl", b"", "is empty"),
        ("bad.stl", trimesh.creation.box().export(file_type="stl")[:200], "truncated|damaged"),
        ("bad.glb", b"glTF and then nothing", "is damaged"),
        ("bad.step", b"ISO-10303-21;", "is truncated"),
        ("bad.obj", b"v 0 0 0\nv 1 0 0\nv 0 1 0\n", "no triangle"),
        ("bad.obj", b"v 0 0 0\nv nan 0 0\nv 0 1 0\nf 1 2 3\n", "NaN or infinite"),
        ("bad.fbx", b"", "Export each as STL"),
    ],
)
def test_invalid_mesh_is_reported_with_its_file_name(parts, name, content, message):
    Path(parts, name).write_bytes(content)
    with pytest.raises(DirlError, match=f"{name}.*({message})"):
        render_by_class(parts)
    assert name in dirl.check(toy.load_recipe("data.source=parts")).findings.problems[0]


@pytest.mark.parametrize(("limit", "message"), [("MAX_FACES", "256 triangles"), ("MAX_BYTES", "MB, over the limit")])
def test_mesh_over_a_size_limit_is_rejected(parts, monkeypatch, limit, message):
    monkeypatch.setattr(model_module, limit, 100)
    with pytest.raises(DirlError, match=message):
        render_by_class(parts)


def test_command_renders_and_its_errors_name_command_line_options(parts, cli):
    success = cli("render", parts, "--out", "out", "--views", 2, "--size", 16, "--up", "Z", "--elevation", 10, 50)
    assert "4 renders of block, ring are in out" in success.output
    failure = cli("render", parts, "--out", "out", "--elevation", 10, 50)
    assert failure.exit_code == 2
    assert "Also set --up or --resting" in failure.output
    save_mesh(trimesh.creation.box([0.003] * 3), "parts/metres.stl")
    assert "same units, or use --scale auto" in cli("render", parts, "--out", "out", "--scale", "shared").output


@pytest.mark.parametrize("image_entries", [[], ["images"]])
def test_mesh_entries_are_replaced_by_samples(parts, image_entries):
    toy.save_class_directories("images", *toy.make_shapes(3))
    recipe = toy.load_recipe(f"data.source={[parts, *image_entries]}", "render.views=2")
    render_config, samples, remaining_entries, uncoloured_classes, _ = render_source_samples(
        recipe, list_mesh_entries(recipe.data)
    )
    assert uncoloured_classes == {"block", "ring"}
    assert (render_config.views, render_config.size) == (2, 64)
    assert [Path(entry).name for entry in remaining_entries] == image_entries
    assert [sample.label for sample in samples] == ["block", "block", "ring", "ring"]
    assert all(Path(sample.source).is_file() for sample in samples)


def test_identical_meshes_in_two_classes_are_rejected(parts):
    shutil.copy("parts/block.stl", "parts/brick.stl")
    recipe = toy.load_recipe("data.source=parts", "render={views: 1, size: 16}")
    with pytest.raises(DirlError, match=r"block\.stl and .*brick\.stl are identical meshes"):
        render_source_samples(recipe, list_mesh_entries(recipe.data))


def test_meshes_train_a_classifier_of_photos(parts):
    rng = np.random.default_rng(0)
    for name, renders in render_by_class(parts, views=20, size=32, seed=7, up="z", elevation=(50, 90)).items():
        alpha = renders[..., 3:] / 255
        backgrounds = rng.uniform(0, 255, (20, 1, 1, 3)) + rng.normal(0, 6, (20, 32, 32, 3))
        photos = (alpha * renders[..., :3] + (1 - alpha) * backgrounds).clip(0, 255).astype(np.uint8)
        toy.save_class_directories("photos", photos, [0] * 20, classes=[name])
    result = toy.fit(
        "data.source=parts",
        "data.target=photos",
        "data.test=photos",
        "render={size: 32, views: 40, up: z, elevation: [50, 90]}",
        "train={steps: 200, lr: 0.02, batch: {source: 32}}",
        "model.width=8",
        "augment.object_size=1",
    )
    assert result.classes == ["block", "ring"]
    assert result.outcome.test.accuracy > 0.8
    assert dirl.load_run(result.folder).recipe.data.source == [str(Path(parts).resolve())]


def list_views(path, notes=None, **settings):
    config = RenderConfig(views=1, size=16, up="z").model_copy(update=settings)
    notes = [] if notes is None else notes
    return render_cache.render_meshes(list_meshes(Path(path), notes), config, notes)[1]


def test_cached_meshes_are_not_parsed_whatever_the_types_of_the_settings(parts, monkeypatch):
    expected = list_views(parts, roll=15, elevation=(10, 50))
    monkeypatch.setattr(mesh_module, "read_mesh", None)
    assert list_views(parts, roll=15.0, elevation=[10.0, 50.0]) == expected
    assert all(view.has_random_colour for view in expected)


def test_corrupt_cache_files_are_rebuilt(parts):
    file = list_views(parts)[0].file
    expected = file.read_bytes()
    file.write_bytes(expected[:60].ljust(len(expected), b"\0"))
    for summary_file in Path(".cache").rglob("*.json"):
        summary_file.write_bytes(summary_file.read_bytes()[:20])
    assert list_views(parts)[0].file.read_bytes() == expected


def test_cached_summary_repeats_warnings_and_follows_referenced_files():
    Path("a.obj").write_text("mtllib a.mtl\nv 0 0 0\nv 1 0 0\nv 0 1 0\nvt 0 0\nusemtl m\nf 1/1 2/1 3/1\n")
    Path("a.mtl").write_text("newmtl m\nmap_Kd a.png\n")
    for _ in range(2):
        (view,) = list_views("a.obj", notes := [])
        assert "a.obj is drawn without its texture a.png" in notes[0]
    for colour in ("red", "blue"):
        Image.new("RGB", (4, 4), colour).save("a.png")
        previous, (view,) = view, list_views("a.obj", notes := [])
        assert (notes, view.has_random_colour) == ([], False)
        assert view.file != previous.file


@pytest.mark.parametrize(("stl_scale", "glb_scale"), [(1, 0.001), (0.001, 0.001), (1, 1)])
def test_meshes_with_and_without_a_unit_share_a_scale(stl_scale, glb_scale):
    save_mesh(trimesh.creation.icosphere(2, 4 * stl_scale), "parts/small.stl")
    save_mesh(trimesh.creation.icosphere(2, 8 * glb_scale), "parts/large.glb")
    areas = {name: renders[..., 3].sum() for name, renders in render_by_class("parts", views=1).items()}
    assert areas["small"] / areas["large"] == pytest.approx(1 / 4, abs=0.03)


def test_same_shape_in_undeclared_units_is_named():
    save_mesh(trimesh.creation.icosphere(2, 1), "parts/inches.stl")
    save_mesh(trimesh.creation.icosphere(2, 25), "parts/millimetres.stl")
    list_views("parts", notes := [])
    assert "inches.stl at 25 times its size" in " ".join(notes)


def test_mesh_count_over_the_limit_is_rejected(parts, monkeypatch):
    monkeypatch.setattr(render_cache, "MAX_MESH_COUNT", 1)
    with pytest.raises(DirlError, match="2 meshes, over the limit of 1"):
        list_views(parts)

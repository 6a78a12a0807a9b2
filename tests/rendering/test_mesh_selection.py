from pathlib import Path

import pytest

from dirl.rendering.mesh_files import list_meshes


def list_labels(files):
    """Write `files`, a mapping from path to text. Return the label of each listed mesh by path, and the notes."""
    for name, text in files.items():
        (file := Path("parts", name)).parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    meshes = list_meshes(Path("parts"), notes := [])
    return {mesh.path.relative_to("parts").as_posix(): mesh.label for mesh in meshes}, " ".join(notes)


@pytest.mark.parametrize(
    ("expected_labels", "skipped"),
    [
        ({"a/visual.obj": "a", "b/visual.obj": "b"}, ["a/collision.obj", "b/collision_0.obj"]),
        ({"meshes/visual/a.dae": "a", "meshes/visual/b.dae": "b"}, ["meshes/collision/a.stl"]),
        ({"a.obj": "a", "b.obj": "b"}, ["a_vhacd.obj", "b_convex.stl", "collision_b.stl"]),
        ({"lens_convex.stl": "lens_convex", "collision_sensor.stl": "collision_sensor"}, []),
        ({"a/collision.obj": "a", "b/visual.obj": "b"}, []),
        ({"a.step": "a", "b.ply": "b"}, ["a.stl", "b.obj"]),
        ({"meshes/model.obj": "parts"}, []),
        ({"a/model.obj": "a", "b/model.obj": "b"}, ["a/scene.usd", "b/view.png"]),
        (
            {"can/google_16k/textured.dae": "can"},
            ["can/google_16k/nontextured.ply", "can/poisson/textured.obj", "can/clouds/merged_cloud.ply"],
        ),
        ({"models/obj_000001.ply": "1", "models/obj_000002.ply": "2"}, ["models_eval/obj_000001.ply"]),
    ],
)
def test_visual_meshes_are_listed_and_other_files_are_named(expected_labels, skipped):
    labels, notes = list_labels(dict.fromkeys([*expected_labels, *skipped], ""))
    assert labels == expected_labels
    assert all(name in notes for name in skipped)


def test_urdf_identifies_collision_meshes_and_its_unapplied_settings_are_named():
    urdf = """<robot><link>
        <visual><geometry><mesh filename="package://{0}/meshes/{1}.stl" scale="1 2 1"/></geometry></visual>
        <collision><geometry><mesh filename="package://{0}/meshes/{2}.stl"/></geometry></collision>
    </link></robot>"""
    files = {f"{name}/meshes/{stem}.stl": "" for name in "ab" for stem in "xy"}
    labels, notes = list_labels(files | {"a/a.urdf": urdf.format(*"axy"), "b/b.urdf": urdf.format(*"byx")})
    assert labels == {"a/meshes/x.stl": "a", "b/meshes/y.stl": "b"}
    assert "a/a.urdf, b/b.urdf are not applied" in notes


def test_textures_and_thumbnails_have_no_note():
    files = {"meshes/model.obj": "", "meshes/model.mtl": "map_Kd Texture.png", "materials/textures/texture.png": ""}
    files |= {f"thumbnails/{index}.jpg": "" for index in range(9)}
    assert list_labels({f"mug/{name}": text for name, text in files.items()}) == ({"mug/meshes/model.obj": "mug"}, "")

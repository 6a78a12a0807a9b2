import subprocess
import sys
from pathlib import Path

import pytest

from dirl import DirlError, load_recipe
from dirl.recipe.bundled import list_bundled_recipes


def write_and_load_recipe(text, *overrides, name="custom.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return load_recipe(name, overrides)


def test_paths_are_relative_to_the_recipe_and_overrides_to_the_working_directory(tmp_path):
    recipe = write_and_load_recipe(
        "data: {source: [renders, more]}\noutput: out", "data.target=photos", name="sub/a.yaml"
    )
    assert recipe.data.source == [str(tmp_path / "sub/renders"), str(tmp_path / "sub/more")]
    assert recipe.data.target == [str(tmp_path / "photos")]
    assert recipe.output == str(tmp_path / "sub/out")


def test_a_local_path_takes_precedence_over_a_bundled_recipe_or_data_set(tmp_path):
    assert load_recipe("recipes/digits_semi.yaml").data.source == ["fonts"]
    (tmp_path / "recipes/fonts").mkdir(parents=True)
    recipe = write_and_load_recipe("data: {source: fonts}", name="recipes/digits_semi.yaml")
    assert recipe.data.source == [str(tmp_path / "recipes/fonts")]


def test_overrides_are_typed_and_merge_into_sections():
    recipe = write_and_load_recipe(
        "data: {source: fonts, image_size: 20}\naugment:\n",
        *("data.image_size=[16, 24]", "train.lr=1e-3", "augment.blur=off", "baselines=dann,source_only"),
        *("terms.triplet.margin=2", "data.source_include=*.png"),
    )
    assert (recipe.data.source, recipe.data.image_size, recipe.train.lr) == (["fonts"], (16, 24), 0.001)
    assert (recipe.augment.blur, recipe.baselines, recipe.data.source_include) == (0, ["dann", "source_only"], "*.png")
    assert recipe.get_method_terms()["triplet"].model_dump() == {"weight": 0.3, "loss": "triplet", "margin": 2}


@pytest.mark.parametrize("name", ["no", "007", "2026-05-01", "a #1", "a: b", "x=1", "1.50", "vis é"])
def test_a_path_in_an_override_is_taken_verbatim(name):
    assert Path(write_and_load_recipe("data: {source: fonts}", f"output={name}").output).name == name


@pytest.mark.parametrize("name", ["007", "2026-05-01", "2026_05", "2026"])
def test_a_directory_named_like_a_number_keeps_its_name(name):
    assert Path(write_and_load_recipe(f"data:\n  source: {name}").data.source[0]).name == name


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(encoding):
    assert write_and_load_recipe("data:\r\n  source: fonts\r\nname: é\r\n".encode(encoding)).name == "é"


def test_extends_inherits_settings_with_paths_relative_to_the_parent(tmp_path):
    write_and_load_recipe("extends: recipes/digits_semi.yaml\ndata: {target: photos}", name="sub/parent.yaml")
    recipe = write_and_load_recipe("extends: sub/parent.yaml\ndata: {shots: 3}")
    assert (recipe.name, recipe.data.source, recipe.data.shots) == ("custom", ["fonts"], 3)
    assert recipe.data.target == [str(tmp_path / "sub/photos")]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "Did you mean 'train.steps'"),
        ("steps=1", "Did you mean 'train.steps'"),
        ("trian.steps=1", "Did you mean 'train'"),
        ("data.include=a", "_include'"),
        ("train.zzz=1", "Choose from: steps, seed"),
        ("train.steps=0", "train.steps: the value should be greater than or equal to 1"),
        ("train.steps=many", "train.steps: .* not 'many'"),
        ("train.lr=.nan", "train.lr"),
        ("train=5", "train is a section"),
        ("augment.rotation=true", "expected a number"),
        ("data.shots=-1", "data.shots"),
        ("data.shots=1", "Set data.target"),
        ("data.grey=perhaps", "data.grey: .*'auto'"),
        ("data.image_size=[1, 2, 3]", "data.image_size"),
        ("data.target_range=[9, 1]", "black level and then the white level"),
        ("method=dril", "Did you mean 'dirl'"),
        ("terms.tripplet.weight=1", "Did you mean 'triplet'"),
        ("model.dcnet.magnitude=cube", "'sphere', 'ball'"),
        ("train.steps", "Write key=value"),
        ("extends=x", "Unknown key 'extends'"),
    ],
)
def test_an_invalid_override_raises_a_one_line_error_with_a_fix(override, message):
    with pytest.raises(DirlError, match=message) as error_info:
        write_and_load_recipe("data: {source: fonts}", override)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "contains no 'key: value' lines"),
        ("method: dirl", "data.source is not set"),
        ("data: {sorce: fonts}", "Did you mean 'data.source'"),
        ("data:\n\tsource: fonts", "line 2"),
        ("data: {source: a}\ndata: {source: b}", "line 2: 'data' appears twice"),
        ("a: " + "[" * 5000, "nests deeper"),
        ("a: &a [1]\nb: [*a, *a]", "alias"),
        ("#" * 200_000, "over the limit"),
        ("a: !!python/object/apply:os.getcwd []", "line 1"),
        (b"a: \xe9\xff", "Save it as UTF-8"),
        ("extends: custom.yaml", "extends itself"),
        ("1: 2\ndata: {source: fonts}", "1"),
    ],
    ids=range(12),
)
def test_an_invalid_file_is_rejected(text, message):
    with pytest.raises(DirlError, match=message):
        write_and_load_recipe(text)


def test_a_missing_recipe_suggests_the_closest_name():
    with pytest.raises(DirlError, match=r"Did you mean 'recipes/digits_semi\.yaml'"):
        load_recipe("digits_semi.yaml")


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_no_bundled_recipe_writes_into_the_package(name):
    assert load_recipe(name, ["data.source=fonts"]).output is None


def test_recipes_and_the_command_line_do_not_import_torch():
    code = "import sys, dirl.cli.app; dirl.load_recipe('recipes/digits_semi.yaml'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0

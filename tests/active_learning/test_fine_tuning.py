from pathlib import Path

import pytest

import toy
from dirl.active_learning.fine_tuning import build_schedule_overrides, build_warm_start_overrides
from dirl.runs.directory import RECIPE_FILE, RunDirectory, serialise_recipe
from dirl.runs.update_inputs import create_update_inputs

DATA = "data={source: fonts, target: fonts}"
PRETRAINED = "model.backbone=timm/resnet18", "train={pretrained_lr: 0.05, delay: 0.6, early_stopping: true}"


def save_recipe(name, recipe):
    Path(name).mkdir(exist_ok=True)
    Path(name, RECIPE_FILE).write_text(serialise_recipe(recipe))
    return RunDirectory(Path(name))


def test_a_warm_start_drops_baselines_and_shots_and_learns_from_labels():
    recipe = toy.load_recipe(DATA, "data.shots=2", "method=source_only", "baselines=source_target")
    expected = {"model.weights": str(Path("run").resolve()), "baselines": [], "data.shots": 0}
    assert build_warm_start_overrides(recipe, Path("run"), has_labels=False) == expected
    assert build_warm_start_overrides(recipe, Path("run")) == expected | {"method": "dirl"}


@pytest.mark.parametrize(
    ("settings", "steps", "expected_steps"), [((), 30, 30), ((), 120, 50), ((), 4000, 1000), (PRETRAINED, 1000, 200)]
)
def test_successive_updates_have_the_same_short_schedule(settings, steps, expected_steps):
    directory = save_recipe("full", toy.load_recipe(DATA, *settings, f"train.steps={steps}"))
    for name, adds_class in (("first", True), ("second", False)):
        recipe = directory.read_recipe().replace_values(build_schedule_overrides(directory, adds_class=adds_class))
        assert (recipe.train.steps, recipe.train.delay > 0) == (expected_steps, adds_class)
        assert recipe.train.early_stopping == (bool(settings) and not adds_class)
        with create_update_inputs(directory, Path(name)):
            directory = save_recipe(name, recipe)


def test_a_frozen_run_keeps_its_schedule():
    assert build_schedule_overrides(save_recipe("run", toy.load_recipe(DATA, *PRETRAINED, "model.frozen=true"))) == {}

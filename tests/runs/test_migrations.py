"""Run directories as earlier releases wrote them, from `toy.make_shapes`."""

import json
import shutil
from pathlib import Path

import pytest

import dirl
import toy

FIXTURE_DIRECTORY = Path(__file__).parent


def assert_stored_predictions(run_path):
    expected = json.loads(Path(run_path, "predictions.json").read_text())
    predictions = dirl.load_run(run_path).predict("test.npz")
    for prediction, (path, label, confidence, novelty) in zip(predictions, expected, strict=True):
        assert (prediction.path, prediction.label) == (path, label)
        assert (prediction.confidence, prediction.novelty) == pytest.approx((confidence, novelty), abs=2e-3)


def resume_fixture(name):
    shutil.copytree(FIXTURE_DIRECTORY / name, "old")
    shutil.copy("old/recipe.yaml", "recipe.yaml")
    stored_recipe = Path("recipe.yaml").read_text()
    for file_name in ("source.npz", "target.npz", "test.npz"):
        stored_recipe = stored_recipe.replace(f"- {file_name}", f"- {Path(file_name).resolve()}")
    Path("old/recipe.yaml").write_text(stored_recipe)
    return dirl.fit(dirl.load_recipe("recipe.yaml", ["output=old"]), resume=True)


@pytest.mark.parametrize("name", ["run_0_2_0", "run_0_6_2", "frozen_0_6_2"])
def test_a_finished_run_predicts_as_it_did(cli, data, name):
    shutil.copytree(FIXTURE_DIRECTORY / name, "old")
    assert_stored_predictions("old")
    accuracy = json.loads(Path("old/metrics.json").read_text())["test"]["accuracy"]
    assert f"Accuracy {accuracy:.1%}" in cli("eval", "old", "test.npz").stdout
    assert cli("suggest", "old", "--count", 3, "--out", "s.csv").exit_code == 0
    assert cli("export", "old", "--out", "m.onnx").exit_code == 0


@pytest.mark.parametrize("name", ["run_0_2_0", "run_0_6_2"])
def test_a_stored_recipe_and_its_labels_train_again(data, name):
    for file_name in ("recipe.yaml", "labelled.csv"):
        shutil.copy(FIXTURE_DIRECTORY / name / file_name, file_name)
    result = dirl.fit(dirl.load_recipe("recipe.yaml", ["data.shots=0", "data.labelled=labelled.csv", "baselines=[]"]))
    assert result.outcome.test.accuracy > 0.9
    assert len(toy.read_rows(result.folder / "labelled.csv")) == 6


def test_a_stopped_run_of_0_2_0_resumes(data, caplog):
    caplog.set_level("INFO", "dirl")
    assert resume_fixture("stopped_0_2_0").outcome.test.accuracy > 0.9
    assert "Resuming dirl at step 45" in caplog.text


def test_a_stopped_run_of_0_6_2_resumes_to_the_predictions_of_the_uninterrupted_run(data, caplog):
    caplog.set_level("INFO", "dirl")
    assert_stored_predictions(resume_fixture("stopped_0_6_2").folder)
    assert "Resuming dirl at step 85" in caplog.text

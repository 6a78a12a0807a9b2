"""Labels that an ancestor of a run trained on are never scored."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import dirl
import toy
from dirl.autoconfig.resolve import resolve_recipe
from dirl.deployment.int8_evaluation import load_int8_data
from dirl.runs.directory import LINEAGE_FILE, REFERENCE_FILE, RunDirectory
from dirl.runs.holdout import HOLDOUT_FILE, Holdout, write_holdout

PHOTO_COUNT, LABEL_COUNT = 36, 6
SCORED_COUNT = PHOTO_COUNT - LABEL_COUNT


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """A directory with the runs `parent`, `child` and `grandchild`. Only `parent` trained on `photos` and `labels`."""
    directory = tmp_path_factory.mktemp("chain")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DIRL_CACHE", str(directory / ".cache"))
        photos, labels = toy.make_shapes(PHOTO_COUNT, seed=1, side=24, real=True)
        toy.save_class_directories("renders", *toy.make_shapes(12))
        toy.save_class_directories("photos", photos[:, 2:], labels)
        toy.save_class_directories("labels", photos[:LABEL_COUNT, 2:], labels[:LABEL_COUNT])
        toy.save_class_directories("new_camera", *toy.make_shapes(12, seed=2, real=True))
        toy.fit("data={source: renders, target: photos, labelled: labels}", "output=parent")
        toy.fit(
            "data={source: renders, target: new_camera, image_size: 20, fit: crop}",
            "model.weights=parent",
            "output=child",
        )
        dirl.adapt_run("child", "new_camera", "grandchild", ["data.test=photos"])
    return directory


def resolve_domains(chain, weights, *overrides):
    settings = {"data.source": chain / "renders", "data.test": chain / "photos", "model.weights": weights}
    recipe = toy.load_recipe(*(f"{key}={value}" for key, value in settings.items()), *overrides)
    return resolve_recipe(recipe, torch.device("cpu"))


@pytest.mark.parametrize(
    ("weights", "override"),
    [
        ("parent", "data.fit=pad"),
        ("parent", "data.fit=stretch"),
        ("parent/weights.safetensors", "data.image_size=24"),
        ("parent/checkpoint.pt", "data.target_region=[2, 2, 18, 18]"),
        ("grandchild", "data.image_size=32"),
    ],
)
def test_training_excludes_ancestor_labels(chain, weights, override):
    if weights.endswith(".pt"):
        shutil.copytree(chain / "parent", "parent")
        Path(weights).touch()
    _, domains = resolve_domains(chain, weights if Path(weights).exists() else chain / weights, override)
    assert len(domains.test) == domains.test_in_target_count == SCORED_COUNT
    assert all(int(Path(sample.path).stem) >= LABEL_COUNT for sample in domains.test.samples)
    assert f"{LABEL_COUNT} test images are real training labels of the run at" in "".join(domains.findings.notes)


def test_the_target_overlap_is_reported_once_with_the_scored_count(chain):
    _, domains = resolve_domains(chain, chain / "parent", f"data.target={chain / 'photos'}")
    (note,) = (note for note in domains.findings.notes if "adapted to" in note)
    assert note.startswith(f"{SCORED_COUNT} of the {SCORED_COUNT} test images are also in data.target")


def test_a_test_set_of_only_ancestor_labels_is_a_problem(chain):
    _, domains = resolve_domains(chain, chain / "child", f"data.test={chain / 'labels'}")
    assert "Hold other images out" in domains.findings.problems[0]


def test_a_test_set_in_an_ancestor_source_is_reported(chain):
    overrides = f"data.source={chain / 'new_camera'}", f"data.test={chain / 'renders'}"
    _, domains = resolve_domains(chain, chain / "parent", *overrides)
    assert "12 test images were in the data.source" in "".join(domains.findings.notes)


def test_eval_excludes_ancestor_labels_and_names_the_adapted_images(chain, cli):
    assert RunDirectory(chain / "grandchild").read_metrics().test.count == SCORED_COUNT
    result = cli("eval", chain / "grandchild", chain / "photos", "--out", "scores")
    metrics = json.loads(Path("scores/metrics.json").read_text())
    assert metrics["test"]["count"] == metrics["test_in_target"] == SCORED_COUNT
    assert f"Training saw {SCORED_COUNT} of these images" in result.stdout


def test_training_output_does_not_call_adapted_images_held_out(data, cli):
    overrides = [*toy.FAST_OVERRIDES, *data, "data.test=target.npz"]
    output = cli("train", "recipes/small_images.yaml", *overrides).stdout
    assert "Training saw 39 of these images" in " ".join(output.split())
    assert "held out" not in output


def test_eval_with_another_region_excludes_the_labels_of_the_run(chain):
    run = dirl.load_run(chain / "parent", overrides=["data.target_region=[2, 2, 18, 18]"])
    assert dirl.evaluate(run, chain / "photos", "scores").scored.test.count == SCORED_COUNT


def test_calibration_excludes_ancestor_labels(chain):
    with pytest.raises(dirl.DirlError, match="has 0 labelled images"):
        dirl.load_run(chain / "grandchild").calibrated(chain / "labels")


def test_the_report_headline_names_the_adapted_images(data):
    result = toy.fit(*data, "data.test=target.npz", "log.report=true")
    assert "Training saw 39 of these images" in result.verdict.headline


def test_int8_validation_excludes_ancestor_labels(chain, caplog):
    run = dirl.load_run(chain / "grandchild")
    labelled_images = next(run.read_batches(run.list_samples(chain / "labels"))).images.read()
    data = load_int8_data(run, chain / "photos")
    is_trained = (data.validation[:, None] == labelled_images).all(axis=(2, 3, 4)).any(axis=1)
    assert is_trained.any()
    np.testing.assert_array_equal(data.labels == -1, is_trained)
    assert f"{LABEL_COUNT} labels are not scored" in caplog.text


def test_the_spot_check_excludes_ancestor_labels(chain):
    shutil.copytree(chain / "child", "child")
    recipe, domains = resolve_domains(chain, "child", f"data.target={chain / 'photos'}")
    holdout = Holdout(spot_check=dict.fromkeys(domains.target.images.records["digest"].tolist(), "ring"))
    Path("child", HOLDOUT_FILE).write_text(holdout.model_dump_json())
    write_holdout(Path(), recipe, domains)
    assert len(Holdout.read(Path()).spot_check) == SCORED_COUNT


def copy_without_lineage(chain, name, parent_path):
    """Copy the run `name` as 0.6.2 stored it, with `parent_path` as its `model.weights`."""
    shutil.copytree(chain / name, name, ignore=shutil.ignore_patterns(LINEAGE_FILE))
    recipe_path = Path(name, "recipe.yaml")
    recipe_path.write_text(recipe_path.read_text().replace(str(chain / "parent"), str(Path(parent_path).resolve())))


@pytest.mark.parametrize("has_reference", [True, False])
def test_runs_without_a_lineage_file_are_followed_through_their_recipes(chain, has_reference):
    for name in ("parent", "child"):
        copy_without_lineage(chain, name, "parent")
    if not has_reference:
        Path("parent", REFERENCE_FILE).unlink()
    assert len(resolve_domains(chain, "child")[1].test) == SCORED_COUNT


def test_a_missing_ancestor_is_reported_only_without_a_lineage_file(chain, caplog):
    copy_without_lineage(chain, "child", "deleted")
    assert len(resolve_domains(chain, "child")[1].test) == PHOTO_COUNT
    assert "deleted, which is missing" in caplog.text
    shutil.copy(chain / "child" / LINEAGE_FILE, "child")
    assert len(resolve_domains(chain, "child")[1].test) == SCORED_COUNT


def test_a_cycle_of_runs_terminates(chain):
    copy_without_lineage(chain, "child", "child")
    assert len(RunDirectory(Path("child")).read_lineage().runs) == 1


def test_lineage_keys(chain):
    (stored,) = json.loads((chain / "parent" / LINEAGE_FILE).read_text())["runs"]
    assert " ".join(stored) == "image_size fit box_margin region alpha preprocessing labelled target source"

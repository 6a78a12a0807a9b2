import csv
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from torch import nn

import dirl
import toy
from dirl.errors import DirlError
from dirl.metrics.parent_comparison import compute_sign_test_p_value
from dirl.runs.directory import RunDirectory
from patterns import CLASSES, PatternDataset, fit_frozen

FEW_STEPS = "train.steps=2"


@pytest.fixture(scope="module")
def shapes(tmp_path_factory):
    """A directory with source, target and test images, the run `full`, and the run `two` that lacks `ring`."""
    directory = tmp_path_factory.mktemp("shapes")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(directory)
        patch.setenv("DIRL_CACHE", str(directory / ".cache"))
        for name, count, seed in (("source", 90, 0), ("target", 120, 1), ("test", 90, 2)):
            toy.save_class_directories(name, *toy.make_shapes(count, seed, real=name != "source"))
        shutil.copytree("source", "two_classes", ignore=shutil.ignore_patterns("ring"))
        settings = "data.target=target", "train={steps: 100, lr: 0.02}", "model.width=8"
        toy.fit("data={source: source, test: test}", *settings, "output=full")
        toy.fit("data.source=two_classes", *settings, "output=two")
    return directory


def write_rows(file, rows):
    with open(file, "w", encoding="utf-8", newline="") as stream:
        (writer := csv.DictWriter(stream, rows[0])).writeheader()
        writer.writerows(rows)
    return file


def write_labels(file, labels_by_path):
    return write_rows(file, [{"path": path, "label": label} for path, label in labels_by_path.items()])


def read_labels(run_directory):
    return {Path(row["path"]).stem: row["label"] for row in toy.read_rows(Path(run_directory, "labelled.csv"))}


def predict_labels(run_directory, images, **arguments):
    predictions = dirl.load_run(run_directory, **arguments).predict(images)
    return np.array(["unknown" if prediction.unknown else prediction.label for prediction in predictions])


def read_changes(run_directory):
    return {change.name: change for change in RunDirectory(Path(run_directory)).read_metrics().comparison.classes}


def test_labels_accumulate_and_the_latest_label_of_an_image_counts(shapes, cli):
    target = shapes / "target"
    write_labels("labels.csv", {target / "across/000.png": "across", target / "down/001.png": "ring"})
    assert cli("update", shapes / "full", FEW_STEPS, "--labels", "labels.csv", "--out", "first").exit_code == 0
    write_labels("labels.csv", {target / "down/001.png": "down", target / "ring/002.png": "unknown"})
    shutil.move("first", "moved")
    second = dirl.update_run("moved", "labels.csv", overrides=FEW_STEPS)
    assert second.folder.parts[-2:] == ("runs", "small_images_updated")
    assert read_labels(second.folder) == {"000": "across", "001": "down", "002": "unknown"}


def test_only_the_edited_rows_of_a_prediction_table_are_labels(shapes, cli):
    toy.save_class_directories("new", *toy.make_shapes(12, seed=5, real=True))
    assert cli("predict", shapes / "full", "new", "--out", "predictions.csv").exit_code == 0
    unedited = cli("update", shapes / "full", "--labels", "predictions.csv", "--out", "next")
    assert "no edited rows" in unedited.stderr
    assert not Path("next").exists()

    rows = toy.read_rows("predictions.csv")
    relabelled, rejected, *_ = (row for row in rows if row["unknown"] == "false")
    relabelled["label"] = next(name for name in toy.CLASSES if name != relabelled["label"])
    rejected["unknown"] = "TRUE"
    write_rows("predictions.csv", rows)
    result = cli("update", shapes / "full", FEW_STEPS, "--labels", "predictions.csv", "--out", "next")
    assert "2 rows of" in result.stderr
    expected = {Path(relabelled["path"]).stem: relabelled["label"], Path(rejected["path"]).stem: "unknown"}
    assert read_labels("next") == expected
    assert len(toy.read_rows("next/update_inputs/target.csv")) == 10
    assert "was not predicted by" in cli("update", shapes / "two", "--labels", "predictions.csv").stderr


def test_an_added_class_is_learnt_in_fewer_steps_and_the_others_are_kept(shapes, cli):
    arguments = "--add", shapes / "source/ring", f"data.test={shapes / 'test'}"
    result = cli("update", shapes / "two", *arguments, "--out", "three")
    assert result.exit_code == 0, result.output
    changes = read_changes("three")
    assert (changes["ring"].count, changes["ring"].correct_before) == (30, 0)
    assert changes["ring"].correct_after > 15
    assert not any(change.is_worse for change in changes.values())
    assert RunDirectory(Path("three")).read_metrics().test.accuracy > 0.95
    assert RunDirectory(Path("three")).read_recipe().train.steps == 50
    assert "correct before" in result.stdout
    assert dirl.update_run("three", overrides=FEW_STEPS).classes == toy.CLASSES


def test_a_removed_class_is_unknown_and_can_be_added_again(shapes):
    removed = dirl.update_run(shapes / "full", remove="ring", out="removed")
    assert removed.classes == ["across", "down"]
    changes = read_changes("removed")
    assert changes["unknown"].correct_after >= 24
    assert not any(change.is_worse for change in changes.values())
    assert not Path("removed/labelled.csv").exists()

    negatives = toy.read_rows("removed/update_inputs/negatives.csv")
    assert {Path(row["path"]).parent.name for row in negatives} == {"ring"}
    dirl.update_run("removed", out="later", overrides=FEW_STEPS)
    assert toy.read_rows("later/update_inputs/negatives.csv") == negatives
    restored = dirl.update_run("later", add=shapes / "source/ring", out="restored", overrides=FEW_STEPS)
    assert restored.classes == toy.CLASSES
    assert RunDirectory(restored.folder).read_recipe().data.negatives is None


def test_wrong_labels_are_flagged_and_false_rejections_count_in_the_headline(shapes, cli):
    write_labels("wrong.csv", dict.fromkeys((shapes / "target/ring").iterdir(), "unknown"))
    result = cli("update", shapes / "full", "--labels", "wrong.csv", "log.report=true", "--out", "worse")
    metrics = json.loads(Path("worse/metrics.json").read_text())
    assert [change["name"] for change in metrics["comparison"]["classes"] if change["worse"]] == ["ring"]
    assert ("regressed", ["ring"]) in [(flag["name"], flag["classes"]) for flag in metrics["verdict"]["flags"]]
    assert metrics["test"]["known_accuracy"] < 0.8
    assert f"{metrics['test']['known_accuracy']:.1%}" in metrics["verdict"]["headline"]
    assert "worse" in result.stdout.partition("Measured accuracy")[0].partition("correct before")[2]


def test_plain_training_from_a_run_is_compared_at_the_parent_image_size(shapes):
    data = {"data": {"source": shapes / "source", "test": shapes / "test", "image_size": 20}}
    child = toy.fit(data, "method=source_only", "model.width=8", {"model.weights": shapes / "full"})
    comparison = RunDirectory(child.folder).read_metrics().comparison
    expected = predict_labels(shapes / "full", shapes / "test") == np.repeat(toy.CLASSES, 30)
    assert (comparison.count, comparison.in_target_count) == (90, 0)
    assert comparison.accuracy_before == pytest.approx(expected.mean())


def test_an_update_resumes_only_with_the_same_changes(shapes):
    arguments = {"out": "next", "overrides": FEW_STEPS}
    first = dirl.update_run(shapes / "full", remove="ring", resume=True, **arguments)
    assert dirl.update_run(shapes / "full", remove="ring", resume=True, **arguments).outcome == first.outcome
    with pytest.raises(DirlError, match="began with another negatives"):
        dirl.update_run(shapes / "full", remove="down", resume=True, **arguments)
    with pytest.raises(DirlError, match="not an empty directory"):
        dirl.update_run(shapes / "full", remove="ring", **arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "nothing to update"),
        ({"remove": "rign"}, "Did you mean 'ring'"),
        ({"remove": ["ring", "down"]}, "too few classes"),
        ({"labels": "missing.csv"}, "--labels: .*missing.csv does not exist"),
        ({"add": "missing.stl"}, "--add: .*missing.stl does not exist"),
        ({"labels": "typo.csv"}, "has the label 'dwon'"),
        ({"overrides": "data.source=two_classes"}, "pass --remove ring"),
    ],
)
def test_bad_input_is_named_and_leaves_no_directory(shapes, arguments, message):
    write_labels("typo.csv", {shapes / "target/down/001.png": "dwon"})
    shutil.copytree(shapes / "two_classes", "two_classes")
    with pytest.raises(DirlError, match=message):
        dirl.update_run(shapes / "full", out="next", **arguments)
    assert not Path("next").exists()


def update_frozen(parent, photos, **arguments):
    return dirl.update_run(parent.folder, target=photos, backbone=nn.Flatten(), **arguments)


def test_a_frozen_run_loses_a_class_without_its_source():
    dataset = PatternDataset()
    photos, (test_images, test_labels) = dataset.sample_photos()[0], dataset.sample_photos(seed=2)
    parent = fit_frozen(dataset.sample_renders(), photos, None, **{"data.class_prior": [1] * len(CLASSES)})
    child = update_frozen(parent, photos, remove="c")
    before, after = (predict_labels(run.folder, test_images, backbone=nn.Flatten()) for run in (parent, child))
    is_removed = np.equal(test_labels, "c")
    assert (after[is_removed] == "unknown").mean() >= 0.8
    assert (after == test_labels)[~is_removed].mean() >= (before == test_labels)[~is_removed].mean() - 0.02
    with pytest.raises(DirlError, match="needs the run's source"):
        update_frozen(child, photos, add=child.folder)


def test_adding_a_class_releases_only_its_own_unknown_labels():
    dataset = PatternDataset()
    renders, render_labels = dataset.sample_renders()
    photos, labels = dataset.sample_photos(unknown_class_count=1)
    is_added = np.equal(render_labels, "h")
    toy.save_class_directories("new", renders[is_added], [0] * is_added.sum(), classes=["h"])
    source = renders[~is_added], np.array(render_labels)[~is_added].tolist()
    write_labels("unknown.csv", {row: "unknown" for row in range(90) if labels[row] in ("h", "unknown")})
    parent = fit_frozen(source, photos, None, **{"data.labelled": "unknown.csv"})
    child = update_frozen(parent, photos, add="new/h", overrides={"data.source": source})
    kept_labels = [labels[int(row)] for row in read_labels(child.folder)]
    assert (kept_labels.count("h"), kept_labels.count("unknown")) == (0, 10)
    test_images, test_labels = dataset.sample_photos(seed=2)
    is_correct = predict_labels(child.folder, test_images, backbone=nn.Flatten()) == test_labels
    assert is_correct[np.equal(test_labels, "h")].mean() >= 0.8


def test_random_correct_labels_cost_no_class_more_than_chance():
    dataset, generator = PatternDataset(), np.random.default_rng(0)

    def sample_noisy_photos(seed):
        images, labels = dataset.sample_photos(seed)
        return (images + generator.normal(0, 45, images.shape)).clip(0, 255).astype(np.uint8), np.array(labels)

    (photos, labels), (test_images, test_labels) = sample_noisy_photos(1), sample_noisy_photos(2)
    source = dataset.sample_renders()
    parent = fit_frozen(source, photos, None)
    was_correct = predict_labels(parent.folder, test_images, backbone=nn.Flatten()) == test_labels
    assert 0.5 < was_correct.mean() < 0.97
    label_counts = 1, 3, 10, 30, 100
    for label_count in label_counts:
        # The labels cover a random subset of the classes, which is what biases a model.
        is_eligible = np.isin(labels, generator.choice(CLASSES, generator.integers(1, len(CLASSES)), replace=False))
        rows = generator.permutation(np.flatnonzero(is_eligible))[:label_count]
        file = write_labels("labels.csv", {row: labels[row] for row in rows})
        child = update_frozen(parent, photos, labels=file, overrides={"data.source": source})
        is_correct = predict_labels(child.folder, test_images, backbone=nn.Flatten()) == test_labels
        for name in CLASSES:
            old, new = was_correct[test_labels == name], is_correct[test_labels == name]
            p_value = compute_sign_test_p_value(int((old & ~new).sum()), int((new & ~old).sum()))
            assert p_value > 0.05 / (len(CLASSES) * len(label_counts)), (label_count, name, old.sum(), new.sum())

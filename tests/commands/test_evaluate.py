import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

import dirl
import toy


def test_every_metric_matches_a_reference_computation(cli, run):
    images, labels = toy.make_shapes(90, seed=5, real=True)
    true_labels = np.array(toy.SPECIAL_NAMES)[np.where(np.arange(90) % 7 == 0, (labels + 1) % 3, labels)]
    np.savez("noisy.npz", images=images, labels=true_labels)
    result, loaded_run = cli("eval", run, "noisy.npz"), dirl.load_run(run)
    predictions, directory = list(loaded_run.predict("noisy.npz")), run / "eval/noisy"
    predicted_labels, metrics = (
        np.array([prediction.label for prediction in predictions]),
        json.loads((directory / "metrics.json").read_text()),
    )

    assert metrics["test"]["accuracy"] == pytest.approx(np.mean(predicted_labels == true_labels))
    assert metrics["test"]["balanced_accuracy"] == pytest.approx(
        sklearn_metrics.balanced_accuracy_score(true_labels, predicted_labels)
    )
    assert f"{metrics['test']['interval'][0]:.1%} to" in result.stdout
    assert set(metrics["shift"]) >= {"proxy_a_distance", "knn_accuracy"}
    counts = [[int(cell) for cell in [*row.values()][1:]] for row in toy.read_rows(directory / "confusion.csv")]
    assert counts == sklearn_metrics.confusion_matrix(true_labels, predicted_labels, labels=loaded_run.classes).tolist()
    recalls = sklearn_metrics.recall_score(true_labels, predicted_labels, labels=loaded_run.classes, average=None)
    assert [float(row["recall"]) for row in toy.read_rows(directory / "classes.csv")] == pytest.approx(recalls)
    for row in toy.read_rows(directory / "thresholds.csv"):
        class_index = loaded_run.classes.index(name := row["label"].removeprefix("'"))
        is_positive = np.array(
            [prediction.probabilities[class_index] >= float(row["threshold"]) for prediction in predictions]
        )
        expected = is_positive[true_labels == name].mean(), is_positive[true_labels != name].mean()
        assert (float(row["recall"]), float(row["false_alarms"])) == pytest.approx(expected)


def test_unlabelled_directories_get_shift_and_embeddings_but_no_score(cli, run):
    toy.save_class_directories("days", *toy.make_shapes(12, seed=6, real=True), classes=["monday", "tuesday", "friday"])
    for name in ("days", "days-2"):
        assert "accuracy is not measured" in cli("eval", run, "days").stdout
        lines = (run / "eval" / name / "embeddings/000_metadata.tsv").read_text("utf-8").splitlines()
        assert [line.split("\t")[:2] for line in lines[-13:]] == [["source", "a\\tb é"], *[["target", "?"]] * 12]
        assert "test" not in json.loads((run / "eval" / name / "metrics.json").read_text())


def test_training_labels_are_not_scored(run):
    for index, row in enumerate(toy.read_rows(run / "labelled.csv")):
        shutil.copy(row["path"], Path("test", Path(row["path"]).parent.name, f"copy{index}.png"))
    evaluation = dirl.evaluate(dirl.load_run(run), "test")
    assert (sum(evaluation.predicted.values()), evaluation.scored.test.count) == (66, 60)


def test_a_label_that_the_run_lacks_is_named(cli, run):
    Path("test/=1+1").rename("test/=1+2")
    result = cli("eval", run, "test")
    assert result.exit_code == 2
    assert "DATA has the label '=1+2', which the run lacks. Did you mean '=1+1'?" in result.stderr
    assert not (run / "eval").exists()


def save_open_set():
    """Write open.npz, with 30 images of the classes and 10 of noise, and return their labels."""
    images, labels = toy.make_shapes(30, seed=7, real=True)
    noise = np.random.default_rng(0).integers(0, 255, (10, 16, 16, 3), np.uint8)
    names = np.array([*(toy.SPECIAL_NAMES[label] for label in labels), *["unknown"] * 10])
    np.savez("open.npz", images=np.concatenate([images, noise]), labels=names)
    return names


def test_each_novelty_threshold_matches_predict_and_the_headline_counts_false_rejections(cli, run):
    names = save_open_set()
    novelty = [prediction.novelty for prediction in dirl.load_run(run).predict("open.npz")]
    max_novelty = round(float(np.median(novelty[:30])), 4)
    result = cli("eval", run, "open.npz", "--max-novelty", max_novelty, "--out", "scored")
    rows = {float(row["max_novelty"]): row for row in toy.read_rows("scored/novelty.csv")}
    assert rows.keys() > {1, max_novelty}
    for threshold, row in rows.items():
        predictions = dirl.load_run(run, max_novelty=threshold).predict("open.npz")
        answers = np.array(["unknown" if prediction.unknown else prediction.label for prediction in predictions])
        is_rejected, is_correct = answers == "unknown", answers == names
        expected = is_rejected, is_rejected[:30], ~is_rejected[30:], is_correct[~is_rejected], is_correct
        assert [*map(float, row.values())][1:] == pytest.approx([flags.mean() for flags in expected])
    accuracy, metrics = float(rows[max_novelty]["accuracy"]), json.loads(Path("scored/metrics.json").read_text())
    assert accuracy < 0.7 < metrics["test"]["accuracy"]
    assert metrics["test"]["open_set"]["accuracy"] == pytest.approx(accuracy)
    assert f"Accuracy {accuracy:.1%} on 40 images" in result.stdout
    assert f"{max_novelty:g} (in use)" in result.stdout


def test_rejections_count_on_a_clean_set_if_the_run_had_unknown_labels(cli, run):
    assert "Accuracy 0.0%" not in cli("eval", run, "test", "--max-novelty", 1e-6).stdout
    with (run / "labelled.csv").open("a") as stream:
        stream.write("other.png,unknown\n")
    assert "Accuracy 0.0% on 60 images" in cli("eval", run, "test", "--max-novelty", 1e-6).stdout


def test_max_novelty_moves_the_unknown_flag_of_predict_and_is_recorded(cli, run):
    novelty = [prediction.novelty for prediction in dirl.load_run(run).predict("test")]
    max_novelty = float(np.median(novelty))
    assert cli("predict", run, "test", "--out", "p.csv", "--max-novelty", max_novelty).exit_code == 0
    rows = toy.read_rows("p.csv")
    assert [row["unknown"] == "true" for row in rows] == [value > max_novelty for value in novelty]
    assert {float(row["max_novelty"]) for row in rows} == {max_novelty}
    assert "column" not in cli("eval", run, "p.csv").stderr


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--max-novelty", "0"], "expected a finite number above 0"),
        (["--max-novelty", "nan"], "expected a finite number above 0"),
        (["--threshold", "0.5"], "is a classifier, which rejects images by novelty"),
        (["--overlay", "drawn"], "--overlay draws a detector's boxes"),
        (["--out", "p.json"], "COCO is for a detector's boxes"),
    ],
)
def test_an_invalid_option_for_a_classifier_is_refused(cli, run, options, message):
    result = cli("predict", run, "test", "--out", "p.csv", *options)
    assert (result.exit_code, message in result.stderr, [*Path().glob("p.*")]) == (2, True, [])

import json
import shlex
from pathlib import Path

import pytest

import toy
from dirl.metrics.accuracy import OpenSetScore, Score
from dirl.metrics.parent_comparison import compare_predictions
from dirl.metrics.verdict import Verdict
from dirl.report.measured_verdict import add_measurements
from dirl.runs.directory import MethodResult

LABEL_FREE_VERDICT = Verdict(
    "Nothing was flagged.", [], "Labels would measure it.", 0.89, (0.8, 0.97), ["swapped classes"]
)


def build_results(method_accuracy, baseline):
    methods = {"dirl": method_accuracy, "source_only": baseline}
    return [MethodResult(method, 1, Score(accuracy, accuracy, 200)) for method, accuracy in methods.items()]


@pytest.mark.parametrize(
    ("method_accuracy", "baseline", "flags", "text"),
    [
        (0.9, 0.6, [], "a gain of 30.0 points."),
        (0.9, 0.91, [], "a loss of 1.0 points, which may be chance."),
        (0.85, 0.95, ["lost_to_baseline"], "a loss of 10.0 points."),
        (0.146, 0.1, ["conflict", "inaccurate"], "a gain of 4.6 points."),
        (1, 1, ["conflict"], "a gain of 0.0 points, which may be chance."),
        (1, 0.6, ["conflict"], "a gain of 40.0 points."),
    ],
)
def test_measured_accuracy_is_the_headline_and_replaces_the_label_request(method_accuracy, baseline, flags, text):
    verdict = add_measurements(LABEL_FREE_VERDICT, build_results(method_accuracy, baseline))
    assert verdict.headline.startswith(f"Measured accuracy: {method_accuracy:.1%} on 200 test images.")
    assert ("Check this run" in verdict.headline) == bool(flags)
    assert [flag.name for flag in verdict.flags] == flags
    assert verdict.accuracy.endswith(text)
    assert (verdict.estimate, verdict.unchecked) == (0.89, [])


@pytest.mark.parametrize(
    ("score", "headline"),
    [
        (Score(1, 1, 40, known_accuracy=0.6), "60.0% on 40 test images, counting a false rejection as an error."),
        (
            Score(1, 1, 40, OpenSetScore(0.68, 0.6, 1, 0.75, 0.9, 10)),
            "68.0% on 50 test images, including the 10 unknown samples, counting a false rejection as an error.",
        ),
    ],
)
def test_with_unknown_samples_the_headline_counts_false_rejections(score, headline):
    verdict = add_measurements(None, [MethodResult("dirl", 1, score)])
    assert verdict.headline.startswith(f"Measured accuracy: {headline}")
    assert "if no image were rejected: 100.0%" in verdict.accuracy
    assert [flag.name for flag in verdict.flags] == ["inaccurate"]


def test_a_regression_is_flagged_without_a_test_set():
    comparison = compare_predictions("parent", ["a"] * 6, ["a"] * 6, ["b"] * 6)
    verdict = add_measurements(LABEL_FREE_VERDICT, [MethodResult("dirl", 1)], comparison=comparison)
    assert ([flag.name for flag in verdict.flags], "Check this run" in verdict.headline) == (["regressed"], True)
    assert "from 100.0% in the parent run to 0.0%" in verdict.accuracy


def test_the_verdict_is_unchanged_without_labels():
    assert add_measurements(LABEL_FREE_VERDICT, [MethodResult("dirl", 1)]) == LABEL_FREE_VERDICT


def test_swapped_classes_conflict_with_the_estimate_and_the_next_command_runs(cli, data):
    toy.save_npz("target.npz", *toy.make_shapes(150, seed=1, real=True))
    images, labels = toy.make_shapes(30, seed=2, real=True)
    toy.save_npz("test.npz", images, (labels + 1) % 3)
    settings = *toy.FAST_OVERRIDES, *data, "train={steps: 200, lr: 0.02}", "log.report=true", "output=my run"
    text = cli("train", "recipes/small_images.yaml", *settings).stdout
    assert "Measured accuracy: 0.0% on 30 test images. Check this run" in text
    assert "would measure it" not in text
    assert "% of the real images are rejected as unknown" in text
    flags = json.loads(Path("my run/metrics.json").read_text())["verdict"]["flags"]
    assert {flag["name"]: flag["classes"] for flag in flags} == {"conflict": [], "inaccurate": [], "weak": toy.CLASSES}
    (line,) = (line for line in text.splitlines() if " suggest " in line and "--out" in line)
    assert cli(*shlex.split(line)[1:]).exit_code == 0
    assert Path("my run/to_label.csv").is_file()

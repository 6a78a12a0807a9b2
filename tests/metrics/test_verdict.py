from dataclasses import replace

import numpy as np
import pytest

import toy
from dirl.metrics.diagnostics import Diagnostics
from dirl.metrics.verdict import build_verdict
from dirl.runs.directory import RunDirectory

CLASSES = list("abcd")
HEALTHY = Diagnostics(
    [400, 300, 200, 100], [300, 200, 100, 50], 0, None, 0.99, consistency=0.92, source_consistency=0.99
)
REPORT_OVERRIDES = "train={steps: 200, lr: 0.02}", "log.report=true"


@pytest.mark.parametrize(
    ("changes", "names", "estimated"),
    [
        ({}, [], True),
        ({"predicted_counts": [970, 10, 10, 10]}, ["collapse"], False),
        ({"predicted_counts": [500, 300, 192, 8], "confident_counts": [400, 200, 100, 1]}, ["starved"], True),
        ({"predicted_counts": [500, 300, 192, 8], "confident_counts": [400, 200, 100, 8]}, [], True),
        ({"predicted_counts": [5, 3, 2, 0], "confident_counts": [5, 3, 2, 0]}, [], False),
        (
            {"predicted_counts": [500, 300, 200, 0], "confident_counts": [400, 200, 100, 0], "uses_propagation": True},
            [],
            True,
        ),
        ({"consistency": 0.6}, ["unsteady"], True),
        ({"polarity": 0.7}, ["polarity"], False),
        ({"source_accuracy": 0.5}, ["unlearnt"], False),
        ({"consistency": 0.7, "source_consistency": 0.7}, [], False),
        ({"consistency": None, "source_consistency": None}, [], False),
    ],
)
def test_each_failure_is_flagged_and_only_valid_estimates_are_reported(changes, names, estimated):
    verdict = build_verdict(replace(HEALTHY, **changes), CLASSES)
    assert [flag.name for flag in verdict.flags] == names
    assert (verdict.estimate is not None) == estimated == ("Estimated accuracy" in verdict.accuracy)
    assert "would measure it" in verdict.accuracy


def test_an_empty_class_is_flagged_and_widens_the_range_unless_its_prior_is_zero():
    diagnostics = replace(HEALTHY, predicted_counts=[500, 300, 200, 0], confident_counts=[400, 200, 100, 0])
    without_prior, with_prior = (
        build_verdict(diagnostics, CLASSES),
        build_verdict(replace(diagnostics, prior=[0.4, 0.3, 0.3, 0]), CLASSES),
    )
    assert "'d'" in without_prior.flags[0].finding
    assert with_prior.flags == []
    assert with_prior.range[0] - without_prior.range[0] == pytest.approx(0.25)


def test_many_empty_classes_are_listed_but_not_flagged():
    diagnostics = replace(HEALTHY, predicted_counts=[500, 500, 0, 0], confident_counts=[400, 400, 0, 0])
    verdict = build_verdict(diagnostics, CLASSES)
    assert verdict.headline.startswith("Not verified")
    assert verdict.flags == []
    assert "'c', 'd'" in verdict.unchecked[-1]
    assert build_verdict(replace(diagnostics, prior=[0.25] * 4), CLASSES).flags[0].classes == ["c", "d"]


def test_class_counts_cover_all_real_images_when_outputs_are_sampled(data, monkeypatch):
    complete = RunDirectory(toy.fit(*data, "log.report=true").folder).read_summary().diagnostics
    monkeypatch.setattr("dirl.classification.novelty_calibration.MAX_REAL_IMAGES", 7)
    sampled = RunDirectory(toy.fit(*data, "log.report=true").folder).read_summary().diagnostics
    assert sampled.predicted_counts == complete.predicted_counts
    assert sampled.image_count == len(np.load("target.npz")["images"])


def test_a_healthy_run_is_not_flagged_and_its_estimate_covers_the_test_accuracy(run):
    metrics = RunDirectory(run).read_metrics()
    assert metrics.verdict.flags == []
    assert metrics.verdict.range[0] <= metrics.test.accuracy <= metrics.verdict.range[1]


def test_test_labels_affect_neither_the_weights_nor_the_diagnostics(data):
    first = toy.fit(*data, "log.report=true")
    images, labels = toy.make_shapes(30, seed=2, real=True)
    toy.save_npz("test.npz", images, (labels + 1) % 3)
    second = toy.fit(*data, "log.report=true")
    diagnostics = RunDirectory(first.folder).read_summary().diagnostics
    assert diagnostics.consistency is not None
    assert RunDirectory(second.folder).read_summary().diagnostics == diagnostics
    assert toy.have_same_weights(first, second)


def test_photos_of_both_polarities_are_flagged(cli, data):
    """The last class is two light bands, which is the first class inverted."""
    for name, real in (("source", False), ("target", True)):
        images, labels = toy.make_shapes(150, seed=int(real), real=real)
        images[labels == 2] = 255 - images[labels == 0]
        toy.save_npz(f"{name}.npz", images, labels)
    settings = *toy.FAST_OVERRIDES, *data, *REPORT_OVERRIDES, "data={shots: 0, test: null}", "method=source_only"
    stdout = cli("train", "recipes/small_images.yaml", *settings).stdout
    assert "set augment.invert=true" in stdout
    assert "Accuracy cannot be estimated" in stdout

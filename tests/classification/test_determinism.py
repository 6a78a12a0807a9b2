"""One seed gives one result, and labels that training may not read change nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch

import toy
from dirl import DirlError
from dirl.data import loader

LOG_OVERRIDE = "log={snapshots: 2, embedded: 20, curve_points: 6}"


def scramble_labels(name, keep=()):
    arrays = dict(np.load(name))
    rows = np.setdiff1d(np.arange(len(arrays["labels"])), keep)
    arrays["labels"][rows] = (arrays["labels"][rows] + np.random.default_rng(0).integers(1, 3, len(rows))) % 3
    np.savez(name, **arrays)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_seed_gives_one_result(data, precision):
    settings = *data, f"train.precision={precision}", "camera.effects=preset"
    first = toy.fit(*settings)
    torch.rand(3)
    assert toy.have_same_weights(first, toy.fit(*settings))
    assert not toy.have_same_weights(first, toy.fit(*settings, "train.seed=1"))


def test_logging_baselines_storage_and_the_test_set_change_no_weight(data, monkeypatch):
    plain = toy.fit(*data, "data.test=null")
    monkeypatch.setattr(loader, "HOST_MEMORY_BUDGET", 0)
    assert toy.have_same_weights(plain, toy.fit(*data, LOG_OVERRIDE, "baselines=source_only"))


def test_scrambled_test_labels_change_no_weight(data):
    before = toy.fit(*data, LOG_OVERRIDE)
    scramble_labels("test.npz")
    assert toy.have_same_weights(before, toy.fit(*data, LOG_OVERRIDE))


def test_scrambled_undrawn_target_labels_change_no_weight(data):
    semi, unsupervised = toy.fit(*data), toy.fit(*data, "data.shots=0")
    drawn = semi.folder / "labelled.csv"
    scramble_labels("target.npz", keep=[int(line.split(",")[0]) for line in drawn.read_text("utf-8").splitlines()[1:]])
    assert toy.have_same_weights(semi, toy.fit(*data, "data.shots=0", f"data.labelled={drawn}"))
    assert toy.have_same_weights(unsupervised, toy.fit(*data, "data.shots=0"))
    assert not toy.have_same_weights(semi, unsupervised)


@pytest.mark.parametrize(
    ("method", "ignores"), [("source_only", True), ("source_target", True), ("dann", False), ("dirl", False)]
)
def test_only_adapting_methods_depend_on_unlabelled_images(data, method, ignores):
    toy.save_npz("few.npz", *toy.make_shapes(3, seed=7, real=True))
    toy.save_npz("other.npz", *toy.make_shapes(20, seed=8))
    settings = *data, "data.shots=0", "data.labelled=few.npz", f"method={method}", "log.snapshots=1", "data.test=null"
    assert toy.have_same_weights(toy.fit(*settings), toy.fit(*settings, "data.target=other.npz")) == ignores


def test_a_baseline_scores_what_that_method_scores_alone(data):
    together = toy.fit(*data, "train.steps=20", "baselines=[source_only, source_target]")
    alone = toy.fit(*data, "train.steps=20", "method=source_target")
    assert together.baselines[1].test == alone.outcome.test
    metrics = json.loads(Path(together.folder, "metrics.json").read_text())
    assert metrics["baselines"]["source_target"]["test"]["accuracy"] == alone.outcome.test.accuracy


def test_training_leaves_the_callers_random_state_alone(data):
    before = torch.get_rng_state()
    toy.fit(*data)
    assert torch.get_rng_state().equal(before)


def test_a_diverging_run_stops_and_saves_no_model(data):
    with pytest.raises(DirlError, match=r"loss/\w+ was not finite"):
        toy.fit(*data, "train={lr: 1e30, optimiser: sgd}", "output=out")
    assert not Path("out/weights.safetensors").exists()

"""A run's saved files are recovered where possible, and rejected when they are damaged or stale."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import dirl
import toy
from dirl import DirlError
from dirl.classification.feature_provider import FeatureProvider
from dirl.report.run_report import write_report
from dirl.runs.directory import RunDirectory
from dirl.training.trainer import Trainer


@pytest.mark.parametrize("name", ["weights.safetensors", "reference.safetensors"])
@pytest.mark.parametrize("byte", [b"\x00", b"\xff", b"\x3f"])
def test_a_file_with_corrupt_trailing_bytes_is_rejected(run, name, byte):
    (run / name).write_bytes((run / name).read_bytes()[:-600] + byte * 600)
    with pytest.raises(DirlError, match=f"{name} is damaged"):
        dirl.load_run(run)


def test_weights_without_a_checksum_are_rejected_if_they_contain_nan():
    file = shutil.copytree(Path(__file__).parent / "run_0_2_0", Path("old")) / "weights.safetensors"
    file.write_bytes(file.read_bytes()[:-600] + b"\xff" * 600)
    with pytest.raises(DirlError, match="is damaged"):
        dirl.load_run("old")


@pytest.mark.parametrize("change", ["a class is renamed", "images are replaced"])
def test_resuming_a_finished_run_on_other_data_is_rejected(data, change):
    toy.fit(*data, "data={shots: 0, test: null}", "output=out")
    images, labels = toy.make_shapes(60, seed=change == "images are replaced")
    np.savez(
        "source.npz", images=images, labels=labels, classes=["z" if "class" in change else "across", "down", "ring"]
    )
    with pytest.raises(DirlError, match="have changed"):
        toy.fit(*data, "data={shots: 0, test: null}", "output=out", resume=True)


def test_missing_metrics_are_recomputed_from_the_final_weights(data, monkeypatch):
    first = toy.fit(*data, "log.report=true", "output=out")
    weights = Path("out/weights.safetensors").read_bytes()
    Path("out/metrics.json").unlink()
    monkeypatch.setattr(Trainer, "train_step", None)
    again = toy.fit(*data, "log.report=true", "output=out", resume=True)
    assert (again.outcome.test, again.verdict) == (first.outcome.test, first.verdict)
    assert Path("out/weights.safetensors").read_bytes() == weights


def test_an_automatically_frozen_run_stays_frozen_when_it_is_resumed(data, monkeypatch):
    monkeypatch.setattr("dirl.autoconfig.backbone_choice.measure_probe_accuracy", lambda *_: 1)
    settings = *data, "model={pretrained: true, frozen: auto}", "train.checkpoint_seconds=0"
    uninterrupted, call = toy.fit(*settings, "output=whole"), Trainer.train_step
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "train_step", lambda trainer, batch: call(trainer, batch) if trainer.step < 3 else 1 / 0)
        with pytest.raises(ZeroDivisionError):
            toy.fit(*settings, "output=out")
    monkeypatch.setattr("dirl.autoconfig.backbone_choice.measure_probe_accuracy", lambda *_: 0)
    assert toy.have_same_weights(uninterrupted, toy.fit(*settings, "output=out", resume=True))


def test_the_report_and_the_verdict_need_only_the_saved_results(run):
    before = {name: (run / name).read_bytes() for name in ("report.html", "metrics.json")}
    shutil.rmtree(run / "tensorboard")
    (run / "report.html").unlink()
    (run / "metrics.json").write_text(json.dumps(json.loads(before["metrics.json"]) | {"verdict": None}))
    write_report(RunDirectory(run))
    assert {name: (run / name).read_bytes() for name in before} == before


def test_the_test_set_is_inferred_once(data, monkeypatch):
    sizes, infer = [], FeatureProvider.infer_images
    monkeypatch.setattr(
        FeatureProvider, "infer_images", lambda *args, **kwargs: sizes.append(len(args[2])) or infer(*args, **kwargs)
    )
    toy.save_npz("test.npz", *toy.make_shapes(31, seed=2, real=True))
    toy.fit(*data, "log.report=true")
    assert sizes.count(31) == 1

"""`dirl.fit` on recipes/detection.yaml, with a tiny network and generated frames."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import dirl
import replayed_graph
import toy
import toy_detection
from dirl import DirlError
from dirl.detection import task as task_module
from dirl.detection.initial_model import build_initial_detector
from dirl.detection.pseudo_labels import LabellingSettings
from dirl.detection.resolve import resolve_detection_recipe
from dirl.detection.run_files import load_detector
from dirl.runs.directory import RunDirectory
from dirl.training.trainer import Trainer

CPU = torch.device("cpu")
DATA = "data.source=renders", "data.target=frames"
SMALL = "detection={cached_scenes: 4, scenes: 3}", "train.batch={source: 4, labelled: 2, unlabelled: 2}"


@pytest.fixture(autouse=True)
def _save_data(_isolate_test):
    toy_detection.save_renders("renders")
    toy_detection.save_frames("frames", 4)


@pytest.fixture
def _accept_every_box(monkeypatch):
    """A network of a few steps has no confident box, so it would have nothing to adapt to."""
    labelling = LabellingSettings(threshold_range=(1e-3, 1e-3), background_threshold=0, min_retention=0)
    defaults = task_module.DetectionTask.__init__.__defaults__
    settings = task_module.TaskSettings(labelling=labelling)
    monkeypatch.setattr(task_module.DetectionTask.__init__, "__defaults__", (*defaults[:-1], settings))


def fit(*overrides, **arguments):
    return dirl.fit(toy_detection.load_recipe(*DATA, *SMALL, *overrides), **arguments)


def resolve_with_overrides(*overrides, device=CPU):
    return resolve_detection_recipe(toy_detection.load_recipe(*DATA, *overrides), device)


def test_a_detector_learns_from_renders_and_unlabelled_frames(tmp_path_factory):
    run = toy_detection.get_trained_run(tmp_path_factory)
    metrics = json.loads((run / "metrics.json").read_text())
    assert 0.15 < metrics["test"]["ap"] <= metrics["test"]["ap50"]
    assert metrics["test"]["ap50"] > 0.6
    assert 0 < metrics["test_before_adaptation"]["ap"] < 1
    assert not (run / "checkpoint.pt").exists()
    assert "Measured AP" in (run / "report.html").read_text()

    curves = toy.read_curves(run / "tensorboard/dirl")
    assert curves["pseudo_labels/boxes_per_frame"][-1][1] > 1
    assert curves["loss/conditional_discriminator"][-1][1] > 0
    rows = sorted((run / "tensorboard/dirl/embeddings").glob("*_metadata.tsv"))[-1].read_text().splitlines()
    assert {row.split("\t")[0] for row in rows[1:]} == {"source", "target"}

    generator = np.random.default_rng(0)
    empty_frames = [toy_detection.make_frame(generator, part_count=0)[0] for _ in range(10)]
    assert len({prediction.path for prediction in dirl.load_run(run).predict(empty_frames)}) <= 1


@pytest.mark.usefixtures("_accept_every_box")
def test_a_run_that_is_stopped_in_each_stage_resumes_to_the_same_weights(monkeypatch):
    settings = "train.checkpoint_seconds=0", "data.labelled=frames.json"
    uninterrupted = fit(*settings, "output=whole", "train.checkpoint_seconds=60")
    train_step, stop_steps = Trainer.train_step, [1, 3, 5]

    def train_until_stopped(self, batch):
        if stop_steps and self.step == stop_steps[0]:
            raise InterruptedError(stop_steps.pop(0))
        return train_step(self, batch)

    monkeypatch.setattr(Trainer, "train_step", train_until_stopped)
    for _ in range(3):
        with pytest.raises((InterruptedError, DirlError)):
            fit(*settings, "output=resumed", resume=True)
    assert not stop_steps
    assert toy.have_same_weights(uninterrupted, fit(*settings, "output=resumed", resume=True))
    assert uninterrupted.metrics.object_size, "it is found from the pilot's boxes"
    assert fit(*settings, "output=whole", resume=True).metrics == uninterrupted.metrics
    with pytest.raises(DirlError, match=r"detection\.objects was 4"):
        fit(*settings, "output=whole", "detection.objects=5", resume=True)


@pytest.mark.usefixtures("_accept_every_box")
@pytest.mark.parametrize("drift_step", [5, 6])
def test_drift_reverts_to_the_weights_from_before_adaptation(monkeypatch, drift_step):
    reasons, snapshots = iter([None] * (drift_step - 4) + ["of a test"]), []
    monkeypatch.setattr(task_module, "describe_drift", lambda *_: next(reasons))
    train_step = Trainer.train_step

    def record_weights(self, batch):
        snapshots.append({key: tensor.clone() for key, tensor in self.task.ema_model.state_dict().items()})
        return train_step(self, batch)

    monkeypatch.setattr(Trainer, "train_step", record_weights)
    result = fit("log={snapshots: 2, embedded: 10}")
    assert len(snapshots) == drift_step
    torch.testing.assert_close(RunDirectory(result.folder).read_weights(), snapshots[4], atol=0, rtol=0)
    assert f"Adaptation drifted by step {drift_step}: of a test" in result.metrics.notes[-1]


@pytest.mark.usefixtures("_accept_every_box")
def test_the_step_replays_as_a_cuda_graph(monkeypatch):
    settings = "train={steps: 10, delay: 0.5}", "pseudo_labels.rounds=2", "data.labelled=frames.json"
    eager = fit(*settings)
    graphs = replayed_graph.install_fake_graphs(monkeypatch)
    assert toy.have_same_weights(eager, fit(*settings))
    assert sum(graph.replay_count for graph in graphs) >= 4


def test_two_processes_train_one_detector():
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    launcher += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1", "-m", "dirl", "train"]
    overrides = [*toy_detection.FAST_OVERRIDES, *DATA, *SMALL, "data.labelled=frames.json"]
    result = subprocess.run(
        [*launcher, "recipes/detection.yaml", *overrides], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("on 2 × cpu") == 1
    assert os.listdir("runs") == ["detection"]
    assert load_detector(RunDirectory(Path("runs/detection")))(torch.rand(1, 3, 48, 64)).scores.isfinite().all()


def test_annotated_scenes_and_real_boxes_train_without_renders():
    toy_detection.save_frames("scenes", 4, seed=2)
    Path("labels.csv").write_text(
        "path,label,x,y,w,h\nframes/000.png,ring,3,6,30,24\nframes/000.png,unknown,60,6,9,9\n"
    )
    overrides = "data.source=scenes.json", "data.labelled=labels.csv", "data.test=frames.json"
    _, data = resolve_with_overrides(*overrides)
    assert (len(data.scenes), len(data.frames), data.labelled_count, len(data.test)) == (4, 4, 1, 3)
    assert data.frames.annotations.labels[0].tolist() == [1, 3]
    assert data.frames.annotations.boxes[0, 0].tolist() == pytest.approx([2, 4, 22, 20])

    result = fit(*overrides, "method=source_target", "log.report=true", "augment.background_folder=scenes")
    assert result.metrics.test.count == 3
    assert toy.read_curves(result.folder / "tensorboard/source_target")["loss/labelled_classification"][0][1] > 0
    assert [row["label"] for row in toy.read_rows(result.folder / "labelled.csv")] == ["ring", "unknown"]


def test_the_boxes_of_the_target_are_not_read():
    _, data = resolve_with_overrides("data.target=frames.json")
    assert len(data.frames) == 4
    assert (data.frames.annotations.labels < 0).all()


def test_one_part_and_no_frames_suffice():
    overrides = "data.class_names={ring: null, square: unknown}", "data.target=null", "method=source_only"
    assert fit(*overrides, "log={report: true, snapshots: 1}").classes == ["disc"]
    assert len(resolve_with_overrides(*overrides)[1].negatives) == 2


def test_a_warm_start_matches_the_classes_by_name():
    parent = toy_detection.save_untrained_run("parent")
    recipe, _ = resolve_with_overrides(f"model.weights={parent}")
    old, new = load_detector(RunDirectory(parent)), build_initial_detector(recipe, ["new", "square", "disc"], False)
    assert new.dense_head.class_output.weight[1:].equal(old.dense_head.class_output.weight[[2, 0]])
    new_rows, old_rows = (model.box_classifier.classifier.head.layers[-1].weight for model in (new, old))
    assert new_rows[1:].equal(old_rows[[2, 0, 3]])
    assert new.encoder.backbone.pos_embed.equal(old.encoder.backbone.pos_embed)


def test_an_untrained_box_output_keeps_the_proposals():
    model = build_initial_detector(resolve_with_overrides()[0], toy_detection.CLASSES, False).eval()
    proposals = torch.tensor([[[4.0, 8, 40, 20], [30, 2, 38, 44]]])
    torch.testing.assert_close(model.classify_boxes(torch.rand(1, 3, 48, 64), proposals).boxes, proposals)


def test_the_device_changes_only_the_budget():
    Path("portrait").mkdir()
    Image.fromarray(np.random.default_rng(0).integers(255, size=(160, 90, 3), dtype=np.uint8)).save("portrait/a.png")
    recipe = dirl.load_recipe("recipes/detection.yaml", ["data.source=renders", "data.target=portrait"])
    on_cpu, on_gpu = (resolve_detection_recipe(recipe, torch.device(name))[0] for name in ("cpu", "cuda"))
    assert on_cpu.detection.frame_size == on_gpu.detection.frame_size == (640, 360)
    assert all(side % 14 == 0 for side in (*on_cpu.detection.proposal_size, *on_gpu.detection.proposal_size))
    assert on_cpu.train.steps < on_gpu.train.steps
    assert on_gpu.detection.cached_scenes == 0 < on_cpu.detection.cached_scenes
    assert (on_cpu.terms, on_cpu.data) == (on_gpu.terms, on_gpu.data)


def test_keys_without_effect_are_named():
    assert (
        "augment.flip, train.focus"
        in resolve_with_overrides("augment.flip=true", "train.focus=0.5")[1].findings.notes[-1]
    )


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.source=frames", "neither transparency nor boxes"),
        ("data.target=null", "needs real frames"),
        ("data.test=frames", "4 frames have no boxes"),
        ("data.labelled=renders", "a label but no box"),
        ("data.shots=1", "does not apply to a detector"),
        ("method=source_target", "needs real boxes"),
        ("baselines=dann", "only source_only"),
        ("model.backbone=convnet", "needs a timm/NAME network"),
        ("detection.object_size=[0.5,0.1]", "smallest and then the largest"),
        ("data.image_size=[24,32]", "crops are square"),
        ("task=classification", "apply only to a detector"),
    ],
)
def test_bad_input_is_refused_before_a_directory_is_made(override, message):
    with pytest.raises(DirlError, match=message):
        fit(override)
    assert not Path("runs").exists()

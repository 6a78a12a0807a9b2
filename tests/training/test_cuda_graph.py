"""The real `GraphedStep`, over a fake of CUDA graphs."""

from pathlib import Path

import pytest

import replayed_graph
import toy
from dirl import DirlError
from dirl.training.cuda_graph import EAGER_STEPS

STEPS = 8
TERMS = """
from dirl.adapt import Losses, Term

class Counting(Term):
    calls = 0

    def forward(self, batch):
        self.calls += 1
        return Losses({"value": self.loss(batch.features.square().mean())})

    def loss(self, size):
        return size * self.calls

class AlwaysReading(Counting):
    def loss(self, size):
        return size / size.item()

class LateReading(Counting):
    def loss(self, size):
        return size / size.item() if self.calls > 3 else size
"""


def write_custom_term(name):
    Path("graph_terms.py").write_text(TERMS)
    return f"terms.own.loss=graph_terms:{name}"


def fit_eager_and_replayed(monkeypatch, *settings):
    settings = "train.lend=0", *settings, f"train.steps={STEPS}", "log.curve_points=4"
    eager = toy.fit(*settings)
    graphs = replayed_graph.install_fake_graphs(monkeypatch)
    return eager, toy.fit(*settings), [graph.replay_count for graph in graphs]


@pytest.mark.parametrize(
    "overrides",
    [
        ["pseudo_labels.threshold=0.3", "camera.effects=preset", "train.precision=bf16"],
        ["model={backbone: dcnet, head: lgm}", "model.dcnet.project_every=3", "method=cdan", "train.clip_norm=1"],
        ["model={pretrained: true, frozen: true}", "pseudo_labels.neighbours=3", "frozen.views=2"],
        ["model={pretrained: true, head: rbf}", "pseudo_labels.neighbours=3", "train.optimiser=sgd"],
    ],
    ids=["images", "decoupled", "frozen", "fine-tuned"],
)
def test_replay_gives_the_eager_weights_and_curves(data, monkeypatch, overrides):
    eager, replayed, replay_counts = fit_eager_and_replayed(monkeypatch, *data, *overrides)
    assert replay_counts == [STEPS - EAGER_STEPS]
    assert toy.have_same_weights(eager, replayed)
    curves = [toy.read_curves(next((result.folder / "tensorboard").iterdir())) for result in (eager, replayed)]
    assert curves[0] == curves[1] != {}


def test_each_stage_of_batch_sizes_has_a_graph_of_its_own(data, monkeypatch):
    settings = *data, "train.steps=15"
    eager, graphs = toy.fit(*settings), replayed_graph.install_fake_graphs(monkeypatch)
    assert toy.have_same_weights(eager, toy.fit(*settings))
    assert [graph.replay_count for graph in graphs] == [6 - EAGER_STEPS, 9 - EAGER_STEPS]


def test_the_fake_notices_state_that_is_kept_in_python(data, monkeypatch):
    eager, replayed, _ = fit_eager_and_replayed(monkeypatch, *data, write_custom_term("Counting"))
    assert not toy.have_same_weights(eager, replayed)


def test_a_step_that_waits_for_the_device_continues_without_a_graph(data, monkeypatch, caplog):
    eager, replayed, replay_counts = fit_eager_and_replayed(monkeypatch, *data, write_custom_term("AlwaysReading"))
    assert replay_counts == [0]
    assert "without a CUDA graph, as the step waits for the device" in caplog.text
    assert toy.have_same_weights(eager, replayed)


def test_a_failed_capture_names_a_remedy_that_works(data, monkeypatch):
    settings = *data, write_custom_term("LateReading"), "train.lend=0", "train.checkpoint_seconds=0", "output=out"
    with monkeypatch.context() as patch:
        replayed_graph.install_fake_graphs(patch)
        with pytest.raises(DirlError, match=r"stream is capturing\)\. Run .* train\.cuda_graph=false --resume\.$"):
            toy.fit(*settings)
    assert toy.fit(*settings, "train.cuda_graph=false", resume=True).outcome.test.count == 30

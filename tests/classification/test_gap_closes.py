"""photos.yaml on fixed features whose domains differ along one long direction, as a frozen backbone's do."""

import numpy as np

import replayed_graph
import toy
from dirl.runs.directory import RunDirectory
from patterns import IMAGE_SHAPE, PatternDataset, fit_frozen


def fit_shifted_photos(**overrides):
    dataset, offset = PatternDataset(), 25 * np.random.default_rng(0).choice([-1, 1], IMAGE_SHAPE)
    photos, labels = dataset.sample_photos()
    photos = (photos + offset).clip(0, 255).astype(np.uint8)
    settings = {"model.features": 64, "train.steps": 100, "log": {"snapshots": 1, "embedded": 100, "report": True}}
    return fit_frozen(dataset.sample_renders(), photos, (photos, labels), **settings | overrides)


def test_dirl_closes_the_gap_of_source_only():
    result = fit_shifted_photos(baselines="source_only")
    gap = result.verdict.gap
    assert gap.after.distance < gap.before.distance / 3
    assert gap.discriminator_accuracy < 0.8
    assert result.verdict.flags == []
    assert RunDirectory(result.folder).read_metrics().verdict.gap == gap


def test_without_the_remedies_the_run_is_flagged(monkeypatch):
    monkeypatch.setattr("dirl.models.whitened_linear.Whitening.from_domains", lambda domains: None)
    unregularised = {"gradient_penalty": 0, "noise": 0}
    verdict = fit_shifted_photos(terms={"marginal": unregularised, "conditional": unregularised}).verdict
    assert {flag.name for flag in verdict.flags} >= {"gap_widened", "discriminator_won"}


def test_a_replayed_graph_gives_the_eager_weights_with_every_remedy(data, monkeypatch):
    terms = [f"terms.{name}={{gradient_penalty: 3, noise: 1}}" for name in ("marginal", "conditional")]
    settings = *data, *terms, "model={pretrained: true, frozen: true}", "train={steps: 8, lend: 0}"
    eager, graphs = toy.fit(*settings), replayed_graph.install_fake_graphs(monkeypatch)
    assert toy.have_same_weights(eager, toy.fit(*settings))
    assert graphs[0].replay_count > 0

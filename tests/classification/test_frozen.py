"""Whole runs on a fixed backbone, whose features are the pixels."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import normalize

import dirl
import toy
from dirl.errors import DirlError
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.ridge import fit_ridge
from dirl.runs.directory import RunDirectory
from patterns import CLASSES, PatternDataset, fit_frozen


def test_dirl_beats_source_only_by_a_wide_margin_and_source_only_is_ridge():
    dataset = PatternDataset()
    source, test = dataset.sample_renders(), dataset.sample_photos(seed=2)
    result = fit_frozen(source=source, target=dataset.sample_photos()[0], test=test, baselines="source_only")
    baseline = result.baselines[0].test.accuracy
    assert result.outcome.test.accuracy > max(0.95, baseline + 0.15)

    renders, photos = (
        result.model.extract_pooled(torch.from_numpy(split[0]).permute(0, 3, 1, 2) / 255) for split in (source, test)
    )
    labels = torch.tensor([CLASSES.index(name) for name in source[1]])
    weights = fit_ridge(LabelledFeatures(renders, labels), LabelledFeatures(photos[:0], labels[:0]), len(CLASSES))
    assert baseline == np.mean(np.array(CLASSES)[(normalize(photos) @ weights).argmax(dim=1)] == test[1])


def test_unknown_samples_among_the_photos_make_new_ones_like_them_unknown_in_the_run_predict_and_eval():
    dataset = PatternDataset()
    target, test = dataset.sample_photos(unknown_class_count=3), dataset.sample_photos(seed=2, unknown_class_count=3)
    result = fit_frozen(source=dataset.sample_renders(), target=target[0], test=test, log={"report": True})
    measured = result.outcome.test.open_set
    assert measured.harmonic_mean > 0.9
    assert RunDirectory(result.folder).read_summary().diagnostics.unknown == pytest.approx(
        target[1].count("unknown"), abs=15
    )

    run = dirl.load_run(result.folder, backbone=nn.Flatten())
    labels = ["unknown" if row.unknown else row.label for row in run.predict(test[0])]
    assert np.mean(np.array(labels) == test[1]) == measured.accuracy
    assert dirl.evaluate(run, test).scored.test.open_set.accuracy == measured.accuracy
    assert all(row.unknown for row in run.predict(PatternDataset(seed=5).sample_photos()[0][:20]))


def test_a_network_from_scratch_learns_unknown_from_labels(data):
    images = toy.make_shapes(90, seed=1, real=True)[0]
    crosses = [
        np.maximum(*toy.make_shapes(60, seed, real=True)[0].reshape(20, 3, 16, 16, 3).swapaxes(0, 1)[:2])
        for seed in (3, 4)
    ]
    settings = {"data.target": np.concatenate([images, crosses[0]]), "data.labelled": (crosses[0], ["unknown"] * 20)}
    overrides = *toy.FAST_OVERRIDES, *data, "data.shots=0", "train.steps=80", "model.width=8", settings
    run = dirl.load_run(dirl.fit(dirl.load_recipe("recipes/small_images.yaml", overrides)).folder)
    assert np.mean([row.unknown for row in run.predict(crosses[1])]) > 0.8
    assert np.mean([row.unknown for row in run.predict("test.npz")]) < 0.2


def test_a_description_of_no_class_and_names_without_siglip_are_refused(data):
    with pytest.raises(DirlError, match=r"'rng' is no class. Did you mean 'ring'"):
        toy.fit(*data, "data.descriptions={rng: a circle}")
    with pytest.raises(DirlError, match=r"named_objects.yaml"):
        toy.fit(*data, "pseudo_labels.names=true")

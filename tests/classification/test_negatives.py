"""`data.negatives` and `render.distractors`: reading them, and training to reject them."""

from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from torch.nn.functional import cross_entropy, pad

import dirl
import toy
from dirl import DirlError
from dirl.autoconfig.resolve import resolve_recipe
from dirl.classification.negatives import compute_outlier_losses
from dirl.data.classes import UNKNOWN
from dirl.rendering.distractors import generate_shape


def make_crosses(count, seed, real):
    """Images of no class: the maximum of a horizontal and a vertical bar."""
    images, labels = toy.make_shapes(3 * count, seed, real=real)
    return np.maximum(images[labels == 0], images[labels == 1])


@pytest.fixture
def meshes():
    for name, mesh in {
        "parts/block.stl": trimesh.creation.box([3, 2, 1]),
        "parts/ring.stl": trimesh.creation.annulus(0.6, 1, 0.3),
        "others/cone.stl": trimesh.creation.cone(1, 2),
    }.items():
        Path(name).parent.mkdir(exist_ok=True)
        mesh.export(name)
    return ["data.source=parts", "render={views: 4, size: 16}", "method=source_only"]


def test_the_outlier_loss_completes_the_cross_entropy_over_one_more_class():
    logits, labels = 3 * torch.randn(30, 4), torch.arange(30) % 6 - 2
    known_losses = cross_entropy(logits, labels.clamp(min=-1), ignore_index=-1, reduction="none")
    expected = cross_entropy(pad(logits, (0, 1)), labels.where(labels != UNKNOWN, 4), ignore_index=-1, reduction="none")
    torch.testing.assert_close(known_losses + compute_outlier_losses(logits, labels), expected)


def test_a_distractor_depends_only_on_its_seed_and_has_an_extent_on_every_axis():
    for seed in range(40):
        first, second = (generate_shape(np.random.default_rng(seed)) for _ in range(2))
        assert np.array_equal(first.vertices, second.vertices)
        assert first.extents.min() > 0.01


def test_negatives_may_be_meshes_and_images_whatever_their_directories(meshes):
    toy.save_class_directories("photos", *toy.make_shapes(6), classes=["block", "other", "unknown"])
    recipe = toy.load_recipe(*meshes, "data.negatives=[others, photos]", "render.distractors=2")
    _, domains = resolve_recipe(recipe, torch.device("cpu"))
    domains.findings.require_sound()
    assert domains.classes == ["block", "ring"]
    assert dict(zip(*np.unique(domains.negatives.labels, return_counts=True), strict=True)) == {UNKNOWN: 66, -1: 4}


@pytest.mark.parametrize(("name", "content"), [("others/broken.stl", b"solid"), ("photos/broken.png", b"no image")])
def test_a_damaged_negative_is_named(meshes, name, content):
    toy.save_class_directories("photos", *toy.make_shapes(3))
    Path(name).write_bytes(content)
    with pytest.raises(DirlError, match=Path(name).name):
        toy.fit(*meshes, "data.negatives=[others, photos]")


@pytest.mark.parametrize("framing", ["free", "box"])
def test_distractors_and_empty_scenes_give_a_finite_loss(meshes, framing):
    settings = "render.distractors=5", "train.batch.source=80", "augment.object_rotation=180"
    curves = toy.read_curves(
        toy.fit(*meshes, *settings, f"augment.framing={framing}").folder / "tensorboard/source_only"
    )
    assert all(0 < value < 10 for _, value in curves["loss/unknown"])


@pytest.mark.parametrize("overrides", [[], ["model.head=lgm"]], ids=["linear", "lgm"])
def test_new_images_like_the_negatives_are_unknown(data, overrides):
    np.savez("crosses.npz", images=make_crosses(20, 5, real=True))
    result = toy.fit(*data, "data.shots=0", "data.negatives=crosses.npz", "train={steps: 150, lr: 0.02}", *overrides)
    run = dirl.load_run(result.folder)
    assert np.mean([row.unknown for row in run.predict(make_crosses(30, 6, real=True))]) > 0.8
    assert np.mean([row.unknown for row in run.predict("test.npz")]) < 0.2


def test_a_method_without_real_labels_does_not_learn_that_real_images_are_unknown(data):
    np.savez("crosses.npz", images=make_crosses(20, 5, real=True))
    trainer, batches = toy.start_training(*data, "method=source_only", "data.negatives=crosses.npz")
    assert trainer.task.provider.negatives
    assert all((batch.source_labels >= 0).all() for batch in batches)

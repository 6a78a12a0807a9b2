import json
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

import dirl
import toy
from browser import LAPTOP, MARKUP, PHONE, needs_chromium, open_page
from dirl.models.backbones import BACKBONES

DEGRADATIONS = {
    "noisier": lambda images, level: images + np.random.default_rng(level).normal(0, 12 * level, images.shape),
    "more blurred": lambda images, level: np.stack([cv2.GaussianBlur(image, (0, 0), 0.7 * level) for image in images]),
    "darker": lambda images, level: images * 0.6**level,
}


@pytest.fixture
def model_overrides():
    """Return overrides for a small backbone. Its random filters are sensitive to brightness, blur and noise."""
    torch.save(BACKBONES["convnet"].factory(8).state_dict(), "backbone.pt")
    return ["model={backbone: convnet, width: 8}", "model.weights=backbone.pt", "data.image_size=16"]


def save_arrays(name, images, **arrays):
    np.savez(name, images=images.clip(0, 255).astype(np.uint8), **arrays)
    return f"{name}.npz"


def test_two_halves_of_a_set_have_no_gap(model_overrides):
    images = toy.make_shapes(200)[0][np.random.default_rng(0).permutation(200)]
    gap = dirl.shift(save_arrays("a", images[:100]), save_arrays("b", images[100:]), overrides=model_overrides)
    assert abs(gap.distance) < 2 * gap.measures["energy_distance_error"] < 0.05
    assert dirl.shift("a.npz", "a.npz", overrides=model_overrides).distance == pytest.approx(0, abs=1e-4)
    assert len(gap.findings) == 1
    assert "may be chance" in gap.findings[0]
    assert gap.folder == Path("runs/shift")


@pytest.mark.parametrize("kind", DEGRADATIONS)
def test_the_gap_increases_with_degradation_and_the_cause_is_named(model_overrides, kind):
    clean = save_arrays("a", images := toy.make_shapes(45)[0])
    gaps = [
        dirl.shift(clean, save_arrays("b", DEGRADATIONS[kind](images, level)), overrides=model_overrides)
        for level in (1, 2, 4)
    ]
    assert 0 < gaps[0].distance < gaps[1].distance < gaps[2].distance
    assert all(f"B is {kind}" in "".join(gap.findings) for gap in gaps)


def test_a_run_supplies_its_features_and_predictions_to_the_projector(cli, run):
    toy.save_class_directories("a", *toy.make_shapes(30), classes=toy.SPECIAL_NAMES)
    result = cli("shift", "a", "test", "--run", run, "--out", "gap", "log.embedded=45")
    metrics = json.loads(Path("gap/metrics.json").read_text())
    assert f"The gap is {metrics['shift']['energy_distance']:z.3f}" in result.stdout
    assert (metrics["images"], sorted(metrics["class_distances"])) == ([30, 45], sorted(toy.SPECIAL_NAMES))
    assert metrics["shift"]["knn_accuracy"] > 0.9
    assert toy.read_curves("gap")["shift/knn_accuracy"] == [(0, pytest.approx(metrics["shift"]["knn_accuracy"]))]
    rows = [line.split("\t") for line in Path("gap/embeddings/000_metadata.tsv").read_text("utf-8").splitlines()[1:]]
    assert [row[0] for row in rows] == ["source"] * 30 + ["target"] * 45
    assert np.mean([row[3] == "yes" for row in rows]) > 0.9
    assert Image.open("gap/embeddings/sprite.jpg").size == (9 * 32, 9 * 32)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["test", "absent"], "B: "),
        (["test", "one.npz"], "at least 2 images"),
        (["test", "test", "--out", "test"], "not an empty directory"),
        (["test", "test", "model.backbone=convnet", "data.image_size=16"], "is not trained"),
        (["test", "test", "--run", "run", "data.image_size=32"], "A run has its own"),
        (["test", "test", "--backbone", "timm/resnet18"], "model.backbone=NAME"),
    ],
)
def test_an_invalid_argument_is_reported_and_nothing_is_written(cli, run, arguments, message):
    save_arrays("one", toy.make_shapes(1)[0])
    assert message in cli("shift", *arguments).stderr
    assert not Path("runs").exists()


def test_an_unreadable_image_is_skipped_with_the_suggested_override(cli, model_overrides):
    toy.save_class_directories("test", *toy.make_shapes(9))
    Path("test/broken.png").write_bytes(b"no picture")
    assert "data.skip_bad=true" in cli("shift", "test", "test", *model_overrides).stderr
    assert "Skipped" in cli("shift", "test", "test", *model_overrides, "data.skip_bad=true").stderr


@needs_chromium
def test_the_page_lists_the_photos_least_similar_to_any_render_first(model_overrides):
    (images, labels), photos = toy.make_shapes(30), toy.make_shapes(30, seed=1)[0]
    photos[7] = 255 * (np.indices((16, 16)).sum(axis=0) % 2)[..., None]
    names = np.array(MARKUP)[labels]
    gap = dirl.shift(
        save_arrays("<b>a", images, labels=names), save_arrays("b", photos, labels=names), overrides=model_overrides
    )
    for device in (LAPTOP, PHONE):
        with open_page(gap.page, device) as page:
            expect(page.locator("#gap h2, .finding")).to_have_text(gap.findings)
            assert page.locator("#unlike-a figure").first.get_attribute("title") == "7"
            assert page.locator("#appearance polyline").count() == 2 * len(gap.appearance)
            assert sorted(page.locator("#classes td:first-child").all_text_contents()) == sorted(MARKUP)
            page.locator("#panels svg").press("ArrowRight")
            expect(page.locator("#details")).to_contain_text("label: ")

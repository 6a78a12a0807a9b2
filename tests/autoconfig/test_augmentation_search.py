from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import dirl
import toy
from dirl.autoconfig import augmentation_search
from dirl.autoconfig.automatic_keys import find_automatic_keys
from dirl.autoconfig.resolve import resolve_recipe

# The `draw_ellipse` arguments of two classes, keyed by the attribute in which they differ.
CLASS_PAIRS = {
    "colour": ({"fill": (200, 40, 40)}, {"fill": (40, 140, 40)}),
    "lightness": ({"fill": (110,) * 3}, {"fill": (190,) * 3}),
    "size": ({"size": 0.55}, {"size": 0.7}),
    "aspect_ratio": ({"aspect": 1}, {"aspect": 0.84}),
    "orientation": ({"aspect": 0.4, "angle": 0}, {"aspect": 0.4, "angle": 20}),
    "mirrored": ({"aspect": 0.4, "angle": -30}, {"aspect": 0.4, "angle": 30}),
    "spot": ({}, {"has_spot": True}),
    "shape": ({"aspect": 1}, {"aspect": 0.25}),
}


def draw_ellipse(rng, fill=(170,) * 3, size=0.7, aspect=1, angle=0, has_spot=False):
    image = Image.new("RGBA", (128, 128))
    draw, (x, y), radius = ImageDraw.Draw(image), 64 + rng.uniform(-4, 4, 2), 64 * size
    draw.ellipse([x - radius, y - radius * aspect, x + radius, y + radius * aspect], fill)
    if has_spot:
        x, y = np.array([x, y]) + rng.uniform(-20, 20, 2)
        draw.ellipse([x - 4, y - 4, x + 4, y + 4], (100,) * 3)
    return np.asarray(image.rotate(angle).resize((32, 32), Image.BILINEAR))


def save_source(difference):
    """Save the two classes of `CLASS_PAIRS[difference]`, and return the overrides that train on them."""
    rng = np.random.default_rng(0)
    images = [draw_ellipse(rng, **arguments) for arguments in CLASS_PAIRS[difference] for _ in range(16)]
    toy.save_class_directories("source", images, np.arange(32) // 16, classes="ab")
    return ["data.source=source", "data.image_size=32", "method=source_only"]


def find_changed_values(*overrides):
    recipe = toy.load_recipe(*overrides)
    resolved, _ = resolve_recipe(recipe, torch.device("cpu"))
    changed = {name: value for name, value in resolved.augment if value != getattr(recipe.augment, name)}
    return changed | ({} if resolved.model.normalise == "channel" else {"normalise": resolved.model.normalise})


@pytest.mark.parametrize(
    ("difference", "harmful", "harmless"),
    [
        ("colour", {"grey", "normalise"}, {"scale", "rotation", "stretch"}),
        ("lightness", {"object_shade"}, {"scale", "rotation", "grey"}),
        ("size", {"scale", "object_size"}, {"grey", "rotation", "normalise"}),
        ("aspect_ratio", {"stretch"}, {"grey", "scale", "normalise"}),
        ("orientation", {"rotation"}, {"grey", "scale", "normalise"}),
        ("spot", {"noise"}, {"grey", "rotation"}),
    ],
)
def test_only_harmful_operations_are_limited(difference, harmful, harmless):
    changed = find_changed_values(*save_source(difference), "augment.at_most.noise=1")
    assert changed.keys() & (harmful | harmless) == harmful


@pytest.mark.parametrize(
    ("difference", "pool"), [("shape", "own"), ("colour", "colour"), ("size", "layout"), ("mirrored", "layout")]
)
def test_frozen_backbone_pooling_restores_the_discriminative_cue(difference, pool):
    frozen_model = "model={backbone: timm/vit_tiny_patch16_224, width: null, frozen: true, pool: auto}"
    recipe = toy.load_recipe(*save_source(difference), frozen_model)
    assert resolve_recipe(recipe, torch.device("cpu"))[0].model.pool == pool


def test_nothing_is_limited_if_the_classes_stay_separable():
    assert find_changed_values(*save_source("shape"), "augment.object_size=[0.55,0.95]") == {}


def test_renders_with_a_wide_margin_are_enlarged():
    assert find_changed_values(*save_source("shape"))["object_size"] == pytest.approx((0.55 / 0.7, 1.3), abs=0.03)


def test_explicit_keys_are_not_changed():
    changed = find_changed_values(*save_source("colour"), "augment.grey=0.2", "model.normalise=channel")
    assert not changed.keys() & {"grey", "normalise"}


def test_limit_is_reported_by_check_and_applied_by_compare_and_fit(cli, monkeypatch):
    # Each command repeats the search, so restrict it to the operations that affect size.
    monkeypatch.setattr(augmentation_search, "OPERATION_GROUPS", [("object_size", "scale")])
    overrides = [*toy.FAST_OVERRIDES, *save_source("size")]
    toy.save_class_directories("test", [draw_ellipse(np.random.default_rng(1))], [1], classes="ab")
    output = " ".join(cli("check", "recipes/small_images.yaml", *overrides).output.split())
    assert "augment.scale=" in output
    assert "not 0.3" in output
    assert "'a' and 'b'" in output
    recipe = dirl.load_recipe("recipes/small_images.yaml", [*overrides, "data.test=test"])
    dirl.compare([recipe], seeds=1, out="compared")
    run_directory = Path("compared/small_images/source_only/seed-0")
    saved_recipe = dirl.load_recipe(run_directory / "recipe.yaml", ["output=again"])
    assert saved_recipe.augment.scale < 0.3
    assert find_automatic_keys(saved_recipe) <= {"render.views", "render.size", "render.scale"}
    assert toy.have_same_weights(run_directory, dirl.fit(saved_recipe))


def test_upper_bound_is_the_default_unless_the_key_is_set():
    assert toy.load_recipe("data.source=fonts").augment.blur == 0.25
    assert toy.load_recipe("data.source=fonts", "augment.blur=0.5").augment.blur == 0.5
    with pytest.raises(dirl.DirlError, match=r"Did you mean .augment\.blur"):
        toy.load_recipe("data.source=fonts", "augment.at_most.blurr=0.1")

"""`model.frozen=auto` and the fine-tuning plan, with a backbone that needs no download."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot

import dirl
from dirl.autoconfig import fine_tuning_plan
from dirl.autoconfig.automatic_keys import find_automatic_keys
from dirl.autoconfig.fine_tuning_plan import BackboneCost, plan_fine_tuning
from dirl.autoconfig.frozen_probe import RIDGE_PENALTY, compute_leave_one_out_scores
from dirl.autoconfig.resolve import resolve_recipe

CPU, GPU = torch.device("cpu"), torch.device("cuda")
VIT_SMALL = BackboneCost(flops_per_pixel=220_000, block_count=12)


def make_images(count, seed, is_linear):
    """Return images with two flat halves. The class is the left half's sign, or else whether the signs differ."""
    generator = np.random.default_rng(seed)
    signs = generator.choice([-1, 1], (count, 2))
    images = 128 + 60 * signs.repeat(4, axis=1)[:, None, :, None] + generator.normal(0, 8, (count, 8, 8, 3))
    return images.astype(np.uint8), (signs[:, 0] > 0 if is_linear else signs[:, 0] != signs[:, 1]).astype(int)


def build_linear_backbone():
    """Its outputs are linear in the pixels, as the biases keep each ReLU active, until it is fine-tuned."""
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(8 * 8 * 3, 32), nn.ReLU())
    nn.init.constant_(backbone[1].bias, 3)
    return backbone


def load_recipe(is_linear, **overrides):
    data = {"source": make_images(200, 0, is_linear), "target": make_images(60, 1, is_linear)[0]}
    data |= {"test": make_images(60, 2, is_linear), "image_size": 8}
    settings = {"data": data, "model.pretrained": True, "log": {"snapshots": 0, "report": False}, "train.device": "cpu"}
    return dirl.load_recipe("recipes/photos.yaml", [settings, overrides])


def plan_for(device, *overrides, class_count=15):
    recipe = dirl.load_recipe("recipes/photos.yaml", ["data.source=.", *overrides])
    return plan_fine_tuning(recipe, find_automatic_keys(recipe), VIT_SMALL, class_count, device)


def test_the_leave_one_out_scores_are_those_of_separate_regressions():
    features, labels = torch.randn(12, 5).double(), torch.arange(12) % 3
    for row, scores in enumerate(compute_leave_one_out_scores(features, labels, 3)):
        others = torch.arange(12) != row
        moments = features[others].T @ features[others] + RIDGE_PENALTY * torch.eye(5)
        weights = torch.linalg.solve(moments, features[others].T @ one_hot(labels[others]).double())
        torch.testing.assert_close(scores, features[row] @ weights)


@pytest.mark.parametrize("device", [CPU, GPU])
def test_a_backbone_that_separates_the_source_stays_frozen_on_any_device(device):
    recipe, _ = resolve_recipe(load_recipe(is_linear=True), device, build_linear_backbone())
    assert (recipe.model.frozen, recipe.train.steps, recipe.pseudo_labels.neighbours) == (True, 500, 20)


def test_a_backbone_that_does_not_is_fine_tuned_and_its_stored_recipe_sets_every_choice(monkeypatch):
    budget = replace(fine_tuning_plan.CPU_BUDGET, teraflops=2e-4, backbone_lr=0.02)
    monkeypatch.setattr(fine_tuning_plan, "CPU_BUDGET", budget)
    recipe = load_recipe(is_linear=False)
    result = dirl.fit(recipe, build_linear_backbone())
    assert result.outcome.test.accuracy > 0.95
    stored = dirl.load_run(result.folder, backbone=build_linear_backbone()).recipe
    assert (stored.model.frozen, stored.auto_keys, stored.train.early_stopping) == (False, [], True)
    assert dirl.fit(recipe, build_linear_backbone(), resume=True).folder == result.folder
    images, labels = make_images(60, 3, is_linear=False)
    adapted = dirl.adapt_run(result.folder, images, "adapted", {"data.test": (images, labels)}, build_linear_backbone())
    assert adapted.outcome.test.accuracy > 0.95


def test_auto_does_not_fine_tune_far_beyond_the_budget():
    recipe, domains = resolve_recipe(load_recipe(False, train={"steps": 10**12}), CPU, build_linear_backbone())
    assert recipe.model.frozen is True
    assert any("do not suit fine-tuning" in note for note in domains.findings.notes)


def test_the_device_changes_only_the_budget():
    cpu_values, gpu_values = (plan_for(device).values for device in (CPU, GPU))
    assert cpu_values.keys() == gpu_values.keys() == fine_tuning_plan.PLANNED_KEYS
    assert fine_tuning_plan.FIXED_VALUES.items() <= cpu_values.items() & gpu_values.items()
    assert cpu_values["model.trained_blocks"] < 12
    assert gpu_values["model.trained_blocks"] is None


def test_keys_that_the_recipe_sets_stand_and_the_steps_follow_them():
    default_plan, plan = plan_for(CPU), plan_for(CPU, "data.image_size=56", "augment.scale=0")
    assert not {"data.image_size", "augment.scale"} & plan.values.keys()
    assert plan.values["train.steps"] == pytest.approx(4 * default_plan.values["train.steps"], rel=0.05)
    assert plan_for(CPU, class_count=60).values["train.steps"] > 1.9 * default_plan.values["train.steps"]

"""The examples of docs/components.md, and the effect of each option of the heads and of DCNet in its training loop."""

import inspect
import re
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

import toy
from dirl.models import DecoupledConv2d, LgmHead, LinearHead, RbfHead
from dirl.recipe.training import DcnetConfig

PAGE = Path(__file__).parents[2] / "docs" / "components.md"
FEATURE_DIM, CLASS_COUNT = 8, 3
# For each option: a value other than the default, and the other options under which it applies.
HEAD_OPTIONS = {
    (LinearHead, "hidden"): ((4,), {}),
    (LgmHead, "margin"): (1.0, {}),
    (LgmHead, "likelihood_weight"): (1.0, {}),
    (LgmHead, "priors"): ([1, 2, 7], {}),
    (LgmHead, "learn_variances"): (True, {}),
    (LgmHead, "variance_floor"): (0.9, {"learn_variances": True}),
    (RbfHead, "gamma"): (2.0, {}),
    (RbfHead, "scale"): (2.0, {}),
}
DCNET_OPTIONS = {
    "magnitude": ("log", {}),
    "angular": ("linear", {}),
    "weighting": ("joint", {}),
    "alpha": (3.0, {"magnitude": "mixed"}),
    "beta": (2.0, {"magnitude": "segmented"}),
    "k": (1.0, {"angular": "sigmoid"}),
    "learn": ([], {}),
    "project_every": (1, {}),
    "weighted_gradients": (True, {}),
    "orthonormality": (1.0, {}),
}


@cache
def run_examples():
    namespace = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", PAGE.read_text("utf-8"), re.DOTALL)), namespace)
    return namespace


@cache
def make_images(seed, real):
    images, labels = map(torch.from_numpy, toy.make_shapes(18, seed, real=real))
    return images.permute(0, 3, 1, 2) / 255, labels


def train_model(head_class=LinearHead, head_options=None, layer_options=None, step_count=4):
    train = run_examples()["train"]
    torch.manual_seed(0)
    layer = DecoupledConv2d(3, FEATURE_DIM, 5, stride=2, **layer_options or {})
    encoder = nn.Sequential(layer, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(FEATURE_DIM))
    head = head_class(FEATURE_DIM, CLASS_COUNT, **head_options or {})
    torch.manual_seed(1)
    batches = [(*make_images(0, False), make_images(1, False)[0])] * step_count
    train(encoder, head, batches, FEATURE_DIM, CLASS_COUNT, lr=0.05)
    return nn.Sequential(encoder, head)


def compute_filter_difference(first, second):
    """Compare the filters' directions, so that a projection counts only through its effect on later steps."""
    first, second = (nn.functional.normalize(model[0][0].weight.flatten(1)) for model in (first, second))
    return (first - second).abs().max()


@pytest.mark.parametrize("head_class", [LinearHead, LgmHead, RbfHead])
def test_the_loop_learns_the_unlabelled_images_with_each_head(head_class):
    images, labels = make_images(1, False)
    assert (train_model(head_class, step_count=40)(images).argmax(dim=1) == labels).float().mean() > 0.85


def test_the_loop_is_deterministic_and_every_option_has_a_case():
    assert compute_filter_difference(train_model(), train_model()) == 0
    assert DCNET_OPTIONS.keys() == DcnetConfig.model_fields.keys()
    heads = LinearHead, LgmHead, RbfHead
    assert {*HEAD_OPTIONS} == {(head, name) for head in heads for name in [*inspect.signature(head).parameters][2:]}


@pytest.mark.parametrize(("head_class", "name"), HEAD_OPTIONS)
def test_each_head_option_changes_training(head_class, name):
    value, options = HEAD_OPTIONS[head_class, name]
    default, changed = train_model(head_class, options), train_model(head_class, options | {name: value})
    assert compute_filter_difference(default, changed) > 1e-5


@pytest.mark.parametrize("name", DCNET_OPTIONS)
def test_each_dcnet_option_changes_training(name):
    value, options = DCNET_OPTIONS[name]
    default, changed = train_model(layer_options=options), train_model(layer_options=options | {name: value})
    assert compute_filter_difference(default, changed) > 1e-5

import pytest
import torch

import toy
from dirl.autoconfig.resolve import resolve_recipe
from dirl.runs.initial_model import build_initial_model


@pytest.mark.parametrize("head", ["head: linear", "head_options: {hidden: [3]}", "head: lgm", "head: rbf"])
def test_the_head_keeps_each_class_by_name(head):
    images, _ = toy.make_shapes(12)
    settings = f"model={{{head}}}", "method=source_only", "train.steps=2"
    parent = toy.fit(*settings, {"data.source": (images, [*"bcd"] * 4)})
    recipe = toy.load_recipe(*settings, {"data.source": (images, [*"abd"] * 4), "model.weights": parent.folder})
    model, _ = build_initial_model(*resolve_recipe(recipe, torch.device("cpu")), None)
    views = torch.rand(5, 3, 16, 16)
    torch.testing.assert_close(model.eval()(views)[:, 1:], parent.model(views)[:, [0, 2]])

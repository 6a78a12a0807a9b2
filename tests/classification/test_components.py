"""Backbones, heads and starting points, through whole runs."""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
from safetensors.torch import load_file, save_file
from torch import nn

import dirl
import toy
import toy_detection
from dirl import DirlError
from dirl.models.backbones.libraries import build_library_backbone
from dirl.models.build import build_model
from dirl.recipe.bundled import list_bundled_recipes
from dirl.recipe.training import ModelConfig

NO_TRAINING = "train={lr: 1e-12, weight_decay: 0, steps: 1}"
TINY_VIT = "model={backbone: timm/vit_tiny_patch16_224, backbone_options: {depth: 1}}"


def build_custom_classifier():
    return nn.Sequential(nn.Conv2d(3, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, 3))


def wrap_state(prefix, state):
    return {"state_dict": {prefix + name: tensor for name, tensor in state.items()}}


def assert_reopens(result, **supplied):
    images = torch.rand(3, 3, *dirl.load_run(result.folder, **supplied).recipe.data.image_size)
    torch.testing.assert_close(dirl.load_run(result.folder, **supplied).model(images), result.model(images))


@pytest.mark.parametrize("head", ["linear", "lgm", "rbf"])
@pytest.mark.parametrize("backbone", ["convnet", "dcnet"])
def test_every_head_learns_on_both_small_backbones(data, backbone, head):
    result = toy.fit(*data, f"model={{backbone: {backbone}, head: {head}}}", "train={steps: 90, lr: 0.02}")
    assert result.outcome.test.accuracy > 0.9
    assert_reopens(result)


@pytest.mark.parametrize(
    "settings",
    [
        ["model.backbone=dcnet_resnet32", "method=dann"],
        ["model.backbone=timm/test_resnet", "model.decouple=true", "model.head=lgm"],
        [TINY_VIT, "data.image_size=[32, 48]", "model.head=rbf"],
        ["model.backbone=torchvision/shufflenet_v2_x0_5", "method=source_target"],
        ["model.backbone=torchvision/googlenet", "data.image_size=32", "method=source_only"],
    ],
)
def test_other_backbones_train_and_reopen(data, settings):
    assert_reopens(toy.fit(*data, *settings, "model.pretrained=false", "train.steps=2"))


def test_a_torchvision_transformer_takes_the_runs_image_size():
    with torch.device("meta"):
        network = build_library_backbone(ModelConfig(backbone="torchvision/vit_b_16"), (32, 32), download=False)
        assert network.module(torch.zeros(2, 3, 32, 32)).shape == (2, 768)


def test_pretrained_timm_weights_come_with_their_own_normalisation():
    toy.require_download("timm/resnet18.a1_in1k")
    model = build_model(ModelConfig(backbone="timm/resnet18.a1_in1k"), 3, (32, 32))
    reference, images = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=0), torch.rand(2, 3, 32, 32)
    normalise = torchvision.transforms.Normalize(reference.pretrained_cfg["mean"], reference.pretrained_cfg["std"])
    torch.testing.assert_close(
        model.eval().extract_pooled(images), reference.eval()(normalise(images)), atol=1e-4, rtol=1e-4
    )


def test_pretrained_torchvision_weights_load_and_a_failed_download_names_the_remedy(monkeypatch):
    settings, state = ModelConfig(backbone="torchvision/resnet18"), torchvision.models.resnet18().state_dict()
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: state)
    assert build_model(settings, 3, (32, 32)).backbone.conv1.weight.equal(state["conv1.weight"])
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: Path("none").read_bytes())
    with pytest.raises(DirlError, match=r"Offline, give a weights file as model\.weights"):
        build_model(settings, 3, (32, 32))


@pytest.mark.parametrize("damaged", [b"", b"PK\x03\x04" + bytes(99), b"<html>Forbidden</html>"])
@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_a_damaged_download_names_the_remedy(monkeypatch, library, damaged):
    Path("cut").write_bytes(damaged)
    monkeypatch.setattr(torchvision.models.WeightsEnum, "get_state_dict", lambda *_, **__: torch.load("cut"))
    monkeypatch.setattr(timm.models._builder, "load_state_dict_from_hf", lambda *_, **__: load_file("cut"))
    with pytest.raises(DirlError, match="weights are damaged"):
        build_model(ModelConfig(backbone=f"{library}/resnet18"), 3, (32, 32))


def test_squeezenet_loses_its_classifier():
    model = build_model(ModelConfig(backbone="torchvision/squeezenet1_1", pretrained=False), 3, (32, 32))
    assert model.bottleneck[0].in_features == 512


def test_a_network_that_caches_attention_biases_is_scored_as_it_is_saved(data):
    small = "{embed_dim: [16, 32], num_heads: [1, 1], depth: [1, 1], key_dim: 8}"
    network = f"model={{backbone: timm/levit_128s, pretrained: false, backbone_options: {small}}}"
    result = toy.fit(*data, network, "data.image_size=64", "train={steps: 4, lr: 0.1}", "log.snapshots=1")
    assert_reopens(result)


def test_a_local_file_replaces_a_transformers_download_at_another_size(data):
    state = timm.create_model("vit_tiny_patch16_224", depth=1).state_dict()
    save_file(state, "vit.safetensors")
    model = toy.fit(*data, TINY_VIT, "model.weights=vit.safetensors", "data.image_size=32", NO_TRAINING).model
    torch.testing.assert_close(model.backbone.blocks[0].attn.qkv.weight, state["blocks.0.attn.qkv.weight"])
    assert model.normalise.std.flatten().tolist() == [0.5] * 3


def test_an_own_module_is_copied_loses_its_last_layer_and_must_be_supplied_again(data):
    network = build_custom_classifier()
    before = deepcopy(network.state_dict())
    result = toy.fit(*data, "baselines=source_only", backbone=network)
    torch.testing.assert_close(network.state_dict(), before)
    assert result.model.bottleneck[0].in_features == 24
    with pytest.raises(DirlError, match="Pass it again"):
        dirl.load_run(result.folder)
    assert_reopens(result, backbone=build_custom_classifier())


def test_an_own_factory_may_name_types_that_only_a_type_checker_imports(data):
    Path("typed_parts.py").write_text(
        "from torch.nn import Linear\n"
        "def head(features: int, classes: int, bias: Switch = True) -> Module:\n"
        "    return Linear(features, classes, bias)\n"
    )
    assert (
        toy.fit(*data, "model={head: 'typed_parts:head', head_options: {bias: false}}").model.head.module.bias is None
    )


def test_opening_a_run_never_imports_what_it_names(data):
    Path("named_parts.py").write_text("from torch.nn import Flatten, Linear\n")
    result = toy.fit(*data, "model={backbone: 'named_parts:Flatten', head: 'named_parts:Linear'}")
    del sys.modules["named_parts"]
    for supplied in ({}, {"backbone": nn.Flatten()}):
        with pytest.raises(DirlError, match="Pass it again"):
            dirl.load_run(result.folder, **supplied)
    assert_reopens(result, backbone="torch.nn:Flatten", head="torch.nn:Linear")
    assert "named_parts" not in sys.modules


@pytest.mark.parametrize("wrap", [dict, *(partial(wrap_state, item) for item in ("module.", "_orig_mod.module."))])
def test_a_classifier_trained_elsewhere_is_the_starting_point(data, wrap):
    state = build_custom_classifier().state_dict()
    torch.save(wrap(state), "sim.pt")
    model = toy.fit(*data, "model.weights=sim.pt", NO_TRAINING, backbone=build_custom_classifier()).model
    torch.testing.assert_close(model.backbone[0].weight, state["0.weight"])


def test_an_earlier_run_is_the_starting_point(data):
    earlier = toy.fit(*data, "method=source_only")
    for start in (earlier.folder, earlier.folder / "weights.safetensors"):
        later = toy.fit(*data, f"model.weights={start}", NO_TRAINING)
        torch.testing.assert_close(list(later.model.parameters()), list(earlier.model.parameters()))
    np.savez("renamed.npz", images=toy.make_shapes(9)[0], labels=np.arange(9) % 3)
    renamed = toy.fit(
        "data.source=renamed.npz", "method=source_only", f"model.weights={earlier.folder}", NO_TRAINING
    ).model
    torch.testing.assert_close(list(renamed.backbone.parameters()), list(earlier.model.backbone.parameters()))
    with pytest.raises(DirlError, match=r"backbone.1.weight is \[4, 8, 3, 3\] where the model has \[8, 8, 3, 3\]"):
        toy.fit(*data, f"model.weights={earlier.folder}", "model.width=8")


@pytest.mark.parametrize("frozen", [True, False])
def test_a_trained_backbone_adapts_by_neighbours_and_the_saved_model_scores_the_same_alone(data, frozen):
    earlier = toy.fit(*data, "method=source_only", "train={steps: 60, lr: 0.02}")
    settings = f"model={{frozen: {frozen}, weights: {earlier.folder}}}", "pseudo_labels.neighbours=5", "data.shots=0"
    result = toy.fit(*data, *settings, "train.steps=40", "frozen.images=40", "log.snapshots=1", "baselines=dann")
    before, after = (load_file(item.folder / "weights.safetensors") for item in (earlier, result))
    assert all(before[name].equal(after[name]) for name in before if name.startswith("backbone.")) == frozen
    predictions = [item.label for item in dirl.load_run(result.folder).predict("test.npz")]
    assert np.mean(np.array(predictions) == toy.CLASSES * 10) == result.outcome.test.accuracy > 0.9


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.head=lmg", "Choose from: linear, lgm, rbf"),
        ("model.backbone=dcnt", "Did you mean 'dcnet'.*timm/NAME"),
        ("model.backbone=timm/resnett18", "Did you mean 'resnet18'"),
        ("model.backbone=timm/resnet18.a1", "resnet18.a1_in1k"),
        ("model.backbone=timm/hf-hub:someone/model", "timm has no model"),
        ("model.backbone=torchvision/resnet5", "Choose from: alexnet"),
        ("model.backbone=pathlib:Path.cwd", "must return a torch.nn.Module"),
        ("model={backbone: torchvision/alexnet, pretrained: false}", "does not take 3×16×16 images"),
        ("model={head: lgm, head_options: {margn: 1}}", "Did you mean 'model.head_options.margin'"),
        ("model={head: lgm, head_options: {priors: [1, 2]}}", "one for each of 3 classes"),
        ("model.frozen=true", "not trained"),
        ("model.weights=source.npz", "holds more than weights"),
        ("model.weights=nowhere.pt", "does not exist"),
    ],
)
def test_a_bad_component_is_named_before_anything_is_written(data, override, message):
    with pytest.raises(DirlError, match=message):
        toy.fit(*data, override)
    assert not Path("runs").exists()


@pytest.mark.parametrize("name", list_bundled_recipes())
def test_every_shipped_recipe_starts_and_steps(data, name):
    recipe = dirl.load_recipe(name, data)
    if recipe.task == "detection":
        source, test = toy_detection.save_renders("renders"), toy_detection.save_frames("frames")
        overrides = f"data={{source: {source}, target: frames, test: {test}}}", "train.steps=2"
        assert dirl.fit(dirl.load_recipe(name, [*toy_detection.FAST_OVERRIDES, *overrides])).metrics.test.count == 8
        return
    small = [item for item in toy.FAST_OVERRIDES if not item.startswith("model.features")]
    if recipe.model.backbone.startswith(("timm/", "torchvision/")):
        small += ["model={backbone: timm/test_resnet, pretrained: false, backbone_options: {}}"]
    result = dirl.fit(dirl.load_recipe(name, [*data, *small, "train.steps=2", "baselines=[]"]))
    assert result.outcome.test.count == 30
    assert all(item.isfinite().all() for item in result.model.parameters())

import pytest
import torch
from safetensors.torch import load_file

import toy
from dirl import DirlError

TINY_VIT = "model={backbone: timm/test_vit, pretrained: false, backbone_options: {depth: 3}}", "data.image_size=32"


def test_only_the_last_blocks_and_the_layers_after_them_train(data):
    settings = *data, *TINY_VIT, "model.trained_blocks=1", "train.steps=2"
    initial_state = toy.start_training(*settings)[0].task.model.state_dict()
    state = load_file(toy.fit(*settings).folder / "weights.safetensors")
    changed_keys = {key for key in state if not torch.allclose(state[key], initial_state[key], rtol=0, atol=1e-7)}
    assert "backbone.blocks.2.mlp.fc1.weight" in changed_keys
    assert all(key.startswith(("backbone.blocks.2.", "backbone.norm.", "bottleneck.", "head.")) for key in changed_keys)


def test_a_network_without_blocks_is_refused(data):
    with pytest.raises(DirlError, match=r"model\.trained_blocks needs a timm vision transformer"):
        toy.fit(*data, "model.trained_blocks=2")

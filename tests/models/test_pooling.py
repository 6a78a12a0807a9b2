from pathlib import Path

import pytest
import timm
import torch
from torch import nn

import dirl
import toy
from dirl.models.pooling import POOLS, pool_centre, skip_last_patches

VIT_OVERRIDE = "model={backbone: timm/vit_tiny_patch16_224, pretrained: true, frozen: true, pool: auto, width: null}"


def test_centre_pooling_is_a_gaussian_weighted_mean_of_the_feature_map():
    maps = torch.randn(2, 5, 6, 9)
    y, x = torch.meshgrid((torch.arange(6) - 2.5) / 6, (torch.arange(9) - 4) / 9, indexing="ij")
    weights = torch.exp(-(x**2 + y**2) / (2 / 8**2))
    torch.testing.assert_close(pool_centre(nn.Identity(), maps), (maps * weights).sum((2, 3)) / weights.sum())
    with pytest.raises(dirl.DirlError, match=r"Set model\.pool=own"):
        pool_centre(nn.Flatten(), maps)


def test_layout_pooling_separates_mirror_images_and_colour_pooling_separates_colours():
    def average_channels(images):
        return images.mean(1, keepdim=True)

    image = torch.rand(1, 3, 32, 32) * torch.linspace(0, 2, 32) * torch.tensor([1, 0.5, 0])[:, None, None]
    images = torch.cat([image, image.flip(3), image.flip(1)])
    for name, expected_differs in {"centre": [False, False], "layout": [True, False], "colour": [False, True]}.items():
        pooled = POOLS[name](average_channels, images)
        assert ((pooled[1:] - pooled[0]).norm(dim=1) > 0.01).tolist() == expected_differs


def test_auto_selects_centre_pooling_for_boxes_and_the_run_stores_it(data):
    network = timm.create_model("vit_tiny_patch16_224", num_classes=0, img_size=48, depth=1)
    torch.save(network.state_dict(), "vit.pt")
    files = toy.save_class_directories("frames", *toy.make_shapes(9))
    Path("boxes.csv").write_text("path,x,y,w,h\n" + "".join(f"{file},1,1,14,14\n" for file in files))
    overrides = [
        *data,
        VIT_OVERRIDE,
        "model={weights: vit.pt, backbone_options: {depth: 1}}",
        "data={image_size: 48, shots: 0}",
    ]
    assert dirl.load_run(toy.fit(*overrides).folder).recipe.model.pool == "own"
    run = dirl.load_run(toy.fit(*overrides, "data.target=boxes.csv", "output=boxed").folder)
    images = torch.rand(2, 3, 48, 48)
    patches = network.forward_features(run.model.normalise(images))[:, 1:].mT.unflatten(2, (3, 3))
    torch.testing.assert_close(run.model.extract_pooled(images), pool_centre(nn.Identity(), patches), atol=1e-4, rtol=0)
    assert dirl.load_run(toy.fit(*overrides, "model.weights=boxed").folder).recipe.model.pool == "centre"


@pytest.mark.parametrize("pooling", ["token", "avg"])
def test_skipping_the_last_patches_changes_no_output(pooling):
    network = timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=0, global_pool=pooling)
    images, token_counts = torch.rand(3, 3, 32, 32), []
    expected = network(images)
    skip_last_patches(network)
    network.blocks[-1].mlp.register_forward_pre_hook(lambda _, inputs: token_counts.append(inputs[0].shape[1]))
    torch.testing.assert_close(network(images), expected)
    assert token_counts == [1 if pooling == "token" else 5]

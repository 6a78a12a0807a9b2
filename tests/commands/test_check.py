from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import dirl
import toy
import toy_detection


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.backbone=facebook/dinov2-small", "model.backbone=timm/vit_small_patch14_dinov2"),
        ("model.backbone=timm/resnet19", "timm has no model 'resnet19'. Did you mean"),
        ("model.backbone=no_such_package:build", "cannot import 'no_such_package:build'"),
        ("model.backbone_options={depth: 3}", "model.backbone_options.depth"),
    ],
)
def test_an_unsupported_backbone_is_a_problem(data, override, message):
    (problem,) = dirl.check(toy.load_recipe(*data, override)).findings.problems
    assert message in problem


@pytest.mark.parametrize("backbone", ["convnet", "python:module"])
def test_a_supported_backbone_is_no_problem(data, backbone):
    assert not dirl.check(toy.load_recipe(*data, f"model.backbone={backbone}")).findings.problems


def save_photos(directory, part_side):
    """Write ten photos of 240 × 320 px, each of one part of `part_side` px at a random position."""
    generator = np.random.default_rng(0)
    photos = generator.normal(120, 5, (10, 240, 320, 3)).astype(np.uint8)
    for photo in photos:
        top, left = generator.integers(10, (230 - part_side, 310 - part_side))
        photo[top : top + part_side, left : left + part_side] = 30
    toy.save_class_directories(directory, photos, np.arange(10) % 3, suffix=".jpg")
    return directory


def test_whole_scenes_are_named_unless_they_are_cropped_or_the_source_is_alike(cli, data):
    scenes, close_ups = save_photos("scenes", 40), save_photos("close_ups", 180)
    Path("boxes.csv").write_text(
        "path,x,y,w,h\n" + "".join(f"{file},9,9,300,220\n" for file in Path(scenes).glob("*/*"))
    )
    arguments = "check", "recipes/small_images.yaml", *toy.FAST_OVERRIDES, "data.source=source.npz"
    result = cli(*arguments, f"data.target={scenes}")
    assert (result.exit_code, result.stdout.count("recipes/detection.yaml")) == (0, 1)
    assert "No problems found" not in result.stdout
    for source, target in [("source.npz", close_ups), ("source.npz", "boxes.csv"), (scenes, scenes)]:
        assert dirl.check(toy.load_recipe(f"data.source={source}", f"data.target={target}")).warning is None


def test_a_detection_recipe_is_counted_and_its_scenes_are_drawn_with_boxes(cli):
    toy_detection.save_renders("renders"), toy_detection.save_frames("frames")
    overrides = "data.source=renders", "data.target=frames", "data.test=frames.json"
    result = dirl.check(toy_detection.load_recipe(*overrides, "train.device=cuda"))
    assert (result.findings.problems, result.classes) == ([], toy_detection.CLASSES)
    assert result.counts["renders"] == dict.fromkeys(toy_detection.CLASSES, 2)
    assert (result.counts["target frames"], sum(result.counts["test boxes"].values())) == ({None: 8}, 16)
    assert (result.sheet == (255, 102, 102)).all(axis=2).sum() > 500  # the first class's outlines and captions

    arguments = "check", "recipes/detection.yaml", *toy_detection.FAST_OVERRIDES, *overrides, "--out", "scenes.png"
    assert "No problems found" in cli(*arguments).stdout
    assert Image.open("scenes.png").width > 1000
    assert (
        "a detector needs a timm"
        in cli(*arguments, "--overwrite", "model={backbone: lenet, backbone_options: {}}").stderr
    )

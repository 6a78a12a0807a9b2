from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

import dirl
import toy
from dirl.autoconfig.resolve import resolve_recipe
from dirl.data.decoding.resize import resize_image
from dirl.recipe.augment import AugmentConfig
from dirl.recipe.data import DataConfig
from dirl.transforms import framing
from dirl.transforms.backdrop import remove_backdrop
from dirl.transforms.compositing import composite_scene
from dirl.transforms.views import to_float_images

NO_RANDOMISATION = {"object_shade": 0, "object_size": 1, "backgrounds": False}


def make_bar(colour=(200, 40, 40), half_height=12):
    """Return an RGBA image of a bar with anti-aliased edges."""
    image = Image.new("RGBA", (64, 64))
    image.paste((*colour, 255), (13, 32 - half_height, 51, 32 + half_height))
    return image.resize((32, 32), Image.BOX)


def paste_on_backdrop(backdrop, image):
    canvas = Image.fromarray(np.broadcast_to(np.uint8(backdrop), (32, 32, 3)))
    canvas.paste(image, mask=image)
    return np.asarray(canvas)


def make_batch(*images):
    return to_float_images(torch.from_numpy(np.stack([resize_image(image, (32, 32), "pad") for image in images])))


def prepare_recipe(*overrides):
    recipe = toy.load_recipe("data.image_size=32", *overrides)
    return resolve_recipe(recipe, torch.device("cpu"))


@pytest.mark.parametrize("backdrop", [0, 255, (0, 255, 0)])
def test_backdrop_removal_recovers_the_transparent_render(backdrop):
    recovered = remove_backdrop(paste_on_backdrop(backdrop, make_bar())[None])[0]
    assert np.abs(recovered.astype(int) - resize_image(make_bar(), (32, 32), "pad")).max() <= 3


def test_backdrop_removal_excludes_jpeg_ringing():
    image = Image.new("RGB", (224, 224), "white")
    ImageDraw.Draw(image).ellipse((40, 50, 180, 170), (20, 30, 90))
    image.save("render.jpg", quality=80)
    mask = remove_backdrop(np.asarray(Image.open("render.jpg"))[None])[0, ..., 3] < 128
    assert (mask != (np.asarray(image)[..., 0] < 128)).mean() < 0.004


@pytest.mark.parametrize(("mean", "std", "expected"), [(8, 3, "keep"), (150, 3, "remove"), (120, 60, "remove")])
def test_backdrop_is_removed_only_if_the_photos_lack_it(mean, std, expected):
    bars = [make_bar(half_height=half_height) for half_height in (4, 18)] * 3
    toy.save_class_directories("renders", [paste_on_backdrop(0, bar) for bar in bars], [0, 1] * 3)
    backgrounds = np.random.default_rng(0).normal(mean, std, (6, 32, 32, 3)).clip(0, 255)
    toy.save_class_directories("photos", [*map(paste_on_backdrop, backgrounds, bars, strict=True)], [0, 1] * 3)
    recipe, domains = prepare_recipe("data.source=renders", "data.target=photos")
    assert (recipe.augment.backdrop, domains.source.images.channels) == (expected, 3 + (expected == "remove"))
    _, domains = prepare_recipe("data.source=renders", "data.target=photos", "augment.backdrop=keep")
    assert domains.source.images.channels == 3


@pytest.mark.parametrize("fit", ["pad", "stretch", "crop"])
def test_box_framing_matches_the_crop_of_a_real_box(fit, monkeypatch):
    monkeypatch.setattr(framing, "BOX_JITTER", 0)
    frame = Image.fromarray(paste_on_backdrop(128, make_bar()))
    real_crop = resize_image(frame.crop((4, 9, 28, 23)), (32, 32), fit)
    config = AugmentConfig(framing="box", **NO_RANDOMISATION)
    scene = composite_scene(make_batch(make_bar()), config, None, DataConfig(source="x", fit=fit))
    assert (scene[:, :3] - to_float_images(torch.from_numpy(real_crop[None].copy()))).abs().mean() < 0.02


def test_clutter_occludes_only_part_of_an_object():
    renders = make_batch(make_bar((255, 0, 0)), make_bar((0, 0, 255))).repeat(500, 1, 1, 1)
    cluttered, uncluttered = (
        composite_scene(renders, AugmentConfig(clutter=clutter, **NO_RANDOMISATION))[::2] for clutter in (1, 0)
    )
    visible_fractions = cluttered[:, 3].sum((1, 2)) / uncluttered[:, 3].sum((1, 2))
    assert 0.3 < visible_fractions.min() < visible_fractions.median() < 0.97
    has_blue_distractor = (cluttered[:, 2] > 0.9).flatten(1).any(1)
    assert has_blue_distractor.float().mean() > 0.6


def test_real_boxes_determine_framing_clutter_and_backgrounds():
    bars = [np.asarray(make_bar(half_height=half_height)) for half_height in (4, 18)]
    toy.save_class_directories("renders", bars, [0, 1])
    frame = Image.new("RGB", (200, 200), (0, 255, 0))
    boxes = [(90, 90, 14, 14), (100, 100, 14, 14), (20, 20, 14, 14), (160, 30, 14, 14)]
    for x, y, w, h in boxes:
        frame.paste((255, 0, 255), (x, y, x + w, y + h))
    frame.save("frame.png")
    Path("boxes.csv").write_text("path,x,y,w,h\n" + "".join(f"frame.png,{x},{y},{w},{h}\n" for x, y, w, h in boxes))
    recipe, domains = prepare_recipe("data.source=renders", "data.target=boxes.csv")
    assert (recipe.augment.framing, recipe.augment.clutter, recipe.augment.resolution) == ("box", 0.5, (0.5, 0.5))
    assert domains.backgrounds.read()[..., 1].mean() > 0.97 * 255
    recipe, _ = prepare_recipe("data.source=renders", "data.target=boxes.csv", "augment.object_size=1")
    assert recipe.augment.framing == "free"
    result = toy.fit("data.source=renders", "data.target=boxes.csv")
    assert toy.have_same_weights(result, dirl.fit(dirl.load_recipe(result.folder / "recipe.yaml", ["output=again"])))

"""Composited scenes and crops: their boxes must describe their pixels, and their backgrounds must hide real parts."""

import pytest
import torch
from torchvision.ops import masks_to_boxes

import toy_detection
from dirl.detection.annotations import EMPTY, IGNORED, Annotations
from dirl.detection.backgrounds import Backgrounds, BackgroundSettings, build_masks, fit_part_probe
from dirl.detection.resolve import resolve_detection_recipe
from dirl.detection.scenes import AnnotatedFrames, SceneSettings
from dirl.detection.source_stages import SourceFactory
from dirl.detection.sprites import Placements, SpriteSettings

CPU = torch.device("cpu")


def build_sampler(**settings):
    recipe = toy_detection.load_recipe(f"data.source={toy_detection.save_renders('renders')}", "method=source_only")
    recipe, data = resolve_detection_recipe(recipe, CPU)
    settings = SceneSettings(sprites=SpriteSettings(max_shadow=0, blur_range=(0.1, 0.1)), **settings)
    return SourceFactory(recipe, data, settings, CPU).build_sampler(data.frames.pixels, None, None).sampler


def paste_parts(sprites, background, centres, sides):
    is_true = torch.ones_like(sides, dtype=torch.bool)
    images = torch.full((len(sides), 3, 60, 80), background)
    torch.manual_seed(0)
    return sprites.paste_sprites(images, Placements(centres, sides, is_true, is_true), torch.ones(len(sides)))


def test_a_rotated_sprite_fills_its_box():
    sprites, centres, sides = build_sampler().sprites, 25 + 10 * torch.rand(24, 1, 2), 20 + 15 * torch.rand(24, 1)
    (on_black, annotations), (on_white, _) = (paste_parts(sprites, level, centres, sides) for level in (0.0, 1.0))
    masks = (on_white - on_black)[:, 0] < 0.5
    expected = masks_to_boxes(masks) + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(annotations.boxes[:, 0], expected, atol=2, rtol=0)
    assert {*annotations.labels.flatten().tolist()} == {0, 1, 2}


def test_a_part_outside_the_image_is_absent_and_a_mostly_hidden_one_is_ignored():
    centres = torch.tensor([[40.0, 30], [-5.5, 30], [-50, 30]]).view(3, 1, 2)
    _, annotations = paste_parts(build_sampler().sprites, 0.0, centres, torch.full((3, 1), 16.0))
    assert annotations.labels[0] >= 0
    assert annotations.labels[1:, 0].tolist() == [IGNORED, EMPTY]


def test_a_crop_of_a_frame_has_the_box_of_its_part():
    sampler = build_sampler(neighbour_probability=0, max_noise=0)
    pixels = torch.zeros(1, 48, 64, 3, dtype=torch.uint8)
    pixels[0, 16:28, 22:42] = 255
    annotations = Annotations(torch.tensor([[[22.0, 16, 42, 28]]]), torch.tensor([[2]]))
    crops = sampler.crop_frames(AnnotatedFrames.from_annotations(pixels, annotations, 3, 0), 200)
    is_part = (crops.labels == 2) & (crops.boxes > 0).all(dim=1) & (crops.boxes < 1).all(dim=1)
    assert is_part.sum() > 120
    assert (crops.labels == 3).any(), "a badly framed part is background"
    expected = masks_to_boxes(crops.images[is_part, 0] > 0.4) + torch.tensor([0, 0, 1, 1])
    torch.testing.assert_close(24 * crops.boxes[is_part], expected, atol=1.5, rtol=0)


@pytest.mark.parametrize("has_detections", [False, True])
def test_a_grey_part_that_was_not_detected_stays_out_of_the_backgrounds(has_detections):
    frames, similar = torch.zeros(1, 48, 64, 3, dtype=torch.uint8), torch.zeros(1, 1, 12, 16)
    frames[0, 20:28, 28:36], similar[..., 4:8, 6:10] = 255, 1
    settings, no_boxes = BackgroundSettings(), Annotations.from_lists([torch.zeros(0, 4)], [torch.zeros(0).long()])
    masks = build_masks(frames, similar, no_boxes, has_detections, settings)

    def sample_backgrounds(frames, masks):
        torch.manual_seed(0)
        return Backgrounds(frames, masks, settings).sample_backgrounds((48, 64), torch.ones(8))

    torch.testing.assert_close(sample_backgrounds(frames, masks), sample_backgrounds(0 * frames, masks))
    assert (sample_backgrounds(frames, 0 * masks) - sample_backgrounds(0 * frames, 0 * masks)).max() > 0.9


def test_a_detected_part_is_masked_and_coloured_clutter_is_shown_recoloured():
    frames, similar = torch.zeros(1, 48, 64, 3, dtype=torch.uint8), torch.ones(1, 1, 12, 16)
    frames[..., 0] = 255
    annotations = Annotations(torch.tensor([[[8.0, 8, 16, 16]]]), torch.tensor([[IGNORED]]))
    always_hidden, hidden_unless_recoloured = build_masks(frames, similar, annotations, True, BackgroundSettings())[0]
    assert always_hidden[2:4, 2:4].all()
    assert not always_hidden[6:].any()
    assert hidden_unless_recoloured.all()


def test_the_probe_finds_the_channel_that_marks_the_parts():
    features = torch.randn(8, 5, 12, 12)
    features[:, 3, 3:9, 3:9] += 3
    annotations = Annotations(torch.tensor([0.25, 0.25, 0.75, 0.75]).expand(8, 1, 4), torch.zeros(8, 1).long())
    weights = fit_part_probe(features, annotations, 1)
    assert weights[3] > 0.9 * weights.norm()

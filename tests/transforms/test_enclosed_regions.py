import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

from dirl.data.image_store import ImageStore
from dirl.transforms.backdrop import remove_backdrop, remove_backdrop_lazily

RED, GREY, BLACK, WHITE = (220, 10, 10), (150, 150, 150), (0, 0, 0), (255, 255, 255)


def draw_ring(image, colour, fill=None, offset=0):
    ImageDraw.Draw(image).ellipse((4 + offset, 4, 27 + offset, 27), fill, colour, width=4)
    return image


def draw_photos(colour, fill):
    generator = np.random.default_rng(0)
    backgrounds = (Image.fromarray(generator.integers(20, 180, (6, 6, 3), np.uint8)) for _ in range(12))
    rings = (draw_ring(image.resize((32, 32)), colour, fill, index % 3) for index, image in enumerate(backgrounds))
    return ImageStore.from_arrays([*map(np.asarray, rings)])


def compute_transparency(image):
    return remove_backdrop(np.asarray(image)[None])[0, ..., 3]


@pytest.mark.parametrize(("backdrop", "marking"), [(WHITE, BLACK), (BLACK, WHITE)])
@pytest.mark.parametrize("has_faint_bridge", [False, True])
def test_a_region_with_a_marking_stays_opaque(backdrop, marking, has_faint_bridge):
    image = Image.new("RGB", (32, 32), backdrop)
    if has_faint_bridge:
        ImageDraw.Draw(image).line((6, 15, 12, 15), tuple(abs(level - 60) for level in backdrop))
    ImageDraw.Draw(draw_ring(image, RED)).rectangle((11, 14, 20, 17), marking)
    transparency = compute_transparency(image)
    assert not transparency[9:23, 9:23].any()
    assert transparency[0].min() == 255


def test_a_saturated_highlight_stays_opaque():
    radius = np.hypot(*(np.mgrid[:64, :64] - 32))
    levels = np.where(radius < 26, (290 - 6 * radius).clip(0, 255), 255).astype(np.uint8)
    assert not compute_transparency(Image.fromarray(levels).convert("RGB"))[radius < 20].any()


@pytest.mark.parametrize(("backdrop", "colour"), [(WHITE, GREY), (WHITE, (235,) * 3), (WHITE, RED), (BLACK, WHITE)])
@pytest.mark.parametrize("side", [32, 128])
def test_the_hole_of_a_washer_or_a_digit_is_transparent(backdrop, colour, side):
    image = draw_ring(Image.new("RGB", (32, 32), backdrop), colour).filter(ImageFilter.GaussianBlur(0.5))
    assert compute_transparency(image.resize((side, side), Image.BILINEAR))[side // 2, side // 2] == 255


def test_real_images_decide_whether_a_plain_region_is_a_hole():
    renders = ImageStore.from_arrays([np.asarray(draw_ring(Image.new("RGB", (32, 32), WHITE), RED))] * 2)
    washers, signs = (remove_backdrop_lazily(renders, draw_photos(RED, fill)) for fill in (None, (215, 215, 215)))
    assert [images.read(channels=4)[0, 16, 16, 3] for images in (washers, signs)] == [255, 0]
    assert washers.records["digest"][0] != signs.records["digest"][0]


def test_images_of_one_batch_are_independent():
    sign = draw_ring(Image.new("RGB", (32, 32), WHITE), RED)
    ImageDraw.Draw(sign).rectangle((11, 14, 20, 17), BLACK)
    noise = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    images = np.stack([sign, noise, draw_ring(Image.new("RGB", (32, 32), BLACK), WHITE)])
    np.testing.assert_array_equal(remove_backdrop(images), [remove_backdrop(image[None])[0] for image in images])

"""Every file decodes to the pixels that an image viewer shows."""

import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import dirl
import toy
from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.images import read_oriented_size
from dirl.data.decoding.sample_decoder import Framing, decode_samples
from dirl.data.decoding.value_range import find_standard_range
from dirl.data.samples import Sample
from dirl.data.stream import stream_samples

IMAGE = np.zeros((16, 24, 3), np.uint8)
IMAGE[:8, :8], IMAGE[8:, 8:] = (255, 0, 0), (0, 102, 255)


def decode_file(path, size=(16, 24), fit="pad", scale=None):
    return next(decode_samples([Sample(str(path), None)], Framing(size, fit, 0, 1, None), scale))


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("P", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.tif"),
        ("CMYK", "a.jpg"),
        ("RGBA", "a.png"),
        ("L", "a.png"),
        ("LA", "a.png"),
        ("1", "a.bmp"),
    ],
)
def test_colour_modes(mode, name):
    image = Image.fromarray(IMAGE).convert(mode)
    image.save(name, quality=100)
    np.testing.assert_allclose(decode_file(name).pixels, np.asarray(image.convert("RGB"), int), atol=3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
def test_exif_rotation(name):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(IMAGE)).save(name, exif=exif, quality=100, subsampling=0, lossless=True)
    np.testing.assert_allclose(decode_file(name).pixels, IMAGE.astype(int), atol=3)


def test_avif_and_heic_orientation():
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(IMAGE)).save("a.avif", exif=exif, quality=100, subsampling="4:4:4")
    # The HEIC is the same rotated image. It is a stored file, so that the test does not depend on the encoder.
    for file in ("a.avif", Path(__file__).with_name("turned.heic")):
        np.testing.assert_allclose(decode_file(file).pixels, IMAGE.astype(int), atol=6)
        assert read_oriented_size(str(file)) == (24, 16)


def test_heic_without_its_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    Path("renamed.jpg").write_bytes(Path(__file__).with_name("turned.heic").read_bytes())
    assert "pip install '.[heic]'" in decode_file("renamed.jpg").error
    Path("text.heic").write_text("not an image")
    assert "not an image of a supported type" in decode_file("text.heic").error


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_non_square_pixels_of_a_still_image_are_reported(name):
    for dpi, expected in {(300, 300): DecodeWarning.NONE, (200, 100): DecodeWarning.ASPECT_RATIO_IGNORED}.items():
        Image.fromarray(IMAGE).save(name, dpi=dpi)
        assert decode_file(name).warnings == expected


def test_fit_modes():
    Image.fromarray(IMAGE).save("a.png")
    assert np.array_equal(decode_file("a.png", (24, 24)).pixels[4:20], IMAGE)
    assert np.array_equal(decode_file("a.png", (16, 16), "crop").pixels, IMAGE[:, 4:20])
    assert np.array_equal(decode_file("a.png", (48, 24), "stretch").pixels[1::3], IMAGE)


def test_reduced_jpeg_decoding_matches_full_decoding():
    Image.fromarray(IMAGE).resize((1200, 800)).save("a.jpg", quality=95)
    result = decode_file("a.jpg")
    full = ImageOps.contain(Image.open("a.jpg"), (24, 16), Image.Resampling.BILINEAR)
    np.testing.assert_allclose(result.pixels, np.asarray(full, int), atol=4)
    assert result.downscale_factor == 50


def test_transparent_pixels_are_composited_over_grey():
    alpha = np.full((16, 24, 1), 255, np.uint8)
    alpha[:, 12:] = 0
    Image.fromarray(np.concatenate([IMAGE, alpha], axis=2)).save("a.png")
    pixels = decode_file("a.png", (24, 24)).pixels
    assert np.array_equal(pixels[4:20, :12], np.dstack([IMAGE, 0 * alpha])[:, :12])
    assert (pixels[:, 12:] == (128, 128, 128, 255)).all()
    assert (pixels[:4] == (128, 128, 128, 255)).all()


def test_the_pixel_limit_is_checked_before_decoding():
    Image.new("1", (10_000, 10_000)).save("a.png")
    assert "over the limit of 80,000,000 pixels" in decode_file("a.png").error


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [(0, 0.8, 1), (-0.02, 1.03, 1), (3, 200, 255), (0, 900, 1023), (64, 3000, 4095), (0, 65520, 65535)],
)
def test_standard_ranges(low, high, expected):
    assert find_standard_range(low, high) == (0, expected)


def save_12bit_images(directory, images, labels, suffix):
    for file, image in zip(toy.save_class_directories(directory, images, labels, suffix), images, strict=True):
        pixels = (image * (4095 / 255)).round().astype(np.uint16)
        cv2.imwrite(str(file), pixels[..., ::-1] if pixels.ndim == 3 else pixels)


def save_8bit_and_12bit_targets(suffix, channels):
    images, labels = toy.make_shapes(30, real=True)
    # One dark frame, which per-image scaling would make differ from its 8-bit version.
    images[0] //= 8
    toy.save_class_directories("eight", images[..., channels], labels)
    save_12bit_images("twelve", images[..., channels], labels, suffix)


@pytest.mark.parametrize("suffix", [".png", ".tif"])
@pytest.mark.parametrize("channels", [slice(None), 0], ids=["colour", "grey"])
def test_12bit_images_decode_to_their_8bit_versions(data, suffix, channels):
    save_8bit_and_12bit_targets(suffix, channels)
    expected, actual = (toy.load_valid_domains(*data, f"data.target={name}") for name in ("eight", "twelve"))
    assert actual.compute_fingerprint() == expected.compute_fingerprint()
    assert (actual.preprocessing.target_range, actual.preprocessing.grey) == ((0, 4095), expected.preprocessing.grey)
    config, samples = toy.load_recipe(*data).data, actual.target.samples
    (batch,) = stream_samples(samples, None, config, actual.preprocessing, len(samples), False)
    assert np.array_equal(batch.images.read(), expected.target.images.read())
    with pytest.raises(dirl.DirlError, match="over 8 bits"):
        list(stream_samples(samples, None, config, expected.preprocessing, len(samples), False))


def test_12bit_images_train_and_predict_like_their_8bit_versions(data):
    save_8bit_and_12bit_targets(".png", slice(None))
    result_8bit, result_12bit = (toy.fit(*data, f"data.target={name}") for name in ("eight", "twelve"))
    assert toy.have_same_weights(result_8bit, result_12bit)
    assert any("0 to 4095" in note for note in result_12bit.notes)
    run = dirl.load_run(result_12bit.folder)
    assert run.preprocessing.target_range == (0, 4095)
    assert next(run.predict("twelve/across/000.png"))[1:] == next(run.predict("eight/across/000.png"))[1:]
    with pytest.raises(dirl.DirlError, match="over 8 bits"):
        list(dirl.load_run(result_8bit.folder).predict("twelve"))


def test_configured_range_takes_precedence_and_clipping_is_reported(data):
    Path("deep").mkdir()
    cv2.imwrite("deep/a.png", np.tile(np.array([100, 600, 1100, 4000], np.uint16), (16, 4)))
    overrides = "data.source=source.npz", "data.target=deep"
    assert toy.load_valid_domains(*overrides).target.images.read()[0, 0, :4, 0].tolist() == [6, 37, 68, 249]
    domains = toy.load_valid_domains(*overrides, "data.target_range=[100, 1100]")
    assert domains.target.images.read()[0, 0, :4, 0].tolist() == [0, 128, 255, 255]
    assert any("clipped" in note for note in domains.findings.notes)


def test_grey_target_converts_both_domains_to_grey(data):
    images, labels = toy.make_shapes(12, real=True)
    toy.save_class_directories("grey", images[..., 0], labels, ".jpg")
    model = dirl.load_run(toy.fit(*data, "data.target=grey").folder).model
    colour = torch.rand(4, 3, 16, 16)
    grey = torch.einsum("nchw,c->nhw", colour, torch.tensor([0.299, 0.587, 0.114]))[:, None].expand_as(colour)
    torch.testing.assert_close(model(colour), model(grey))
    assert not toy.load_valid_domains(*data).preprocessing.grey
    assert not toy.load_valid_domains(*data, "data.target=grey", "data.grey=false").preprocessing.grey


@pytest.mark.parametrize("extent", [(-1, 1), (-2.1, 2.6), (0, 3.7), (0, 1e6), (-1024, 3000)])
def test_non_standard_range_is_preserved(extent):
    assert find_standard_range(*extent) == extent

"""High-bit-depth images decode to the pixels of their 8-bit versions or are rejected, despite outliers."""

import numpy as np
import pytest

import dirl
import toy
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.role import Role
from dirl.data.stream import list_input_samples, stream_samples
from scenes import save_file

GREY = toy.make_shapes(30, seed=1, side=32, real=True)[0][..., 0]
LABELS = np.arange(30) % 3
TEN_BIT = (GREY * (1023 / 255) + np.random.default_rng(0).uniform(0, 3, GREY.shape)).astype(np.uint16)


def load_images(target, *overrides, source=GREY):
    toy.save_npz("source.npz", source, np.arange(len(source)) % 3)
    for row, image in enumerate(target):
        save_file(f"photos/{row:02}.tif", image)
    return toy.load_unchecked_domains("data.source=source.npz", "data.target=photos", "data.image_size=32", *overrides)


def stream_images(images, preprocessing):
    config = toy.load_recipe("data.source=x", "data.image_size=32").data
    batches = stream_samples(
        list_input_samples(Role("DATA"), list(images), config, False), None, config, preprocessing, 64, False
    )
    return np.concatenate([batch.images.read() for batch in batches])[..., 0].astype(int)


@pytest.mark.parametrize("index", [np.s_[0, 3, 3], np.s_[:, 3:5, 3], np.s_[:, :, 7], np.s_[:, ::9, ::7]])
@pytest.mark.parametrize("value", [65535, 4095])
def test_hot_pixels_change_no_other_pixel(index, value):
    hot = TEN_BIT.copy()
    hot[index] = value
    domains = load_images(hot)
    assert domains.preprocessing.target_range == (0, 1023)
    assert np.abs(domains.target.images.read()[..., 0] - GREY.astype(int))[hot == TEN_BIT].max() <= 1


@pytest.mark.parametrize(
    ("outlier", "expected_count", "message"),
    [
        (TEN_BIT[0] * 16, 30, "converted"),
        ((TEN_BIT[0] / 1023).astype(np.float32), 30, "converted"),
        ((TEN_BIT[0] * 4.003).astype(np.uint16), 30, "clipped"),
        ((TEN_BIT[0] * 64.06).astype(np.uint16), 29, "left out"),
    ],
)
def test_outlier_file_is_reported_and_does_not_change_the_range(outlier, expected_count, message):
    domains = load_images([outlier, *TEN_BIT[1:]])
    assert (domains.preprocessing.target_range, len(domains.target), domains.findings.problems) == (
        (0, 1023),
        expected_count,
        [],
    )
    assert any("00.tif" in note and message in note for note in domains.findings.notes)
    first = 0 if message == "converted" else 1
    assert np.abs(domains.target.images.read()[first - 30 :, ..., 0] - GREY[first:].astype(int)).max() <= 1


def test_mixed_bit_depths_within_or_across_splits_are_a_problem():
    toy.save_npz("test.npz", (TEN_BIT * 4.003).astype(np.uint16), LABELS)
    assert "data.target_range" in load_images(TEN_BIT, "data.test=test.npz").findings.problems[0]
    mixed = [*(TEN_BIT[:12] * 64.06).astype(np.uint16), *TEN_BIT[12:]]
    assert "12 images have values unlike the rest" in load_images(mixed).findings.problems[0]
    assert not load_images(mixed, "data.target_range=[0, 65535]").findings.problems


COMPATIBLE = {
    "float": TEN_BIT / 1023,
    "float of 16 bits": (TEN_BIT / 65535).astype(np.float32),
    "whole floats": TEN_BIT.astype(np.float32),
    "12 bits": TEN_BIT * 4,
    "left aligned": TEN_BIT * 64,
    "8 bits": GREY,
    "8 in 16": GREY.astype(np.uint16) * 257,
    "8 as floats": GREY / 255,
}
INCOMPATIBLE = {
    "12 bits": (TEN_BIT * 4.003).astype(np.uint16),
    "dark": TEN_BIT // 4,
    "top byte": (TEN_BIT >> 8).astype(np.uint8),
    "normalised": (GREY - 60.0) / 50,
    "stretched": TEN_BIT / TEN_BIT.max(axis=(1, 2), keepdims=True),
}


def test_10bit_run_converts_compatible_images_and_rejects_others():
    preprocessing = Preprocessing.model_validate_json(load_images(TEN_BIT).preprocessing.model_dump_json())
    assert [
        name for name, copy in COMPATIBLE.items() if np.abs(stream_images(copy, preprocessing) - GREY).max() > 1
    ] == []
    for images in INCOMPATIBLE.values():
        for count in (1, 30):
            with pytest.raises(dirl.DirlError, match=r"data\.target_range"):
                stream_images(images[:count], preprocessing)
    assert np.abs(stream_images(INCOMPATIBLE["12 bits"], preprocessing.with_range((0, 4095))) - GREY).max() <= 1


def test_dark_set_is_rejected_but_one_dark_image_is_accepted():
    preprocessing = load_images([TEN_BIT[0] // 6, *TEN_BIT[1:]]).preprocessing
    assert len(stream_images(TEN_BIT[:1] // 4, preprocessing)) == 1
    with pytest.raises(dirl.DirlError, match="median peak value"):
        stream_images(TEN_BIT // 4, preprocessing)


def test_run_without_stored_levels_rejects_floats():
    preprocessing = Preprocessing(grey=True, source_range=None, target_range=(0, 1023))
    assert np.abs(stream_images(TEN_BIT, preprocessing) - GREY).max() <= 1
    with pytest.raises(dirl.DirlError, match="over 8 bits"):
        stream_images(TEN_BIT / 1023, preprocessing)


@pytest.mark.parametrize(("source", "target"), [(GREY, GREY), (GREY / 255, GREY), (GREY, GREY / np.float32(255))])
def test_8bit_run_converts_widened_images(source, target):
    preprocessing = load_images(target, source=source).preprocessing
    images = np.concatenate([GREY, GREY[:1] // 20, 0 * GREY[:1]])
    for factor, dtype in ((257, np.uint16), (256, np.uint16), (1, np.int64), (1, np.float32), (1 / 255, np.float32)):
        rows = slice(30) if factor == 256 else slice(None)
        assert np.array_equal(
            stream_images((images[rows].astype(float) * factor).astype(dtype), preprocessing), images[rows]
        )
    with pytest.raises(dirl.DirlError, match="normalised"):
        stream_images(INCOMPATIBLE["normalised"], preprocessing)
    with pytest.raises(dirl.DirlError, match="over 8 bits"):
        stream_images(TEN_BIT, preprocessing)


def test_thermal_images_retain_contrast():
    domains = load_images(29_000 + TEN_BIT)
    assert np.ptp(domains.target.images.read()) > 100
    with pytest.raises(dirl.DirlError, match="over 8 bits"):
        stream_images(35_000 + TEN_BIT, domains.preprocessing)


FOREGROUND = toy.make_shapes(30, side=32)[0][..., 0] > 90


@pytest.mark.parametrize(("unit", "hole"), [(1, 0), (1, 65535), (1000, np.nan), (1000, np.inf)])
def test_depth_contrast_is_independent_of_distance_and_unit(unit, hole):
    rng = np.random.default_rng(0)
    simulated, real = (rng.uniform(600, 1000, (30, 1, 1)).round() - 30 * FOREGROUND for _ in range(2))
    real = np.where(rng.random(real.shape) < 0.02, hole, real / unit).astype(np.uint16 if unit == 1 else np.float32)
    domains = load_images(real, source=simulated.astype(np.uint16))
    assert domains.preprocessing.depth
    source, target = (split.images.read()[..., 0].astype(int) for split in (domains.source, domains.target))
    assert source[~FOREGROUND].min() - source[FOREGROUND].max() > 90
    assert np.mean(np.abs(source - target) > 1) < 0.01
    assert np.array_equal(stream_images(real, domains.preprocessing), target)
    assert not load_images(real, "data.depth=false", source=simulated.astype(np.uint16)).preprocessing.depth


def test_depth_in_only_one_domain_is_noted():
    assert "look like depth maps" in load_images((800 - 30 * FOREGROUND).astype(np.uint16)).findings.notes[0]


def test_absolute_distance_is_preserved_if_it_separates_classes():
    maps = (800 + 40 * LABELS[:, None, None] - 10 * FOREGROUND[[0] * 30] + np.arange(30)[:, None, None] // 3).astype(
        np.uint16
    )
    domains = load_images(maps[LABELS == 2], source=maps)
    assert np.array_equal(domains.target.images.read(), domains.source.images.read()[LABELS == 2])
    assert (np.diff(domains.source.images.read()[:3].mean(axis=(1, 2, 3))) > 50).all()


@pytest.mark.parametrize(
    ("fourth_channel", "message"),
    [
        (np.tile(np.arange(32) * 8, (32, 1)), "looks like depth"),
        (255 - 60 * FOREGROUND[0], "looks like depth"),
        (0 * FOREGROUND[0], "looks like depth"),
        (140 * FOREGROUND[0], "translucent"),
        (255 * FOREGROUND[0], None),
    ],
)
def test_fourth_channel_detection(fourth_channel, message):
    images = np.stack([np.dstack([image, image, image, fourth_channel]) for image in GREY]).astype(np.uint8)
    domains = load_images(GREY[:1], source=images)
    notes = " ".join(domains.findings.notes)
    assert message in notes if message else "fourth" not in notes
    assert np.array_equal(domains.source.images.read()[..., 0], GREY) == (message == "looks like depth")
    assert load_images([], "data.alpha=transparency", source=images).source.images.channels == 4
    assert load_images([], "data.alpha=ignore", source=images).source.images.channels == 3

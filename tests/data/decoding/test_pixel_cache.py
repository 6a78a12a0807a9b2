import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import toy
from dirl import DirlError
from dirl.data.decoding import pixel_cache, pixel_integrity, sample_decoder

IMAGES, _ = toy.make_shapes(90)
LABELS = np.arange(90) // 30


@pytest.fixture
def files():
    return toy.save_class_directories("set", IMAGES, LABELS)


@pytest.fixture
def decoded_paths(monkeypatch):
    """The paths that have been decoded, in order."""
    paths, decode = [], sample_decoder.decode_image
    monkeypatch.setattr(
        sample_decoder, "decode_image", lambda path, min_side: paths.append(path) or decode(path, min_side)
    )
    return paths


def read_source(*overrides):
    return toy.load_valid_domains("data.source=set", *overrides).source.images.read()


def find_cache_file(name):
    (file,) = Path(".cache").rglob(name)
    return file


def test_only_changed_and_new_files_are_decoded_again(files, decoded_paths):
    assert np.array_equal(read_source(), IMAGES)
    assert np.array_equal(read_source(), IMAGES)
    assert len(decoded_paths) == 90
    stat = files[5].stat()
    Image.fromarray(IMAGES[6]).save(files[5])
    os.utime(files[5], ns=(stat.st_atime_ns, stat.st_mtime_ns))
    files[0].rename(files[0].with_name("999.png"))
    files[89].unlink()
    assert np.array_equal(read_source(), IMAGES[[1, 2, 3, 4, 6, *range(6, 30), 0, *range(30, 89)]])
    assert len(decoded_paths) == 92
    assert read_source("data.image_size=8").shape == (89, 8, 8, 3)


def test_interrupted_decoding_resumes(files, decoded_paths, monkeypatch):
    def interrupt_after_50(results, *_):
        yield from (next(results) for _ in range(50))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(pixel_cache, "track_progress", interrupt_after_50)
        with pytest.raises(KeyboardInterrupt):
            read_source()
    decoded_paths.clear()
    assert np.array_equal(read_source(), IMAGES)
    assert len(decoded_paths) == 40


@pytest.mark.parametrize("name", ["pixels", "records"])
@pytest.mark.parametrize("fraction", [0, 0.37, 0.999])
def test_truncated_cache_is_rebuilt(files, name, fraction):
    read_source()
    os.truncate(find_cache_file(name), int(find_cache_file(name).stat().st_size * fraction))
    assert np.array_equal(read_source(), IMAGES)
    assert np.array_equal(read_source(), IMAGES)


@pytest.mark.parametrize("name", ["pixels", "records", "pixels.status"])
@pytest.mark.parametrize(("start", "stop"), [(0, 1), (0.5, 0.52)])
def test_only_zeroed_images_are_decoded_again(files, decoded_paths, monkeypatch, name, start, stop):
    monkeypatch.setattr(pixel_integrity, "MAX_SAMPLED_IMAGES", 1)
    read_source()
    content = np.fromfile(file := find_cache_file(name), np.uint8)
    content[int(start * len(content)) : int(stop * len(content))] = 0
    content.tofile(file)
    os.utime(file, (0, 0))  # the file system's clock may not have advanced
    for _ in range(2):
        assert np.array_equal(read_source(), IMAGES)
    assert len(decoded_paths) <= 90 + 90 * (stop - start) + 2


def test_zeroed_pixels_are_detected_when_the_file_status_is_unchanged(files):
    read_source()
    file = find_cache_file("pixels")
    file.write_bytes(bytes(file.stat().st_size))
    pixel_integrity.save_file_status(file)
    assert np.array_equal(read_source(), IMAGES)


def test_truncation_while_in_use_is_a_user_error(files):
    store = toy.load_valid_domains("data.source=set").source.images
    os.truncate(find_cache_file("pixels"), 10)
    with pytest.raises(DirlError, match="truncated while in use"):
        store.read()


def test_stale_images_are_evicted_without_affecting_open_stores():
    images, labels = IMAGES[::10], LABELS[::10]
    toy.save_class_directories("set", images, labels)
    open_store = toy.load_valid_domains("data.source=set").source.images
    for divisor in range(1, 7):
        toy.save_class_directories("set", images // divisor, labels)
        assert np.array_equal(read_source(), images // divisor)
    assert find_cache_file("pixels").stat().st_size <= 4 * images.nbytes
    assert np.array_equal(open_store.read(), images)


def test_unwritable_cache_error_names_dirl_cache(files, monkeypatch):
    monkeypatch.setenv("DIRL_CACHE", str(files[0]))
    with pytest.raises(DirlError, match="set DIRL_CACHE"):
        read_source()

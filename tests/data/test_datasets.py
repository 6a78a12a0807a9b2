import bz2
import gzip
import io
import struct
import tarfile
from http.client import IncompleteRead
from pathlib import Path
from urllib.error import URLError

import numpy as np
import pytest
import scipy.io
import torchvision
from PIL import Image

import toy
from dirl import DirlError
from dirl.data.datasets.cards import load_named_dataset

DATASET_DIRECTORY = Path(".cache/datasets")
DIGITS = np.random.default_rng(0).integers(0, 256, (4, 28, 28), np.uint8)


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def raise_url_error(*_):
        raise URLError("no network")

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", raise_url_error)


@pytest.fixture
def mnist(monkeypatch):
    """Four digits in MNIST's own format. Only the checksum verification is mocked."""
    (DATASET_DIRECTORY / "MNIST/raw").mkdir(parents=True)
    for split in ("train", "t10k"):
        images, labels = (
            struct.pack(">4i", 2051, 4, 28, 28) + DIGITS.tobytes(),
            struct.pack(">2i4B", 2049, 4, 3, 1, 4, 1),
        )
        (DATASET_DIRECTORY / f"MNIST/raw/{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (DATASET_DIRECTORY / f"MNIST/raw/{split}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    monkeypatch.setattr(torchvision.datasets.utils, "download_url", lambda *_, **__: None)


def test_offline_digits_have_fixed_test_split():
    domains = toy.load_valid_domains("data.source=fonts", "data.target=sklearn_digits", "data.test=sklearn_digits")
    assert (len(domains.source), len(domains.target), len(domains.test), domains.test_in_target_count) == (
        6000,
        1200,
        597,
        0,
    )
    assert domains.classes == list("0123456789")


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
        ("usps", "usps.bz2"),
        ("svhn", "train_32x32.mat"),
        ("mnist_m", "BSR_bsds500.tgz"),
    ],
)
def test_download_error_names_url_and_destination(name, file):
    with pytest.raises(DirlError, match=rf"http\S+{file} as \S+datasets\S+{file}"):
        load_named_dataset(name, "train")


def test_a_dropped_download_names_the_remedy(monkeypatch):
    def raise_incomplete_read(*_):
        raise IncompleteRead(b"", 9)

    monkeypatch.setattr(torchvision.datasets.utils, "download_url", raise_incomplete_read)
    with pytest.raises(DirlError, match="Try again, or save http"):
        load_named_dataset("usps", "train")


def test_unknown_split_suggests_closest_name():
    with pytest.raises(DirlError, match="Did you mean 'test'"):
        load_named_dataset("fonts:tests", "train")


def test_mnist_and_mnist_m(mnist):
    images, labels = load_named_dataset("mnist", "train")
    assert np.array_equal(images, DIGITS)
    assert labels.tolist() == [3, 1, 4, 1]
    Image.new("RGB", (40, 50), (200, 30, 90)).save(photo := io.BytesIO(), "PNG")
    with tarfile.open(DATASET_DIRECTORY / "BSR_bsds500.tgz", "w:gz") as tar:
        member = tarfile.TarInfo("BSR/BSDS500/data/images/train/1.jpg")
        member.size = photo.tell()
        tar.addfile(member, io.BytesIO(photo.getvalue()))
    assert np.array_equal(load_named_dataset("mnist_m", "test")[0], abs(np.array([200, 30, 90]) - DIGITS[..., None]))


def test_usps():
    DATASET_DIRECTORY.mkdir(parents=True)
    line = "4 " + " ".join(f"{n + 1}:{1 if n < 16 else -1}" for n in range(256))
    (DATASET_DIRECTORY / "usps.bz2").write_bytes(bz2.compress(line.encode()))
    images, labels = load_named_dataset("usps", "train")
    assert (labels.tolist(), images[0, :2, 0].tolist()) == ([3], [255, 0])


def test_svhn(monkeypatch):
    DATASET_DIRECTORY.mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3, 2), np.uint8)
    scipy.io.savemat(DATASET_DIRECTORY / "test_32x32.mat", {"X": pixels, "y": [[10], [7]]})
    monkeypatch.setattr(torchvision.datasets.svhn, "download_url", lambda *_: None)
    monkeypatch.setattr(torchvision.datasets.svhn, "check_integrity", lambda *_: True)
    images, labels = load_named_dataset("svhn", "test")
    assert np.array_equal(images, pixels.transpose(3, 0, 1, 2))
    assert labels.tolist() == [0, 7]


@pytest.mark.parametrize(
    ("entry", "directory"),
    [
        ("office31:dslr", "office31/dslr/images"),
        ("office_home:real_world", "office_home/Real World"),
        ("visda2017", "visda2017/train"),
    ],
)
def test_local_datasets_load_from_published_layouts(entry, directory):
    assert str(DATASET_DIRECTORY / directory) in toy.load_unchecked_domains(f"data.source={entry}").findings.problems[0]
    toy.save_class_directories(DATASET_DIRECTORY / directory, *toy.make_shapes(6), ".jpg")
    (DATASET_DIRECTORY / directory / "image_list.txt").write_text("ring/002.jpg 2")
    assert toy.load_valid_domains(f"data.source={entry}").classes == toy.CLASSES

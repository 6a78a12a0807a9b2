"""Named data sets. Each has a YAML card in `datasets/` that gives its origin and its loader."""

import tarfile
from collections.abc import Callable
from http.client import HTTPException
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from pydantic import BaseModel, Field

from dirl.data.datasets.fonts import render_digits
from dirl.data.datasets.mnist_m import blend_with_photos
from dirl.data.samples import Indices, Pixels
from dirl.errors import DirlError, format_choices
from dirl.recipe.bundled import find_dataset_cards
from dirl.storage.cache import get_cache_directory

Arrays = tuple[Pixels, Indices]


class Download(BaseModel):
    file: str
    url: str
    md5: str | None


class Split(BaseModel):
    options: dict[str, Any] = {}
    # The candidate locations of this split's class directories in a local copy.
    directories: list[str] = Field([], alias="folders")
    downloads: list[Download] = []


class DatasetCard(BaseModel):
    title: str
    origin: str
    credit: str
    licence: str
    loader: str
    splits: dict[str, Split]


def load_named_dataset(entry: str, default_split: str) -> Arrays | Path:
    """Return the images and labels of `entry` (`NAME` or `NAME:SPLIT`), or its directory in a local copy."""
    name, _, split = entry.partition(":")
    card = DatasetCard.model_validate(yaml.safe_load(find_dataset_cards()[name].read_bytes()))
    split = split or default_split
    if split not in card.splits:
        raise DirlError(f"The data set '{name}' has no split '{split}'. {format_choices(split, card.splits)}")
    directory = get_cache_directory() / "datasets"
    if card.loader == "local":
        candidates = [directory / name / subdirectory for subdirectory in card.splits[split].directories]
        if existing := next((path for path in candidates if path.is_dir()), None):
            return existing
        raise DirlError(
            f"'{name}' is read from a local copy. Get it from {card.origin} and put or link it at {candidates[0]}"
        )
    _download_missing(name, card.splits[split].downloads, directory)
    try:
        return LOADERS[card.loader](directory, **card.splits[split].options)
    except (OSError, EOFError, RuntimeError, tarfile.TarError) as error:
        files = " and ".join(str(directory / download.file) for download in card.splits[split].downloads)
        raise DirlError(f"Cannot read '{entry}' ({error}). Delete {files} to download again.") from error


def _download_missing(name: str, downloads: list[Download], directory: Path) -> None:
    missing = [download for download in downloads if not (directory / download.file).is_file()]
    if not missing:
        return
    from torchvision.datasets.utils import download_url

    while missing:
        file = directory / missing[0].file
        partial_file = file.with_name(f"{file.name}.part")
        try:
            partial_file.unlink(missing_ok=True)
            download_url(missing[0].url, file.parent, partial_file.name, missing[0].md5)
        except (OSError, RuntimeError, HTTPException) as error:
            instructions = "; ".join(f"{download.url} as {directory / download.file}" for download in missing)
            raise DirlError(f"Cannot download '{name}' ({error}). Try again, or save {instructions}") from error
        partial_file.replace(file)
        missing.pop(0)


def _load_fonts(directory: Path, count: int, seed: int) -> Arrays:
    return render_digits(count, seed)


def _load_sklearn_digits(directory: Path, start: int, stop: int) -> Arrays:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return (digits.images[start:stop] * (255 / 16)).round().astype(np.uint8), digits.target[start:stop]


def _load_torchvision(directory: Path, dataset: str, **options: Any) -> Arrays:
    from torchvision import datasets

    # The archives exist by now, so `download=True` only verifies and extracts them.
    loaded = getattr(datasets, dataset)(str(directory), download=True, **options)
    if dataset == "SVHN":
        return loaded.data.transpose(0, 2, 3, 1), loaded.labels
    return np.asarray(loaded.data), np.asarray(loaded.targets)


def _load_mnist_m(directory: Path, split: str, photos: str, seed: int) -> Arrays:
    mnist = load_named_dataset("mnist", split)
    assert isinstance(mnist, tuple)
    digits, labels = mnist
    return blend_with_photos(digits, directory / photos, seed), labels


LOADERS: dict[str, Callable[..., Arrays]] = {
    "fonts": _load_fonts,
    "sklearn_digits": _load_sklearn_digits,
    "torchvision": _load_torchvision,
    "mnist_m": _load_mnist_m,
}

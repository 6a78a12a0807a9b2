"""In-memory input: arrays, tensors, PIL images, lists of those or of paths, and datasets.

It is listed as the same type as files are, so all later stages are shared. No image is copied or cached.
"""

import hashlib
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dirl.data.decoding.images import BadImageError
from dirl.data.formats import python_objects
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.arrays import decode_labels
from dirl.data.formats.entry import Entry
from dirl.data.samples import ArrayRow
from dirl.errors import DirlError
from dirl.ops.progress import track_progress
from dirl.recipe.in_memory import InMemoryEntry, is_path
from dirl.recipe.paths import resolve_path

# A sentinel for `ParsedInput.labels`: no separate labels were passed, so each item may contain its own.
LABELS_IN_ITEMS: Any = object()


class ParsedInput(NamedTuple):
    items: Any  # any object with a length and integer indexing
    labels: Any = LABELS_IN_ITEMS
    classes: Any = None


class WithoutLabels(NamedTuple):
    """Wraps `data` whose labels are not needed, which avoids one pass over a dataset."""

    data: Any


class LazyRow(ArrayRow):
    """An `ArrayRow` whose `pixels` field stores a loader function, so that a dataset is never fully in memory."""

    __slots__ = ()

    @property
    def pixels(self) -> NDArray[Any]:
        return self[1]()  # type: ignore[operator]


def matches_format(entry: Entry) -> bool:
    return isinstance(entry.name, InMemoryEntry)


def list_images(entry: Entry, list_path: Callable[[Entry], list[AnnotatedImage]]) -> list[AnnotatedImage]:
    """Return the images, indexed from 0. An item that is a path is expanded by `list_path`."""
    assert isinstance(entry.name, InMemoryEntry)
    try:
        return _list_items(entry, _parse_input(entry.name.data), list_path)
    except BadImageError as error:
        raise DirlError(f"the input {error}.") from None


def is_empty(data: Any) -> bool:
    """Return whether `data` is a list or batch of zero images. An image of zero pixels does not count as empty."""
    shape = tuple(getattr(data, "shape", ()))
    return not data if isinstance(data, list | tuple) else len(shape) == 4 and not shape[0]


def _list_items(
    entry: Entry, parsed: ParsedInput, list_path: Callable[[Entry], list[AnnotatedImage]]
) -> list[AnnotatedImage]:
    items, lock = parsed.items, threading.Lock()

    def read_pixels(row: int) -> NDArray[Any]:
        # Decoding is multi-threaded, and a dataset may read from one shared file handle.
        with lock:
            return python_objects.as_pixels(python_objects.split_item(items[row])[0])

    # Only training has to identify the same images again, so only training computes a content digest.
    digest, paths, item_labels = _scan_items(parsed, hash_pixels=entry.role.in_recipe)
    labels = item_labels if parsed.labels is LABELS_IN_ITEMS else parsed.labels
    names: list[str | None] = [None] * len(items)
    if labels is not None:
        classes = python_objects.find_class_names(items) if parsed.classes is None else parsed.classes
        class_array = None if classes is None else np.array([*map(str, classes)])
        names = decode_labels(entry.name, python_objects.to_label_array(labels), class_array, len(items))
    images = []
    for row, name in enumerate(names):
        if row in paths:
            path_entry = replace(entry, name=resolve_path(entry.role.name, paths[row], Path.cwd()))
            images += [_override_labels(image, name) if name else image for image in list_path(path_entry)]
        else:
            lazy_row = LazyRow(digest, partial(read_pixels, row))  # type: ignore[arg-type]
            images.append(AnnotatedImage.from_label(str(entry.name), name, row, lazy_row))
    return images


def _override_labels(image: AnnotatedImage, label: str) -> AnnotatedImage:
    return image.with_annotations(*(annotation._replace(label=label) for annotation in image.annotations))


def _scan_items(parsed: ParsedInput, hash_pixels: bool) -> tuple[str, dict[int, str], list[Any]]:
    """Validate as few items as possible, and return their digest, the paths among them by row, and their labels.

    Without `hash_pixels`, the digest is random.
    """
    items, paths, labels = parsed.items, {}, []
    digest = hashlib.sha256(b"" if hash_pixels else uuid.uuid4().bytes)
    rows: Iterable[int] = range(len(items))
    if hash_pixels and not isinstance(items, list):
        rows = track_progress(rows, "Listing", len(items))
    for row in rows:
        try:
            image, label = python_objects.split_item(items[row])
            labels.append(label.item() if hasattr(label, "item") and python_objects.is_label(label) else label)
            if is_path(image):
                paths[row] = os.fspath(image)
            elif hash_pixels:
                digest.update(_compute_fingerprint(image))
            elif not isinstance(image, Image.Image):
                python_objects.as_pixels(image)
        except BadImageError as error:
            raise DirlError(f"{f'item {row}' if len(items) > 1 else 'the image'} {error}.") from None
        if not (hash_pixels or paths or parsed.labels is LABELS_IN_ITEMS or isinstance(items, list)):
            break
    return digest.hexdigest(), paths, labels


def _compute_fingerprint(image: Any) -> bytes:
    pixels = np.ascontiguousarray(python_objects.as_pixels(image))
    return hashlib.sha256(pixels.data).digest() + ascii((pixels.dtype.str, pixels.shape)).encode()


def _parse_input(data: Any) -> ParsedInput:
    """Parse `images`, `(images, labels)`, `(images, labels, classes)`, or a dict with those keys."""
    if isinstance(data, WithoutLabels):
        return ParsedInput(_parse_input(data.data).items, None)
    if isinstance(data, Mapping) and "images" in data:
        data = data["images"], data.get("labels"), data.get("classes")
    elif isinstance(data, Mapping) and not data.keys() & python_objects.IMAGE_KEYS:
        raise BadImageError("is a dict with no 'images'. Give {'images': ..., 'labels': ...}, or (images, labels)")
    elif isinstance(data, Mapping):
        return ParsedInput([data])
    if isinstance(data, tuple | list) and len(data) in (2, 3) and _are_labels(data[1], data[0]):
        images, labels, *classes = data
        if labels is not None and python_objects.is_label(labels) and not getattr(labels, "shape", ()):
            return ParsedInput([images], [labels], *classes)
        return ParsedInput(_to_image_sequence(images, None if labels is None else len(labels)), labels, *classes)
    return ParsedInput(_to_image_sequence(data))


def _are_labels(second: Any, first: Any) -> bool:
    """Return whether `(first, second)` is `(images, labels)` rather than two images."""
    if second is None:
        # In a list of frames, None is a frame that could not be read.
        is_single_array = hasattr(first, "shape") and len(first.shape) < 4
        return not (is_path(first) or isinstance(first, Image.Image) or is_single_array)
    if hasattr(second, "shape"):
        return len(second.shape) < 2 or second.shape[1:] == (1,)
    if isinstance(second, list | tuple | range):
        return all(map(python_objects.is_label, second)) and not (isinstance(first, tuple) and is_path(first[0]))
    return isinstance(second, int)


def _to_image_sequence(images: Any, label_count: int | None = None) -> Any:
    """Return an indexable object with one item per image. `label_count` is None if there are no separate labels."""
    if is_path(images) or isinstance(images, Image.Image):
        return [images]
    if hasattr(images, "columns"):
        raise BadImageError("is a table. Give its columns, as (table['path'], table['label'])")
    if python_objects.is_array(images):
        if len(images.shape) > 4 or (len(images.shape) == 2 and label_count not in (None, 1)):
            raise BadImageError(f"is shaped {tuple(images.shape)}, where images are N×H×W, N×H×W×3 or N×3×H×W")
        is_greyscale_batch = len(images.shape) == 3 and label_count == len(images)
        return [images] if not is_greyscale_batch and python_objects.is_one_image(images) else images
    if isinstance(images, list | tuple) or hasattr(images, "tolist"):
        return list(images)
    if hasattr(images, "batch_sampler"):
        raise BadImageError("is a DataLoader. Give its dataset, as loader.dataset")
    if isinstance(images, bytes | bytearray):
        raise BadImageError("is bytes. Open an encoded image first, with PIL.Image.open(io.BytesIO(content))")
    is_stream = hasattr(images, "__next__") or any(base.__name__ == "IterableDataset" for base in type(images).mro())
    if not is_stream and hasattr(images, "__len__") and hasattr(images, "__getitem__"):
        return images
    description = python_objects.describe_type(images)
    if is_stream or isinstance(images, Iterable):
        raise BadImageError(f"is {description}, which cannot be indexed. Give list(...) of it")
    raise BadImageError(f"is {description}. Give {python_objects.ACCEPTED_TYPES}, a list of those, or a torch Dataset")

"""Arrays of images: `.npz` files and named datasets."""

import hashlib
import zipfile
import zlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.images import MAX_PIXELS
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label
from dirl.data.samples import ArrayRow
from dirl.errors import DirlError, format_examples

MAX_NPZ_BYTES = 8 << 30
CHANNEL_COUNTS = (1, 3, 4)
NPZ_KEYS = ("labels", "classes", "images")


def matches_format(entry: Entry) -> bool:
    return entry.has_suffix(".npz")


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Read the arrays `images`, `labels` (optional) and `classes` (optional; the names of integer labels)."""
    file = entry.path
    try:
        with zipfile.ZipFile(file) as archive:
            if sum(member.file_size for member in archive.infolist()) > MAX_NPZ_BYTES:
                raise DirlError(f"{file} unpacks to over {MAX_NPZ_BYTES >> 30} GiB. Split it, or save image files.")
        with np.load(file, allow_pickle=False) as arrays:
            if "images" not in arrays:
                raise DirlError(
                    f"{file} holds {', '.join(arrays)}. Save it with np.savez(file, images=..., labels=...)."
                )
            labels, classes, images = (arrays.get(key) for key in NPZ_KEYS)
            if unused_keys := [key for key in arrays if key not in NPZ_KEYS]:
                entry.add_note(
                    f"only {', '.join(NPZ_KEYS)} are read from {file}, and not {format_examples(unused_keys, 10)}."
                )
    except (ValueError, zipfile.BadZipFile, zlib.error, EOFError, MemoryError) as error:
        if "pickle" in str(error):
            raise DirlError(
                f"{file} holds pickled objects, which could run code. "
                "Save plain arrays: one shape, and labels as numbers or str."
            ) from None
        raise DirlError(f"{file} is damaged or not an .npz file ({error}). Save it again with np.savez.") from None
    return list_arrays(str(file), images, labels, classes)


def list_arrays(
    source: str, images: NDArray[Any], labels: NDArray[Any] | None = None, classes: NDArray[Any] | None = None
) -> list[AnnotatedImage]:
    """Return one image for each row of `images`. `source` is the file or dataset name."""
    images = _to_channels_last(source, images)
    names = [None] * len(images) if labels is None else decode_labels(source, labels, classes, len(images))
    digest = f"{hashlib.sha256(images.data).hexdigest()}{images.dtype}{images.shape}"
    return [
        AnnotatedImage.from_label(source, names[row], row, ArrayRow(digest, images[row])) for row in range(len(images))
    ]


def _to_channels_last(source: str, images: NDArray[Any]) -> NDArray[Any]:
    """Convert [N, H, W], [N, C, H, W] or [N, H, W, C] to a contiguous [N, H, W, C]."""
    shape = images.shape
    if images.ndim == 3:
        images = images[..., None]
    elif images.ndim == 4 and shape[3] not in CHANNEL_COUNTS:
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in CHANNEL_COUNTS or images.dtype.kind not in "buif" or not images.size:
        raise DirlError(f"{source}: images is {images.dtype} {shape}. Give numbers shaped N×H×W or N×H×W×3.")
    if images.shape[1] * images.shape[2] > MAX_PIXELS:
        raise DirlError(f"{source}: the images are over the limit of {MAX_PIXELS:,} pixels. Scale them down.")
    return np.ascontiguousarray(images * np.uint8(255) if images.dtype == bool else images)


def decode_labels(
    source: str, labels: NDArray[Any], classes: NDArray[Any] | None, image_count: int
) -> list[str | None]:
    """Return the class name for each of `labels` [N] or [N, 1]: None for a negative number, NaN or empty string."""
    if labels.shape not in ((image_count,), (image_count, 1)):
        raise DirlError(
            f"{source}: labels is shaped {labels.shape} for {image_count} images. Give one label per image."
        )
    if labels.dtype.kind in "US":
        return _decode_strings(labels)
    values = np.nan_to_num(labels.ravel().astype(np.float64), nan=-1)
    if (values % 1).any():
        raise DirlError(f"{source}: labels holds fractions. Give whole numbers or class names.")
    indices = [int(value) for value in (labels.ravel() if labels.dtype.kind in "ui" else values)]
    if classes is None:
        return [str(index) if index >= 0 else None for index in indices]
    names = _decode_strings(classes)
    if max(indices, default=-1) >= len(names):
        raise DirlError(
            f"{source}: the largest label is {max(indices)}, but classes has {len(names)} names. Name them all."
        )
    return [names[index] if index >= 0 else None for index in indices]


def _decode_strings(array: NDArray[Any]) -> list[str | None]:
    array = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
    return [clean_label(str(text)) for text in array.ravel()]

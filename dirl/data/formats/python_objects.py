"""Converts Python objects to images and labels. An ambiguous array shape is an error."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dirl.data.decoding.images import MAX_PIXELS, BadImageError, convert_pil_image

CHANNEL_COUNTS = (1, 3, 4)
IMAGE_KEYS, LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target")
ACCEPTED_TYPES = "a NumPy array, a tensor, a PIL image or a path"


def describe_type(value: Any) -> str:
    """Return the type of `value` as a phrase for an error message."""
    return "None" if value is None else f"of type {type(value).__name__}"


def is_array(value: Any) -> bool:
    """Return whether `value` has a `shape`, and no object or string dtype."""
    return hasattr(value, "shape") and getattr(getattr(value, "dtype", None), "kind", "") not in ("O", "U", "S", "T")


def as_array(value: Any) -> NDArray[Any]:
    """Return an array, or a tensor on any device, as a NumPy array. Copy it only if necessary."""
    if _is_tensor(value):
        value = value.detach().cpu()
        value = value.float() if value.is_floating_point() and value.element_size() < 4 else value
    return np.asarray(value)


def is_one_image(array: Any) -> bool:
    """Return whether `array` is a single image rather than a batch."""
    shape = tuple(array.shape)
    if len(shape) != 3 or shape[2] in CHANNEL_COUNTS:
        return len(shape) < 4
    if shape[0] in CHANNEL_COUNTS[1:] and not _is_tensor(array):
        raise BadImageError(
            f"is shaped {shape}, which could be one colour image or {shape[0]} grey ones. "
            "Give images[None] for one, or images[..., None] for grey ones"
        )
    return shape[0] in CHANNEL_COUNTS


def as_pixels(image: Any) -> NDArray[Any]:
    """Return one `image` (a PIL image, an array or a tensor) as an array [H, W, C]."""
    if isinstance(image, Image.Image):
        try:
            image = np.asarray(convert_pil_image(image).pixels)
        except (OSError, SyntaxError, ValueError, AttributeError, AssertionError) as error:
            raise BadImageError(f"is a PIL image that is damaged or closed ({error})") from None
    elif not is_array(image):
        raise BadImageError(f"is {describe_type(image)}, where an image is {ACCEPTED_TYPES}")
    else:
        image = _to_channels_last(as_array(image))
    if image.shape[0] * image.shape[1] > MAX_PIXELS:
        raise BadImageError(f"is over the limit of {MAX_PIXELS:,} pixels")
    return image * np.uint8(255) if image.dtype == bool else image


def _to_channels_last(array: NDArray[Any]) -> NDArray[Any]:
    shape = array.shape
    if array.ndim == 4 and len(array) == 1:
        array = array[0]
    array = array[..., None] if array.ndim == 2 else array
    is_valid = bool(array.ndim == 3 and array.size and array.dtype.kind in "buif")
    is_channels_first, is_channels_last = (is_valid and array.shape[axis] in CHANNEL_COUNTS for axis in (0, -1))
    if not (is_channels_first or is_channels_last):
        raise BadImageError(f"is {array.dtype} {shape}, where an image is numbers shaped H×W, H×W×3 or 3×H×W")
    if is_channels_first and is_channels_last and len(shape) > 2:
        raise BadImageError(f"is shaped {shape}, so its channel axis could be first or last. Give it as a PIL image")
    return array if is_channels_last else array.transpose(1, 2, 0)


def split_item(item: Any) -> tuple[Any, Any]:
    """Return the (image, label) of an `item` of a list or dataset. The label is None if the item has none."""
    if isinstance(item, Mapping) and (keys := [key for key in IMAGE_KEYS if key in item]):
        return item[keys[0]], next((item[key] for key in LABEL_KEYS if key in item), None)
    if isinstance(item, tuple | list) and item and not isinstance(item[0], int | float | list):
        if len(item) > 1 and (isinstance(item[1], Image.Image) or len(getattr(item[1], "shape", ())) > 1):
            raise BadImageError("holds several images, where an item is an image or (image, label)")
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def is_label(value: Any) -> bool:
    """Return whether `value` is a scalar, a string or None."""
    return value is None or isinstance(value, str | bytes | int | float) or getattr(value, "shape", 0) in ((), (1,))


def to_label_array(labels: Any) -> NDArray[Any]:
    """Return `labels` as a numeric or string array, in which None and NaN become -1 or "" respectively."""
    if is_array(labels):
        return as_array(labels)
    values = [label.item() if hasattr(label, "item") and is_label(label) else label for label in labels]
    if invalid := [value for value in values if not is_label(value)]:
        raise BadImageError(f"has a label {describe_type(invalid[0])}. Give one whole number or name for each image")
    values = [None if value != value else value.decode() if isinstance(value, bytes) else value for value in values]
    if any(isinstance(value, str) for value in values):
        return np.array(["" if value in (None, -1) else str(value) for value in values])
    return np.array([-1 if value is None else value for value in values])


def find_class_names(dataset: Any) -> Sequence[str] | None:
    """Return the class names for the integer labels of a torchvision or Hugging Face `dataset`, if it has them."""
    if getattr(dataset, "target_transform", None):
        return None  # the labels are no longer indices into its classes
    if (names := getattr(dataset, "classes", None)) is not None:
        # MNIST's names are "0 - zero" and so on, whereas other digit datasets use the digit alone.
        return [str(index) if str(name).startswith(f"{index} - ") else str(name) for index, name in enumerate(names)]
    if isinstance(features := getattr(dataset, "features", None), Mapping):
        return next((getattr(features[key], "names", None) for key in LABEL_KEYS if key in features), None)
    children = [dataset.dataset] if hasattr(dataset, "dataset") else getattr(dataset, "datasets", [])
    names_by_child = [find_class_names(child) for child in children]
    if any(child_names != names_by_child[0] for child_names in names_by_child):
        raise BadImageError(
            "concatenates datasets with different classes. Give (dataset, labels), with names as labels"
        )
    return names_by_child[0] if names_by_child else None


def _is_tensor(value: Any) -> bool:
    return hasattr(value, "detach")

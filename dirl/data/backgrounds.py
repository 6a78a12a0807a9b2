"""The background photos in `augment.background_folder`."""

from pathlib import Path

import numpy as np

from dirl.data.decoding.pixel_cache import load_cached_images
from dirl.data.decoding.sample_decoder import Framing
from dirl.data.decoding.value_range import ValueScale
from dirl.data.formats.names import IMAGE_SUFFIXES, list_files
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import sample_rows
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError
from dirl.recipe.paths import require_path

RECIPE_KEY = "augment.background_folder"
# All the backgrounds stay in the training device's memory.
MAX_BYTES = 1 << 28
SIXTEEN_BIT_SCALE = ValueScale((0.0, 65535.0))


def read_backgrounds(directory: str | None, image_size: tuple[int, int], report: ValidationReport) -> ImageStore:
    """Return the photos in `directory` at twice `image_size`, so that a crop of one still fills an image.

    If they exceed `MAX_BYTES`, a fixed random subset is read.
    """
    size = (2 * image_size[0], 2 * image_size[1])
    if directory is None:
        return ImageStore.concatenate(size, [])
    try:
        require_path(RECIPE_KEY, Path(directory))
        files = [file for file in list_files(Path(directory)) if file.lower().endswith(IMAGE_SUFFIXES)]
        if not files:
            raise DirlError(f"{directory} holds no images. Add photos to it, or unset the key.")
    except (DirlError, OSError) as error:
        report.problems.append(f"{RECIPE_KEY}: {str(error).removeprefix(f'{RECIPE_KEY}: ')}")
        return ImageStore.concatenate(size, [])
    max_count = max(1, MAX_BYTES // (3 * size[0] * size[1]))
    samples = [Sample(str(Path(directory, files[row]))) for row in sample_rows(len(files), max_count)]
    store, errors = load_cached_images((directory,), samples, Framing(size, "crop", 0, 1, None), SIXTEEN_BIT_SCALE)
    report.bad_images += errors.values()
    return store.take(np.flatnonzero(store.records["channels"]))

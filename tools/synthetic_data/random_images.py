"""Directories of random JPEG images, for the speed benchmarks."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

CLASS_COUNT = 10
MAX_DISTINCT_IMAGES = 1000


def write_random_jpegs(parent: Path, image_count: int, image_size: int) -> Path:
    """Return a directory in `parent` with a subdirectory for each class, writing it if it does not exist.

    The files repeat `MAX_DISTINCT_IMAGES` images. That saves encoding time, and a reader still decodes every file.
    """
    directory = parent / f"{image_count}-at-{image_size}"
    if directory.exists():
        return directory
    rng, encoded_images = np.random.default_rng(image_count), []
    for _ in range(min(image_count, MAX_DISTINCT_IMAGES)):
        image = Image.fromarray(rng.integers(0, 256, (image_size // 8, image_size // 8, 3), np.uint8))
        buffer = io.BytesIO()
        image.resize((image_size, image_size)).save(buffer, "JPEG")
        encoded_images.append(buffer.getvalue())
    for label in range(CLASS_COUNT):
        (directory / str(label)).mkdir(parents=True)
    for index in range(image_count):
        (directory / str(index % CLASS_COUNT) / f"{index}.jpg").write_bytes(encoded_images[index % MAX_DISTINCT_IMAGES])
    return directory

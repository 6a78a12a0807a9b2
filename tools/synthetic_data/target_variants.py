"""Imbalanced, small and contaminated targets, subsampled from the digit and traffic sign files."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from numpy.typing import NDArray
from PIL import Image

from dirl.data.samples import Indices, Pixels
from dirl.storage.files import atomic_write

MAJORITY_CLASS = 5
ABSENT_CLASSES = (1, 4, 9)
TARGET_SIZE = 8000

LabelledImages = tuple[Pixels, Indices]


class TargetVariant(NamedTuple):
    title: str  # empty for a variant that has no row in the negative transfer table
    target_file: Path
    test_file: Path

    @property
    def overrides(self) -> list[str]:
        return [f"data.target={self.target_file}", f"data.test={self.test_file}"]


@cache
def write_digit_variants(data_directory: Path, output_directory: Path) -> dict[str, TargetVariant]:
    """Write the MNIST variants that `output_directory` lacks, and return all of them by name."""
    write_once = partial(_write_once, output_directory)

    def sample_mnist(
        split: str, keep_probability: NDArray[Any] | float = 1.0, max_count: int | None = None
    ) -> LabelledImages:
        """Keep each image with the `keep_probability` [10] of its class, and return the first `max_count`."""
        with np.load(data_directory / f"digits/mnist_{split}.npz") as arrays:
            images, labels = arrays["images"], arrays["labels"]
        is_selected = np.random.default_rng(0).random(len(labels)) < np.broadcast_to(keep_probability, 10)[labels]
        rows = np.flatnonzero(is_selected)[:max_count]
        return images[rows], labels[rows]

    def mix_with_signs() -> LabelledImages:
        images, labels = sample_mnist("train", max_count=TARGET_SIZE * 9 // 10)
        with np.load(data_directory / "signs/photos_train.npz") as arrays:
            photos = arrays["images"][: TARGET_SIZE // 10]
        signs = [Image.fromarray(photo).convert("L").resize((28, 28)) for photo in photos]
        return np.concatenate([images, np.array(signs)]), np.concatenate([labels, np.full(len(signs), -1)])

    def write_imbalanced(
        name: str, title: str, keep_probability: NDArray[Any], max_count: int | None = TARGET_SIZE
    ) -> TargetVariant:
        target_file = write_once(f"{name}_train", lambda: sample_mnist("train", keep_probability, max_count))
        test_file = write_once(f"{name}_test", lambda: sample_mnist("test", keep_probability))
        return TargetVariant(title, target_file, test_file)

    def write_target_only(name: str, title: str, build: Callable[[], LabelledImages]) -> TargetVariant:
        return TargetVariant(title, write_once(name, build), data_directory / "digits/mnist_test.npz")

    digits = np.arange(10)
    long_tail = 20.0 ** (-digits / 9)
    rare = np.where(digits == MAJORITY_CLASS, 1, 1 / 200)
    usps_files = data_directory / "digits/usps_train.npz", data_directory / "digits/usps_test.npz"
    # The keys name stored files and runs, which a later sweep reuses.
    return {
        "full_tail": write_imbalanced("full_tail", "", long_tail, None),
        "tail": write_imbalanced("tail", "Falls off to 20:1, from 0 to 9", long_tail),
        "reversed_tail": write_imbalanced("reversed_tail", "Falls off to 20:1, from 9 to 0", long_tail[::-1]),
        "absent": write_imbalanced("absent", "Lacks 1, 4 and 9", 1.0 - np.isin(digits, ABSENT_CLASSES)),
        "common": write_imbalanced("common", "Is half fives", np.where(digits == MAJORITY_CLASS, 1, 0.1)),
        "strays": write_target_only("strays", "Is 10% sign photos", mix_with_signs),
        "few": write_target_only("few", "Has 200 images", lambda: sample_mnist("train", max_count=200)),
        "source": TargetVariant("Is USPS itself", *usps_files),
        "rare": write_target_only("rare", "Has 200 fives to each other digit", lambda: sample_mnist("train", rare)),
    }


def write_sign_subset(data_directory: Path, output_directory: Path) -> TargetVariant:
    """Write the photos of 22 of the 43 traffic sign classes, chosen at random."""
    selected_classes = np.random.default_rng(0).permutation(43)[:22]

    def select_signs(split: str) -> LabelledImages:
        with np.load(data_directory / f"signs/photos_{split}.npz") as arrays:
            rows = np.isin(arrays["labels"], selected_classes)
            return arrays["images"][rows], arrays["labels"][rows]

    target_file = _write_once(output_directory, "half_train", partial(select_signs, "train"))
    test_file = _write_once(output_directory, "half_test", partial(select_signs, "test"))
    return TargetVariant("", target_file, test_file)


def _write_once(directory: Path, name: str, build: Callable[[], LabelledImages]) -> Path:
    """Return the path of `name`.npz in `directory`, writing the result of `build` there if it does not exist."""
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / f"{name}.npz"
    with FileLock(directory / "lock"):
        if not path.is_file():
            images, labels = build()
            with atomic_write(path) as temporary_path, temporary_path.open("wb") as stream:
                np.savez(stream, images=images, labels=labels)
    return path

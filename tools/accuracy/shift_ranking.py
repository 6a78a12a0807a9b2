"""Report the result of `dirl shift` for two halves of one image set, and for increasingly degraded copies.

python -m tools.accuracy.shift_ranking PHOTO_DIRECTORY [--count 100]
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np
import typer
from PIL import Image

import dirl
from dirl.data.samples import Pixels
from tools.formatting import format_table

IMAGE_SIZE = 224
SPLIT_COUNT = 3


def apply_blur(image: Pixels, sigma: float, rng: np.random.Generator) -> Pixels:
    return np.asarray(cv2.GaussianBlur(image, (0, 0), sigma), np.uint8)


def add_noise(image: Pixels, sigma: float, rng: np.random.Generator) -> Pixels:
    return (image + rng.normal(0, sigma, image.shape)).clip(0, 255).astype(np.uint8)


def scale_exposure(image: Pixels, gain: float, rng: np.random.Generator) -> Pixels:
    return (image * gain).astype(np.uint8)


DEGRADATIONS = {
    "Blur, in px": (apply_blur, (2, 4, 8)),
    "Noise, in levels": (add_noise, (15, 30, 60)),
    "Exposure": (scale_exposure, (0.25, 0.1, 0.04)),
}


def describe_shift(images_a: list[Pixels], images_b: list[Pixels]) -> list[str]:
    """Return two table cells: the size of the domain gap, and the differences that `dirl shift` names in B."""
    with tempfile.TemporaryDirectory() as directory:
        for name, images in (("a", images_a), ("b", images_b)):
            np.savez(f"{directory}/{name}.npz", images=np.stack(images))
        gap, *differences = dirl.shift(f"{directory}/a.npz", f"{directory}/b.npz", f"{directory}/out").findings
    adjectives = (difference.removeprefix("B is ").partition(":")[0] for difference in differences)
    return [gap.removeprefix("The gap is ").rstrip("."), ", ".join(adjectives)]


def main(photo_directory: Path, count: int = 100) -> None:
    """Compare disjoint sets A and B of --count photos each. Only B is degraded."""
    files = sorted(photo_directory.rglob("*.jpg"))
    images = [np.asarray(Image.open(file).convert("RGB").resize((IMAGE_SIZE, IMAGE_SIZE))) for file in files]
    indices = np.random.default_rng(0).permutation(len(images))[: 2 * count]
    rows = [["B", "Gap", "Reported difference"]]
    for seed in range(SPLIT_COUNT):
        rng = np.random.default_rng(seed)
        images_a, images_b = ([images[index] for index in half] for half in rng.permutation(indices).reshape(2, -1))
        rows.append([f"The other half, split {seed}", *describe_shift(images_a, images_b)])
    for title, (degrade_image, levels) in DEGRADATIONS.items():
        for level in levels:
            degraded = [degrade_image(image, level, rng) for image in images_b]
            rows.append([f"{title}: {level}", *describe_shift(images_a, degraded)])
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)

"""Time each command, and the Python API, on generated images and on ten times as many."""

from pathlib import Path

from tools.recipes import PHOTOS_RECIPE, SMALL_IMAGES_RECIPE
from tools.speed.subprocesses import Measurements, ProcessResult, run_dirl, run_tool
from tools.synthetic_data.random_images import write_random_jpegs

# The image count is divided by this for the pretrained backbone.
PRETRAINED_COUNT_DIVISOR = 50


def measure_scaling(directory: Path, device: str, image_count: int) -> list[Measurements]:
    """Return a table row for each workload, at `image_count` images and at ten times that."""
    small_results, large_results = (
        _run_workloads(directory / f"scaling-{count}", device, count) for count in (image_count, 10 * image_count)
    )
    return [
        {
            "Workload": title,
            "Images": f"{count:,}",
            "Seconds": f"{small.seconds:.1f}",
            "With 10× the images": f"{large.seconds:.1f}",
            "Ratio": f"{large.seconds / small.seconds:.1f}",
            "Peak GB": f"{small.peak_gb:.2f}",
            "Peak GB with 10×": f"{large.peak_gb:.2f}",
        }
        for (title, count, small), (*_, large) in zip(small_results, large_results, strict=True)
    ]


def _run_workloads(directory: Path, device: str, image_count: int) -> list[tuple[str, int, ProcessResult]]:
    """Return the title, the image count and the result of each workload.

    The cache starts empty. `check` fills it for `train` and `suggest`; no other workload finds its images there.
    """
    device_option, overrides = f"--device={device}", ["train.steps=20", f"train.device={device}"]
    photo_count = image_count // PRETRAINED_COUNT_DIVISOR
    images, photos = write_random_jpegs(directory, image_count, 32), write_random_jpegs(directory, photo_count, 224)
    image_source = write_random_jpegs(directory / "source", 501, 32)
    photo_source = write_random_jpegs(directory / "source", 51, 224)
    small_recipe = [SMALL_IMAGES_RECIPE, f"data.source={image_source}", f"data.target={images}", *overrides]
    photos_recipe = [PHOTOS_RECIPE, f"data.source={photo_source}", f"data.target={photos}", *overrides]
    commands: list[tuple[str, int, list[object]]] = [
        ("`check`", image_count, ["check", *small_recipe]),
        ("`train`", image_count, ["train", *small_recipe, "output=run"]),
        ("`eval`", image_count, ["eval", "run", images, device_option]),
        ("`predict`", image_count, ["predict", "run", images, "--out=run.csv", device_option]),
        ("`suggest`", image_count, ["suggest", "run", "--count=20", "--out=to_label.csv", device_option]),
        ("`train`, `photos.yaml`", photo_count, ["train", *photos_recipe, "output=photos"]),
        ("`predict`, `photos.yaml`", photo_count, ["predict", "photos", photos, "--out=photos.csv", device_option]),
    ]
    results = [(title, count, run_dirl(directory, *arguments)) for title, count, arguments in commands]
    for operation, title in {"fit": "`dirl.fit`", "predict": "`run.predict`"}.items():
        result = run_tool(directory, "in_process", "dataset", operation, images, device)
        results.append((f"{title} on a `Dataset`", image_count, result))
    return results

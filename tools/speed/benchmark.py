"""Measure dirl's speed against a baseline script, against skada and on its own. Linux only.

    pip install '.[benchmark,export]'
    python -m tools.speed.benchmark --source RENDERS --target PHOTOS   # photos.yaml against the baseline script
    python -m tools.speed.benchmark --parts scaling                    # every command, on ten times the images

Every measurement runs in a fresh process, with all cores. The parts other than `photos` generate their data.
"""

import json
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from tools.formatting import format_table
from tools.recipes import SMALL_IMAGES_RECIPE
from tools.speed.pipeline_comparison import compare_pipeline
from tools.speed.scaling import measure_scaling
from tools.speed.subprocesses import Measurements, collect_measurements, run_dirl
from tools.synthetic_data.random_images import write_random_jpegs

DANN_STEP_COUNT, DANN_ROUND_COUNT = 250, 3


def compare_with_skada(directory: Path, device: str) -> Measurements:
    """Return the medians over interleaved rounds of DANN training. skada has no bf16, so dirl also runs in fp32."""
    variants = {"dirl": ("dirl", "auto"), "dirl_fp32": ("dirl", "fp32"), "skada": ("skada", "fp32")}
    rounds: dict[str, list[Measurements]] = {name: [] for name in variants}
    for _ in range(DANN_ROUND_COUNT):
        for name, (library, precision) in variants.items():
            arguments = library, time.time(), DANN_STEP_COUNT, device, precision
            rounds[name].append(collect_measurements(directory, "dann_comparison", *arguments))
    medians: Measurements = {name: _compute_medians(results) for name, results in rounds.items()}
    step_ms = {name: medians[name]["ms_per_step"] for name in variants}
    return medians | {
        "ratio_vs_skada": step_ms["skada"] / step_ms["dirl"],
        "fp32_ratio_vs_skada": step_ms["skada"] / step_ms["dirl_fp32"],
    }


def _compute_medians(results: list[Measurements]) -> Measurements:
    """Return the median of each float in `results`, and the first result's value for every other key."""
    return {
        key: statistics.median(result[key] for result in results) if isinstance(value, float) else value
        for key, value in results[0].items()
    }


def _write_splits(directory: Path, image_size: int, **image_counts: int) -> list[str]:
    """Write random images for each split in `image_counts`, and return the overrides that select them."""
    return [f"data.{split}={write_random_jpegs(directory, count, image_size)}" for split, count in image_counts.items()]


def measure_commands(directory: Path, device: str) -> Measurements:
    """Return the seconds of the commands whose time does not depend on the number of images."""
    recipe = [SMALL_IMAGES_RECIPE, *_write_splits(directory, 32, source=500, target=1000)]
    recipe += ["train.steps=20", f"train.device={device}"]
    run_dirl(directory, "train", *recipe, "output=run")
    commands = {
        "--help": ["--help"],
        "export": ["export", "run", "--out=model.onnx"],
        "compare": ["compare", *recipe, *_write_splits(directory, 32, test=1000), "--methods=dirl,dann", "--seeds=1"],
    }
    seconds = {name: run_dirl(directory, *arguments).seconds for name, arguments in commands.items()}
    invalid_override = run_dirl(directory, "train", SMALL_IMAGES_RECIPE, "train.stpes=1", expected_status=2)
    return {"commands": seconds | {"invalid override": invalid_override.seconds}}


def measure_prediction(directory: Path, device: str) -> Measurements:
    photos = write_random_jpegs(directory, 100_000, 32)
    return {"predict": collect_measurements(directory, "in_process", "predict", photos, device)}


def measure_logging(directory: Path, device: str) -> Measurements:
    overrides = _write_splits(directory, 32, source=10_000, target=8000, test=2000)
    return {"logging": collect_measurements(directory, "in_process", "logging", device, *overrides)}


def measure_steps(directory: Path, device: str) -> Measurements:
    overrides = [*_write_splits(directory, 32, source=500, target=1000), "data.shots=1"]
    return {
        "steps": {
            Path(recipe).stem: collect_measurements(directory, "in_process", "step", recipe, device, *overrides)
            for recipe in (SMALL_IMAGES_RECIPE, "recipes/small_images_gpu.yaml")
        }
    }


def measure_resnet(directory: Path, device: str) -> Measurements:
    """Time a step of ResNet-50 at 224 px, on 32 + 32 augmented images from JPEG files."""
    overrides = [
        *_write_splits(directory, 224, source=500, target=1000),
        "data.image_size=224",
        "model={backbone: torchvision/resnet50, pretrained: false, normalise: fixed, features: 256}",
        "train={optimiser: sgd, batch: {source: 32, unlabelled: 32}}",
        "method=dann",
    ]
    arguments = "step", SMALL_IMAGES_RECIPE, device, *overrides, "--bare"
    return {"resnet50": collect_measurements(directory, "in_process", *arguments)}


BENCHMARKS: dict[str, Callable[[Path, str], Measurements]] = {
    "peer": compare_with_skada,
    "commands": measure_commands,
    "predict": measure_prediction,
    "logging": measure_logging,
    "steps": measure_steps,
    "resnet": measure_resnet,
}
PART_NAMES = ["photos", "scaling", *BENCHMARKS]


def print_measurements(measurements: Measurements, indent: str = "") -> None:
    """Print dictionaries as indented blocks, and lists of rows as Markdown tables."""
    for name, value in measurements.items():
        if isinstance(value, dict):
            print(f"{indent}{name}")
            print_measurements(value, indent + "  ")
        elif isinstance(value, list):
            print("", format_table([list(value[0]), *(list(row.values()) for row in value)]), "", sep="\n")
        elif value is not None:
            print(f"{indent}{name}: {f'{value:.3g}' if isinstance(value, float) else value}")


def main(
    as_json: Annotated[bool, typer.Option("--json")] = False,
    parts: Annotated[str, typer.Option(help=f"Any of {','.join(PART_NAMES)}, or all. Default: photos, or peer.")] = "",
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    source: Annotated[Path | None, typer.Option(exists=True, resolve_path=True, help="Renders, by class.")] = None,
    target: Annotated[Path | None, typer.Option(exists=True, resolve_path=True, help="Photos, by class.")] = None,
    photo_count: Annotated[int, typer.Option("--predicted", min=1, help="The number of photos to predict.")] = 2000,
    image_count: Annotated[int, typer.Option("--images", min=500, help="The smaller image count of scaling.")] = 5000,
) -> None:
    benchmarks = dict(BENCHMARKS)
    benchmarks["scaling"] = lambda directory, device: {"scaling": measure_scaling(directory, device, image_count)}
    if source and target:
        benchmarks["photos"] = lambda directory, device: {
            "photos": compare_pipeline(directory, device, source, target, photo_count)
        }
    default_part = "photos" if source or target else "peer"
    selected_parts = list(benchmarks) if parts == "all" else (parts or default_part).split(",")
    if not set(selected_parts) <= benchmarks.keys():
        raise typer.BadParameter(f"--parts accepts {', '.join(PART_NAMES)}. photos requires --source and --target.")
    with tempfile.TemporaryDirectory() as directory:
        # This process must not import torch, whose memory would count in each child's peak.
        measurements = collect_measurements(Path(directory), "in_process", "machine", device)
        for part in selected_parts:
            measurements |= benchmarks[part](Path(directory), measurements["device"])
    if as_json:
        print(json.dumps(measurements))
    else:
        print_measurements(measurements)


if __name__ == "__main__":
    typer.run(main)

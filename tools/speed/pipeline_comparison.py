"""Time each stage of `photos.yaml`, from training to deployment, against its equivalent without dirl."""

import json
import shutil
from itertools import cycle, islice
from pathlib import Path

import dirl
from tools.recipes import PHOTOS_RECIPE
from tools.speed.subprocesses import Measurements, collect_measurements, run_dirl, run_tool


def compare_pipeline(directory: Path, device: str, source: Path, target: Path, photo_count: int) -> list[Measurements]:
    """Return a table row for each stage. `source` and `target` have a subdirectory for each class.

    The target's labels are used only for scoring, and for the second run's one label per class.
    """
    overrides = [f"data.source={source}", f"data.target={target}", f"data.test={target}", f"train.device={device}"]
    recipe = dirl.load_recipe(PHOTOS_RECIPE, overrides)
    backbone = recipe.model.backbone.removeprefix("timm/")
    script_arguments = backbone, recipe.data.image_size[0], device
    run_tool(directory, "baseline_script", "download", backbone)

    script_train = run_tool(directory, "baseline_script", "train", *script_arguments, source, target)
    cold_train = run_dirl(directory, "train", PHOTOS_RECIPE, *overrides, "output=cold")
    warm_train = run_dirl(directory, "train", PHOTOS_RECIPE, *overrides, "data.shots=1", "output=warm")
    accuracy = json.loads((directory / "cold/metrics.json").read_bytes())["test"]["accuracy"]
    script_accuracy = json.loads(script_train.stdout)["accuracy"]
    photos = _replicate_photos(target, directory / "photos", photo_count)
    script_predict = run_tool(directory, "baseline_script", "predict", *script_arguments, photos)
    predict = run_dirl(directory, "predict", "cold", photos, "--out=dirl.csv", f"--device={device}")
    frame = collect_measurements(directory, "in_process", "frame", "cold", photos, device)
    int8 = collect_measurements(directory, "in_process", "int8", "cold", target)

    return [
        _build_row(
            "A cold run, report included",
            (cold_train.seconds, script_train.seconds, "s"),
            baseline="The script",
            target_speedup=2,
            note=f"Accuracy {accuracy:.1%}, against {script_accuracy:.1%}",
        ),
        _build_row(
            "A warm run, with one label per class",
            (warm_train.seconds, script_train.seconds, "s"),
            baseline="The script",
            target_speedup=8,
        ),
        _build_row(
            f"`dirl predict` on {photo_count:,} photos",
            (predict.seconds, script_predict.seconds, "s"),
            baseline="A timm loop",
            target_speedup=2.5,
            note=f"Peak {predict.peak_gb:.2f} GB, against {script_predict.peak_gb:.2f}",
        ),
        _build_row(
            "One frame in memory",
            (frame["mean"], frame["forward_mean"], "ms"),
            baseline="The forward pass",
            target_speedup=1 / 1.15,
            note=f"Means, in {frame['precision']}. Medians: {frame['median']:.1f} and {frame['forward_median']:.1f} ms",
        ),
        _build_row(
            "The int8 file",
            (int8["int8_milliseconds"], int8["fp32_milliseconds"], "ms"),
            baseline="The fp32 file",
            target_speedup=2,
            note=f"{-100 * int8['loss']:+.1f} points, and the same label for {int8['same_label']:.1%} "
            f"of {int8['count']}{'' if int8['written'] else '. Refused'}",
        ),
    ]


def _build_row(
    stage: str, timing: tuple[float, float, str], baseline: str, target_speedup: float, note: str = ""
) -> Measurements:
    """Return one table row. `timing` is dirl's time, the time of `baseline`, and their unit."""
    dirl_time, baseline_time, unit = timing
    return {
        "Workload": stage,
        "dirl": f"{dirl_time:.1f} {unit}",
        "Reference": f"{baseline}: {baseline_time:.1f} {unit}",
        "Speed-up": f"{baseline_time / dirl_time:.2f}",
        "Target speed-up": f"{target_speedup:.2g}",
        "Notes": note,
    }


def _replicate_photos(photo_directory: Path, output_directory: Path, photo_count: int) -> Path:
    """Copy the photos cyclically until there are `photo_count`. Neither program reuses work between files."""
    (output_directory / "all").mkdir(parents=True)
    for index, file in enumerate(islice(cycle(sorted(photo_directory.glob("*/*.*"))), photo_count)):
        shutil.copy(file, output_directory / "all" / f"{index:06}{file.suffix}")
    return output_directory

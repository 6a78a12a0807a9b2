"""Compare `dirl adapt` on new images with retraining on them and the source.

    python -m tools.accuracy.new_camera --data DIR [--only photos|digits]

DIR holds objects/{renders,webcam,amazon}/ and digits/{usps_train,mnist_train,mnist_test}.npz.
"""

import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import typer

import dirl
from tools.accuracy.options import DataDirectory
from tools.accuracy.tasks import SHORT_RUN_OVERRIDES
from tools.classifiers import require_classifier_result
from tools.formatting import format_percentages, format_table
from tools.recipes import PHOTOS_RECIPE, SMALL_IMAGES_RECIPE

NO_LOGGING = {"log.snapshots": 0, "log.report": False}
SEED_COUNT = 3


class CameraTask(NamedTuple):
    recipe: str
    common_overrides: list[Any]
    initial_overrides: dict[str, Any]  # of the run that `dirl adapt` starts from
    new_camera_overrides: dict[str, Any]  # `data.target` and `data.test`


def compute_accuracies(task: CameraTask, seed: int) -> list[float]:
    """Return the new camera's test accuracy for the initial run, the adapted run and the retrained run."""
    test_override = {"data.test": task.new_camera_overrides["data.test"]}
    with tempfile.TemporaryDirectory() as directory:

        def load_task_recipe(name: str, overrides: dict[str, Any]) -> dirl.Recipe:
            run_overrides = {"train.seed": seed, "output": Path(directory, name)}
            return dirl.load_recipe(task.recipe, [*task.common_overrides, NO_LOGGING, overrides, run_overrides])

        initial = dirl.fit(load_task_recipe("initial", task.initial_overrides | test_override))
        retrained = dirl.fit(load_task_recipe("retrained", task.new_camera_overrides))
        new_images = task.new_camera_overrides["data.target"]
        adapted = dirl.adapt_run(initial.folder, new_images, Path(directory, "adapted"), test_override)
    results = map(require_classifier_result, (initial, adapted, retrained))
    return [result.outcome.test.accuracy for result in results if result.outcome.test]


def main(data_directory: DataDirectory, only: str = "") -> None:
    objects, digits = data_directory / "objects", data_directory / "digits"
    class_names = sorted(path.name for path in (objects / "renders").iterdir())
    files = [file for name in class_names for file in sorted((objects / "amazon" / name).iterdir())]
    tasks = {
        "photos": CameraTask(
            PHOTOS_RECIPE,
            [{"data.source": objects / "renders"}],
            {"data.target": objects / "webcam"},
            {"data.target": files, "data.test": (files, [file.parent.name for file in files])},
        ),
        "digits": CameraTask(
            SMALL_IMAGES_RECIPE,
            [{"data.source": digits / "usps_train.npz", "augment.invert": True}, *SHORT_RUN_OVERRIDES],
            {"method": "source_only"},
            {"data.target": digits / "mnist_train.npz", "data.test": digits / "mnist_test.npz"},
        ),
    }
    rows = [["Task", "The first run", "`dirl adapt`", "Trained with the source"]]
    for name, task in tasks.items():
        if only in ("", name):
            accuracies_by_seed = [compute_accuracies(task, seed) for seed in range(SEED_COUNT)]
            rows.append([name, *map(format_percentages, zip(*accuracies_by_seed, strict=True))])
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)

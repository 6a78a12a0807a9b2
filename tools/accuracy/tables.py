"""Build the accuracy tables of docs/results.md from stored runs, training the missing runs first.

    python -m tools.accuracy.tables --data DIR [--out runs/accuracy] [--only PATTERN] [--no-train] [--write FILE.md]

DIR holds digits/{mnist,mnistm,svhn,usps}_{train,test}.npz, signs/drawings/ and signs/photos_{train,test}.npz.
An interrupted sweep resumes. Processes with different `--only` or `--seeds` can share one `--out`.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from dirl.data.samples import Indices
from tools.accuracy.options import DEFAULT_OUTPUT_DIRECTORY, DataDirectory, OutputDirectory
from tools.accuracy.sweep import Experiment, Sweep, enable_training_log, evaluate_confusion
from tools.accuracy.tasks import SHORT_RUN_OVERRIDES, build_digit_overrides, build_sign_overrides
from tools.formatting import format_percentages, format_table
from tools.recipes import SMALL_IMAGES_RECIPE
from tools.synthetic_data.target_variants import MAJORITY_CLASS, write_digit_variants, write_sign_subset


class AdaptationTask(NamedTuple):
    title: str
    shots: int
    overrides: list[str]
    recipe: str = SMALL_IMAGES_RECIPE


def build_adaptation_table(data_directory: Path, sweep: Sweep) -> Iterator[list[str]]:
    """Yield the rows that compare `dirl` with an unadapted baseline on each task."""
    long_tail = write_digit_variants(data_directory, sweep.output_directory / "data")["full_tail"]
    sign_subset = write_sign_subset(data_directory, sweep.output_directory / "data")
    svhn = build_digit_overrides(data_directory, "mnist", "svhn")
    mnist = build_digit_overrides(data_directory, "usps", "mnist")
    signs = build_sign_overrides(data_directory)
    half_signs = [*signs, *sign_subset.overrides]
    tasks = {
        "svhn_10": AdaptationTask("MNIST → SVHN", 10, [*svhn, "data.shots=10"]),
        "svhn": AdaptationTask("MNIST → SVHN", 0, svhn),
        "mnist_m": AdaptationTask("MNIST → MNIST-M", 0, build_digit_overrides(data_directory, "mnist", "mnistm")),
        "usps": AdaptationTask("MNIST → USPS", 0, build_digit_overrides(data_directory, "mnist", "usps")),
        "mnist": AdaptationTask("USPS → MNIST", 0, mnist),
        "mnist_tail": AdaptationTask("USPS → MNIST, thinned to 20:1", 0, [*mnist, *long_tail.overrides]),
        "signs": AdaptationTask("Sign drawings → photos", 0, signs),
        "signs_1": AdaptationTask("Sign drawings → photos", 1, [*signs, "data.shots=1"]),
        "half": AdaptationTask("Half of the sign classes, in 6,000 steps", 0, [*half_signs, "train.steps=6000"]),
        "half_short": AdaptationTask("The same, in 2,500 steps", 0, [*half_signs, "train.steps=2500"]),
        "digits_semi": AdaptationTask("`digits_semi.yaml`", 1, ["baselines=[]"], "recipes/digits_semi.yaml"),
        "digits_unsup": AdaptationTask("`digits_unsup.yaml`", 0, ["baselines=[]"], "recipes/digits_unsup.yaml"),
    }
    # A source-only model depends on the source and the colour mode alone, so these tasks reuse another task's.
    shared_baselines = {
        "mnist_m": ("svhn", data_directory / "digits/mnistm_test.npz"),
        "mnist_tail": ("mnist", long_tail.test_file),
        "half": ("signs", sign_subset.test_file),
        "half_short": ("signs", sign_subset.test_file),
    }
    yield ["Task", "Real labels per class", "Not adapted", "`dirl`"]
    for name, task in tasks.items():
        baseline_task, test_file = shared_baselines.get(name, (name, None))
        method = "source_target" if task.shots else "source_only"
        baseline_overrides = [*tasks[baseline_task].overrides, f"method={method}"]
        baseline = Experiment(f"{baseline_task}/{method}", task.recipe, baseline_overrides, test_file)
        adapted = Experiment(f"{name}/dirl", task.recipe, task.overrides)
        yield [task.title, str(task.shots), sweep.format_accuracy(baseline), sweep.format_accuracy(adapted)]


def build_heads_table(data_directory: Path, sweep: Sweep) -> Iterator[list[str]]:
    """Yield the rows that vary the head, the method or the optimiser."""
    tasks = {
        "signs": build_sign_overrides(data_directory),
        "svhn": build_digit_overrides(data_directory, "mnist", "svhn"),
        "mnist_m": build_digit_overrides(data_directory, "mnist", "mnistm"),
    }
    variants = {
        "dirl": "model.head=linear",
        "rbf": "model.head=rbf",
        "lgm": "model.head=lgm",
        "fixmatch": "method=fixmatch",
        "adamw": "train.optimiser=adamw",
    }
    yield ["With no real labels", "Sign drawings → photos", "MNIST → SVHN", "MNIST → MNIST-M"]
    for name, override in variants.items():
        experiments = (
            Experiment(f"{task}/{name}", SMALL_IMAGES_RECIPE, [*overrides, override])
            for task, overrides in tasks.items()
        )
        yield [f"`{override}`", *map(sweep.format_accuracy, experiments)]


def build_paper_table(data_directory: Path, sweep: Sweep) -> Iterator[list[str]]:
    """Yield the rows for the recipes that reproduce the DIRL paper."""
    methods = ("source_target", "dann", "dirl")
    yield ["Task", "Real labels per class", *(f"`{method}`" for method in methods)]
    for title, target, shots in (("MNIST-M", "mnistm", 1), ("SVHN", "svhn", 1), ("SVHN", "svhn", 10)):
        recipe = f"dirl_mnist_{title.lower().replace('-', '_')}_{shots}"
        overrides = build_digit_overrides(data_directory, "mnist", target, "augment.invert=false")
        experiments = (
            Experiment(f"{recipe}/{method}", f"recipes/paper/{recipe}.yaml", [*overrides, f"method={method}"])
            for method in methods
        )
        yield [f"MNIST → {title}", str(shots), *map(sweep.format_accuracy, experiments)]


def build_negative_transfer_table(data_directory: Path, sweep: Sweep) -> Iterator[list[str]]:
    """Yield the rows that compare `dirl` with `source_only` on imbalanced, small and contaminated targets."""
    overrides = build_digit_overrides(data_directory, "usps", "mnist", *SHORT_RUN_OVERRIDES)
    rates = {
        "mean recall of the rare classes": compute_minority_recall,
        "false alarms on the common one": compute_majority_error_rate,
    }
    yield ["The target", "`source_only`", "`dirl`"]
    for name, variant in write_digit_variants(data_directory, sweep.output_directory / "data").items():
        test_file = variant.test_file
        experiments = (
            Experiment("no_harm/source_only", SMALL_IMAGES_RECIPE, [*overrides, "method=source_only"], test_file),
            Experiment(f"no_harm/{name}", SMALL_IMAGES_RECIPE, [*overrides, *variant.overrides], test_file),
        )
        if name == "rare":
            matrices_by_experiment = [
                [evaluate_confusion(run.path, test_file) for run in sweep.collect_runs(experiment)]
                for experiment in experiments
            ]
            for rate_title, compute_rate in rates.items():
                cells = (format_percentages([*map(compute_rate, matrices)]) for matrices in matrices_by_experiment)
                yield [f"{variant.title}: {rate_title}", *cells]
        elif variant.title:
            yield [variant.title, *map(sweep.format_accuracy, experiments)]


def compute_minority_recall(confusion: Indices) -> float:
    """Return the mean recall of every class except `MAJORITY_CLASS`."""
    return float(np.delete(confusion.diagonal() / confusion.sum(axis=1), MAJORITY_CLASS).mean())


def compute_majority_error_rate(confusion: Indices) -> float:
    return float(1 - confusion[MAJORITY_CLASS, MAJORITY_CLASS] / confusion[MAJORITY_CLASS].sum())


# `--write` replaces the table that follows the comment `<!-- KEY -->`.
TABLE_BUILDERS = {
    "adaptation": build_adaptation_table,
    "heads": build_heads_table,
    "no_harm": build_negative_transfer_table,
    "paper": build_paper_table,
}


def main(
    data_directory: DataDirectory,
    output_directory: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY,
    seeds: str = "0,1,2",
    only: Annotated[str, typer.Option(help="Train and score only the experiments that match, as 'signs/*'.")] = "*",
    train: bool = True,
    page: Annotated[Path | None, typer.Option("--write", help="Replace the marked tables in this file.")] = None,
) -> None:
    enable_training_log()
    sweep = Sweep(output_directory, [int(seed) for seed in seeds.split(",")], only, train)
    for marker, build_table in TABLE_BUILDERS.items():
        table = format_table(list(build_table(data_directory, sweep)))
        print(table, end="\n\n", flush=True)
        if page and only == "*":
            pattern = rf"(?<=<!-- {marker} -->\n)(\|.*\n)*"
            page.write_text(re.sub(pattern, table + "\n", page.read_text("utf-8"), count=1), "utf-8")


if __name__ == "__main__":
    typer.run(main)

"""The `compare` operation: train and score every combination of recipe, method and seed."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from dirl.autoconfig.resolve import find_stored_run
from dirl.commands.fit import fit
from dirl.errors import DirlError
from dirl.recipe.in_memory import InMemoryEntry
from dirl.recipe.load import validate_recipe
from dirl.recipe.paths import DATA_KEYS
from dirl.recipe.schema import Recipe
from dirl.report.figures import plot_comparison, save_png
from dirl.runs.directory import RunDirectory
from dirl.storage.csv_files import write_csv

TABLE_FILE, PLOT_FILE = "comparison.csv", "comparison.png"

log = logging.getLogger("dirl")


class ComparisonRow(NamedTuple):
    """The scores of one recipe and method, averaged over seeds. The field names are the CSV header."""

    recipe: str
    method: str
    accuracy: float
    deviation: float | None  # the accuracy's standard deviation; None for one seed
    lowest: float
    highest: float
    balanced_accuracy: float
    seconds: float
    accuracies: list[float]  # one per seed


@dataclass(frozen=True)
class Comparison:
    rows: list[ComparisonRow]
    table: Path
    plot: Path


def compare(
    recipes: Sequence[Recipe], methods: Sequence[str] = (), seeds: int = 3, out: str | Path = "runs/compare"
) -> Comparison:
    """Train each of `recipes` with each of `methods` (default: its own), at `seeds` seeds from its `train.seed`.

    Runs are written to `out`/RECIPE/METHOD/seed-N. Finished runs are reused and an interrupted run is resumed, so
    repeating the call resumes a comparison, and more methods or seeds extend it.
    """
    if seeds < 1 or not recipes:
        raise DirlError("A comparison needs at least one recipe, and --seeds of 1 or more.")
    grid: dict[tuple[str, str], list[Recipe]] = {}
    for recipe in recipes:
        if any(name == recipe.name for name, _ in grid):
            raise DirlError(f"Two recipes are named '{recipe.name}'. Change the name key in one of them.")
        for method in dict.fromkeys(methods or [recipe.method]):
            directory = Path(out, recipe.name, method)
            grid[recipe.name, method] = [
                _build_run_recipe(recipe, method, recipe.train.seed + index, directory) for index in range(seeds)
            ]
    # Seeds are the outer loop, so that an interrupted comparison has a result for every row.
    for index in range(seeds):
        for (name, method), run_recipes in grid.items():
            log.info("%s, %s, seed %d", name, method, run_recipes[index].train.seed)
            train_or_reuse_run(run_recipes[index])
    rows = [
        _summarise_runs(name, method, [RunDirectory(Path(str(recipe.output))) for recipe in run_recipes])
        for (name, method), run_recipes in grid.items()
    ]
    table_path, plot_path = Path(out, TABLE_FILE), Path(out, PLOT_FILE)
    csv_rows = ([*row[:-1], " ".join(f"{accuracy:.4f}" for accuracy in row.accuracies)] for row in rows)
    write_csv(table_path, ComparisonRow._fields, csv_rows)
    save_png(plot_path, plot_comparison({(row.recipe, row.method): row.accuracies for row in rows}))
    return Comparison(rows, table_path, plot_path)


def train_or_reuse_run(recipe: Recipe) -> RunDirectory:
    """Return the finished run at `recipe.output`, training it if necessary. A finished run's images are not read."""
    existing_run = _find_existing_run(recipe)
    # In-memory data always has the same entry name, so only reading it shows whether it matches the run's.
    in_memory = any(isinstance(entry, InMemoryEntry) for key in DATA_KEYS for entry in recipe.data.get_entries(key))
    if existing_run and not existing_run.is_unfinished() and not in_memory:
        return existing_run
    return RunDirectory(fit(recipe, resume=existing_run is not None).folder)


def _find_existing_run(recipe: Recipe) -> RunDirectory | None:
    return find_stored_run(recipe)


def _build_run_recipe(recipe: Recipe, method: str, seed: int, directory: Path) -> Recipe:
    """Return `recipe` with `method` and `seed`. Raise every error that needs no data here, before any training."""
    if recipe.task == "detection":
        raise DirlError(f"{recipe.name}: compare scores classifiers. Train each detector, and score it with dirl eval.")
    if not recipe.data.test:
        raise DirlError(f"{recipe.name}: a comparison needs labelled real images to score on. Set data.test.")
    if method == "source_target" and not (recipe.data.shots or recipe.data.labelled):
        raise DirlError(f"{recipe.name}: source_target needs real labels. Set data.labelled or data.shots.")
    settings = (recipe if method == recipe.method else recipe.make_baseline(method)).model_dump(exclude_unset=True)
    settings |= {"baselines": [], "output": str(directory / f"seed-{seed}")}
    settings["train"] = settings.get("train", {}) | {"seed": seed}
    settings["augment"] = recipe.augment  # Unlike its dump, the config object records which keys are automatic.
    run_recipe = validate_recipe(settings)
    _find_existing_run(run_recipe)  # Raises if the output directory holds a run of another recipe.
    return run_recipe


def _summarise_runs(recipe_name: str, method: str, directories: list[RunDirectory]) -> ComparisonRow:
    records = [directory.read_metrics() for directory in directories]
    scores = [record.test for record in records if record.test]
    accuracies = [score.accuracy for score in scores]
    return ComparisonRow(
        recipe=recipe_name,
        method=method,
        accuracy=statistics.mean(accuracies),
        deviation=statistics.stdev(accuracies) if len(accuracies) > 1 else None,
        lowest=min(accuracies),
        highest=max(accuracies),
        balanced_accuracy=statistics.mean(score.balanced_accuracy for score in scores),
        seconds=statistics.mean(record.seconds for record in records),
        accuracies=accuracies,
    )

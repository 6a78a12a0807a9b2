"""Score adaptation on targets with absent classes, rare classes and unknown samples.

    python -m tools.accuracy.photo_conditions runs|labels|parts --data DIR [--recipe FILE] [--pairs rw] [key=value ...]

DIR holds `renders`, `webcam`, `webcam_other` and `amazon`, each with a subdirectory for each class. A pair is named by
the first letters of its source and target. With the features cached, `labels` takes seconds and `runs` a few minutes.
"""

import shutil
import statistics
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
import typer

import dirl
from dirl.autoconfig.resolve import resolve_recipe
from dirl.classification.frozen_features import build_feature_provider
from dirl.classification.task import ClassificationTask
from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL
from dirl.data.samples import Indices
from dirl.inference.novelty import is_unknown
from dirl.metrics.accuracy import OpenSetScore, compute_open_set_score
from dirl.pseudo_labels import ensemble, neighbours, propagation, unknown_samples
from dirl.pseudo_labels.labeller import DomainFeatures, LabelledFeatures
from dirl.pseudo_labels.neighbours import label_by_neighbours
from dirl.pseudo_labels.ridge import fit_ridge
from dirl.recipe.schema import Recipe
from dirl.storage.csv_files import write_csv
from tools.accuracy.options import DataDirectory, Overrides
from tools.classifiers import load_classifier_run, require_classifier_result
from tools.formatting import format_table
from tools.recipes import PHOTOS_RECIPE

DOMAIN_DIRECTORIES = {"r": ["renders"], "w": ["webcam", "webcam_other"], "a": ["amazon"]}
DEFAULT_PAIRS = "rw,ra,aw,wa"
OUTPUT_DIRECTORY = Path("runs/photo_conditions")
SEED_COUNT = 3


def select_long_tail(class_rows: list[Indices]) -> list[Indices]:
    """Keep a fraction of each class that decays geometrically from 1 to 1/20."""
    fractions = (20 ** (-rank / (len(class_rows) - 1)) for rank in range(len(class_rows)))
    return [rows[: max(1, round(len(rows) * fraction))] for rows, fraction in zip(class_rows, fractions, strict=True)]


def select_dominant_class(class_rows: list[Indices]) -> list[Indices]:
    """Keep the whole first class, and one photo of another class for every seven of its photos."""
    dominant, *others = class_rows
    return [dominant, *(rows[:1] for rows in others[: len(dominant) // 7])]


# Each function takes the row indices of every class, both in random order, and returns those to keep.
CLOSED_SET_CONDITIONS: dict[str, Callable[[list[Indices]], list[Indices]]] = {
    "All classes": lambda class_rows: class_rows,
    "Half of the classes": lambda class_rows: class_rows[: len(class_rows) // 2],
    "Three classes": lambda class_rows: class_rows[:3],
    "A 20:1 long tail": select_long_tail,
    "Four photos per class": lambda class_rows: [rows[:4] for rows in class_rows],
    "One class in 7/8 of the photos": select_dominant_class,
}
# Each adds all the unknown samples to a closed-set condition.
OPEN_SET_CONDITIONS = {
    "All classes, and unknown samples": "All classes",
    "Half, and unknown samples": "Half of the classes",
}
# The module, the constant and the value that disable each component of the labeller.
ABLATIONS: dict[str, list[tuple[Any, str, Any]]] = {
    "Nothing": [],
    "Score standardisation": [(ensemble, "CORRECTION_STRENGTHS", (0.0,))],
    "Candidates with less standardisation": [(ensemble, "CORRECTION_STRENGTHS", (1.0,))],
    "Long-range propagation": [(ensemble, "PROPAGATION_ALPHAS", ensemble.PROPAGATION_ALPHAS[:1])],
    "Short-range propagation": [(ensemble, "PROPAGATION_ALPHAS", ensemble.PROPAGATION_ALPHAS[1:])],
    "Silhouette weighting": [(ensemble, "SILHOUETTE_TEMPERATURE", 1e6)],
    "Scores in the graph": [(neighbours, "SCORE_WEIGHT", 0.0)],
    "The second pass": [(neighbours, "PASS_COUNT", 1)],
    "Merge penalty": [(ensemble, "MERGE_PENALTY", 0.0)],
    "Down-weighting of non-mutual edges": [(propagation, "NON_MUTUAL_WEIGHT", 1.0)],
    "Connectivity to prototypical photos": [(unknown_samples, "TYPICALITY_TEMPERATURE", 1e6)],
}

app = typer.Typer(add_completion=False)


class TrialResult(NamedTuple):
    pair: str
    condition: str
    metrics: dict[str, float]


@dataclass(frozen=True)
class DomainPair:
    """A source and a target. Target photos outside `classes` are unknown samples."""

    name: str
    classes: list[str]
    source_samples: list[tuple[str, str]]  # paths and labels
    target_paths: list[str]
    target_labels: Indices

    @classmethod
    def from_directory(cls, data_directory: Path, name: str, every_class: bool) -> DomainPair:
        """List the pair `name`. Its classes are those of `renders`, or with `every_class` all of the source's."""

        def list_samples(domain: str) -> list[tuple[str, str]]:
            directories = (data_directory / directory for directory in DOMAIN_DIRECTORIES[domain])
            return [(str(file), file.parent.name) for path in directories for file in sorted(path.glob("*/*"))]

        source, target = map(list_samples, name)
        if every_class:
            classes = sorted({label for _, label in source})
        else:
            classes = sorted(path.name for path in (data_directory / "renders").iterdir())
        source_samples = [(path, label) for path, label in source if label in classes]
        target_labels = np.array([classes.index(label) if label in classes else UNKNOWN for _, label in target])
        return cls(name, classes, source_samples, [path for path, _ in target], target_labels)

    def sample_targets(self, seeds: range) -> Iterator[tuple[str, int, Indices]]:
        """Yield the condition, the seed and the target's row indices, for every condition and seed."""
        unknown_rows = np.flatnonzero(self.target_labels == UNKNOWN)
        for condition in [*CLOSED_SET_CONDITIONS, *(OPEN_SET_CONDITIONS if len(unknown_rows) else ())]:
            select_rows = CLOSED_SET_CONDITIONS[OPEN_SET_CONDITIONS.get(condition, condition)]
            extra_rows = [unknown_rows] if condition in OPEN_SET_CONDITIONS else []
            for seed in seeds:
                rng = np.random.default_rng(seed)
                class_order = rng.permutation(len(self.classes))
                class_rows = [rng.permutation(np.flatnonzero(self.target_labels == label)) for label in class_order]
                yield condition, seed, np.concatenate(select_rows(class_rows) + extra_rows)

    def build_recipe(self, recipe_file: str, target_rows: Indices, test_rows: Indices, overrides: list[str]) -> Recipe:
        """Write the three splits as CSV files, and return the recipe that reads them."""
        # Every trial uses the same directory, because the cache of decoded images is keyed by the CSV file's path.
        directory = OUTPUT_DIRECTORY / self.name
        directory.mkdir(parents=True, exist_ok=True)
        class_names = dict(enumerate(self.classes)) | {UNKNOWN: UNKNOWN_LABEL}
        tables = {
            "source": self.source_samples,
            "target": [(self.target_paths[row], "") for row in target_rows],
            "test": [(self.target_paths[row], class_names[self.target_labels[row]]) for row in test_rows],
        }
        for split, rows in tables.items():
            write_csv(directory / f"{split}.csv", ["path", "label"], rows)
        data_overrides = [f"data.{split}={directory / split}.csv" for split in tables]
        return dirl.load_recipe(recipe_file, [*data_overrides, f"name={self.name}", "log.snapshots=0", *overrides])


@app.command("runs")
def evaluate_runs(
    data_directory: DataDirectory,
    overrides: Overrides = None,
    recipe: str = PHOTOS_RECIPE,
    pairs: str = DEFAULT_PAIRS,
    every_class: bool = False,
    only: str = "",
    held_out: bool = False,
) -> None:
    """Train a run for each condition and seed. With --held-out, adapt on half of the photos and score the rest."""
    results = []
    for name in pairs.split(","):
        pair = DomainPair.from_directory(data_directory, name, every_class)
        for condition, seed, rows in pair.sample_targets(range(SEED_COUNT)):
            if condition.startswith(only):
                target_rows, test_rows = (rows[::2], rows[1::2]) if held_out else (rows, rows)
                run_overrides = ["baselines=source_only", f"train.seed={seed}", *(overrides or [])]
                metrics = _train_and_score(pair.build_recipe(recipe, target_rows, test_rows, run_overrides))
                results.append(TrialResult(name, condition, metrics))
                print(*results[-1], flush=True)
    _print_tables(results)


@app.command("labels")
def evaluate_labels(
    data_directory: DataDirectory,
    overrides: Overrides = None,
    recipe: str = PHOTOS_RECIPE,
    pairs: str = DEFAULT_PAIRS,
    every_class: bool = False,
    first_seed: int = 0,
    shuffle_names: bool = False,
) -> None:
    """Score the pseudo-labels themselves, without training."""
    results: list[TrialResult] = []
    for name in pairs.split(","):
        pair = DomainPair.from_directory(data_directory, name, every_class)
        resolved_recipe, features = _extract_features(pair, recipe, overrides or [])
        seeds = range(first_seed, first_seed + SEED_COUNT)
        results += _score_labeller(pair, resolved_recipe, features, seeds, shuffle_names)
    _print_tables(results)


@app.command("parts")
def evaluate_ablations(data_directory: DataDirectory, recipe: str = PHOTOS_RECIPE, pairs: str = DEFAULT_PAIRS) -> None:
    """Score the pseudo-labels with each component of the labeller disabled."""
    domain_pairs = [DomainPair.from_directory(data_directory, name, every_class=False) for name in pairs.split(",")]
    inputs = [(pair, *_extract_features(pair, recipe, [])) for pair in domain_pairs]
    table = [["Removed", *CLOSED_SET_CONDITIONS, "AUROC"]]
    for title, patches in ABLATIONS.items():
        with ExitStack() as stack:
            for module, constant, value in patches:
                stack.enter_context(patch.object(module, constant, value))
            results = [result for arguments in inputs for result in _score_labeller(*arguments, range(SEED_COUNT))]
        accuracies = [_format_mean(results, "dirl", condition) for condition in CLOSED_SET_CONDITIONS]
        table.append([title, *accuracies, _format_mean(results, "AUROC")])
    print(format_table(table))


def _train_and_score(recipe: Recipe) -> dict[str, float]:
    """Train `recipe`, return its metrics by column title, and delete the run."""
    result = require_classifier_result(dirl.fit(recipe))
    score, (baseline,) = result.outcome.test, result.baselines
    assert score is not None
    assert baseline.test is not None
    metrics = {"source_only": baseline.test.accuracy, "dirl": score.accuracy}
    run = load_classifier_run(result.folder)
    test_set = resolve_recipe(recipe, torch.device("cpu"))[1].test
    novelty = run.reference.novelty(run.compute_cached_outputs(test_set.images))
    flag_names = [flag.name for flag in result.verdict.flags] if result.verdict else []
    if score.accuracy > 0.95:
        metrics["flagged above 95"] = float(any(name not in ("weak", "unknown_missed") for name in flag_names))
    shutil.rmtree(result.folder)
    return metrics | _select_open_set_metrics(score.open_set, float(is_unknown(novelty).float().mean()))


def _extract_features(pair: DomainPair, recipe_file: str, overrides: list[str]) -> tuple[Recipe, DomainFeatures]:
    """Return the resolved recipe, and the backbone features of the source and the whole target."""
    rows, device = np.arange(len(pair.target_labels)), torch.device("cpu")
    recipe = pair.build_recipe(recipe_file, rows, rows, overrides)
    recipe, domains = resolve_recipe(recipe, device)
    provider = build_feature_provider(recipe, domains, device)
    return recipe, provider.extract_domain_features(ClassificationTask(recipe, provider).get_evaluation_model())


def _score_labeller(
    pair: DomainPair, recipe: Recipe, features: DomainFeatures, seeds: range, shuffle_names: bool = False
) -> Iterator[TrialResult]:
    """Yield the metrics of `label_by_neighbours` and its baselines, for every condition and seed."""
    for condition, seed, rows in pair.sample_targets(seeds):
        labels, real_rows = pair.target_labels[rows], features.target_rows[rows]
        real = LabelledFeatures(features.real.features[real_rows], features.real.labels[real_rows])
        names = features.names
        if names is not None and shuffle_names:
            names = names[torch.randperm(len(names), generator=torch.Generator().manual_seed(seed))]
        graph_labels = label_by_neighbours(features._replace(real=real, names=names), recipe.pseudo_labels)

        scores = {"source_only": real.features @ fit_ridge(features.source, real, len(pair.classes))}
        if names is not None:
            scores["names alone"] = real.features @ names.T
        scores["dirl"] = graph_labels.probabilities
        predictions = {method: values.argmax(dim=1).numpy() for method, values in scores.items()}
        metrics = {method: float((values == labels)[labels >= 0].mean()) for method, values in predictions.items()}
        novelty = graph_labels.novelty.numpy()
        open_set_score = compute_open_set_score(labels, predictions["dirl"], novelty)
        metrics |= _select_open_set_metrics(open_set_score, float(is_unknown(novelty).mean()))
        yield TrialResult(pair.name, condition, metrics)


def _select_open_set_metrics(score: OpenSetScore | None, rejected_fraction: float) -> dict[str, float]:
    """Return the open-set metrics, or only `rejected_fraction` for a target without unknown samples."""
    if score:
        return {"AUROC": score.auroc, "harmonic mean": score.harmonic_mean}
    return {"rejected as unknown": rejected_fraction}


def _format_mean(results: list[TrialResult], metric: str, condition: str = "", pair: str = "") -> str:
    """Return the mean of `metric` as a percentage. An empty `condition` or `pair` matches every result."""
    values = [
        result.metrics[metric]
        for result in results
        if metric in result.metrics and condition in ("", result.condition) and pair in ("", result.pair)
    ]
    return f"{100 * statistics.mean(values):.1f}" if values else ""


def _print_tables(results: list[TrialResult]) -> None:
    """Print the mean of each metric by condition, and then by condition and pair."""
    pairs = dict.fromkeys(result.pair for result in results)
    conditions = dict.fromkeys(result.condition for result in results)
    metrics = dict.fromkeys(metric for result in results for metric in result.metrics)

    def format_means(condition: str = "", pair: str = "") -> list[str]:
        return [_format_mean(results, metric, condition, pair) for metric in metrics]

    rows = [[condition, *format_means(condition)] for condition in conditions]
    print(format_table([["The target has", *metrics], *rows, ["Every row", *format_means()]]))
    rows = [
        [condition, *(" / ".join(filter(None, format_means(condition, pair))) for pair in pairs)]
        for condition in conditions
    ]
    print(format_table([["The same by pair", *pairs], *rows]))


if __name__ == "__main__":
    app()

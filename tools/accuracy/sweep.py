"""Train an experiment at several seeds, reusing finished runs, and score it."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

import dirl
from dirl.commands.compare import train_or_reuse_run
from dirl.data.samples import Indices
from dirl.metrics.accuracy import compute_confusion_matrix
from dirl.runs.directory import RunDirectory
from tools.classifiers import load_classifier_run
from tools.formatting import format_percentages

# Snapshots cost time and do not affect the weights.
NO_SNAPSHOTS = "log.snapshots=0"


class Experiment(NamedTuple):
    """A recipe with overrides, trained once for each seed. Experiments with the same `name` share their runs."""

    name: str
    recipe: str
    overrides: Sequence[str]
    test_file: Path | None = None  # scored in place of the run's own test set


@dataclass(frozen=True)
class Sweep:
    """Runs stored as `output_directory`/EXPERIMENT/seed-N."""

    output_directory: Path
    seeds: list[int]
    name_pattern: str = "*"
    train: bool = True

    def collect_runs(self, experiment: Experiment) -> list[RunDirectory]:
        """Return the finished runs of `experiment`, after training the missing ones if `train` is set.

        An experiment whose name does not match `name_pattern` is not trained, and has no runs.
        """
        if not fnmatchcase(experiment.name, self.name_pattern):
            return []
        runs = [RunDirectory(self.output_directory / experiment.name / f"seed-{seed}") for seed in self.seeds]
        if self.train:
            for seed, run in zip(self.seeds, runs, strict=True):
                overrides = [*experiment.overrides, NO_SNAPSHOTS, f"train.seed={seed}", f"output={run.path}"]
                train_or_reuse_run(dirl.load_recipe(experiment.recipe, overrides))
        return [run for run in runs if run.path.is_dir() and not run.is_unfinished()]

    def compute_accuracies(self, experiment: Experiment) -> list[float]:
        """Return the test accuracy of each run of `experiment`."""
        runs = self.collect_runs(experiment)
        if experiment.test_file:
            matrices = (evaluate_confusion(run.path, experiment.test_file) for run in runs)
            return [float(matrix.trace() / matrix.sum()) for matrix in matrices]
        return [score.accuracy for run in runs if (score := run.read_metrics().test)]

    def format_accuracy(self, experiment: Experiment) -> str:
        return format_percentages(self.compute_accuracies(experiment))


@cache
def evaluate_confusion(run_path: Path, test_file: Path) -> Indices:
    """Return the confusion matrix [K, K] of the run at `run_path` on `test_file`."""
    run = load_classifier_run(run_path)
    labels = [run.classes.index(sample.label or "") for sample in run.list_samples(test_file)]
    predictions = [run.classes.index(prediction.label) for prediction in run.predict(test_file)]
    return compute_confusion_matrix(np.array(labels), np.array(predictions), len(run.classes))


def enable_training_log() -> None:
    logging.basicConfig(format="%(message)s")
    logging.getLogger("dirl").setLevel(logging.INFO)

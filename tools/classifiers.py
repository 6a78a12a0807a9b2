"""Narrow the results of dirl's operations, for the benchmarks that apply only to classifiers."""

from pathlib import Path

import dirl
from dirl.classification.predictor import Run
from dirl.commands.fit import Result


def load_classifier_run(path: str | Path, device: str = "cpu") -> Run:
    if not isinstance(run := dirl.load_run(path, device), Run):
        raise TypeError(f"{path} is not a classifier's run.")
    return run


def require_classifier_result(result: object) -> Result:
    if not isinstance(result, Result):
        raise TypeError(f"Expected a classifier's result, not a {type(result).__name__}.")
    return result

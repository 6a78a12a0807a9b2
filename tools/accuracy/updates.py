"""Measure `dirl update`: labelled groups, an added and a removed class, and a removed part labelled unknown.

    python -m tools.accuracy.updates --data DIR [--out runs/updates] [--scenarios labels,remove,add,cat] [KEY=VALUE...]

DIR holds atwork/{meshes,photos/CLASS} and linemod/{models,boxes.csv}. The overrides apply to the full runs, and the
updates inherit them. Unknown counts as one more class, so a false rejection is an error. Times exclude rendering if the
renders are cached.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import typer
from numpy.typing import NDArray

import dirl
from dirl.classification.predictor import DATA_ROLE
from dirl.commands.fit import Result
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.formats.table import list_table, write_table
from dirl.data.samples import Sample
from dirl.data.stream import list_input_samples
from dirl.data.validation.report import ValidationReport
from dirl.detection.training import DetectionResult
from dirl.recipe.data import DataConfig
from dirl.storage.files import create_unique_directory
from tools.accuracy.active_learning import select_majority
from tools.accuracy.options import DataDirectory, OutputDirectory, Overrides
from tools.classifiers import load_classifier_run
from tools.formatting import format_table
from tools.recipes import PHOTOS_RECIPE

# LineMOD's ape, can, cat and driller, of which the first frames are adapted to and the next are the test set.
APE, CAT, LINEMOD_CLASSES = "1", "6", ("1", "5", "6", "8")
TARGET_FRAME_COUNT, TEST_FRAME_COUNT = 40, 40
LISTED_CLASS_COUNT = 3

type Row = list[str]


class TimedRun(NamedTuple):
    path: Path
    seconds: float


class Outcome(NamedTuple):
    labels: NDArray[np.str_]
    predictions: NDArray[np.str_]

    def compute_accuracy(self, excluded_class: str = "") -> float:
        return float((self.predictions == self.labels)[self.labels != excluded_class].mean())

    def compute_fraction(self, label: str, prediction: str) -> float:
        """Return the fraction of the photos of `label` that are predicted as `prediction`."""
        return float((self.predictions[self.labels == label] == prediction).mean())

    def format_lowest_recalls(self) -> str:
        recalls = sorted((self.compute_fraction(name, name), name) for name in np.unique(self.labels))
        return ", ".join(f"{name} {100 * recall:.0f}" for recall, name in recalls[:LISTED_CLASS_COUNT])


def time_run(train: Callable[[], Result | DetectionResult]) -> TimedRun:
    start_time = time.monotonic()
    return TimedRun(train().folder, time.monotonic() - start_time)


def predict_photos(run: TimedRun, photos: Path) -> Outcome:
    """Return the true and the predicted label of each of the labelled `photos`."""
    loaded_run = dirl.load_run(run.path, "auto")
    # The run's own `data.class_names` would relabel a removed class's photos.
    samples = list_input_samples(DATA_ROLE, photos, DataConfig(source=[str(photos)]), skip_bad=False)
    predictions = [UNKNOWN_LABEL if item.unknown else item.label for item in loaded_run.predict(photos)]
    return Outcome(np.array([sample.label for sample in samples]), np.array(predictions))


def format_row(title: str, parent: TimedRun, child: TimedRun, before: float, after: float, details: str) -> Row:
    seconds = f"{child.seconds:.0f} of {parent.seconds:.0f} ({child.seconds / parent.seconds:.0%})"
    return [title, f"{100 * before:.1f}", f"{100 * after:.1f}", seconds, details]


@dataclass
class UpdateBenchmark:
    data_directory: Path
    output_directory: Path
    overrides: Sequence[str] = ()  # of the full runs
    update_overrides: Sequence[str] = ()
    _runs_without_class: dict[str, TimedRun] = field(default_factory=dict)

    @property
    def photos(self) -> Path:
        return self.data_directory / "atwork/photos"

    @cached_property
    def meshes(self) -> dict[str, Path]:
        return {file.stem: file for file in sorted((self.data_directory / "atwork/meshes").iterdir())}

    @cached_property
    def full_run(self) -> TimedRun:
        return self._train_run("full", {"source": [*self.meshes.values()], "target": self.photos})

    def measure_labels(self, decision_count: int = 50) -> Row:
        """A simulated user gives each suggested group its majority label, and drops its other photos."""
        run, table = load_classifier_run(self.full_run.path, "auto"), self.output_directory / "to_label.csv"
        photos = {sample.identity: sample for sample in run.list_samples(self.photos)}
        suggestions = dirl.suggest(run, decision_count, table, overwrite=True)
        groups = [[photos[sample.identity] for sample in group] for group in suggestions.groups]
        write_table(table, samples := [sample for group in groups for sample in select_majority(group)])
        child = self._update_run("labelled", self.full_run, labels=table)
        before, after = (predict_photos(timed_run, self.photos) for timed_run in (self.full_run, child))
        pure_count = sum(select_majority(group) == group for group in groups)
        details = (
            f"{pure_count} of {len(groups)} groups of one class; {len(samples)} labels; "
            f"lowest recalls: {after.format_lowest_recalls()}"
        )
        accuracies = before.compute_accuracy(), after.compute_accuracy()
        return format_row(f"{decision_count} decisions, all photos", self.full_run, child, *accuracies, details)

    def measure_removal(self, name: str) -> Row:
        child = self._update_run(f"removed_{name}", self.full_run, remove=name)
        before, after = (predict_photos(run, self.photos) for run in (self.full_run, child))
        details = f"{after.compute_fraction(name, UNKNOWN_LABEL):.0%} of its photos are unknown"
        accuracies = before.compute_accuracy(name), after.compute_accuracy(name)
        return format_row(f"Remove {name}, other classes", self.full_run, child, *accuracies, details)

    def measure_addition(self, name: str) -> Row:
        """The parent run adapted to the added class's photos too, which is the harder case."""
        if name not in self._runs_without_class:
            source = [file for stem, file in self.meshes.items() if stem != name]
            self._runs_without_class[name] = self._train_run(
                f"without_{name}", {"source": source, "target": self.photos}
            )
        parent = self._runs_without_class[name]
        child = self._update_run(f"added_{name}", parent, add=self.meshes[name])
        before, after = (predict_photos(run, self.photos) for run in (parent, child))
        details = f"its recall is {after.compute_fraction(name, name):.0%}"
        accuracies = before.compute_accuracy(name), after.compute_accuracy(name)
        return format_row(f"Add {name}, other classes", parent, child, *accuracies, details)

    def measure_cat_removal(self) -> Row:
        """Remove LineMOD's cat, with its boxes labelled unknown and one box of the ape labelled as such."""
        target_samples, test_samples = self._split_linemod_boxes()
        target, test, labels = (self.output_directory / f"linemod_{name}.csv" for name in ("target", "test", "labels"))
        cats = [sample._replace(label=UNKNOWN_LABEL) for sample in target_samples if sample.label == CAT]
        ape = next(sample for sample in target_samples if sample.label == APE)
        for table, samples in ((target, target_samples), (test, test_samples), (labels, [*cats, ape])):
            write_table(table, samples)
        source = [self.data_directory / f"linemod/models/obj_{int(name):06}.ply" for name in LINEMOD_CLASSES]
        parent = self._train_run("linemod", {"source": source, "target": target})
        child = self._update_run("linemod_without_cat", parent, labels=labels, remove=CAT)
        before, after = (predict_photos(run, test) for run in (parent, child))
        counts = Counter(after.labels.tolist())
        details = (
            f"{after.compute_fraction(CAT, UNKNOWN_LABEL):.0%} of {counts[CAT]} cats are unknown; "
            f"{after.compute_fraction(APE, APE):.0%} of {counts[APE]} apes are correct"
        )
        accuracies = before.compute_accuracy(CAT), after.compute_accuracy(CAT)
        return format_row("Remove the cat, other classes in new frames", parent, child, *accuracies, details)

    def _split_linemod_boxes(self) -> tuple[list[Sample], list[Sample]]:
        samples = list_table(self.data_directory / "linemod/boxes.csv", ValidationReport())
        frames = sorted({sample.source for sample in samples})[: TARGET_FRAME_COUNT + TEST_FRAME_COUNT]
        samples = [sample for sample in samples if sample.label in LINEMOD_CLASSES]
        return (
            [sample for sample in samples if sample.source in frames[:TARGET_FRAME_COUNT]],
            [sample for sample in samples if sample.source in frames[TARGET_FRAME_COUNT:]],
        )

    def _train_run(self, name: str, data: dict[str, Any]) -> TimedRun:
        settings = {"data": data, "output": create_unique_directory(self.output_directory / name)}
        return time_run(lambda: dirl.fit(dirl.load_recipe(PHOTOS_RECIPE, [settings, *self.overrides])))

    def _update_run(self, name: str, parent: TimedRun, **changes: Any) -> TimedRun:
        output = create_unique_directory(self.output_directory / name)
        return time_run(lambda: dirl.update_run(parent.path, out=output, overrides=self.update_overrides, **changes))


def iterate_rows(benchmark: UpdateBenchmark, scenarios: list[str], classes: list[str]) -> Iterator[Row]:
    if "labels" in scenarios:
        yield benchmark.measure_labels()
    if "remove" in scenarios:
        yield from map(benchmark.measure_removal, classes)
    if "add" in scenarios:
        yield from map(benchmark.measure_addition, classes)
    if "cat" in scenarios:
        yield benchmark.measure_cat_removal()


def main(
    data_directory: DataDirectory,
    overrides: Overrides = None,
    output_directory: OutputDirectory = Path("runs/updates"),
    scenarios: str = "labels,remove,add,cat",
    classes: Annotated[str, typer.Option(help="The atwork classes to remove and to add.")] = "motor,f20_20_G",
) -> None:
    benchmark = UpdateBenchmark(data_directory, output_directory.resolve(), overrides or [])
    benchmark.output_directory.mkdir(parents=True, exist_ok=True)
    rows = iterate_rows(benchmark, scenarios.split(","), classes.split(","))
    print(format_table([["Update", "Before", "After", "Seconds, of the full run's", "Details"], *rows]))


if __name__ == "__main__":
    typer.run(main)

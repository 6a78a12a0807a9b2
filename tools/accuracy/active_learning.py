"""Compare the accuracy after a simulated user answers `dirl suggest` with that from as many random labels.

    python -m tools.accuracy.active_learning --data DIR [--out runs/accuracy] [--tasks webcam,signs] [--seeds 0,1,2]

DIR holds objects/{renders,webcam,webcam_other,amazon}/CLASS/, and the signs that `tools.accuracy.tables` reads. The
simulated user knows the true labels. They give each group its majority label, drop its other photos, and label a class
that the source lacks as unknown. Finished runs in `--out` are reused.
"""

import statistics
from collections import Counter, defaultdict
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import dirl
from dirl.classification.predictor import Run
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.formats.table import write_table
from dirl.data.reader import SplitReader
from dirl.data.role import TARGET
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.inference.novelty import is_unknown
from tools.accuracy.options import DEFAULT_OUTPUT_DIRECTORY, DataDirectory
from tools.accuracy.sweep import Experiment, Sweep
from tools.accuracy.tasks import build_sign_overrides
from tools.classifiers import load_classifier_run
from tools.formatting import format_percentages, format_table
from tools.recipes import PHOTOS_RECIPE, SMALL_IMAGES_RECIPE


def build_initial_experiments(data_directory: Path) -> dict[str, tuple[str, Experiment]]:
    """Return the row title of each task, and its experiment without real labels."""

    def build_object_experiment(name: str, *target_names: str) -> Experiment:
        targets = ", ".join(f"{data_directory}/objects/{target_name}" for target_name in target_names)
        overrides = [f"data.source={data_directory}/objects/renders", f"data.target=[{targets}]"]
        return Experiment(f"user/{name}", PHOTOS_RECIPE, overrides)

    webcam = build_object_experiment("webcam", "webcam", "webcam_other")
    amazon = build_object_experiment("amazon", "amazon")
    signs = Experiment("signs/dirl", SMALL_IMAGES_RECIPE, build_sign_overrides(data_directory))
    return {
        "webcam": ("Renders → webcam, with 11 other classes", webcam),
        "amazon": ("Renders → amazon, with 11 other classes", amazon),
        "signs": ("Sign drawings → photos", signs),
    }


def load_ground_truth(run: Run, entries: list[str] | None) -> SampleSet:
    """Read `entries` with their true labels. A class that `run` lacks becomes `UNKNOWN_LABEL`."""
    reader = SplitReader(TARGET, entries or [], run.recipe.data, ValidationReport())
    sample_set = reader.read_with_preprocessing(run.preprocessing)
    samples = [
        sample if sample.label in run.classes else sample._replace(label=UNKNOWN_LABEL) for sample in sample_set.samples
    ]
    return SampleSet.from_unlabelled(samples, sample_set.images)


def select_majority(group: list[Sample]) -> list[Sample]:
    """Return the samples of `group` that have its most frequent label."""
    majority_label = Counter(sample.label for sample in group).most_common(1)[0][0]
    return [sample for sample in group if sample.label == majority_label]


def compute_accuracies(run_path: Path) -> tuple[float, float]:
    """Return the accuracy on all test photos, and on those whose label the run did not train on.

    The target stands in for a missing test set. Unknown counts as one more class.
    """
    run = load_classifier_run(run_path)
    photos = load_ground_truth(run, run.recipe.data.test or run.recipe.data.target)
    outputs = run.compute_cached_outputs(photos.images)
    labels = np.array([sample.label for sample in photos.samples])
    predictions = np.array(run.classes, object)[outputs.logits.argmax(dim=1).numpy()]
    if UNKNOWN_LABEL in labels:
        predictions[is_unknown(run.reference.novelty(outputs)).numpy()] = UNKNOWN_LABEL
    is_correct = predictions == labels
    return float(is_correct.mean()), float(is_correct[run.reference.compute_held_out_mask(photos.images)].mean())


def main(
    data_directory: DataDirectory,
    output_directory: Annotated[Path, typer.Option("--out", resolve_path=True)] = DEFAULT_OUTPUT_DIRECTORY,
    tasks: str = "webcam,amazon,signs",
    seeds: str = "0,1,2",
    decision_count: Annotated[int, typer.Option("--decisions")] = 60,
) -> None:
    rows = [["Task", "No labels", "Random labels", "Groups", "Groups, on unlabelled photos", "Labelled, dropped"]]
    for name in tasks.split(","):
        title, initial_experiment = build_initial_experiments(data_directory)[name]
        accuracies, label_counts = defaultdict(list), []
        for seed in map(int, seeds.split(",")):
            sweep = Sweep(output_directory, [seed])
            (initial,) = sweep.collect_runs(initial_experiment)
            run, labels_file = load_classifier_run(initial.path), output_directory / f"labels/{name}_{seed}.csv"
            photos = {sample.identity: sample for sample in load_ground_truth(run, run.recipe.data.target).samples}

            suggestion = dirl.suggest(run, decision_count, labels_file, overwrite=True)
            groups = [[photos[sample.identity] for sample in group] for group in suggestion.groups]
            group_samples = [sample for group in groups for sample in select_majority(group)]
            label_counts.append((len(group_samples), sum(map(len, groups)) - len(group_samples)))
            samples = list(photos.values())
            random_indices = np.random.default_rng(seed).permutation(len(samples))[:decision_count]
            random_samples = [samples[index] for index in random_indices]

            accuracies["initial"].append(compute_accuracies(initial.path)[0])
            for strategy, labelled_samples in (("random", random_samples), ("groups", group_samples)):
                write_table(labels_file, labelled_samples)
                recipe = str(initial.path / "recipe.yaml")
                experiment = Experiment(f"user/{name}_{strategy}_{decision_count}", recipe, suggestion.overrides)
                overall_accuracy, held_out_accuracy = compute_accuracies(sweep.collect_runs(experiment)[0].path)
                accuracies[strategy].append(overall_accuracy)
            accuracies["groups_held_out"].append(held_out_accuracy)
        mean_counts = ", ".join(f"{statistics.mean(counts):.0f}" for counts in zip(*label_counts, strict=True))
        rows.append([title, *map(format_percentages, accuracies.values()), mean_counts])
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)

"""Evaluate the verdict, the novelty score and the ONNX export, on the data that `tools.accuracy.tables` reads.

    python -m tools.accuracy.verdict_and_novelty verdict|novelty|onnx --data DIR [--out runs/accuracy]

The commands use the runs that `tools.accuracy.tables` wrote to `--out`, and train any others that they need there.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from sklearn.metrics import roc_auc_score

import dirl
from dirl.runs.directory import METRICS_FILE, RunDirectory
from tools.accuracy.options import DEFAULT_OUTPUT_DIRECTORY, DataDirectory, OutputDirectory
from tools.accuracy.sweep import Experiment, Sweep
from tools.accuracy.tasks import SHORT_RUN_OVERRIDES, build_digit_overrides
from tools.formatting import format_percentages, format_table
from tools.recipes import SMALL_IMAGES_RECIPE

SEEDS = [0, 1, 2]

app = typer.Typer(add_completion=False)


@app.command("verdict")
def evaluate_verdicts(
    data_directory: DataDirectory,
    output_directory: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY,
    name_pattern: Annotated[str, typer.Option("--runs")] = "*/*",
) -> None:
    """Compare each run's verdict with its test accuracy. Two runs are misconfigured on purpose."""
    misconfigured = {
        "svhn_no_invert": build_digit_overrides(data_directory, "mnist", "svhn", "train.steps=1500"),
        "mnist_m_no_invert": build_digit_overrides(data_directory, "mnist", "mnistm", *SHORT_RUN_OVERRIDES),
    }
    for name, overrides in misconfigured.items():
        experiment = Experiment(f"spoilt/{name}", SMALL_IMAGES_RECIPE, [*overrides, "augment.invert=false"])
        Sweep(output_directory, SEEDS[:1]).collect_runs(experiment)

    rows, errors, is_in_range = [["Runs", "Accuracy", "Estimate", "Flags"]], [], []
    directories = {file.parents[1] for file in output_directory.glob(f"{name_pattern}/seed-*/{METRICS_FILE}")}
    for directory in sorted(path for path in directories if path.parent.name not in ("user", "eight")):
        accuracies, estimates, flags = [], [], []
        for file in sorted(directory.glob(f"*/{METRICS_FILE}")):
            metrics = RunDirectory(file.parent).read_metrics()
            verdict, score = metrics.verdict, metrics.test
            assert verdict is not None
            assert score is not None
            accuracies.append(score.accuracy)
            estimates.append("none" if verdict.estimate is None else f"{100 * verdict.estimate:.0f}")
            flags.append(" ".join(flag.name for flag in verdict.flags) or "-")
            if verdict.estimate is not None and verdict.range:
                errors.append(abs(verdict.estimate - score.accuracy))
                is_in_range.append(verdict.range[0] <= score.accuracy <= verdict.range[1])
        name = directory.relative_to(output_directory).as_posix()
        rows.append([name, format_percentages(accuracies), ", ".join(estimates), "; ".join(flags)])
    print(format_table(rows))
    print(f"{len(errors)} estimates: mean error {statistics.mean(errors):.1%}, {sum(is_in_range)} within their range.")


@app.command("novelty")
def evaluate_novelty(
    data_directory: DataDirectory, output_directory: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY
) -> None:
    """Print the AUROC of the novelty score, for unknown images against each run's test set."""
    stems = {"source": "usps_train", "target": "mnist_train", "test": "mnist_test"}
    for stem in stems.values():
        with np.load(data_directory / f"digits/{stem}.npz") as arrays:
            images, labels = arrays["images"][:10_000], arrays["labels"][:10_000]
        for suffix, mask in (("known", labels < 8), ("new", labels >= 8)):
            np.savez(output_directory / f"data/{stem}_{suffix}.npz", images=images[mask], labels=labels[mask])
    known_files = (f"data.{split}={output_directory}/data/{stem}_known.npz" for split, stem in stems.items())
    overrides = build_digit_overrides(data_directory, "usps", "mnist", *SHORT_RUN_OVERRIDES, *known_files)
    Sweep(output_directory, SEEDS).collect_runs(Experiment("eight/dirl", SMALL_IMAGES_RECIPE, overrides))

    sign_photos = data_directory / "signs/photos_test.npz"
    cases = [("eight", "the digits 8 and 9", output_directory / "data/mnist_test_new.npz")]
    cases += [(name, "sign photos", sign_photos) for name in ("digits_semi", "mnist", "svhn")]
    rows = [["Runs", "Unknown images", "AUROC (%)"]]
    for name, title, unknown_file in cases:
        aurocs = []
        for file in sorted(output_directory.glob(f"{name}/dirl/*/{METRICS_FILE}")):
            run = dirl.load_run(file.parent)
            known_scores = [prediction.novelty for prediction in run.predict((run.recipe.data.test or [])[0])]
            unknown_scores = [prediction.novelty for prediction in run.predict(unknown_file)]
            targets = [0] * len(known_scores) + [1] * len(unknown_scores)
            aurocs.append(roc_auc_score(targets, known_scores + unknown_scores))
        rows.append([name, title, format_percentages(aurocs)])
    print(format_table(rows))


@app.command("onnx")
def evaluate_onnx(data_directory: DataDirectory, output_directory: OutputDirectory = DEFAULT_OUTPUT_DIRECTORY) -> None:
    """Count the test labels that differ between the exported model and `predict`."""
    import onnxruntime

    for name, relative_path in (("svhn", "digits/svhn_test.npz"), ("signs", "signs/photos_test.npz")):
        run, test_file = dirl.load_run(output_directory / name / "dirl/seed-0"), data_directory / relative_path
        with tempfile.TemporaryDirectory() as directory, np.load(test_file) as arrays:
            model_file = Path(directory, "model.onnx")
            dirl.export(run, model_file)
            labels = onnxruntime.InferenceSession(model_file).run(None, {"images": arrays["images"]})[0].argmax(axis=1)
        pairs = zip(labels, run.predict(test_file), strict=True)
        mismatch_count = sum(run.classes[label] != prediction.label for label, prediction in pairs)
        print(f"{name}: {mismatch_count} of {len(labels):,} labels differ")


if __name__ == "__main__":
    app()

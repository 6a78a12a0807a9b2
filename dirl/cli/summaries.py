"""The terminal summaries of training, comparison and evaluation results."""

from pathlib import Path
from typing import TYPE_CHECKING

from dirl.cli.terminal import format_command, format_percentages, print_message, print_projector_hint, print_table
from dirl.recipe.methods import METHODS

if TYPE_CHECKING:
    from dirl.commands.compare import Comparison
    from dirl.commands.fit import Result
    from dirl.detection.training import DetectionResult
    from dirl.metrics.parent_comparison import ParentComparison
    from dirl.metrics.verdict import Verdict


def print_training_result(result: Result | DetectionResult) -> None:
    """Print the test scores of `result`, its verdict and the suggested next command."""
    from dirl.commands.fit import Result
    from dirl.report.measured_verdict import add_measurements, choose_next_step
    from dirl.runs.directory import RunDirectory

    if not isinstance(result, Result):
        _print_detection_result(result)
        return
    directory = RunDirectory(result.folder)
    if (metrics := directory.read_metrics()).comparison:
        _print_parent_comparison(metrics.comparison)
    if test := result.outcome.test:
        rows = [
            [
                METHODS[outcome.method].title,
                *format_percentages(score.accuracy, score.balanced_accuracy),
                *(format_percentages(score.open_set.accuracy) if score.open_set else ()),
                f"{outcome.seconds:.0f}",
            ]
            for outcome in [*result.baselines, result.outcome]
            if (score := outcome.test)
        ]
        open_set_columns = ["with unknown"] if test.open_set else []
        header = ["method", f"accuracy on {test.count:,} test images", "balanced", *open_set_columns, "seconds"]
        print_table(header, rows, bold_last_row=True)
    # With `log.report=false`, training builds no verdict, so it is derived from the test scores alone.
    results, in_target_count = [result.outcome, *result.baselines], metrics.test_in_target
    if verdict := result.verdict or add_measurements(
        None, results, test_in_target_count=in_target_count, comparison=metrics.comparison
    ):
        _print_verdict(verdict)
    else:
        print_message("Accuracy is not measured: pass labelled real images as data.test.")
    _print_locations(result.folder)
    has_target = bool(directory.read_recipe().data.target)
    next_step = choose_next_step(result.folder, verdict, test, has_target)
    print_message(f"{next_step.purpose}:\n\n  {format_command(*next_step.command)}\n")
    print_projector_hint("the domain gap during training", result.folder)


def _print_detection_result(result: DetectionResult) -> None:
    from dirl.metrics.parent_comparison import list_ap_regression_flags

    metrics = result.metrics
    if test := metrics.test:
        scores = {"parent run": metrics.test_of_parent, "before adaptation": metrics.test_before_adaptation}
        columns = {title: score for title, score in scores.items() if score} | {"this run": test}
        flags = list_ap_regression_flags(
            metrics.test_of_parent.class_ap if metrics.test_of_parent else {}, test.class_ap
        )
        rows = [
            [
                name + " (worse)" * any(name in flag.classes for flag in flags),
                *format_percentages(*(score.class_ap.get(name) for score in columns.values())),
            ]
            for name in result.classes
        ]
        rows.append(["AP50", *format_percentages(*(score.ap50 for score in columns.values()))])
        rows.append(["AP", *format_percentages(*(score.ap for score in columns.values()))])
        print_table([f"AP on {test.count:,} test frames", *columns], rows, bold_last_row=True)
        if metrics.test_in_target:
            print_message(f"Training saw {metrics.test_in_target:,} of these frames without their boxes.")
    else:
        print_message("Average precision is not measured: pass annotated real frames as data.test.")
    if metrics.verdict:
        _print_verdict(metrics.verdict)
    _print_locations(result.folder)
    command = format_command(
        "dirl", "predict", str(result.folder), "FRAMES", "--out", "boxes.csv", "--overlay", "overlays"
    )
    print_message(f"To find the parts in a directory or video FRAMES:\n\n  {command}\n")


def _print_verdict(verdict: Verdict) -> None:
    print_message(f"{verdict.headline}\n{verdict.accuracy}")
    if verdict.gap:
        print_message(verdict.gap.format_summary())
    for flag in verdict.flags:
        print_message(f"- {flag.finding} {flag.remedy}")
    for skipped_check in verdict.unchecked:
        print_message(f"- Not checked: {skipped_check}")


def _print_locations(run_directory: Path) -> None:
    print_message(f"The model is in {run_directory}.")
    if (report_path := run_directory / "report.html").is_file():
        print_message(f"The report is {report_path}.")


def _print_parent_comparison(comparison: ParentComparison) -> None:
    """Print the number of each class's images that the parent run and the new run classify correctly."""
    rows = [
        [
            change.name,
            *(f"{count:,}" for count in (change.count, change.correct_before, change.correct_after)),
            f"{change.correct_after - change.correct_before:+,}{' worse' * change.is_worse}",
        ]
        for change in comparison.classes
    ]
    before, after = comparison.accuracy_before, comparison.accuracy_after
    rows.append(["all", f"{comparison.count:,}", f"{before:.1%}", f"{after:.1%}", f"{100 * (after - before):+.1f}"])
    print_message(f"Compared with {comparison.parent}, on images whose labels neither run trained on:")
    print_table(["class", "images", "correct before", "correct after", "change"], rows, bold_last_row=True)


def print_comparison(comparison: Comparison) -> None:
    """Print one row per recipe and method of `comparison`."""
    rows = [
        [
            f"{row.recipe}: {row.method}",
            *format_percentages(row.accuracy),
            "-" if row.deviation is None else f"{100 * row.deviation:.1f}",
            f"{100 * row.lowest:.1f} to {100 * row.highest:.1f}",
            *format_percentages(row.balanced_accuracy),
            f"{row.seconds:.0f}",
        ]
        for row in comparison.rows
    ]
    print_table(["recipe: method", "accuracy", "±", "seeds", "balanced", "seconds"], rows)
    print_message(f"The table is {comparison.table}, and the plot is {comparison.plot}.")

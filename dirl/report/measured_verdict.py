"""The part of the verdict that is measured on test labels, which are read only after training."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dirl.errors import format_examples
from dirl.metrics.accuracy import ClassScore, Score, compute_class_scores
from dirl.metrics.parent_comparison import ParentComparison, describe_comparison, list_regression_flags
from dirl.metrics.verdict import Flag, Verdict
from dirl.recipe.methods import METHODS
from dirl.runs.directory import RECIPE_FILE, MethodResult
from dirl.runs.summary import Summary

MIN_ACCURACY = 0.7  # a lower accuracy or recall is flagged
MIN_CLASS_IMAGE_COUNT = 5  # with fewer test images, a class's recall is too noisy to flag
MAX_REJECTED_FRACTION = 0.5  # of a class's test images
MIN_DEPLOYMENT_ACCURACY = 0.95
CHECK_REQUEST = " Check this run before you use it."


class NextStep(NamedTuple):
    purpose: str
    command: list[str]


def add_measurements(
    verdict: Verdict | None,
    results: Sequence[MethodResult],
    summary: Summary | None = None,
    classes: Sequence[str] = (),
    test_in_target_count: int = 0,
    comparison: ParentComparison | None = None,
) -> Verdict | None:
    """Return the label-free `verdict` with the measured accuracy first.

    `results` has the result of the run's method, followed by those of its baselines. `test_in_target_count` is the
    number of test images that the model adapted to. `comparison` is with the run that this one started from.
    """
    test, spot_check = results[0].test, summary.spot_check if summary else None
    rejection_lines = []
    if summary and summary.diagnostics:
        rejected_count = summary.diagnostics.unknown
        fraction = rejected_count / summary.diagnostics.image_count
        rejection_lines = [f"{fraction:.0%} of the real images are rejected as unknown ({rejected_count:,})."]
    comparison_lines, regression_flags = (
        [describe_comparison(comparison)] if comparison else [],
        list_regression_flags(comparison),
    )
    if (measured := test.headline if test else spot_check) is None:
        if verdict is None:
            return None
        return replace(
            verdict,
            headline=f"Some classes are worse than in the parent run.{CHECK_REQUEST}"
            if regression_flags
            else verdict.headline,
            flags=[*regression_flags, *verdict.flags],
            accuracy="\n".join([*comparison_lines, verdict.accuracy, *rejection_lines]),
        )

    verdict = verdict or Verdict("", [], "")
    flags = [*regression_flags, *_iterate_flags(test or measured, verdict, results)]
    flags += [*(_iterate_class_flags(summary, list(classes)) if summary else ()), *verdict.flags]
    description = f"{measured.count:,} {'test' if test else 'spot-check'} images"
    lines = [f"Its 95% interval is {_format_interval(measured)}. {_describe_baseline_comparison(results)}".strip()]
    lines += comparison_lines
    if test and (open_set := test.open_set):
        description += f", including the {open_set.unknown_count:,} unknown samples"
        lines.append(
            f"{open_set.unknown_accuracy:.1%} of the unknown samples are rejected. "
            f"Accuracy on known classes, counting a rejection as an error: {open_set.known_accuracy:.1%}."
        )
    if test and _counts_rejections(test):
        description += ", counting a false rejection as an error"
        lines.append(f"Accuracy on known classes, if no image were rejected: {test.accuracy:.1%}.")
    if test and spot_check:
        lines.append(
            f"The spot check of {spot_check.count} gives {spot_check.accuracy:.1%} ({_format_interval(spot_check)})."
        )
    headline = f"Measured accuracy: {measured.accuracy:.1%} on {description}."
    if test and test_in_target_count:
        headline += f" {describe_seen_images(test_in_target_count)}"
    headline += CHECK_REQUEST * bool(flags)
    return replace(verdict, headline=headline, flags=flags, accuracy="\n".join(lines + rejection_lines), unchecked=[])


def choose_next_step(run_directory: Path, verdict: Verdict | None, test: Score | None, has_target: bool) -> NextStep:
    """Return the command to suggest after training: export, check or suggest."""
    accuracy = test.headline.accuracy if test else 0
    if accuracy >= MIN_DEPLOYMENT_ACCURACY and not (verdict and verdict.flags):
        return NextStep(
            "To deploy it", ["dirl", "export", str(run_directory), "--out", str(run_directory / "model.onnx")]
        )
    if not has_target:
        return NextStep("To inspect the training data", ["dirl", "check", str(run_directory / RECIPE_FILE)])
    purpose = "To correct it" if test else "To measure it with a spot check, and correct it"
    return NextStep(
        f"{purpose} with a few labels",
        ["dirl", "suggest", str(run_directory), "--out", str(run_directory / "to_label.csv")],
    )


def describe_seen_images(in_target_count: int) -> str:
    """Return the sentence that qualifies a score of which `in_target_count` images were unlabelled training images."""
    return f"Training saw {in_target_count:,} of these images without their labels, so new images may score lower."


def has_low_recall(score: ClassScore) -> bool:
    return score.recall is not None and score.recall < MIN_ACCURACY


def _counts_rejections(score: Score) -> bool:
    return score.open_set is not None or score.known_accuracy is not None


def _format_interval(score: Score) -> str:
    return "{:.1%} to {:.1%}".format(*score.interval)


def _describe_baseline_comparison(results: Sequence[MethodResult]) -> str:
    main_result, *baselines = results
    if main_result.test is None or (main_result.method == "source_only" and not baselines):
        return ""
    sentences, (low, high) = [], main_result.test.headline.interval
    for method, baseline in ((result.method, result.test.headline) for result in baselines if result.test):
        gain = 100 * (main_result.test.headline.accuracy - baseline.accuracy)
        change = f"{'a gain' if gain >= 0 else 'a loss'} of {abs(gain):.1f} points"
        caveat = ", which may be chance" * (low <= baseline.accuracy <= high)
        sentences.append(f"Against {METHODS[method].title} ({baseline.accuracy:.1%}), that is {change}{caveat}.")
    return " ".join(sentences) or "To measure the gain from adaptation, train with baselines=source_only."


def _iterate_flags(score: Score, verdict: Verdict, results: Sequence[MethodResult]) -> Iterator[Flag]:
    low, high = score.interval  # The label-free estimate ignores rejection too.
    if verdict.range and (high < verdict.range[0] or low > verdict.range[1]):
        is_below = high < verdict.range[0]
        cause = "Classes may be swapped, or the labels may be wrong" if is_below else "The estimate is too low"
        yield Flag(
            "conflict",
            f"The measurement conflicts with the estimate made without labels, which was {verdict.estimate:.0%}.",
            f"{cause}. Use the measurement, if its images are representative of the real images.",
        )
    best, method = max(
        ((result.test.headline.accuracy, result.method) for result in results[1:] if result.test), default=(0, "")
    )
    if best > score.headline.interval[1]:
        yield Flag(
            "lost_to_baseline",
            f"{METHODS[results[0].method].title} is less accurate than its baseline, {METHODS[method].title}.",
            f"Label a few photos, or train with method={method}.",
        )
    if score.headline.accuracy < MIN_ACCURACY:
        yield Flag(
            "inaccurate",
            f"{1 - score.headline.accuracy:.0%} of the measured images are misclassified.",
            "The report shows the predictions by class, and dirl shift shows how the photos differ from the renders.",
        )
    if score.open_set and score.open_set.unknown_accuracy < MIN_ACCURACY:
        yield Flag(
            "unknown_missed",
            f"{1 - score.open_set.unknown_accuracy:.0%} of the unknown samples in the test set are not rejected.",
            "Label a few such photos as unknown.",
        )


def _iterate_class_flags(summary: Summary, classes: list[str]) -> Iterator[Flag]:
    weak_classes, rejected_classes = [], []
    scores = compute_class_scores(summary.build_confusion_matrix(), classes)
    for score, class_summary in zip(scores, summary.classes, strict=True):
        if score.images >= MIN_CLASS_IMAGE_COUNT:
            weak_classes += [score.label] * has_low_recall(score)
            rejected_classes += [score.label] * (class_summary.rejected_count > MAX_REJECTED_FRACTION * score.images)
    if weak_classes:
        finding = f"Test recall is under {MIN_ACCURACY:.0%} for {format_classes(weak_classes)}."
        yield Flag("weak", finding, "Label a few of each.", weak_classes)
    if rejected_classes:
        finding = f"Most test images of {format_classes(rejected_classes)} are rejected as unknown."
        remedy = "Label a few of each, or choose a higher --max-novelty with dirl eval."
        yield Flag("rejected", finding, remedy, rejected_classes)


def format_classes(names: list[str]) -> str:
    return format_examples([f"'{name}'" for name in names], 8)

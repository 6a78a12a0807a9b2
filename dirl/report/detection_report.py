"""A detector's verdict and report.html."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from statistics import mean
from typing import NamedTuple

from dirl.data.sample_set import SampleSet
from dirl.metrics.parent_comparison import RegressionTest
from dirl.metrics.verdict import Flag, Verdict
from dirl.report.charts import build_charts
from dirl.report.class_thumbnails import write_class_thumbnails
from dirl.report.detection_summary import DetectedFrame, DetectionSummary, summarise_detections
from dirl.report.html import write_page
from dirl.report.measured_verdict import CHECK_REQUEST, NextStep, format_classes
from dirl.runs.directory import RECIPE_FILE, REPORT_FILE
from dirl.runs.history import Curves
from dirl.runs.summary import CaptionedImage

# A class is flagged if its AP is below this fraction of the mean over the classes.
MIN_RELATIVE_AP = 0.5
# Adaptation is flagged if it lowers the AP by more than this.
MAX_AP_LOSS = 0.01
# A class is flagged if its AP is this much lower than in the parent run.


class DetectionTestResult(NamedTuple):
    """COCO's average precision on the test frames, from 0 to 1."""

    ap: float
    ap50: float
    class_ap: Sequence[float | None]  # None for a class without boxes
    frame_count: int
    initial_ap: float | None = None  # before adaptation
    parent_class_ap: Mapping[str, float | None] | None = None  # of the run that this one started from, by class name


class _ClassRow(NamedTuple):
    name: str
    class_index: int
    render: CaptionedImage | None
    ap: float | None
    parent_ap: float | None
    flags: list[str]


def write_detection_report(
    run_directory: Path,
    classes: list[str],
    frames: Iterable[DetectedFrame],
    threshold: float,
    renders: SampleSet,
    curves: Curves | None = None,
    test: DetectionTestResult | None = None,
    notes: Sequence[str] = (),
) -> Verdict:
    """Write the report on the boxes in `frames` that reach `threshold`, and return its verdict.

    One of `renders` per class is also stored in `run_directory`, for the labelling page.
    """
    summary, thumbnails = (
        summarise_detections(frames, classes, threshold),
        write_class_thumbnails(run_directory, renders),
    )
    verdict = _build_verdict(summary, classes, threshold, test)
    rows = [
        _ClassRow(
            name,
            index,
            CaptionedImage(jpeg=thumbnails[index], path=name) if index in thumbnails else None,
            test.class_ap[index] if test else None,
            test.parent_class_ap.get(name) if test and test.parent_class_ap else None,
            [flag.name for flag in verdict.flags if name in flag.classes],
        )
        for index, name in enumerate(classes)
    ]
    rows.sort(
        key=lambda row: (
            not row.flags,
            1 if row.ap is None else row.ap,
            summary.classes[row.class_index].mean_score or 0,
        )
    )
    write_page(
        run_directory / REPORT_FILE,
        "detection_report.html",
        title=run_directory.resolve().name,
        verdict=verdict,
        # The directory may be moved, so the command's paths are relative to it.
        next_step=NextStep("To correct its boxes with a few labels", ["dirl", "suggest", ".", "--out", "to_label.csv"]),
        notes=notes,
        summary=summary,
        threshold=f"{threshold:.2g}",
        test=test,
        rows=rows,
        charts=build_charts(curves or {}),
        recipe=(run_directory / RECIPE_FILE).read_text("utf-8").split("\n"),
    )
    return verdict


def _build_verdict(
    summary: DetectionSummary, classes: list[str], threshold: float, test: DetectionTestResult | None
) -> Verdict:
    flags, box_count = [*_iterate_flags(summary, classes, test)], sum(item.box_count for item in summary.classes)
    lines = [
        f"In {summary.frame_count:,} frames, {box_count:,} boxes score at least {threshold:.2g}. "
        f"Frames without a box: {summary.empty_frame_count:,}."
    ]
    if test is None:
        headline = "Not verified: inspect the frames below."
        lines.append("To measure the average precision, pass frames with their boxes as data.test, or to dirl eval.")
    else:
        headline = f"Measured AP: {test.ap:.1%}, and AP50: {test.ap50:.1%}, on {test.frame_count:,} test frames."
        if pairs := _pair_with_parent(test, classes):
            before, after = map(mean, zip(*pairs.values(), strict=True))
            lines.insert(0, f"On the classes of both runs, the AP went from {before:.1%} in the parent to {after:.1%}.")
        if test.initial_ap is not None:
            lines.insert(0, f"Before adaptation, the AP was {test.initial_ap:.1%}.")
    return Verdict(headline + CHECK_REQUEST * bool(flags), flags, "\n".join(lines))


def _pair_with_parent(test: DetectionTestResult, classes: list[str]) -> dict[str, tuple[float, float]]:
    """Return the parent's AP and this run's, for each class that has both."""
    parent_ap = test.parent_class_ap or {}
    return {
        name: (before, after)
        for name, after in zip(classes, test.class_ap, strict=True)
        if after is not None and (before := parent_ap.get(name)) is not None
    }


def _iterate_flags(summary: DetectionSummary, classes: list[str], test: DetectionTestResult | None) -> Iterator[Flag]:
    if test and test.initial_ap is not None and test.ap < test.initial_ap - MAX_AP_LOSS:
        yield Flag(
            "lost_to_baseline", "Adaptation lowered the AP.", "Label a few boxes, or train with method=source_only."
        )
    if test:
        pairs = _pair_with_parent(test, classes)
        if names := [name for name, (before, after) in pairs.items() if after < before - RegressionTest().max_ap_loss]:
            finding = f"The AP is lower than in the parent run for {format_classes(names)}."
            yield Flag("regressed", finding, "Check the new labels, and label a few boxes of each.", names)
        class_ap = zip(classes, test.class_ap, strict=True)
        if names := [name for name, ap in class_ap if ap is not None and ap < MIN_RELATIVE_AP * test.ap]:
            finding = f"The AP is under {MIN_RELATIVE_AP:.0%} of the mean for {format_classes(names)}."
            yield Flag("weak", finding, "Label a few boxes of each.", names)
    names = [name for name, detections in zip(classes, summary.classes, strict=True) if not detections.box_count]
    if names and summary.frame_count:
        remedy = "If the frames show them, look at their boxes below the threshold, and label a few."
        yield Flag("never_detected", f"There is no detection of {format_classes(names)}.", remedy, names)

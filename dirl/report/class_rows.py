"""The rows of the report's class tables, with the problematic classes first."""

from typing import NamedTuple

from dirl.data.classes import UNKNOWN_LABEL
from dirl.metrics.accuracy import ClassScore, Score, compute_class_scores
from dirl.metrics.parent_comparison import ClassChange, ParentComparison
from dirl.metrics.verdict import Flag
from dirl.report.measured_verdict import has_low_recall
from dirl.runs.summary import ClassSummary, Summary

# An incorrect prediction is frequent from this count, and this fraction of the class's test images.
MIN_FREQUENT_ERROR_COUNT, MIN_FREQUENT_ERROR_FRACTION = 3, 0.2


class ClassRow(NamedTuple):
    name: str
    class_index: int  # in the run's classes; unknown is last
    summary: ClassSummary
    score: ClassScore
    flags: list[str]
    frequent_error: str | None = None  # the class as which its test images are often predicted


def build_class_rows(summary: Summary, classes: list[str], flags: list[Flag], test: Score | None) -> list[ClassRow]:
    """Return the flagged and low-recall classes, the unknown row, then the rest by increasing recall and confidence."""
    rows = []
    scores = compute_class_scores(confusion := summary.build_confusion_matrix(), classes)
    for index, (class_summary, score) in enumerate(zip(summary.classes, scores, strict=True)):
        flag_names = [flag.name for flag in flags if score.label in flag.classes] + ["weak"] * has_low_recall(score)
        error_count = confusion[index, classes.index(score.mistaken_for)] if score.mistaken_for else 0
        is_frequent = error_count >= max(MIN_FREQUENT_ERROR_COUNT, MIN_FREQUENT_ERROR_FRACTION * score.images)
        frequent_error = score.mistaken_for if is_frequent else None
        rows.append(ClassRow(score.label, index, class_summary, score, [*dict.fromkeys(flag_names)], frequent_error))
    rows.sort(key=_get_sort_key)
    open_set = test.open_set if test else None
    if summary.diagnostics or open_set:
        count, recall = (open_set.unknown_count, open_set.unknown_accuracy) if open_set else (0, None)
        score = ClassScore(UNKNOWN_LABEL, count, recall, None, None)
        index = sum(bool(row.flags) for row in rows) if summary.unknown.count or open_set else len(rows)
        rows.insert(
            index, ClassRow(UNKNOWN_LABEL, len(classes), summary.unknown, score, ["weak"] * has_low_recall(score))
        )
    return rows


def sort_class_changes(comparison: ParentComparison) -> list[ClassChange]:
    """Return the classes that got worse, then the rest by increasing change in accuracy."""
    return sorted(
        comparison.classes,
        key=lambda change: (not change.is_worse, (change.correct_after - change.correct_before) / change.count),
    )


def _get_sort_key(row: ClassRow) -> tuple[bool, float, float]:
    return not row.flags, 1 if row.score.recall is None else row.score.recall, row.summary.confidence or 0

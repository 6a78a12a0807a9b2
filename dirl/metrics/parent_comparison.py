"""A paired comparison of a run with the run that it started from, on images whose labels neither trained on."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dirl.data.classes import natural_sort_key
from dirl.errors import format_examples
from dirl.metrics.verdict import Flag


@dataclass(frozen=True)
class RegressionTest:
    """The conditions under which a class counts as worse. Either one suffices."""

    max_p_value: float = 0.1
    # A class with few images cannot reach `max_p_value`, so a net loss of this many and this fraction of them counts.
    min_lost_count: int = 2
    min_lost_fraction: float = 0.5
    max_ap_loss: float = 0.05  # for a detector

    def is_worse(self, lost_count: int, gained_count: int, image_count: int) -> bool:
        """Return whether a class regressed, if `lost_count` of its images became wrong and `gained_count` right."""
        is_large = lost_count - gained_count >= max(self.min_lost_count, self.min_lost_fraction * image_count)
        return is_large or compute_sign_test_p_value(lost_count, gained_count) <= self.max_p_value


@dataclass(frozen=True)
class ClassChange:
    name: str  # a class, or unknown
    count: int
    correct_before: int
    correct_after: int
    is_worse: bool


@dataclass(frozen=True)
class ParentComparison:
    """Both runs' results on the same images. Unknown is an additional class, so a false rejection is an error."""

    parent: str  # its directory
    count: int
    accuracy_before: float
    accuracy_after: float
    in_target_count: int  # of the images that either run adapted to, without their labels
    classes: list[ClassChange]  # those that have images


def compute_sign_test_p_value(lost_count: int, gained_count: int) -> float:
    """Return the probability of at least `lost_count` losses if a change is as likely a gain: McNemar's exact test."""
    changed_count = lost_count + gained_count
    return sum(math.comb(changed_count, count) for count in range(gained_count + 1)) / (1 << changed_count)


def compare_predictions(
    parent: str, labels: Sequence[str], before: Sequence[str], after: Sequence[str], in_target_count: int = 0
) -> ParentComparison:
    """Compare the predictions `before` and `after` of images with the true `labels`. All three hold class names."""
    label_array = np.array(labels, object)
    was_correct, is_correct = (np.array(predictions, object) == label_array for predictions in (before, after))

    def compare_class(name: str) -> ClassChange:
        old, new = was_correct[label_array == name], is_correct[label_array == name]
        is_worse = RegressionTest().is_worse(int((old & ~new).sum()), int((new & ~old).sum()), len(old))
        return ClassChange(name, len(old), int(old.sum()), int(new.sum()), is_worse)

    classes = [*map(compare_class, sorted({*labels}, key=natural_sort_key))]
    accuracies = float(was_correct.mean()), float(is_correct.mean())
    return ParentComparison(parent, len(labels), *accuracies, in_target_count, classes)


def describe_comparison(comparison: ParentComparison) -> str:
    """Return one sentence with the accuracy of both runs."""
    return (
        f"On the same {comparison.count:,} images, counting a false rejection as an error, accuracy went from "
        f"{comparison.accuracy_before:.1%} in the parent run to {comparison.accuracy_after:.1%}."
    )


def list_regression_flags(comparison: ParentComparison | None) -> list[Flag]:
    """Return a flag that names the classes that got worse, if there are any."""
    changes = {
        change.name: f"{change.correct_before} to {change.correct_after} of {change.count}"
        for change in (comparison.classes if comparison else ())
        if change.is_worse
    }
    return _list_flags("Fewer images are correct", changes)


def list_ap_regression_flags(before: Mapping[str, float | None], after: Mapping[str, float | None]) -> list[Flag]:
    """Like `list_regression_flags`, from the average precision of each class of two detectors."""
    changes = {
        name: f"{100 * old:.0f} to {100 * new:.0f}"
        for name, old in before.items()
        if old is not None and (new := after.get(name)) is not None and old - new > RegressionTest().max_ap_loss
    }
    return _list_flags("AP is lower", changes)


def _list_flags(finding: str, changes: dict[str, str]) -> list[Flag]:
    descriptions = format_examples([f"'{name}' ({change})" for name, change in changes.items()], 8)
    remedy = "Check the new labels, and label a few photos of each. Until then, keep using the parent run."
    return [Flag("regressed", f"{finding} than in the parent run for {descriptions}.", remedy, [*changes])] * bool(
        changes
    )

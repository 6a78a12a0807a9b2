import numpy as np
import pytest
from scipy.stats import binomtest

from dirl.metrics.accuracy import OpenSetScore, Score
from dirl.metrics.parent_comparison import (
    RegressionTest,
    compare_predictions,
    compute_sign_test_p_value,
    list_regression_flags,
)


def test_the_sign_test_matches_scipy():
    for lost_count, gained_count in np.random.default_rng(0).integers(1, 1500, (10, 2)).tolist():
        expected = binomtest(lost_count, lost_count + gained_count, alternative="greater").pvalue
        assert compute_sign_test_p_value(lost_count, gained_count) == pytest.approx(expected, abs=1e-12)
    assert compute_sign_test_p_value(0, 0) == 1


@pytest.mark.parametrize(
    ("lost_count", "gained_count", "image_count", "expected"),
    [(11, 0, 11, True), (4, 0, 30, True), (3, 0, 30, False), (9, 7, 30, False), (2, 0, 3, True), (1, 0, 1, False)],
)
def test_a_class_is_worse_beyond_chance_or_if_it_loses_half(lost_count, gained_count, image_count, expected):
    assert RegressionTest().is_worse(lost_count, gained_count, image_count) == expected


def test_a_rejected_class_is_flagged_although_the_total_improves():
    labels = ["ape"] * 5 + ["unknown"] * 10 + ["can"] * 5
    before = ["ape"] * 5 + ["cat"] * 10 + ["can"] * 5
    comparison = compare_predictions("old", labels, before, ["unknown"] * 15 + ["can"] * 5)
    assert (comparison.count, comparison.accuracy_before, comparison.accuracy_after) == (20, 0.5, 0.75)
    (flag,) = list_regression_flags(comparison)
    assert flag.classes == ["ape"]
    assert "'ape' (5 to 0 of 5)" in flag.finding
    assert list_regression_flags(compare_predictions("old", labels, before, labels)) == []


def test_the_headline_counts_false_rejections_where_there_are_unknown_samples():
    assert Score(1.0, 1.0, 10).headline.accuracy == 1
    assert Score(1.0, 1.0, 10, known_accuracy=0.6).headline.accuracy == 0.6
    headline = Score(1.0, 1.0, 10, OpenSetScore(0.8, 0.6, 1.0, 0.75, 0.9, 10), 0.6).headline
    assert (headline.accuracy, headline.count) == (0.8, 20)

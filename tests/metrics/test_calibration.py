import numpy as np
import pytest
import torch
from scipy.stats import binomtest

from dirl.metrics.accuracy import Score
from dirl.metrics.calibration import fit_temperature, measure_calibration


@pytest.mark.parametrize(("correct", "count"), [(0, 5), (7, 10), (580, 597), (40, 40)])
def test_the_interval_matches_scipys_wilson_interval(correct, count):
    expected = binomtest(correct, count).proportion_ci(method="wilson")
    assert Score(correct / count, 0, count).interval == pytest.approx(tuple(expected), abs=1e-6)


def test_calibration_error_equals_its_literal_form():
    probabilities, labels = (2 * torch.randn(300, 4)).softmax(1), torch.randint(4, (300,))
    gaps = [0.0] * 10
    for row, label in zip(probabilities.tolist(), labels.tolist(), strict=True):
        gaps[min(9, int(10 * max(row)))] += max(row) - (np.argmax(row) == label)
    assert measure_calibration(probabilities, labels).error == pytest.approx(sum(map(abs, gaps)) / 300, abs=1e-6)


@pytest.mark.parametrize("temperature", [0.5, 3])
def test_fit_temperature_recovers_the_generating_temperature(temperature):
    logits = 3 * torch.randn(4000, 5)
    labels = (logits / temperature).softmax(1).multinomial(1)[:, 0]
    assert fit_temperature(logits, labels) == pytest.approx(temperature, rel=0.1)


def test_a_small_error_free_set_does_not_saturate_confidence():
    logits = 3 * torch.eye(3).repeat(4, 1)
    assert (logits / fit_temperature(logits, logits.argmax(1))).softmax(1).max() < 0.97

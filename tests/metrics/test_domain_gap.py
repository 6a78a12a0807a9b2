import numpy as np
import pytest

from dirl.metrics.diagnostics import Diagnostics
from dirl.metrics.domain_gap import DomainGap, LabelledSample, compute_final_discriminator_accuracy, measure_gap
from dirl.metrics.embedding_sample import Embedding
from dirl.metrics.verdict import build_verdict

BALANCED = np.arange(120) % 3


def measure_clusters(offset=0.0, spread=0.3, real_labels=BALANCED):
    """Measure three clusters, whose unlabelled real rows are shifted by `offset`."""
    labels = np.concatenate([BALANCED, real_labels])
    features = np.eye(8)[labels] + spread * np.random.default_rng(0).normal(size=(len(labels), 8))
    features[len(BALANCED) :, -1] += offset
    sample = LabelledSample(np.concatenate([BALANCED, np.full(len(real_labels), -1)]), len(BALANCED))
    return measure_gap(Embedding(features.astype(np.float32), labels), sample)


def list_flag_names(gap):
    verdict = build_verdict(Diagnostics([40] * 3, [40] * 3, 0, None, 1.0), list("abc"), gap)
    assert verdict.gap == gap
    return [flag.name for flag in verdict.flags]


def test_only_a_significant_growth_is_flagged():
    aligned, shifted = measure_clusters(), measure_clusters(offset=1)
    assert list_flag_names(DomainGap(before=aligned, after=shifted)) == ["gap_widened"]
    assert list_flag_names(DomainGap(before=shifted, after=aligned)) == list_flag_names(DomainGap(shifted)) == []
    assert list_flag_names(DomainGap(before=shifted, after=measure_clusters(offset=1.02))) == []


def test_the_summary_gives_both_gaps_and_their_sizes():
    summary = DomainGap(measure_clusters(), before := measure_clusters(offset=1)).format_summary()
    assert f"{before.distance:.2f} (large) before adaptation, 0.00 (small) after" in summary


def test_the_class_matched_distance_equals_the_distance_at_equal_proportions():
    gap = measure_clusters(offset=1)
    assert gap.class_matched_distance == pytest.approx(gap.distance, abs=1e-4)


def test_tighter_clusters_of_unequal_proportions_are_explained_and_not_flagged():
    gap = DomainGap(*(measure_clusters(spread=spread, real_labels=BALANCED % 2) for spread in (0.05, 1)))
    assert gap.after.distance > gap.before.distance + 0.1
    assert list_flag_names(gap) == []
    assert "At equal class proportions, it would be 0.00" in gap.format_summary()


@pytest.mark.parametrize(("final_accuracy", "expected"), [(0.97, ["discriminator_won"]), (0.6, [])])
def test_a_discriminator_is_judged_by_the_end_of_its_curve(final_accuracy, expected):
    curves = {
        "accuracy/source_views": [(20, 1.0)],
        "discriminator_accuracy/marginal": [(20, 0.5)],
        "discriminator_accuracy/conditional": [(step, final_accuracy if step > 15 else 1.0) for step in range(20)],
    }
    assert (
        list_flag_names(DomainGap(measure_clusters(), None, compute_final_discriminator_accuracy(curves))) == expected
    )


def test_a_domain_of_one_image_has_no_gap():
    assert measure_clusters(real_labels=BALANCED[:1]) is None

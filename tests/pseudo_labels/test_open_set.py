"""Labelling in rounds, on synthetic outputs of a target that has unknown samples."""

from types import SimpleNamespace

import pytest
import torch
from torch.nn.functional import one_hot

from dirl.pseudo_labels.labeller import LabelledFeatures, RealOutputs
from dirl.pseudo_labels.open_set import OpenSetLabeller
from dirl.recipe.training import PseudoLabelConfig

CLASS_COUNT, CLUSTER_SIZE = 6, 30


def label_clusters(cluster_count, labelled_rows=()):
    """Return the labeller and each image's cluster. Those past the classes are unknown, and weakly predicted as 0."""
    clusters = torch.arange(cluster_count).repeat_interleave(CLUSTER_SIZE)
    is_known = clusters < CLASS_COUNT
    features = 3 * torch.eye(32)[clusters] + 0.3 * torch.randn(len(clusters), 32)
    logits = one_hot(clusters * is_known, CLASS_COUNT) * (3 + 5 * is_known[:, None]) + 0.5 * torch.randn(
        len(clusters), 6
    )
    labels = torch.full_like(clusters, -1).index_fill(0, torch.tensor(labelled_rows, dtype=torch.int64), 0)
    outputs = RealOutputs(logits, LabelledFeatures(features, labels), torch.arange(len(clusters)))
    labeller = OpenSetLabeller(PseudoLabelConfig(), CLASS_COUNT, None, len(clusters))
    proportions = torch.full((CLASS_COUNT,), 1 / CLASS_COUNT)
    labeller.update(SimpleNamespace(progress=0.9, source_proportions=proportions, infer_real_images=lambda: outputs))
    return labeller, clusters


@pytest.mark.parametrize("unknown_cluster_count", [0, 1, 3])
def test_unknown_samples_are_neither_labelled_nor_sampled(unknown_cluster_count):
    labeller, clusters = label_clusters(CLASS_COUNT + unknown_cluster_count)
    is_known = clusters < CLASS_COUNT
    assert (labeller.labels == clusters)[is_known].float().mean() > 0.95
    assert (labeller.labels[~is_known] == -1).all()
    assert (labeller.sampling_weights[~is_known] < 1e-9).all()


def test_real_labels_keep_a_cluster_that_would_be_rejected():
    first_row = CLASS_COUNT * CLUSTER_SIZE
    labeller, _ = label_clusters(CLASS_COUNT + 1, range(first_row, first_row + 3))
    assert (labeller.labels[first_row:] == 0).float().mean() > 0.8


def test_novelty_is_the_geometric_mean_over_the_rounds_that_scored_an_image():
    labeller = OpenSetLabeller(PseudoLabelConfig(), 2, None, 3)
    labeller.novelty_log_sums[:] = torch.tensor([16.0, 1.0, 9.0]).log()
    labeller.novelty_counts[:] = torch.tensor([2, 0, 1])
    novelty = labeller.average_novelty(torch.tensor([3.0, 0.5, 0.7]), torch.tensor([1, 0, -1]))
    assert novelty.tolist() == pytest.approx([3, 2, 0.7])

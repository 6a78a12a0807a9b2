"""The self-training labeller, on well-separated clusters whose logits have a known error."""

import math

import numpy as np
import pytest
import torch

from dirl.data.classes import UNKNOWN
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.self_training import TEMPERATURE, SelfTrainingLabeller, compute_balancing_bias
from dirl.recipe.training import PseudoLabelConfig

FEATURE_DIM = 16


def sample_clusters(sizes, mean_logits, feature_noise=0.12, logit_noise=1.0):
    """Return the cluster indices [N], the features [N, C], and logits [N, K] around each cluster's `mean_logits`."""
    clusters = torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    features = torch.eye(FEATURE_DIM)[clusters] + feature_noise * torch.randn(len(clusters), FEATURE_DIM)
    logits = torch.as_tensor(mean_logits).float()[clusters]
    return clusters, features, logits + logit_noise * torch.randn_like(logits)


def sample_dominant_class(rare_class_size, logit_noise=1.0):
    """Return `sample_clusters` for one class of 600 and nine rare classes, with overlapping features."""
    sizes = [600] + [rare_class_size] * 9
    true_labels, features, logits = sample_clusters(sizes, 8 * torch.eye(10), logit_noise=logit_noise)
    features[:, :10] -= 0.7 * torch.eye(10)[true_labels]
    return true_labels, features, logits


def label_first_of_each_class(true_labels):
    return true_labels.where(true_labels != true_labels.roll(1), -1)


def build_labeller(class_count, image_count, prior=None, **config_values):
    return SelfTrainingLabeller(PseudoLabelConfig(**config_values), class_count, prior, image_count)


def refine_probabilities(features, logits, labels=None, prior=None, progress=0.3):
    labeller = build_labeller(logits.shape[1], len(logits), prior)
    labels = torch.full((len(logits),), -1) if labels is None else labels
    return labeller.refine_probabilities(logits, LabelledFeatures(features, labels), progress)


def predict_labels(*arguments, **keywords):
    return refine_probabilities(*arguments, **keywords).argmax(dim=1)


@pytest.mark.parametrize("strength", [0.5, 1, 3])
def test_balancing_bias_satisfies_fixed_point_equation(strength):
    logits, prior = 3 * torch.randn(500, 4) + torch.tensor([4, 0, 0, -4]), torch.tensor([0.1, 0.2, 0.3, 0.4])
    bias = compute_balancing_bias(logits, prior, strength)
    proportions = ((logits + bias) / TEMPERATURE).softmax(dim=1).mean(dim=0)
    torch.testing.assert_close(bias, -TEMPERATURE * strength * (proportions / prior).log(), atol=0.05, rtol=0)


def test_balancing_bias_raises_unpredicted_class_to_minimum_proportion():
    logits, prior = torch.randn(500, 4) - torch.tensor([0, 0, 0, 30]), torch.full((4,), 0.25)
    bias = compute_balancing_bias(logits, prior, 0.1, 0.2)
    proportions = ((logits + bias) / TEMPERATURE).softmax(dim=1).mean(dim=0)
    assert float(proportions[3]) == pytest.approx(0.2 * 0.25, abs=0.002)


def test_cluster_predicted_as_similar_class_is_corrected():
    mean_logits = [[6, -4, -6], [5, 3.5, -6], [-6, -6, 6]]
    true_labels, features, logits = sample_clusters([100] * 3, mean_logits, logit_noise=0.5)
    assert (logits.argmax(dim=1) == 1).sum() < 20
    assert predict_labels(features, logits).equal(true_labels)


@pytest.mark.parametrize("sizes", [[200, 0, 100], [560, 20, 20]])
def test_absent_or_rare_class_gets_no_images_of_common_class(sizes):
    true_labels, features, logits = sample_clusters(sizes, [[6, 2, -6], [0, 6, -6], [-6, -6, 6]], logit_noise=0.5)
    assert predict_labels(features, logits).equal(true_labels)


def test_single_real_label_propagates_to_its_whole_cluster():
    mean_logits = 12 * torch.eye(5) - 4
    mean_logits[1] = mean_logits[0]
    true_labels, features, logits = sample_clusters([100] * 5, mean_logits)
    labels = torch.full((500,), -1)
    assert predict_labels(features, logits, labels, progress=0.8).equal(true_labels.where(true_labels != 1, 0))
    labels[150] = 1
    assert predict_labels(features, logits, labels, progress=0.8).equal(true_labels)


def test_real_label_does_not_propagate_to_similar_unlabelled_class():
    true_labels, features, logits = sample_clusters([100] * 3, [[4, 0, -6], [0, 4, -6], [-6, -6, 6]], 0.09)
    features[true_labels == 1, :2] += torch.tensor([1, -0.5])
    labels = torch.full((300,), -1)
    labels[0] = 0
    assert (predict_labels(features, logits, labels) != true_labels).sum() < 10


def test_label_inside_another_cluster_changes_only_its_own_image():
    true_labels, features, logits = sample_clusters([100] * 5, 6 * torch.eye(5))
    labels = torch.full((500,), -1)
    labels[[0, 250, 200, 300, 400]] = torch.arange(5)
    assert predict_labels(features, logits, labels).equal(true_labels.where(labels < 0, labels))


@pytest.mark.parametrize("rare_class_size", [4, 30])
def test_labels_of_rare_similar_classes_do_not_split_dominant_class(rare_class_size):
    true_labels, features, logits = sample_dominant_class(rare_class_size)
    # As in real photos, pose and lighting vary the features more than the class does.
    features[:, 10:12] += 2 * torch.randn(len(true_labels), 2)
    predictions = predict_labels(features, logits, label_first_of_each_class(true_labels), progress=0.8)
    assert (predictions[true_labels == 0] == 0).float().mean() > 0.97


@pytest.mark.parametrize("has_labels", [False, True])
@pytest.mark.parametrize("prior", [None, [600] + [4] * 9])
def test_dominant_class_does_not_absorb_rare_similar_classes(prior, has_labels):
    true_labels, features, logits = sample_dominant_class(4, logit_noise=0.4)
    labels = label_first_of_each_class(true_labels) if has_labels else None
    assert predict_labels(features, logits, labels, prior, progress=0.8).equal(true_labels)


def test_neighbours_of_images_labelled_unknown_get_no_pseudo_label():
    clusters, features, logits = sample_clusters([100, 100, 30], [[6, 0], [0, 6], [6, 0]])
    labels = torch.full((230,), -1).index_fill(0, torch.arange(200, 230, 3), UNKNOWN)
    pseudo_labels = build_labeller(2, 230).select_labels(refine_probabilities(features, logits, labels), 0.9)
    assert pseudo_labels.equal(clusters.where(clusters < 2, -1))


def test_label_propagation_does_not_undo_balancing_to_prior():
    # Cluster 2 belongs to class 1, but its logits and some of its neighbours are those of class 0.
    mean_logits = [[10, 0, -6], [0, 10, -6], [5, 0, -6], [-6, -6, 10]]
    clusters, features, logits = sample_clusters([100, 60, 40, 100], mean_logits, logit_noise=2)
    features[clusters == 2, :3] += torch.tensor([1, 0.4, -1])
    labeller = build_labeller(3, 300, [1] * 3, balance=3)
    probabilities = labeller.refine_probabilities(logits, LabelledFeatures(features, torch.full((300,), -1)), 0.4)
    # The logits give class 1 a proportion of 0.2. Balancing them before propagation gives about 0.26.
    assert probabilities[:, 1].mean() > 0.277
    assert (labeller.select_labels(probabilities, 0.4)[clusters == 2] == 0).sum() <= 10


def test_prior_applies_to_known_images_and_keeps_real_labels():
    clusters, features, logits = sample_clusters([100, 100, 100], [[6, 0], [0, 6], [6, 0]])
    labels = torch.full((300,), -1).index_fill(0, torch.arange(200, 300), UNKNOWN)
    probabilities = refine_probabilities(features, logits, labels, prior=[1, 1])
    assert not probabilities[clusters == 2].any()
    assert probabilities[clusters == 0, 0].mean() > 0.95
    labels[0] = 1
    assert refine_probabilities(features, logits, labels, prior=[1, 1])[0].tolist() == [0, 1]


def test_prior_preserves_class_smaller_than_neighbourhood():
    true_labels, features, logits = sample_clusters([100, 100, 3], [[8, 0, 0], [0, 8, 0], [4, 0, 8]], logit_noise=0.5)
    # Near-identical images at the centre of class 0's cluster, so that they are mutual neighbours of its images.
    features[true_labels == 2] = torch.eye(FEATURE_DIM)[0] + 0.01 * torch.randn(3, FEATURE_DIM)
    assert predict_labels(features, logits, prior=[100, 100, 3]).equal(true_labels)


def test_class_with_zero_prior_gets_zero_probability():
    _, features, logits = sample_clusters([50] * 3, [[6, 0, 0], [0, 6, 1], [0, 0, 6]])
    probabilities = refine_probabilities(features, logits, prior=[1, 0, 2])
    assert not probabilities[:, 1].any()
    torch.testing.assert_close(probabilities.sum(dim=1), torch.ones(150))


def test_confident_class_keeps_all_labels_and_unconfident_class_keeps_its_quota():
    first_class = torch.cat([torch.full((10,), 0.99), torch.linspace(0.3, 0.48, 10)])
    pseudo_labels = build_labeller(2, 20).select_labels(torch.stack([first_class, 1 - first_class], dim=1), 0.39)
    assert pseudo_labels.tolist() == [0] * 10 + [1] * 4 + [-1] * 6


def test_dominant_class_with_two_clusters_is_not_split():
    mean_logits = [[7, 1, -6], [7, -6, 1], [-6, 6, -6], [-6, -6, 6]]
    clusters, features, logits = sample_clusters([280, 280, 20, 20], mean_logits, logit_noise=0.7)
    assert predict_labels(features, logits).equal((clusters - 1).clamp(min=0))


def test_logit_adjustment_applies_only_with_dominant_class():
    dominant_proportion, rare_proportion = np.array([(560 * 200) ** 0.5, 20]) / ((560 * 200) ** 0.5 + 40) + 0.1 / 3
    cases = ([560, 20, 20], 0.4 * math.log(dominant_proportion / rare_proportion)), ([200] * 3, 0)
    for class_sizes, expected_difference in cases:
        labels = torch.arange(3).repeat_interleave(torch.tensor(class_sizes))
        labeller = build_labeller(3, 600)
        labeller.start_round(labels, labels, torch.full((3,), 1 / 3))
        assert float(labeller.offsets[0] - labeller.offsets[1]) == pytest.approx(expected_difference, abs=0.01)

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist, pdist
from sklearn import metrics
from sklearn.linear_model import RidgeClassifier
from sklearn.manifold import TSNE, trustworthiness
from sklearn.neighbors import KNeighborsClassifier

from dirl.data.classes import UNKNOWN
from dirl.metrics.accuracy import compute_confusion_matrix, compute_open_set_score, compute_score
from dirl.metrics.shift import RIDGE_PER_ROW, compute_proxy_a_distance, measure_shift, normalise_features
from dirl.metrics.tsne import compute_tsne

LABELS = np.arange(300) % 3


def sample_clusters(seed, offset=0):
    return 6 * np.eye(8)[LABELS] + np.random.default_rng(seed).normal(size=(300, 8)) + offset * np.eye(8)[7]


@pytest.mark.filterwarnings("ignore:y_pred contains")
def test_scores_equal_scikit_learns_when_a_class_is_absent():
    labels, predictions = np.random.default_rng(0).integers([[3], [4]], size=(2, 50))
    confusion = compute_confusion_matrix(labels, predictions, 4)
    assert np.array_equal(confusion, metrics.confusion_matrix(labels, predictions))
    assert compute_score(confusion).accuracy == pytest.approx(metrics.accuracy_score(labels, predictions))
    assert compute_score(confusion).balanced_accuracy == pytest.approx(
        metrics.balanced_accuracy_score(labels, predictions)
    )


def test_auroc_counts_ties_as_half_and_accepts_infinite_novelty():
    labels, novelty = np.array([0, 1, UNKNOWN, UNKNOWN]), np.array([0.2, 0.5, 0.5, np.inf], np.float32)
    assert compute_open_set_score(labels, np.array([0, 1, 0, 0]), novelty).auroc == pytest.approx(3.5 / 4)


def test_the_domain_classifier_matches_scikit_learns_ridge_classifier():
    is_target = np.arange(600) >= 300
    features = np.r_[sample_clusters(0), sample_clusters(1, offset=1)]
    standardised = (features - features.mean(axis=0)) / features.std(axis=0, ddof=1)
    order = torch.randperm(600, generator=torch.Generator().manual_seed(0)).numpy()
    order = order[is_target[order].argsort(stable=True)]
    accuracies = [
        RidgeClassifier(300 * RIDGE_PER_ROW)
        .fit(standardised[train], is_target[train])
        .score(standardised[test], is_target[test])
        for train, test in ((order[::2], order[1::2]), (order[1::2], order[::2]))
    ]
    actual = compute_proxy_a_distance(torch.tensor(features), torch.tensor(is_target))
    assert actual == pytest.approx(2 * (2 * np.mean(accuracies) - 1))


def test_shift_measures_distinguish_equal_separable_and_mislabelled_domains():
    mixed = measure_shift(sample_clusters(0), LABELS, sample_clusters(1), LABELS).measures
    separable = measure_shift(sample_clusters(0), LABELS, sample_clusters(1, offset=12), LABELS).measures
    mismatched = measure_shift(sample_clusters(0), LABELS, sample_clusters(1), np.array([1, 0, 2])[LABELS])
    assert mixed["proxy_a_distance"] < 0.3 < 1.9 < separable["proxy_a_distance"]
    assert abs(mixed["silhouette_by_domain"]) < 0.02 < 0.2 < separable["silhouette_by_domain"]
    assert mixed["silhouette_by_class"] > separable["silhouette_by_class"]
    assert mixed["knn_accuracy"] == 1
    assert mismatched.measures["knn_accuracy"] == pytest.approx(1 / 3)
    assert mismatched.class_distances[2] < 0.1 < 1 < mismatched.class_distances[0]


def test_shift_with_one_source_image_per_class_and_one_target_image():
    measures = measure_shift(sample_clusters(0)[:3], LABELS[:3], sample_clusters(1)[:1], LABELS[:1]).measures
    assert measures["knn_accuracy"] == 1
    assert "proxy_a_distance" not in measures


def test_shift_measures_equal_their_literal_forms():
    source, target, labels = (
        sample_clusters(0),
        sample_clusters(1, offset=3)[:100] + 3 * sample_clusters(2)[100:200],
        np.r_[LABELS[:99], 7],
    )
    measures = measure_shift(source, LABELS, target, labels).measures
    a, b = normalise_features(source).numpy(), normalise_features(target).numpy()
    literal = {
        "energy_distance": 2 * cdist(a, b).mean() - pdist(a).mean() - pdist(b).mean(),
        "knn_accuracy": KNeighborsClassifier(weights="distance").fit(a, LABELS).score(b, labels),
        "silhouette_by_class": metrics.silhouette_score(np.r_[a, b], np.r_[LABELS, labels]),
        "silhouette_by_domain": metrics.silhouette_score(np.r_[a, b], np.arange(400) >= 300),
    }
    assert {name: measures[name] for name in literal} == pytest.approx(literal, abs=1e-5)


@pytest.mark.parametrize("offset", [0, 0.5, 3])
def test_the_energy_distance_error_matches_the_sampling_deviation(offset):
    rng, unlabelled = np.random.default_rng(0), np.full(60, -1)
    draws = [
        measure_shift(rng.normal(size=(60, 8)), unlabelled, rng.normal(size=(40, 8)) + offset, unlabelled[:40]).measures
        for _ in range(60)
    ]
    estimates, errors = np.array(
        [[measures["energy_distance"], measures["energy_distance_error"]] for measures in draws]
    ).T
    assert 0.7 < errors.mean() / estimates.std() < 2.5
    assert (abs(estimates.mean()) < 0.005) == (offset == 0)


def test_tsne_is_as_trustworthy_as_scikit_learns():
    features = normalise_features(sample_clusters(0))
    actual, reference = (
        compute_tsne(features).numpy(),
        TSNE(random_state=0, max_iter=400).fit_transform(features.numpy()),
    )
    assert trustworthiness(features.numpy(), actual) > trustworthiness(features.numpy(), reference) - 0.01


@pytest.mark.parametrize("features", [np.ones((5, 3)), np.eye(2), np.array([[1.0], [-1], [1]])])
def test_tsne_handles_few_or_identical_points(features):
    points = compute_tsne(normalise_features(features))
    assert points.shape == (len(features), 2)
    assert ((points >= 0) & (points <= 1)).all()

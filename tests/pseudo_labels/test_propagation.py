import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.metrics import silhouette_score
from torch.nn.functional import normalize, one_hot

from dirl.pseudo_labels import propagation, ridge
from dirl.pseudo_labels.ensemble import compute_silhouette


def test_graph_has_nearest_neighbours_and_downweights_non_mutual_edges():
    features = normalize(torch.randn(propagation.CHUNK_SIZE + 76, 8, dtype=torch.float64))
    neighbours, weights = propagation.build_neighbour_graph(features, 3)
    assert neighbours.equal(torch.cdist(features, features).topk(4, largest=False).indices[:, 1:])
    distances = 1 - features @ features.T
    bandwidth, min_distances = propagation.BANDWIDTH * distances.mean(), distances.gather(1, neighbours[:, :1])[:, 0]
    for row in range(20):
        columns = neighbours[row]
        excess = distances[row, columns] - (min_distances[row] + min_distances[columns]) / 2
        is_mutual = torch.tensor([row in neighbours[column] for column in columns])
        expected = (-excess / bandwidth).exp() * torch.where(is_mutual, 1, propagation.NON_MUTUAL_WEIGHT)
        torch.testing.assert_close(weights[row], expected / expected.sum())


def test_propagation_converges_to_closed_form():
    graph = propagation.build_neighbour_graph(normalize(torch.randn(30, 4)), 5)
    initial = torch.randn(30, 3).softmax(1)
    adjacency = torch.zeros(30, 30).scatter_(1, *graph)
    expected = torch.linalg.solve(torch.eye(30) - 0.6 * adjacency, 0.4 * initial)
    propagated = propagation.propagate_labels(initial, graph, 0.6, torch.zeros(30, dtype=torch.bool))
    torch.testing.assert_close(propagated, expected, atol=1e-4, rtol=0)


def test_silhouette_matches_scikit_learn():
    features, labels = normalize(torch.randn(60, 5)), torch.cat([2 * torch.randint(4, (59,)), torch.tensor([9])])
    expected = silhouette_score(features, labels, metric="cosine")
    assert float(compute_silhouette(features, labels)) == pytest.approx(expected, abs=1e-5)


def test_ridge_matches_scikit_learn_with_unit_columns():
    features, labels = normalize(torch.randn(80, 6)), torch.randint(3, (80,))
    sample_weights = ridge.compute_balanced_weights(labels)
    assert torch.zeros(3).index_add(0, labels, sample_weights).tolist() == pytest.approx([1 / 3] * 3)
    reference = Ridge(ridge.RIDGE_PENALTY, fit_intercept=False)
    reference.fit(features.numpy(), one_hot(labels).numpy(), sample_weights.numpy())
    expected = normalize(torch.from_numpy(reference.coef_).float().T, dim=0)
    torch.testing.assert_close(ridge.solve_ridge(features, labels, sample_weights, 3), expected, atol=1e-4, rtol=0)

"""Label propagation (Zhou et al., NeurIPS 2003) over the real images' nearest-neighbour graph."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize, one_hot

CHUNK_SIZE = 1024  # rows of the similarity matrix that are in memory at once
# An edge's weight falls to 1/e when it exceeds its endpoints' shortest edges by this fraction of the mean distance.
BANDWIDTH = 0.16
# The factor for an edge between images that are not mutual neighbours, such as from a rare class to a common one.
NON_MUTUAL_WEIGHT = 0.25
ITERATION_COUNT = 20
LOCAL_ALPHA = 0.6  # propagates to an image's immediate neighbours
CLUSTER_ALPHA = 0.95  # propagates to its whole cluster
DIFFUSION_ALPHA, DIFFUSION_ITERATION_COUNT = 0.99, 50
PREDICTION_WEIGHT = 0.7  # relative to a real label, because a class that is only predicted may be absent
COVERAGE_THRESHOLD = 0.1  # the propagation score at which a class's labels cover an image


class NeighbourGraph(NamedTuple):
    neighbours: Tensor  # [T, k]
    weights: Tensor  # [T, k], each row summing to 1

    def cpu(self) -> NeighbourGraph:
        return NeighbourGraph(self.neighbours.cpu(), self.weights.cpu())

    def sharpen_weights(self) -> NeighbourGraph:
        """Return the graph with lower weights on long edges, which reduces propagation between clusters."""
        return self._replace(weights=normalize(self.weights**1.5, p=1))


def build_neighbour_graph(unit_features: Tensor, neighbour_count: int) -> NeighbourGraph:
    """Connect each row of `unit_features` [T, C] to the `neighbour_count` most similar other rows.

    If there is only one row, it is its own neighbour.
    """
    neighbour_count = max(1, min(neighbour_count, len(unit_features) - 1))
    chunks = []
    for start in range(0, len(unit_features), CHUNK_SIZE):
        similarity = unit_features[start : start + CHUNK_SIZE] @ unit_features.T
        similarity.diagonal(start).fill_(-2)
        chunks.append(similarity.topk(neighbour_count))
    similarity = torch.cat([chunk.values for chunk in chunks])
    neighbours = torch.cat([chunk.indices for chunk in chunks])
    bandwidth = BANDWIDTH * (1 - unit_features.mean(dim=0).square().sum()).clamp(min=1e-4)
    max_similarity, min_similarity = similarity[:, 0], similarity[:, -1]
    weights = ((similarity - (max_similarity[:, None] + max_similarity[neighbours]) / 2) / bandwidth).exp()
    is_mutual = similarity >= min_similarity[neighbours] - 1e-6
    weights = torch.where(is_mutual, weights, NON_MUTUAL_WEIGHT * weights)
    return NeighbourGraph(neighbours, normalize(weights, p=1, dim=1))


def propagate_labels(
    initial: Tensor,
    graph: NeighbourGraph,
    alpha: float | Tensor,
    is_fixed: Tensor,
    iteration_count: int = ITERATION_COUNT,
) -> Tensor:
    """Iterate F ← α·WF + (1 − α)·Y from Y = `initial` [T, K]. Rows where `is_fixed` [T] is true stay at Y.

    `alpha` is a number, or [T, 1] with one value for each row.
    """
    propagated, row_alphas = initial, alpha * ~is_fixed[:, None]
    for _ in range(iteration_count):
        neighbour_means = embedding_bag(graph.neighbours, propagated, per_sample_weights=graph.weights, mode="sum")
        propagated = initial.lerp(neighbour_means, row_alphas)
    return propagated


def compute_propagation_scores(labels: Tensor, probabilities: Tensor, graph: NeighbourGraph) -> Tensor:
    """Return the score [T, K] that diffuses to each image from each class's real `labels` [T]: about 1 in its cluster.

    A labelled class's scores sum to at least T/K, so that one label can cover a whole cluster. The sum rises to the
    predicted count for a class with half of the mass of `probabilities` [T, K]; otherwise the other classes' labels
    would split it. Where a class's labels do not cover its predictions, the predictions are seeds too. Otherwise a
    class with no label, or with only an outlier labelled, would lose its cluster to a similar class.
    """
    image_count, class_count = probabilities.shape
    uniform_count, predicted_counts = image_count / class_count, probabilities.sum(dim=0)
    dominance = (2 * predicted_counts / image_count).clamp(max=1)
    class_totals = uniform_count + (predicted_counts - uniform_count).relu() * dominance

    # The seeds are a labelled image's neighbours, because an outlier is no other image's neighbour.
    is_labelled = labels >= 0
    one_hot_labels = one_hot(labels[is_labelled], class_count).float()
    edge_votes = (graph.weights[is_labelled][:, :, None] * one_hot_labels[:, None]).flatten(0, 1)
    label_seeds = torch.zeros_like(probabilities).index_add(0, graph.neighbours[is_labelled].flatten(), edge_votes)
    label_scores = _diffuse_seeds(label_seeds, graph) * class_totals

    prediction_seeds = probabilities * (1 - label_scores.sum(dim=1, keepdim=True)).clamp(min=1e-3)
    uncovered_counts = (probabilities * (1 - label_scores / COVERAGE_THRESHOLD).relu()).sum(dim=0)
    prediction_totals = class_totals.minimum(uncovered_counts)
    return label_scores + _diffuse_seeds(prediction_seeds, graph) * PREDICTION_WEIGHT * prediction_totals


def _diffuse_seeds(seeds: Tensor, graph: NeighbourGraph) -> Tensor:
    """Propagate each column of `seeds` [T, K] over its clusters, and normalise it to a sum of 1."""
    is_fixed = seeds.new_zeros(len(seeds), dtype=torch.bool)
    return normalize(propagate_labels(seeds, graph, DIFFUSION_ALPHA, is_fixed, DIFFUSION_ITERATION_COUNT), p=1, dim=0)

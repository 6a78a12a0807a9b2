"""Selection of groups of similar images, so that one label per group is as informative as possible."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.spatial.distance import squareform
from torch import Tensor
from torch.nn.functional import normalize

from dirl.data.image_store import ImageStore
from dirl.data.sample_set import sample_rows
from dirl.data.samples import Indices
from dirl.data.validation.overlap import compute_signatures

CHUNK_SIZE = 2048
# Added to the distance between rows with different predictions. It exceeds any Ward distance between unit vectors.
PREDICTION_DISTANCE = 1e4


@dataclass(frozen=True)
class GroupSelectionConfig:
    # Ward linkage needs memory quadratic in the row count, so it runs on a subset, sampled in proportion to priority.
    max_clustered_rows: int = 2000
    min_rows_per_cluster: int = 3
    # With fewer clusters, a class's errors share a cluster with its typical images, and are not displayed.
    min_clusters_per_class: int = 2
    # An image's priority is its squared uncertainty rank, in (0, 1], plus this offset. The offset lets a large cluster
    # of confident errors be selected too.
    priority_offset: float = 0.1
    # Once a cluster has given a group, another group of its images competes at this fraction of their priority.
    revisit_factor: float = 0.5
    # A group's radius is the larger of the median distance from an image to its neighbour of this rank, and this
    # fraction of the distance to the nearest image with another prediction. A larger radius labels more images per
    # decision, and mixes classes more often.
    radius_neighbour_rank: int = 4
    radius_fraction: float = 0.5
    # Near-duplicates, such as frames of one scene, exceed both thresholds. Pixel correlation alone would miss a small
    # part on a fixed background, and feature similarity alone would merge two clean photos of one class.
    duplicate_feature_cosine: float = 0.98
    duplicate_pixel_correlation: float = 0.97
    # A class is rare if its prediction count is below this fraction of a uniform distribution's.
    rare_class_fraction: float = 0.1
    # At most this fraction of the groups is reserved for candidates of rare classes.
    max_rare_group_fraction: float = 0.1


class Candidates(NamedTuple):
    """N images that can be labelled, with the model's outputs."""

    images: ImageStore
    features: Tensor  # [N, C]
    logits: Tensor  # [N, K]
    predictions: Tensor  # [N]: the label that the model outputs, which may be unknown

    def take(self, rows: Indices) -> Candidates:
        return Candidates(self.images.take(rows), *(tensor[torch.from_numpy(rows)] for tensor in self[1:]))


class Group(NamedTuple):
    rows: list[int]  # indices of the images to display, the most representative first
    size: int  # the number of images in the whole cluster


def select_groups(
    candidates: Candidates,
    labelled_features: Tensor | None,
    group_count: int,
    max_group_size: int,
    config: GroupSelectionConfig = GroupSelectionConfig(),
) -> list[Group]:
    """Return up to `group_count` groups of up to `max_group_size` rows of `candidates`, the highest priority first.

    The rows of a group have one prediction. Priority rises with uncertainty and with the distance from
    `labelled_features` [M, C].
    """
    mean, predictions = candidates.features.mean(dim=0), candidates.predictions
    features = normalize(candidates.features - mean)
    top_logits, second_logits = candidates.logits.topk(2).values.unbind(dim=1)
    priorities = _compute_ranks(second_logits - top_logits) ** 2 + config.priority_offset
    if labelled_features is not None:
        keys = normalize(labelled_features - mean)
        similarities = torch.cat([(chunk @ keys.T).amax(dim=1) for chunk in features.split(CHUNK_SIZE)])
        priorities *= _compute_ranks(-similarities) ** 2
    neighbour_distance = _estimate_neighbour_distance(features, config.radius_neighbour_rank)
    is_available = torch.ones(len(features), dtype=torch.bool)
    groups: list[Group] = []

    def add_group(ranked_rows: Tensor, cluster_size: int = 0) -> None:
        """Group the first of `ranked_rows` with the next ones in its radius, unless it repeats an earlier group's."""
        distances = _compute_distances(features[ranked_rows[:1]], features)[0]
        other_distance = distances.masked_fill(predictions == predictions[ranked_rows[0]], torch.inf).min()
        radius = neighbour_distance.maximum(config.radius_fraction * other_distance)
        rows = torch.cat([ranked_rows[:1], ranked_rows[1:][distances[ranked_rows[1:]] <= radius]])[:max_group_size]
        is_available[rows] = False
        first_rows = [group.rows[0] for group in groups]
        if not _is_near_duplicate(int(rows[0]), first_rows, features, candidates.images, config):
            groups.append(Group(rows.tolist(), max(cluster_size, len(rows))))

    for label in _find_rare_classes(candidates.logits, config)[: int(config.max_rare_group_fraction * group_count)]:
        if (is_eligible := is_available & (predictions != label)).any():
            best_row = (candidates.logits[:, label] - top_logits).masked_fill(~is_eligible, -torch.inf).argmax()
            members = (is_available & (predictions == predictions[best_row])).nonzero()[:, 0]
            add_group(_rank_by_similarity(members, features, features[best_row]))
    clusters = []
    if len(remaining := is_available.nonzero()[:, 0]):
        cluster_inputs = features[remaining], predictions[remaining], priorities[remaining]
        clusters = [remaining[rows] for rows in _cluster_rows(*cluster_inputs, group_count - len(groups), config)]
    totals = torch.tensor([priorities[members].sum() for members in clusters])
    while len(groups) < group_count and totals.any():
        members = clusters[index := int(totals.argmax())]
        add_group(_rank_by_similarity(members, features, priorities[members] @ features[members]), len(members))
        clusters[index] = members[is_available[members]]
        priorities[members] *= config.revisit_factor
        totals[index] = priorities[clusters[index]].sort(descending=True).values[:max_group_size].sum()
    return groups


def _is_near_duplicate(
    row: int, other_rows: list[int], features: Tensor, images: ImageStore, config: GroupSelectionConfig
) -> bool:
    """Return whether image `row` is a near-duplicate of one of `other_rows`."""
    features_match = features[other_rows] @ features[row] > config.duplicate_feature_cosine
    if not (similar_rows := [*compress(other_rows, features_match.tolist())]):
        return False
    signatures = compute_signatures(images.take(np.array([row, *similar_rows])))
    return bool((signatures[1:] @ signatures[0] > config.duplicate_pixel_correlation).any())


def _compute_ranks(values: Tensor) -> Tensor:
    """Return the ascending ranks of `values` [N], scaled to (0, 1]."""
    return (values.argsort().argsort() + 1) / len(values)


def _compute_distances(queries: Tensor, keys: Tensor) -> Tensor:
    """Return the Euclidean distances [N, M] between the unit vectors `queries` [N, D] and `keys` [M, D]."""
    return (2 - 2 * queries @ keys.T).clamp(min=0).sqrt()


def _rank_by_similarity(rows: Tensor, features: Tensor, query: Tensor) -> Tensor:
    """Return `rows` of `features` [N, D] in order of decreasing similarity to `query` [D]."""
    return rows[(features[rows] @ query).argsort(descending=True)]


def _estimate_neighbour_distance(features: Tensor, rank: int) -> Tensor:
    """Return the median distance from a row of `features` [N, D] to its neighbour of `rank`, on a sample of rows."""
    distances = _compute_distances(features[torch.from_numpy(sample_rows(len(features), CHUNK_SIZE // 4))], features)
    return distances.kthvalue(min(rank + 1, len(features)), dim=1).values.median()


def _find_rare_classes(logits: Tensor, config: GroupSelectionConfig) -> list[int]:
    """Return the indices of the classes that `logits` [N, K] rarely predict, the rarest first."""
    counts = logits.argmax(dim=1).bincount(minlength=logits.shape[1])
    threshold = config.rare_class_fraction * len(logits) / len(counts)
    return [label for label in counts.argsort().tolist() if counts[label] < threshold]


def _cluster_rows(
    features: Tensor, predictions: Tensor, priorities: Tensor, min_cluster_count: int, config: GroupSelectionConfig
) -> list[Tensor]:
    """Return clusters of rows of `features` [N, D], each with one prediction."""
    cluster_count = max(min_cluster_count, config.min_clusters_per_class * len(predictions.unique()))
    subset_size = min(len(features), max(config.max_clustered_rows, config.min_rows_per_cluster * cluster_count))
    rows = torch.multinomial(priorities, subset_size, generator=torch.Generator().manual_seed(0))
    subset_assignments = torch.arange(subset_size)
    if cluster_count < subset_size:
        distances = _compute_distances(features[rows], features[rows])
        distances += PREDICTION_DISTANCE * (predictions[rows, None] != predictions[rows])
        cluster_ids = fcluster(linkage(squareform(distances.numpy(), checks=False), "ward"), cluster_count, "maxclust")
        subset_assignments = torch.from_numpy(cluster_ids).long() - 1
    sums = features.new_zeros(int(subset_assignments.max()) + 1, features.shape[1])
    centroids = normalize(sums.index_add(0, subset_assignments, priorities[rows, None] * features[rows]))
    centroid_predictions = predictions.new_zeros(len(centroids)).index_put((subset_assignments,), predictions[rows])
    assignments = torch.cat(
        [
            (chunk @ centroids.T).masked_fill(chunk_predictions[:, None] != centroid_predictions, -2).argmax(dim=1)
            for chunk, chunk_predictions in zip(features.split(CHUNK_SIZE), predictions.split(CHUNK_SIZE), strict=True)
        ]
    ).index_put((rows,), subset_assignments)
    # A row whose prediction does not occur in the subset has no cluster.
    has_cluster = centroid_predictions[assignments] == predictions
    return [(has_cluster & (assignments == cluster)).nonzero()[:, 0] for cluster in range(len(centroids))]

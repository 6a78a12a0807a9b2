"""Detect the real images that belong to none of the classes.

An unknown sample can be as similar to a class prototype as a hard example of that class. But the graph connects the
hard example to the class's most typical photos. An unknown sample's nearest neighbours are also unknown, so label
propagation gives it a low score. If a class is absent, its most typical photos are unknown samples, and their
similarity is far below that of the other classes' typical photos.
"""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dirl.data.classes import UNKNOWN
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.propagation import (
    CLUSTER_ALPHA,
    LOCAL_ALPHA,
    NeighbourGraph,
    build_neighbour_graph,
    propagate_labels,
)
from dirl.pseudo_labels.ridge import compute_balanced_weights, compute_class_means

SHRINKAGE = 0.02
# At 1, a class that lies between the others, such as the middle of three sizes, would have a prototype near zero.
CENTRING_STRENGTH = 0.6
TOP_FRACTION = 0.04  # the fraction of a class's photos, by similarity, that are its typical photos
# Typicality falls to 1/e when a photo's similarity is below its class's top by this fraction of the mean top.
TYPICALITY_TEMPERATURE = 0.15
PRESENCE_EXPONENT = 0.7
# Caps the reference similarity, so that one class with a very high similarity does not make the others look absent.
MAX_REFERENCE_SIMILARITY = 0.5
INLIER_THRESHOLD = 0.245  # the inlier score at which novelty is 1
MIN_NOVELTY, MAX_NOVELTY = 0.5, 5.0
# Pseudo-labels are rejected above this novelty. A photo just above 1 is often a hard example of its class, which the
# model would misclassify without its pseudo-label.
REJECTION_NOVELTY = 1.5
NEIGHBOUR_COUNT = 20
LABEL_WEIGHT = 4.0  # the log-odds that a real label adds to its own image
TYPICAL_ALPHA = 0.85  # the factor by which a real label propagates into a class's typical photos


def compute_prototype_similarity(source: LabelledFeatures, real_features: Tensor, class_count: int) -> Tensor:
    """Return the cosine similarity [T, K] of `real_features` [T, C] to the class means, after whitening by `source`."""
    source_features = normalize(source.features)
    prototypes = compute_class_means(source_features, source.labels, class_count)
    centre = CENTRING_STRENGTH * prototypes.mean(dim=0)
    centred = source_features - centre
    second_moments = (centred * compute_balanced_weights(source.labels)[:, None]).T @ centred
    whitening = torch.linalg.cholesky(torch.linalg.inv(second_moments + SHRINKAGE * torch.eye(len(second_moments))))
    return normalize((normalize(real_features) - centre) @ whitening) @ normalize((prototypes - centre) @ whitening).T


def compute_inlier_scores(similarities: Tensor, predictions: Tensor, labels: Tensor, graph: NeighbourGraph) -> Tensor:
    """Return the score [T], from 0 to 1, that each image belongs to its class in `predictions` [T].

    `similarities` [T, K] are those to the class prototypes. An image with a class in `labels` [T] has typicality 1.
    """
    graph = graph.sharpen_weights()
    is_fixed, is_labelled = torch.zeros(len(labels), dtype=torch.bool), labels >= 0
    smoothed = propagate_labels(similarities, graph, LOCAL_ALPHA, is_fixed)
    top_counts = (TOP_FRACTION * predictions.bincount(minlength=smoothed.shape[1])).ceil().long().clamp(min=1)
    top_similarity = _average_top_k(smoothed, top_counts)
    predicted_top_similarity = top_similarity[predictions]

    temperature = TYPICALITY_TEMPERATURE * predicted_top_similarity.mean().clamp(min=1e-3)
    typicality = ((smoothed - top_similarity) / temperature).clamp(max=1).exp()
    typicality[is_labelled, labels[is_labelled]] = 1
    propagated = propagate_labels(typicality, graph, CLUSTER_ALPHA, is_fixed)
    propagated = propagated / _average_top_k(propagated, top_counts)
    propagation_scores = propagated.gather(1, predictions[:, None])[:, 0].clamp(max=1).sqrt()

    reference_similarity = predicted_top_similarity.quantile(0.9).clamp(1e-3, MAX_REFERENCE_SIMILARITY)
    class_presence = (predicted_top_similarity / reference_similarity).clamp(0, 1)
    # The mean acts as a prior: if few images have a low score, a borderline one is more likely hard than unknown.
    return propagation_scores * propagation_scores.mean() * class_presence**PRESENCE_EXPONENT


def compute_graph_novelty(inlier_scores: Tensor, labels: Tensor, graph: NeighbourGraph) -> Tensor:
    """Return the novelty [T], above 1 for an unknown sample, from the `inlier_scores` [T] and the real `labels` [T].

    A label spreads far through images with a low score, and decays in those with a high one. So many
    labelled unknown samples do not overrule a whole class beside them.
    """
    votes = ((labels == UNKNOWN).float() - (labels >= 0).float())[:, None]
    typicality = (inlier_scores / inlier_scores.quantile(0.9).clamp(min=1e-6)).clamp(max=1)[:, None]
    alphas = CLUSTER_ALPHA + (TYPICAL_ALPHA - CLUSTER_ALPHA) * typicality
    votes = propagate_labels(votes, graph.sharpen_weights(), alphas, labels != -1)[:, 0]
    unknown_log_odds = LABEL_WEIGHT * votes * votes.abs()  # The square suppresses the long tail of the propagation.
    novelty = (INLIER_THRESHOLD / inlier_scores.clamp(min=INLIER_THRESHOLD / MAX_NOVELTY**2)).sqrt()
    return (novelty * unknown_log_odds.exp()).clamp(MIN_NOVELTY, MAX_NOVELTY)


def compute_novelty_from_labels(features: Tensor, labels: Tensor) -> Tensor:
    """Return the novelty [T] from the real `labels` [T] alone.

    This is for `features` [T, C] whose prototype similarity is unreliable outside the training classes.
    """
    graph = build_neighbour_graph(normalize(features), NEIGHBOUR_COUNT).cpu()
    return compute_graph_novelty(torch.ones(len(labels)), labels.cpu(), graph).to(features.device)


def _average_top_k(values: Tensor, counts: Tensor) -> Tensor:
    """Return the mean [K] of the largest `counts` [K] entries in each column of `values` [T, K]."""
    return values.topk(int(counts.max()), dim=0).values.cumsum(dim=0).gather(0, counts[None] - 1)[0] / counts

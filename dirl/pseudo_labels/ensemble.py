"""Correct the initial class scores at several strengths, and average the candidates by their silhouette.

The domain gap biases the scores towards some classes, and class balancing removes that bias. But balancing also splits
a class that really is common, and assigns images to one that is absent. Long-range label propagation corrects whole
clusters, but erases a class of three photos. The best setting depends on the target, so each is a candidate, weighted
by how well its labels cluster the real images.
"""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot

from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.propagation import NeighbourGraph, propagate_labels
from dirl.pseudo_labels.ridge import compute_class_means, subtract_mean

CORRECTION_STRENGTHS = (0.0, 0.5, 1.0)  # how strongly each class's scores are standardised
PROPAGATION_ALPHAS = (0.6, 0.98)  # short-range and long-range
LOGIT_SCALE = 1.25  # the mean standard deviation of an image's initial logits
CANDIDATE_EXPONENT = 4  # sharpens each candidate before the average
# Propagated probabilities are nearly uniform even where they are correct. At this exponent, only near ties have a low
# confidence.
SHARPENING_EXPONENT = 32
# A candidate whose silhouette is lower by this much has 1/e of the weight.
SILHOUETTE_TEMPERATURE = 0.03
MERGE_PENALTY = 4.0
# A class counts in the merge penalty if it has this fraction of a uniform class's initial predictions. The fraction is
# low because the domain gap can move most of a class's predictions to a similar class.
MIN_PREDICTED_FRACTION = 0.1


def ensemble_candidates(
    scores: Tensor,
    real: LabelledFeatures,
    source: LabelledFeatures,
    graph: NeighbourGraph,
    balance: float,
    class_proportions: Tensor,
) -> Tensor:
    """Return class probabilities [T, K] from the `scores` [T, K] of the `real` images.

    The features of `real` and `source` are unit vectors. Candidates are balanced towards `class_proportions` [K], with
    an exponent of 0 or `balance`.
    """
    weighted_sum = torch.zeros_like(scores)
    candidates = _generate_candidates(subtract_mean(scores, dim=1), graph, real.labels, balance, class_proportions)
    for initial_predictions, probabilities in candidates:
        predictions = probabilities.argmax(dim=1)
        merge_gain = _compute_merge_gain(source, initial_predictions, predictions)
        quality = compute_silhouette(real.features, predictions) - MERGE_PENALTY * merge_gain
        sharpened = normalize(probabilities**CANDIDATE_EXPONENT, p=1, eps=1e-30)
        weighted_sum += (quality / SILHOUETTE_TEMPERATURE).exp() * sharpened
    return (SHARPENING_EXPONENT * weighted_sum.clamp(min=1e-37).log()).softmax(dim=1)


def _compute_merge_gain(source: LabelledFeatures, initial_predictions: Tensor, predictions: Tensor) -> Tensor:
    """Return the rise in the silhouette of `source` if its classes are merged as `predictions` [T] merge them.

    Each class maps to the most frequent of `predictions` among its `initial_predictions` [T]. Merging similar classes
    raises any silhouette, so that part of a candidate's silhouette is no evidence for the candidate.
    """
    class_count = int(source.labels.max()) + 1
    pair_indices = initial_predictions * class_count + predictions
    transitions = pair_indices.bincount(minlength=class_count**2).view(class_count, class_count)
    is_predicted = transitions.sum(dim=1) >= MIN_PREDICTED_FRACTION * len(initial_predictions) / class_count
    rows = is_predicted[source.labels]
    features, labels = source.features[rows], source.labels[rows]
    merged_labels = transitions.argmax(dim=1)[labels]
    return (compute_silhouette(features, merged_labels) - compute_silhouette(features, labels)).clamp(min=0)


def compute_silhouette(unit_features: Tensor, labels: Tensor) -> Tensor:
    """Return the mean silhouette (Rousseeuw 1987) of `unit_features` [N, C] under `labels` [N], by cosine distance.

    A sample scores 0 if it is alone in its class, or if there is only one class.
    """
    _, labels, counts = labels.unique(return_inverse=True, return_counts=True)
    if len(counts) == 1:
        return unit_features.new_zeros(())
    distances = 1 - unit_features @ compute_class_means(unit_features, labels, len(counts)).T
    class_sizes = counts[labels]
    intra_class = distances.gather(1, labels[:, None])[:, 0] * class_sizes / (class_sizes - 1).clamp(min=1)
    inter_class = distances.scatter(1, labels[:, None], torch.inf).amin(dim=1)
    return ((inter_class - intra_class) / intra_class.maximum(inter_class).clamp(min=1e-6) * (class_sizes > 1)).mean()


def _generate_candidates(
    scores: Tensor, graph: NeighbourGraph, labels: Tensor, balance: float, class_proportions: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each candidate's predictions [T] before label propagation, and its probabilities [T, K] after it."""
    is_labelled = labels >= 0
    for strength in CORRECTION_STRENGTHS:
        class_scales = scores.std(dim=0, correction=0).clamp(min=1e-6) ** (strength / 2)
        corrected = (scores - strength * scores.mean(dim=0)) / class_scales
        logits = LOGIT_SCALE * corrected / corrected.std(dim=1).mean().clamp(min=1e-6)
        initial = logits.masked_fill(class_proportions == 0, -torch.inf).softmax(dim=1)
        initial[is_labelled] = one_hot(labels[is_labelled], scores.shape[1]).float()
        for alpha in PROPAGATION_ALPHAS:
            propagated = propagate_labels(initial, graph, alpha, is_labelled)
            for exponent in (0, balance):
                factors = (class_proportions.clamp(min=1e-6) / propagated.mean(dim=0).clamp(min=1e-12)) ** exponent
                yield initial.argmax(dim=1), normalize(propagated * factors, p=1)

"""Pseudo-labels for a whole target at once, from a trained backbone's features.

Simulated and real images lie apart in those features, but real images of one class lie together. So the predictions
of a ridge regression on the labelled images are propagated over the real images' nearest-neighbour graph.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from dirl.pseudo_labels.class_names import blend_name_scores, estimate_name_reliability
from dirl.pseudo_labels.ensemble import ensemble_candidates
from dirl.pseudo_labels.labeller import (
    DomainFeatures,
    GraphLabels,
    LabelledFeatures,
    Labeller,
    LabellerInputs,
    compute_class_proportions,
)
from dirl.pseudo_labels.propagation import build_neighbour_graph
from dirl.pseudo_labels.ridge import fit_ridge, subtract_mean
from dirl.pseudo_labels.unknown_samples import (
    REJECTION_NOVELTY,
    compute_graph_novelty,
    compute_inlier_scores,
    compute_prototype_similarity,
)
from dirl.recipe.training import PseudoLabelConfig

SCORE_WEIGHT = 0.5
# The second pass also fits the real labels and the first pass's predictions, and so what separates the real images.
PASS_COUNT = 2


def label_by_neighbours(
    features: DomainFeatures, config: PseudoLabelConfig, prior: Sequence[float] | None = None
) -> GraphLabels:
    """Return the class probabilities and the novelty of each image in `features.real`."""
    source, real, class_count = features.source, features.real, int(features.source.labels.max()) + 1
    unit_features, expected = normalize(real.features), compute_class_proportions(prior, class_count)
    names = None if features.names is None else (features.names, estimate_name_reliability(source, features.names))

    def add_name_scores(scores: Tensor) -> Tensor:
        return blend_name_scores(scores, unit_features, *names) if names else scores

    # The first pass ignores real class labels: a class with one would attract images that only share its background.
    fitted_real, predictions = real._replace(labels=real.labels.clamp(max=-1)), None
    for _ in range(PASS_COUNT):
        weights = fit_ridge(source, fitted_real, class_count, predictions)
        scores = add_name_scores(unit_features @ weights)
        scored_real = _append_scores(real, scores)
        scored_source = _append_scores(source, normalize(source.features) @ weights)
        graph = build_neighbour_graph(scored_real.features, config.neighbours)
        probabilities = ensemble_candidates(scores, scored_real, scored_source, graph, config.balance, expected)
        fitted_real, predictions = real, probabilities.argmax(dim=1)
    similarities = add_name_scores(compute_prototype_similarity(source, unit_features, class_count))
    inlier_scores = compute_inlier_scores(similarities, probabilities.argmax(dim=1), real.labels, graph)
    return GraphLabels(probabilities, compute_graph_novelty(inlier_scores, real.labels, graph))


def _append_scores(images: LabelledFeatures, scores: Tensor) -> LabelledFeatures:
    """Append `scores` [N, K], which isolate the few directions in which similar parts differ, to the features."""
    parts = normalize(images.features), SCORE_WEIGHT * normalize(subtract_mean(scores, dim=1))
    return images._replace(features=normalize(torch.cat(parts, dim=1)))


class NeighbourLabeller(Labeller):
    """Labels the whole target once."""

    is_active = True

    def is_due(self, step: int, first_step: int) -> bool:
        return step == first_step

    def update(self, inputs: LabellerInputs) -> None:
        features = inputs.extract_domain_features()
        self.graph_labels = label_by_neighbours(features, self.config, self.prior)
        probabilities, novelty = self.graph_labels
        confidence, labels = probabilities.max(dim=1)
        is_accepted = (confidence >= self.config.threshold * confidence.median()) & (novelty <= REJECTION_NOVELTY)
        labels = labels.where(is_accepted, -1)[features.target_rows]
        self.set_labels(labels, labels[labels >= 0].bincount(minlength=self.class_count))

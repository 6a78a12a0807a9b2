"""Pseudo-labels for a network that is still learning: its own predictions, refined over the graph in each round.

As in `ensemble`, several refinements are computed, and each is weighted by the silhouette of its classes.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize, one_hot, pad

from dirl.data.classes import UNKNOWN
from dirl.pseudo_labels.ensemble import compute_silhouette
from dirl.pseudo_labels.labeller import LabelledFeatures, Labeller, LabellerInputs, RealOutputs
from dirl.pseudo_labels.propagation import (
    NeighbourGraph,
    build_neighbour_graph,
    compute_propagation_scores,
    propagate_labels,
)
from dirl.pseudo_labels.ridge import subtract_mean
from dirl.pseudo_labels.unknown_samples import REJECTION_NOVELTY, compute_novelty_from_labels

MIN_NEIGHBOURS, MAX_NEIGHBOURS = 3, 15
# The propagation factors α of logits and of probabilities. Beside a dominant class, a high α erases the rare classes.
LOGIT_ALPHA, PROBABILITY_ALPHA_RANGE = 0.5, (0.4, 0.9)
# Without a prior, class balancing is tried at these multiples of `pseudo_labels.balance`. They decay to 0 over an
# interval of the run, so that an image that was reassigned wrongly can return. A prior uses the largest throughout.
BALANCE_FACTORS, BALANCE_DECAY_INTERVAL = (0, 2, 6), (0.55, 0.75)
# Where one class is most of the target, any split of it raises the silhouette. So balancing, the per-class quota and
# the real labels' propagation decay over this range of skew, the sum of squared differences from uniform proportions.
# Five of ten classes absent is a skew of 0.1.
SKEW_RANGE = (0.15, 0.3)
TEMPERATURE, BALANCING_ITERATIONS = 2, 20
# The weight of the real labels' propagation scores against the logits, and the score below which one is negligible.
PROPAGATION_WEIGHT, PROPAGATION_SCORE_SCALE = 16, 0.02
# Merging similar classes raises the silhouette a little, so the candidates that use real labels get a bonus. A label
# that lies in another class's cluster costs them more than the bonus.
SILHOUETTE_TEMPERATURE, PROPAGATION_BONUS = 0.01, 0.02
LOGIT_ADJUSTMENT = 0.4
# The confidence threshold, as a multiple of `pseudo_labels.threshold`, at the two ends of an interval of the run.
THRESHOLD_FACTORS, THRESHOLD_DECAY_INTERVAL = (0.93, 0.52), (0.65, 0.9)
# Each class also accepts its most confident images, up to this fraction by this fraction of the run. Otherwise the
# first class to pass the threshold attracts the real images of similar classes, merely because they are real.
QUOTA, QUOTA_RAMP_FRACTION = 0.8, 0.8


class SelfTrainingLabeller(Labeller):
    is_active = True
    is_iterative = True

    def is_due(self, step: int, first_step: int) -> bool:
        return step >= first_step

    def update(self, inputs: LabellerInputs) -> None:
        self.label_outputs(inputs.infer_real_images(), inputs)

    def label_outputs(self, outputs: RealOutputs, inputs: LabellerInputs) -> None:
        """Store the pseudo-labels of the images in `outputs`. The others are not sampled in this round."""
        logits, real, target_rows = outputs
        # The trainer reports non-finite weights.
        probabilities = self.refine_probabilities(logits, real, inputs.progress).nan_to_num()
        predictions = probabilities.argmax(dim=1).where(probabilities.any(dim=1), -1)
        table = torch.stack([self.select_labels(probabilities, inputs.progress), predictions]).cpu()
        # Row −1, of the images that were not sampled, reads the padding.
        labels, predictions = pad(table, (0, 1), value=-1)[:, target_rows]
        self.start_round(labels, predictions, inputs.source_proportions)

    def refine_probabilities(self, logits: Tensor, real: LabelledFeatures, progress: float) -> Tensor:
        """Return probabilities [N, K] from the `logits` [N, K] of the `real` images. An unknown sample's are all 0."""
        unit_features = normalize(subtract_mean(real.features))
        neighbour_count = int(np.clip(len(logits) // (4 * self.class_count), MIN_NEIGHBOURS, MAX_NEIGHBOURS))
        graph = build_neighbour_graph(unit_features, neighbour_count)
        candidates = [*self._generate_candidates(logits, real.labels, graph, progress)]
        scores = [compute_silhouette(unit_features, candidate.argmax(dim=1)) + bonus for candidate, bonus in candidates]
        weights = (torch.stack(scores) / SILHOUETTE_TEMPERATURE).softmax(dim=0)
        probabilities = (torch.stack([candidate for candidate, _ in candidates]) * weights[:, None, None]).sum(dim=0)
        if self.prior:
            is_rare = self._find_rare_class_rows(logits.argmax(dim=1), graph) & (real.labels < 0)
            probabilities[is_rare] = logits[is_rare].masked_fill(self.expected == 0, -torch.inf).softmax(dim=1)
        if (real.labels == UNKNOWN).any():
            novelty = compute_novelty_from_labels(unit_features, real.labels)
            probabilities *= (novelty <= REJECTION_NOVELTY)[:, None]
        return self._balance_to_prior(probabilities) if self.prior else probabilities

    def select_labels(self, probabilities: Tensor, progress: float) -> Tensor:
        """Return the labels [N] of `probabilities` [N, K], with −1 where the confidence is too low to train on."""
        confidence, labels = probabilities.max(dim=1)
        counts = labels.bincount(minlength=self.class_count)
        by_confidence = confidence.argsort(descending=True, stable=True)
        order = by_confidence[labels[by_confidence].argsort(stable=True)]
        rank_in_class = order.argsort() - (counts.cumsum(dim=0) - counts)[labels]
        quotas = counts[labels] * QUOTA * min(1, progress / QUOTA_RAMP_FRACTION) * self.compute_uniformity(labels)
        threshold = self.config.threshold * float(np.interp(progress, THRESHOLD_DECAY_INTERVAL, THRESHOLD_FACTORS))
        return labels.where(((confidence >= threshold) | (rank_in_class < quotas)) & (confidence > 0), -1)

    def start_round(self, labels: Tensor, predictions: Tensor, source_proportions: Tensor) -> None:
        """Store the accepted `labels` [T], and set the sampling weights and logit offsets from `predictions` [T].

        An image whose prediction is −1 is not sampled. `source_proportions` [K] are those of this round's source rows.
        """
        sampled_predictions = predictions[predictions >= 0]
        counts = sampled_predictions.bincount(minlength=self.class_count)
        # The geometric mean of the target's and the source's proportions. A small class is not oversampled: where it
        # is absent, its few false positives would grow into a cluster.
        mean_count = max(1, len(sampled_predictions)) / self.class_count
        class_weights = (source_proportions / counts.clamp(min=mean_count)).sqrt()
        self.set_labels(labels, counts * class_weights / class_weights.max())
        self.sampling_weights.copy_(class_weights[predictions].where(predictions >= 0, 1e-12))
        # Logit adjustment (Menon et al. 2021), without which a dominant class absorbs the rare classes' images.
        strength = LOGIT_ADJUSTMENT * (1 - self.compute_uniformity(sampled_predictions))
        self.offsets.copy_(strength * (self.class_proportions + 0.1 / self.class_count).log())

    def compute_uniformity(self, labels: Tensor) -> float:
        """Return 1 if `labels` [N] are nearly uniform over the possible classes, falling to 0 if one dominates."""
        proportions = labels.bincount(minlength=self.class_count) / max(1, len(labels))
        skew = (proportions - normalize(self.expected.sign(), p=1, dim=0).to(labels.device)).square().sum()
        return float(np.interp(float(skew), SKEW_RANGE, (1, 0)))

    def _generate_candidates(
        self, logits: Tensor, labels: Tensor, graph: NeighbourGraph, progress: float
    ) -> Iterator[tuple[Tensor, float]]:
        """Yield each refinement's probabilities [N, K], and the bonus to add to its silhouette."""
        is_labelled, uniformity = labels >= 0, self.compute_uniformity(logits.argmax(dim=1))
        smooth_logits = propagate_labels(logits, graph, LOGIT_ALPHA * uniformity, torch.zeros_like(is_labelled))
        variants = [(smooth_logits, 0.0)]
        if is_labelled.any() and uniformity:
            scores = compute_propagation_scores(labels, smooth_logits.softmax(dim=1), graph)
            votes = (scores / PROPAGATION_SCORE_SCALE).log1p()
            variants.append((smooth_logits + PROPAGATION_WEIGHT * uniformity * votes, PROPAGATION_BONUS))
        decay = float(np.interp(progress, BALANCE_DECAY_INTERVAL, (1, 0))) * uniformity
        factors = [0] if self.prior else np.multiply(BALANCE_FACTORS, decay)
        alpha = float(np.interp(uniformity, (0, 1), PROBABILITY_ALPHA_RANGE))
        label_probabilities = one_hot(labels.clamp(min=0), self.class_count)
        for variant_logits, bonus in variants:
            possible_logits = variant_logits.masked_fill(self.expected == 0, -torch.inf)
            for strength in sorted({self.config.balance * factor for factor in factors}):
                bias = compute_balancing_bias(possible_logits, self.expected, float(strength), self.config.starved)
                probabilities = (
                    (possible_logits + bias).softmax(dim=1).where(~is_labelled[:, None], label_probabilities)
                )
                yield propagate_labels(probabilities, graph, alpha, is_labelled), bonus

    def _find_rare_class_rows(self, predictions: Tensor, graph: NeighbourGraph) -> Tensor:
        """Return a mask [N] of the `predictions` [N] that are of a rare class and equal their nearest neighbour's.

        A class is rare if the prior gives it fewer images than a row has neighbours, so that propagation would erase
        it. Without a prior, such rows cannot be distinguished from the false positives of an absent class.
        """
        row_count, neighbour_count = graph.neighbours.shape
        is_rare = (self.expected > 0) & (self.expected * row_count < neighbour_count)
        return is_rare[predictions] & (predictions[graph.neighbours[:, 0]] == predictions)

    def _balance_to_prior(self, probabilities: Tensor) -> Tensor:
        """Return `probabilities` [N, K], rescaled towards the prior's class proportions. A probability of 0 stays 0.

        This must be the last refinement. Label propagation returns reassigned images to their neighbours' class, and
        the silhouette prefers the candidate that leaves a cluster in a similar class.
        """
        is_known = probabilities.any(dim=1)
        logits, strength = probabilities[is_known].log(), self.config.balance * max(BALANCE_FACTORS)
        bias = compute_balancing_bias(logits, self.expected, strength, self.config.starved, temperature=1)
        return probabilities.index_put((is_known,), (logits + bias).softmax(dim=1))


def compute_balancing_bias(
    logits: Tensor, expected: Tensor, strength: float, starved: float = 0, temperature: float = TEMPERATURE
) -> Tensor:
    """Return the bias [K] to add to `logits` [N, K] that moves the class proportions towards `expected` [K].

    This is unbalanced Sinkhorn scaling (Chizat et al. 2018): at `temperature` T, b = −T · strength · log(p / expected).
    Unless `strength` is 0, no class remains under `starved` times its expected proportion.
    """
    bias, log_floor = torch.zeros_like(expected), float(np.log(starved)) if starved else -torch.inf
    for _ in range(BALANCING_ITERATIONS if strength else 0):
        proportions = (logits / temperature + bias).softmax(dim=1).mean(dim=0)
        full_bias = bias - (proportions.clamp(min=1e-30) / expected.clamp(min=1e-30)).log()
        bias = (full_bias * strength / (1 + strength)).maximum(full_bias + log_floor)
    return temperature * bias

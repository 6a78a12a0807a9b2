"""Labelling in rounds for a target that may contain unknown samples. They are left out, so no class absorbs them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from dirl.pseudo_labels.labeller import LabelledFeatures, LabellerInputs, RealOutputs
from dirl.pseudo_labels.propagation import LOCAL_ALPHA, build_neighbour_graph, propagate_labels
from dirl.pseudo_labels.ridge import subtract_mean
from dirl.pseudo_labels.self_training import SelfTrainingLabeller
from dirl.pseudo_labels.unknown_samples import (
    MAX_REFERENCE_SIMILARITY,
    NEIGHBOUR_COUNT,
    compute_graph_novelty,
    compute_inlier_scores,
)
from dirl.recipe.training import PseudoLabelConfig


class OpenSetLabeller(SelfTrainingLabeller):
    """An image with a novelty above 1 is not sampled in this round, unless that would leave out most images.

    Novelty is averaged over the rounds, because adaptation gradually makes unknown samples resemble the classes.
    """

    novelty_log_sums: Tensor  # [T]
    novelty_counts: Tensor  # [T]: the number of rounds in each sum

    def __init__(
        self, config: PseudoLabelConfig, class_count: int, prior: Sequence[float] | None, image_count: int
    ) -> None:
        super().__init__(config, class_count, prior, image_count)
        self.register_buffer("novelty_log_sums", torch.zeros(image_count))
        self.register_buffer("novelty_counts", torch.zeros(image_count))

    def average_novelty(self, novelty: Tensor, target_rows: Tensor) -> Tensor:
        """Return the geometric mean [N] of `novelty` [N] and that of the earlier rounds, on the CPU.

        `target_rows` [T] is the row of each target image in `novelty`, or −1.
        """
        is_scored = target_rows >= 0
        sums, counts = self.novelty_log_sums.cpu()[is_scored], self.novelty_counts.cpu()[is_scored]
        rows = target_rows[is_scored]
        return novelty.index_put((rows,), ((sums + novelty[rows].log()) / (counts + 1)).exp())

    def update(self, inputs: LabellerInputs) -> None:
        logits, real, target_rows = inputs.infer_real_images()
        round_novelty = compute_logit_novelty(logits, real)
        novelty = self.average_novelty(round_novelty, target_rows)
        # Row −1, of the images that were not sampled, reads the padding.
        self.novelty_log_sums += pad(round_novelty.log(), (0, 1))[target_rows].to(logits.device)
        self.novelty_counts += (target_rows >= 0).to(logits.device)
        is_kept = ~(novelty > novelty.median().clamp(min=1))
        kept_rows = pad((is_kept.cumsum(dim=0) - 1).where(is_kept, -1), (0, 1), value=-1)[target_rows]
        is_kept = is_kept.to(logits.device)
        inliers = RealOutputs(logits[is_kept], LabelledFeatures(*(tensor[is_kept] for tensor in real)), kept_rows)
        self.label_outputs(inliers, inputs)


def compute_logit_novelty(logits: Tensor, real: LabelledFeatures) -> Tensor:
    """Return the graph novelty [T] of the `real` images, on the CPU. Their `logits` [T, K] are the similarities."""
    graph = build_neighbour_graph(normalize(subtract_mean(real.features)), NEIGHBOUR_COUNT).cpu()
    logits, labels = logits.cpu(), real.labels.cpu()
    similarities = logits - logits.mean()
    similarities = similarities * MAX_REFERENCE_SIMILARITY / similarities.amax(dim=1).mean().clamp(min=1e-6)
    is_fixed = torch.zeros_like(labels, dtype=torch.bool)
    predictions = propagate_labels(logits.softmax(dim=1), graph, LOCAL_ALPHA, is_fixed).argmax(dim=1)
    inlier_scores = compute_inlier_scores(similarities, predictions, labels, graph)
    return compute_graph_novelty(inlier_scores, labels, graph)

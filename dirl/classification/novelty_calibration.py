"""The last stage of a run: infer on the training images, and fit the novelty score to the outputs."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from dirl.classification.task import ClassificationTask
from dirl.data.classes import UNKNOWN
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.inference.novelty import (
    OUTLIER_SCALE,
    NoveltyScorer,
    fit_gaussians,
    fit_prototypes,
    is_unknown,
    select_exemplars,
)
from dirl.inference.outputs import Outputs
from dirl.metrics.domain_outputs import DomainOutputs, SplitOutputs, count_classes
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.neighbours import label_by_neighbours
from dirl.pseudo_labels.open_set import OpenSetLabeller, compute_logit_novelty
from dirl.pseudo_labels.unknown_samples import MAX_NOVELTY, compute_novelty_from_labels

SOURCE_IMAGE_COUNT, MIN_SOURCE_IMAGES_PER_CLASS = 1000, 5
# The real images beyond this number only contribute to the class counts.
MAX_REAL_IMAGES = 20_000
MAX_NEGATIVE_EXEMPLARS = 512


def calibrate_novelty(task: ClassificationTask) -> DomainOutputs:
    """Return the trained model's outputs on both domains, with its novelty scorer. No test label is read."""
    domains = task.domains

    def infer_split(split: SampleSet) -> SplitOutputs:
        return SplitOutputs(split, task.infer_images(split.images))

    source_count = max(SOURCE_IMAGE_COUNT, MIN_SOURCE_IMAGES_PER_CLASS * task.class_count)
    source = infer_split(domains.source.sample_balanced_subset(source_count))
    fit_classes = fit_prototypes if task.provider.is_frozen or task.recipe.pseudo_labels.neighbours else fit_gaussians
    rejection = {"outlier_scale": torch.tensor(OUTLIER_SCALE)} if task.provider.negatives else {}
    if not (real_split := domains.target or domains.labelled):
        if UNKNOWN in domains.negatives.labels and not rejection:
            domains.findings.notes.append(
                "data.negatives is not used: this model needs data.target to compare it with."
            )
        return DomainOutputs(source, None, NoveltyScorer(**fit_classes(source.outputs, None), **rejection), None)

    rows = sample_rows(len(real_split), MAX_REAL_IMAGES)
    real = infer_split(real_split.take(rows))
    exemplars = _find_exemplars(task, real)
    inliers = real.outputs.select_rows(~is_unknown(NoveltyScorer(**exemplars)(real.outputs)))
    scorer = NoveltyScorer(**fit_classes(source.outputs, inliers), **rejection, **exemplars)
    remaining_rows = np.setdiff1d(np.arange(len(real_split)), rows)
    remaining_outputs = (
        infer_split(real_split.take(remaining_rows[start : start + MAX_REAL_IMAGES]))
        for start in range(0, len(remaining_rows), MAX_REAL_IMAGES)
    )
    return DomainOutputs(source, real, scorer, count_classes(real, remaining_outputs, scorer))


def _find_exemplars(task: ClassificationTask, inferred: SplitOutputs) -> dict[str, Tensor]:
    """Return the exemplars: the real images with their novelty, and the user's negatives. They may be empty."""
    negatives, (real, _) = task.domains.negatives, task.provider.distinct_real
    is_real = np.isin(negatives.images.records["digest"], real.images.records["digest"])
    is_exemplar = (negatives.labels == UNKNOWN) & ~is_real
    negatives = negatives.take(np.flatnonzero(is_exemplar)).sample_subset(MAX_NEGATIVE_EXEMPLARS)
    if task.recipe.pseudo_labels.neighbours:
        (pooled, labels), novelty = _score_by_neighbours(task)
    elif task.provider.is_open_set or negatives or UNKNOWN in real.labels:
        (pooled, labels), novelty = _score_by_outputs(task, inferred)
    else:
        return {}
    is_labelled = labels != -1
    if negatives:
        pooled = torch.cat([pooled, task.infer_images(negatives.images).pooled])
        novelty = pad(novelty, (0, len(negatives)), value=MAX_NOVELTY)
        is_labelled = pad(is_labelled, (0, len(negatives)), value=True)
    return select_exemplars(pooled, novelty, is_labelled)


def _score_by_neighbours(task: ClassificationTask) -> tuple[LabelledFeatures, Tensor]:
    features = task.provider.extract_domain_features(task.get_evaluation_model())
    # The labeller's result is valid while the backbone has not changed.
    graph_labels = task.loss.labeller.graph_labels if task.provider.is_frozen else None
    graph_labels = graph_labels or label_by_neighbours(features, task.recipe.pseudo_labels, task.domains.class_prior)
    return features.real, graph_labels.novelty


def _score_by_outputs(task: ClassificationTask, inferred: SplitOutputs) -> tuple[LabelledFeatures, Tensor]:
    """Score the distinct images of `inferred`, and all the labelled real images."""
    real, target_rows = task.provider.distinct_real
    _, rows, inferred_rows = np.intersect1d(
        real.images.records["digest"], inferred.split.images.records["digest"], return_indices=True
    )
    outputs = inferred.outputs.select_rows(torch.from_numpy(inferred_rows))
    if len(other_rows := np.setdiff1d(np.flatnonzero(real.labels != -1), rows)):
        outputs = Outputs.concatenate_rows([outputs, task.infer_images(real.images.take(other_rows))])
    rows = np.concatenate([rows, other_rows])
    features = LabelledFeatures(outputs.pooled, torch.from_numpy(real.labels[rows]))
    if not task.provider.is_open_set:
        return features, compute_novelty_from_labels(*features)
    novelty = compute_logit_novelty(outputs.logits, features)
    if isinstance(labeller := task.loss.labeller, OpenSetLabeller):
        scored_rows = np.full(len(real), -1)
        scored_rows[rows] = np.arange(len(rows))
        novelty = labeller.average_novelty(novelty, torch.from_numpy(scored_rows[target_rows]))
    return features, novelty

"""The label queries for a classifier's target images: groups of similar images, and a random spot check."""

from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray

from dirl.active_learning.cluster_selection import Candidates, select_groups
from dirl.active_learning.groups import build_query, compute_max_group_size, list_labels
from dirl.classification.predictor import Run
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.data.samples import Indices
from dirl.errors import DirlError
from dirl.metrics.thumbnails import encode_jpeg
from dirl.report.labelling import LabellingPage, LabelQuery
from dirl.runs.directory import SUMMARY_FILE, RunDirectory
from dirl.runs.holdout import Holdout

MAX_CANDIDATES = 20_000
MAX_SPOT_CHECK_SIZE, MIN_SPOT_CHECK_SIZE = 40, 10


def build_labelling_page(run: Run, target: SampleSet, group_count: int) -> LabellingPage:
    """Return up to `group_count` groups and a spot check, from the unlabelled and unskipped images of `target`."""
    holdout = Holdout.read(run.folder)
    photos = _select_candidates(target, holdout)
    digests = photos.images.records["digest"]
    lineage = RunDirectory(run.folder).read_lineage()
    is_labelled = lineage.find_overlap(photos, run.recipe.data, run.preprocessing).labelled
    is_checked = _match_digests(digests, list(holdout.spot_check))
    available_rows = np.flatnonzero(~is_labelled & ~is_checked)
    spot_check_rows = _sample_spot_check(np.flatnonzero(is_checked), available_rows, group_count)
    available_rows = np.setdiff1d(available_rows, spot_check_rows)
    if not len(available_rows):
        raise DirlError("Every real image is already labelled or skipped. Pass more images as --target.")

    outputs = run.compute_cached_outputs(photos.images)
    labels, unknown_index = list_labels(run.classes)
    is_rejected = (run.reference.novelty(outputs) > run.max_novelty) & (unknown_index == len(run.classes))
    predictions = outputs.logits.argmax(dim=1).masked_fill(is_rejected, unknown_index)
    # The later layers have already merged the classes that the model confuses, so the backbone's features are used.
    candidates = Candidates(photos.images, outputs.pooled, outputs.logits, predictions)
    labelled_features = outputs.pooled[torch.from_numpy(is_labelled)] if is_labelled.any() else None
    groups = select_groups(
        candidates.take(available_rows), labelled_features, group_count, compute_max_group_size(group_count)
    )

    def build_spot_check_query(row: int) -> LabelQuery:
        previous_label = holdout.spot_check.get(int(digests[row]))
        answer = labels.index(previous_label) if previous_label in labels else None
        return build_query(candidates, np.array([row]), 1, answer)

    return LabellingPage(
        replace(photos, labels=predictions.numpy()),
        labels,
        unknown_index,
        _load_class_thumbnails(run),
        [build_query(candidates, available_rows[group.rows], group.size) for group in groups],
        [*map(build_spot_check_query, spot_check_rows)],
    )


def _select_candidates(target: SampleSet, holdout: Holdout) -> SampleSet:
    """Return `target` without skipped images and exact duplicates, subsampled to MAX_CANDIDATES and the spot check."""
    digests = target.images.records["digest"]
    rows = np.sort(np.unique(digests, return_index=True)[1])
    rows = rows[~_match_digests(digests[rows], holdout.skipped)]
    is_checked = _match_digests(digests[rows], list(holdout.spot_check))
    return target.take(np.union1d(rows[sample_rows(len(rows), MAX_CANDIDATES)], rows[is_checked]))


def _sample_spot_check(previous_rows: Indices, available_rows: Indices, group_count: int) -> Indices:
    """Return `previous_rows` and a random sample of `available_rows`.

    The sample is drawn before the groups are selected, because they would remove the hard images and bias it.
    """
    new_count = min(MAX_SPOT_CHECK_SIZE - len(previous_rows), (len(available_rows) - group_count) // 3)
    if new_count < 0 or len(previous_rows) + new_count < MIN_SPOT_CHECK_SIZE:
        new_count = 0
    return np.concatenate([previous_rows, np.random.default_rng(0).permutation(available_rows)[:new_count]])


def _load_class_thumbnails(run: Run) -> dict[int, bytes]:
    """Return a source JPEG by class index: the report's, or the projector's smaller one if `run` has no report."""
    if (directory := RunDirectory(run.folder)).has_file(SUMMARY_FILE):
        summaries = directory.read_summary().classes
        return {label: summary.render.jpeg for label, summary in enumerate(summaries) if summary.render}
    labels, rows = np.unique(run.reference.source_labels.numpy(), return_index=True)
    return dict(zip(labels.tolist(), map(encode_jpeg, run.reference.source_thumbnails.numpy()[rows]), strict=True))


def _match_digests(digests: NDArray[np.uint64], reference_digests: list[int]) -> NDArray[np.bool_]:
    return np.isin(digests, np.array(reference_digests, np.uint64))

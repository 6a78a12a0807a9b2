"""Remove from a new run's test set the images whose labels its ancestors trained on."""

from dataclasses import replace

import numpy as np

from dirl.data.classes import UNKNOWN
from dirl.data.domains import Domains
from dirl.data.validation.overlap import describe_target_overlap
from dirl.errors import format_examples
from dirl.recipe.schema import Recipe
from dirl.runs.directory import read_parent_lineage


def exclude_parent_labels(recipe: Recipe, domains: Domains) -> Domains:
    """Return `domains` without the test images that the run at `model.weights`, or an ancestor, had as real labels.

    The test images that were in the target of those runs are added to `test_in_target_count`.
    """
    test, report = domains.test, domains.findings
    if report.problems or not test or not (lineage := read_parent_lineage(recipe)).runs:
        return domains
    overlap = lineage.find_overlap(test, recipe.data, domains.preprocessing)
    ancestors, is_scored = "the run at model.weights or its ancestors", ~overlap.labelled
    if not (is_scored & (test.labels != UNKNOWN)).any():
        report.problems.append(
            f"data.test: every image of a known class is a real training label of {ancestors}. Hold other images out."
        )
    elif labelled_paths := [test.samples[row].path for row in np.flatnonzero(overlap.labelled)]:
        report.notes.append(
            f"{len(labelled_paths):,} test images are real training labels of {ancestors}, and are not scored: "
            f"{format_examples(labelled_paths)}."
        )
    digests = test.images.records["digest"]
    if in_source_count := (is_scored & overlap.source & ~np.isin(digests, domains.source_digests)).sum():
        report.notes.append(
            f"{in_source_count:,} test images were in the data.source of {ancestors}, so the score is optimistic."
        )

    is_in_own_target = np.isin(digests, domains.target.images.records["digest"])
    in_target_count = int((is_scored & (is_in_own_target | overlap.target)).sum())
    if (outdated_note := describe_target_overlap(domains.test_in_target_count, len(test))) in report.notes:
        report.notes.remove(outdated_note)
    if in_target_count:
        has_inherited_images = (is_scored & overlap.target & ~is_in_own_target).any()
        split_name = "the data.target of this run or its ancestors" if has_inherited_images else "data.target"
        report.notes.append(describe_target_overlap(in_target_count, int(is_scored.sum()), split_name))
    return replace(domains, test=test.take(np.flatnonzero(is_scored)), test_in_target_count=in_target_count)

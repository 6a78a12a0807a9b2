"""Checks of image content: blank images, and identical images with different labels."""

from collections import Counter, defaultdict

import numpy as np

from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.role import Role
from dirl.data.sample_set import SampleSet
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_examples

MIN_CONTRADICTIONS_FOR_ERROR = 10  # per class


def drop_blank_images(role: Role, split: SampleSet, report: ValidationReport) -> SampleSet:
    """Return `split` without blank source images.

    An all-blank class, such as `empty`, is retained. Two identical ones are a problem.
    """
    records = split.images.records
    blank_mask = records["warnings"] & DecodeWarning.BLANK.value > 0
    if not blank_mask.any():
        return split
    labels = [sample.label for sample in split.samples]
    non_blank_labels = {label for label, is_blank in zip(labels, blank_mask, strict=True) if not is_blank}
    blank_class_rows = [row for row, label in enumerate(labels) if label not in non_blank_labels]
    labels_by_digest = defaultdict(set)
    for row in blank_class_rows:
        labels_by_digest[records["digest"][row]].add(labels[row])
    ambiguous_labels = sorted({str(label) for group in labels_by_digest.values() if len(group) > 1 for label in group})
    if (role.requires_labels and ambiguous_labels) or (
        blank_mask.all() and len(labels_by_digest) == 1 and len(split) > 1
    ):
        subject = (
            f"the images of {format_examples(ambiguous_labels)}"
            if role.requires_labels and ambiguous_labels
            else "all its images"
        )
        report.problems.append(f"{role.name}: {subject} are blank. Check the camera, the renderer or the boxes.")
        return split
    # Blank real images are retained, because their cause will recur in deployment.
    if role.real:
        return split
    blank_mask[blank_class_rows] = False
    if blank_mask.any():
        report.notes.append(f"{role.name}: {blank_mask.sum():,} blank images are left out.")
    return split.take(np.flatnonzero(~blank_mask))


def report_contradictions(role: Role, split: SampleSet, report: ValidationReport) -> None:
    """Report identical images with different labels.

    They are a problem if they dominate a class, or occur among the few real labels, where each one matters.
    """
    records = split.images.records
    first_rows: dict[int, int] = {}
    pairs, conflicting_rows = [], set()
    for row in np.flatnonzero(records["warnings"] & DecodeWarning.BLANK.value == 0).tolist():
        first_row = first_rows.setdefault(int(records["digest"][row]), row)
        original, duplicate = split.samples[first_row], split.samples[row]
        if original.label != duplicate.label and original.label and duplicate.label:
            pairs.append(
                f"{original.display_name} is '{original.label}' and {duplicate.display_name} is '{duplicate.label}'"
            )
            conflicting_rows |= {first_row, row}
    if not pairs:
        return
    class_sizes = Counter(sample.label for sample in split.samples)
    conflict_counts = Counter(split.samples[row].label for row in conflicting_rows)
    is_systematic = any(
        count >= MIN_CONTRADICTIONS_FOR_ERROR and count > class_sizes[label] / 2
        for label, count in conflict_counts.items()
    )
    message = f"{role.name}: {len(pairs):,} labels contradict another of the same image: {format_examples(pairs, 2)}."
    if is_systematic or role.only_labelled:
        report.problems.append(f"{message} Keep one of each, or merge the classes with data.class_names.")
    else:
        report.notes.append(message)

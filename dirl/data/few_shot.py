"""Sampling of the `data.shots` labelled target images per class."""

import numpy as np

from dirl.data.samples import Indices, Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_examples


def sample_shots(target: list[Sample], classes: list[str], shots: int, seed: int, report: ValidationReport) -> Indices:
    """Return the sorted rows of `target` that are the first `shots` of each class in a seeded permutation."""
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    labels = np.array([class_indices.get(sample.label, -1) for sample in target], np.int64)
    counts = np.bincount(labels[labels >= 0], minlength=len(classes))
    remedy = "data.shots=0 and pass the labels that you have as data.labelled"
    if not counts.any():
        report.problems.append(f"data.shots={shots}, but data.target has no labels to draw. Set {remedy}.")
    elif counts.min() < shots:
        fewer_shots = f"data.shots={counts.min()}, or " if counts.min() else ""
        invalid_labels = {sample.label for sample in target if sample.label and sample.label not in class_indices}
        hint = f"It has {format_examples(sorted(invalid_labels))}, which data.source lacks. " if invalid_labels else ""
        report.problems.append(
            f"data.shots={shots}, but data.target has {counts.min()} images of class "
            f"'{classes[counts.argmin()]}'. {hint}Set {fewer_shots}{remedy}."
        )
    order = np.random.default_rng(seed).permutation(len(labels))
    return np.sort(np.concatenate([order[labels[order] == label][:shots] for label in range(len(classes))]))

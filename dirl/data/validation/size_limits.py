"""Limits on the numbers of classes and boxes. They are checked after listing, before any image is decoded."""

from collections import Counter
from collections.abc import Sequence

from dirl.data.role import Role
from dirl.data.samples import Sample
from dirl.errors import format_examples

# The confusion matrix and the prototype similarities are quadratic in the number of classes.
MAX_CLASSES = 5_000
MAX_BOXES_PER_FRAME = 100_000


def describe_class_excess(role: Role, samples: Sequence[Sample]) -> str | None:
    """Return a problem's message if `samples` have more than `MAX_CLASSES` labels, else None."""
    labels = [label for label in dict.fromkeys(sample.label for sample in samples) if label is not None]
    if len(labels) <= MAX_CLASSES:
        return None
    return (
        f"{role.name} has {len(labels):,} classes ({format_examples(labels)}), over the limit of {MAX_CLASSES:,}. "
        "Check that the labels are classes, not identifiers, or merge classes with data.class_names."
    )


def describe_box_excess(role: Role, samples: Sequence[Sample]) -> str | None:
    """Return a problem's message if a frame of `samples` has more than `MAX_BOXES_PER_FRAME` boxes, else None."""
    if len(samples) <= MAX_BOXES_PER_FRAME:
        return None
    box_counts = Counter(sample.display_name for sample in samples if sample.box)
    frames = [f"{name} has {count:,} boxes" for name, count in box_counts.items() if count > MAX_BOXES_PER_FRAME]
    if not frames:
        return None
    return (
        f"{role.name}: {format_examples(frames)}, over the limit of {MAX_BOXES_PER_FRAME:,} per frame. "
        "Check the annotations' file names, or split the frame into tiles."
    )

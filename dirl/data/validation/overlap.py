"""Leakage checks: test images that are also labelled training images, which would inflate the score."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_examples

THUMBNAIL_SIDE = 16
# Recompressed, brightened or slightly noisy copies of an image exceed this correlation; distinct photos rarely do.
NEAR_DUPLICATE_CORRELATION = 0.995
CHUNK_ROWS = 512


def drop_training_overlap(
    test: SampleSet, source: SampleSet, labelled: SampleSet, report: ValidationReport
) -> SampleSet:
    """Return `test` without the images in `labelled`. Near duplicates, and copies in `source`, are only reported."""
    digests = test.images.records["digest"]
    if in_source_count := np.isin(digests, source.images.records["digest"]).sum():
        report.notes.append(f"{in_source_count:,} test images are also in data.source, so the score is optimistic.")
    is_labelled = np.isin(digests, labelled.images.records["digest"])
    if len(test) and is_labelled.all():
        report.problems.append("data.test: every image is also a real training label. Hold other images out.")
    elif is_labelled.any():
        names = format_examples([test.samples[row].path for row in np.flatnonzero(is_labelled)])
        report.notes.append(
            f"{is_labelled.sum():,} test images are also real training labels, and are not scored: {names}."
        )
    test = test.take(np.flatnonzero(~is_labelled))
    if test and labelled and (pairs := _find_near_duplicates(test, labelled)):
        report.notes.append(
            f"{len(pairs):,} test images are nearly the same as a real training label, "
            f"so the score may be optimistic: {format_examples(pairs)}."
        )
    return test


def describe_target_overlap(in_target_count: int, test_count: int, split_name: str = "data.target") -> str:
    """Return the note that `in_target_count` of the `test_count` test images are also in `split_name`."""
    return (
        f"{in_target_count:,} of the {test_count:,} test images are also in {split_name}, so the score "
        "is for images that the model adapted to (without their labels)."
    )


def _find_near_duplicates(test: SampleSet, labelled: SampleSet) -> list[str]:
    test_signatures, labelled_signatures = compute_signatures(test.images), compute_signatures(labelled.images)
    pairs = []
    for start in range(0, len(test), CHUNK_ROWS):
        correlation = test_signatures[start : start + CHUNK_ROWS] @ labelled_signatures.T
        for row in np.flatnonzero(correlation.max(axis=1) > NEAR_DUPLICATE_CORRELATION):
            pairs.append(f"{test.samples[start + row].path} and {labelled.samples[correlation[row].argmax()].path}")
    return pairs


def compute_signatures(store: ImageStore) -> NDArray[np.float32]:
    """Return grey thumbnails [N, THUMBNAIL_SIDE²], centred and L2-normalised, so that dot products are correlations."""
    size = (THUMBNAIL_SIDE, THUMBNAIL_SIDE)
    images = (Image.fromarray(store.read(slice(row, row + 1))[0]) for row in range(len(store)))
    thumbnails = np.stack(
        [np.asarray(image.convert("F").resize(size, Image.Resampling.BOX)).ravel() for image in images]
    )
    thumbnails -= thumbnails.mean(axis=1, keepdims=True)
    return thumbnails / np.maximum(np.linalg.norm(thumbnails, axis=1, keepdims=True), 1e-3)

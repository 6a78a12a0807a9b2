"""Samples with their pixels and class indices: the type that training and inference share."""

from dataclasses import dataclass

import numpy as np

from dirl.data.image_store import ImageStore
from dirl.data.samples import Indices, Sample


@dataclass(frozen=True)
class SampleSet:
    """N samples, with their decoded images and class indices in the same order."""

    samples: list[Sample]
    images: ImageStore
    labels: Indices  # [N]; −1 for an unlabelled sample

    def __len__(self) -> int:
        return len(self.samples)

    @classmethod
    def from_unlabelled(cls, samples: list[Sample], images: ImageStore) -> SampleSet:
        """Return a set in which every class index is −1."""
        return cls(samples, images, np.full(len(samples), -1))

    def take(self, rows: Indices) -> SampleSet:
        """Return the set of `rows`, without copying their pixels."""
        return SampleSet([self.samples[row] for row in rows], self.images.take(rows), self.labels[rows])

    def concatenate(self, other: SampleSet) -> SampleSet:
        """Return this set followed by `other`."""
        images = ImageStore.concatenate(self.images.size, [self.images, other.images])
        return SampleSet(self.samples + other.samples, images, np.concatenate([self.labels, other.labels]))

    def sample_subset(self, max_count: int) -> SampleSet:
        """Return a fixed random subset of up to `max_count` samples."""
        return self.take(sample_rows(len(self), max_count))

    def sample_balanced_subset(self, max_count: int, seed: int = 0) -> SampleSet:
        """Return the class-balanced subset that `sample_balanced_rows` selects."""
        return self.take(sample_balanced_rows(self.labels, max_count, seed))


def sample_balanced_rows(labels: Indices, max_count: int, seed: int = 0) -> Indices:
    """Return up to `max_count` sorted random rows, taken round-robin from the classes, and at least one per class."""
    order = np.random.default_rng(seed).permutation(len(labels))
    order = order[labels[order].argsort(kind="stable")]
    rank_in_class = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
    class_count = (rank_in_class == 0).sum()
    return np.sort(order[rank_in_class.argsort(kind="stable")[: max(max_count, class_count)]])


def sample_rows(count: int, max_count: int) -> Indices:
    """Return up to `max_count` sorted random indices below `count`, the same ones on every call."""
    return np.sort(np.random.default_rng(0).permutation(count)[:max_count])

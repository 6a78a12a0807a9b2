"""The rows of each step's batch, as a function of the seed, the step and the round's sampling weights."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.domains import Domains
from dirl.data.samples import Indices

BLOCK_LENGTH = 256  # steps


class StreamSizes(NamedTuple):
    """The batch size of each stream. 0 disables a stream."""

    source: int
    labelled: int
    unlabelled: int


class SamplingWeights(NamedTuple):
    """Unnormalised sampling probabilities. None means uniform."""

    classes: NDArray[np.float64] | None = None  # [class_count], for the source stream
    target: NDArray[np.float64] | None = None  # [len(target)], for the unlabelled stream


class Sampler:
    """Samples class-balanced batches. If not all classes fit in a batch, both labelled streams prefer the same ones.

    In distributed training, each process takes part `shard_index` of `shard_count` equal parts of every stream.
    `get_sampling_weights` is called once for each block of `block_length` steps.
    """

    def __init__(
        self,
        domains: Domains,
        sizes: StreamSizes,
        seed: int,
        shard_index: int = 0,
        shard_count: int = 1,
        block_length: int = BLOCK_LENGTH,
        get_sampling_weights: Callable[[], SamplingWeights] = SamplingWeights,
    ) -> None:
        self.sizes, self.seed = sizes, seed
        self.shard_index, self.shard_count = shard_index, shard_count
        self.block_length, self.get_sampling_weights = block_length, get_sampling_weights
        self.class_count, self.unlabelled_count = len(domains.classes), len(domains.target)
        self.source = ClassIndex(domains.source.labels, self.class_count)
        self.labelled = ClassIndex(domains.labelled.labels, self.class_count)

    def sample_block(self, block_index: int) -> list[Indices]:
        """Return the rows [block_length, batch size / shard_count] of the source, labelled and unlabelled streams.

        They are for the steps from `block_index * block_length`.
        """
        # One generator per stream, so that disabling a stream does not change the others.
        class_rng, source_rng, labelled_rng, unlabelled_rng = np.random.default_rng([self.seed, block_index]).spawn(4)
        class_weights, target_weights = self.get_sampling_weights()
        sort_keys = class_rng.random((self.block_length, self.class_count))
        ranking = sort_keys.argsort(axis=1)
        # Two source rows per class give every anchor a positive.
        classes_per_batch = max(2, self.sizes.source // 2)

        if class_weights is None:
            source_rows = self.source.sample_balanced(ranking, self.sizes.source, classes_per_batch, source_rng)
        else:
            class_weights = class_weights * (self.source.counts > 0)
            classes = _sample_classes_systematically(class_weights, ranking, classes_per_batch, class_rng)
            source_classes = classes[:, np.arange(self.sizes.source) % classes_per_batch]
            source_rows = self.source.sample_members(source_classes, source_rng)
            # Rank the source's classes first for the labelled stream.
            sort_keys[np.arange(self.block_length)[:, None], classes] -= 1
            ranking = sort_keys.argsort(axis=1)
        labelled_rows = self.labelled.sample_balanced(ranking, self.sizes.labelled, classes_per_batch, labelled_rng)

        shape = (self.block_length, self.sizes.unlabelled)
        if target_weights is None:
            unlabelled_rows = unlabelled_rng.integers(max(1, self.unlabelled_count), size=shape)
        else:
            unlabelled_rows = unlabelled_rng.choice(len(target_weights), shape, p=target_weights / target_weights.sum())
        return [
            np.hsplit(rows, self.shard_count)[self.shard_index]
            for rows in (source_rows, labelled_rows, unlabelled_rows)
        ]


def _sample_classes_systematically(
    weights: NDArray[np.float64], ranking: Indices, count: int, rng: np.random.Generator
) -> Indices:
    """Return `count` classes for each row of `ranking`. Each class occurs within 1 of its expected number of times."""
    interval_ends = (weights / weights.sum())[ranking].cumsum()
    starts = np.arange(len(ranking))[:, None] + rng.uniform(0.001, 0.999, (len(ranking), 1)) / count
    points = starts + np.arange(count) / count
    return ranking.flatten()[interval_ends.searchsorted(points)]


class ClassIndex:
    """The rows of a split, grouped by class."""

    def __init__(self, labels: Indices, class_count: int) -> None:
        self.rows = labels.argsort(kind="stable")
        self.counts = np.bincount(labels, minlength=class_count)
        self.starts = self.counts.cumsum() - self.counts

    def sample_balanced(
        self, ranking: Indices, batch_size: int, classes_per_batch: int, rng: np.random.Generator
    ) -> Indices:
        """Return rows [steps, batch_size] that cycle through each step's first `classes_per_batch` non-empty classes.

        `ranking` [steps, class_count] holds a permutation of the classes for each step.
        """
        if batch_size == 0:
            return np.empty((len(ranking), 0), np.int64)
        non_empty = ranking[self.counts[ranking] > 0].reshape(len(ranking), -1)
        cycle_length = min(classes_per_batch, non_empty.shape[1])
        return self.sample_members(non_empty[:, np.arange(batch_size) % cycle_length], rng)

    def sample_members(self, classes: Indices, rng: np.random.Generator) -> Indices:
        """Return a uniformly random row of each class in `classes`, in the same shape."""
        return self.rows[self.starts[classes] + rng.integers(self.counts[classes])]

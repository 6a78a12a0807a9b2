"""A fixed sample of both domains, which is embedded at each snapshot of a run."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dirl.data.classes import UNKNOWN
from dirl.data.domains import Domains
from dirl.data.image_store import ImageStore
from dirl.data.samples import Indices, Pixels
from dirl.metrics.shift import Features, Shift, measure_shift
from dirl.metrics.thumbnails import create_thumbnails


class Embedding(NamedTuple):
    features: Features
    predictions: Indices  # −1 where there is none


def fill_missing_labels(labels: Indices, embedding: Embedding) -> Indices:
    """Return `labels`, with the prediction in `embedding` wherever the label is −1."""
    return np.where(labels == -1, embedding.predictions, labels)


@dataclass(frozen=True)
class EmbeddingSample:
    """The first `source_count` rows are source images, and the rest are real images."""

    thumbnails: Pixels
    labels: Indices  # −1 where there is none
    paths: list[str]
    source_count: int

    @property
    def is_labelled(self) -> bool:
        return bool(((self.labels >= 0) | (self.labels == UNKNOWN)).all())

    def measure_shift(self, embedding: Embedding) -> Shift | None:
        """Return the shift, with predictions substituted for missing labels, or None if there is no real image."""
        if self.source_count == len(self.labels):
            return None
        labels, end = fill_missing_labels(self.labels, embedding), self.source_count
        return measure_shift(embedding.features[:end], labels[:end], embedding.features[end:], labels[end:])


def select_embedding_sample(domains: Domains, max_count: int) -> tuple[EmbeddingSample, ImageStore]:
    """Return a sample of up to `max_count` images per domain, and its images.

    The real images come from the test set if there is one, because its labels may be used for measurement.
    """
    splits = [
        split.sample_subset(max_count) for split in (domains.source, domains.test or domains.target or domains.labelled)
    ]
    images = ImageStore.concatenate(domains.source.images.size, [split.images for split in splits])
    labels = np.concatenate([split.labels for split in splits])
    paths = [sample.path for split in splits for sample in split.samples]
    return EmbeddingSample(create_thumbnails(images), labels, paths, len(splits[0])), images

"""The trained model's outputs on each domain."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import torch

from dirl.data.sample_set import SampleSet
from dirl.data.samples import Indices
from dirl.inference.novelty import NoveltyScorer, is_unknown
from dirl.inference.outputs import Outputs

RELATIVE_CONFIDENCE_THRESHOLD = 0.9  # a prediction is confident at this fraction of the median confidence


class SplitOutputs(NamedTuple):
    split: SampleSet
    outputs: Outputs

    @property
    def predictions(self) -> Indices:
        return self.outputs.logits.argmax(dim=1).numpy()

    def select_rows(self, rows: Indices) -> SplitOutputs:
        return SplitOutputs(self.split.take(rows), self.outputs.select_rows(torch.from_numpy(rows)))


class ClassCounts(NamedTuple):
    """Prediction counts over all real images."""

    predicted: list[int]  # by predicted class
    confident: list[int]  # the same, for confident predictions only
    unknown: int  # the number of images rejected as unknown


@dataclass(frozen=True)
class DomainOutputs:
    source: SplitOutputs  # a sample
    real: SplitOutputs | None  # a sample, if the set is large
    novelty: NoveltyScorer
    counts: ClassCounts | None


def count_classes(sample: SplitOutputs, remainder: Iterable[SplitOutputs], novelty: NoveltyScorer) -> ClassCounts:
    """Count predictions over a `sample` of the real images and the `remainder`, which is consumed in chunks."""
    class_count = sample.outputs.logits.shape[1]
    threshold = RELATIVE_CONFIDENCE_THRESHOLD * sample.outputs.logits.softmax(dim=1).amax(dim=1).median()
    predicted, confident, unknown_count = torch.zeros(class_count).long(), torch.zeros(class_count).long(), 0
    for _, outputs in chain([sample], remainder):
        confidence, labels = outputs.logits.softmax(dim=1).max(dim=1)
        predicted += labels.bincount(minlength=class_count)
        confident += labels[confidence >= threshold].bincount(minlength=class_count)
        unknown_count += int(is_unknown(novelty(outputs)).sum())
    return ClassCounts(predicted.tolist(), confident.tolist(), unknown_count)

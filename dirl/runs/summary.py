"""The trained model's predictions on the run's images. The report is built from this summary and the histories."""

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel
from torch.nn.functional import normalize

from dirl.data.classes import UNKNOWN
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Indices
from dirl.inference.novelty import NoveltyScorer, is_unknown
from dirl.metrics.accuracy import Score, compute_confusion_matrix
from dirl.metrics.diagnostics import Diagnostics
from dirl.metrics.domain_outputs import DomainOutputs, SplitOutputs
from dirl.metrics.embedding_sample import EmbeddingSample
from dirl.metrics.thumbnails import build_sprite, encode_jpeg
from dirl.runs.serialised_names import SUMMARY_KEYS, build_model_config
from dirl.storage.plain_text import escape_control_characters

GALLERY_SIZE, STRIP_SIZE = 16, 4
IMAGE_SIDE, RENDER_SIDE = 96, 160
# Above this class count, each class has half as many images, at the smaller size.
MAX_FULL_SIZE_CLASSES, SMALL_IMAGE_SIDE = 200, 64
# The stored test errors, divided equally among the classes. It limits the report to about 20 MB.
MAX_ERROR_IMAGES = 4000


class _SummaryModel(BaseModel):
    model_config = build_model_config(SUMMARY_KEYS)


class CaptionedImage(_SummaryModel):
    jpeg: bytes
    path: str
    caption: str = ""

    @classmethod
    def from_row(cls, split: SampleSet, row: int, caption: str = "", side: int = IMAGE_SIDE) -> CaptionedImage:
        pixels = split.images.read(slice(row, row + 1))[0]
        return cls(
            jpeg=encode_jpeg(pixels, side),
            path=escape_control_characters(split.samples[row].path),
            caption=escape_control_characters(caption),
        )


class StoredEmbeddingSample(_SummaryModel):
    sprite: bytes  # a JPEG
    paths: list[str]
    labels: list[int]
    source_count: int

    @classmethod
    def from_sample(cls, sample: EmbeddingSample) -> StoredEmbeddingSample:
        return cls(
            sprite=encode_jpeg(build_sprite(sample.thumbnails)),
            paths=[*map(escape_control_characters, sample.paths)],
            labels=sample.labels.tolist(),
            source_count=sample.source_count,
        )


class ClassSummary(_SummaryModel):
    """The predictions for one class, or the images rejected as unknown."""

    render: CaptionedImage | None = None
    count: int = 0  # of the real training images predicted as this class
    confidence: float | None = None  # their mean confidence
    high_confidence: list[CaptionedImage] = []
    low_confidence: list[CaptionedImage] = []  # for a class that is never predicted, the images closest to it
    errors: list[CaptionedImage] = []  # its misclassified test images, then those that are falsely rejected
    error_count: int = 0  # `errors` has fewer above the class's part of MAX_ERROR_IMAGES
    rejected_count: int = 0  # of its test images that are rejected as unknown


class Summary(_SummaryModel):
    """The contents of results/summary.json."""

    diagnostics: Diagnostics | None  # None if there were no real training images
    test: list[tuple[int, int, int]]  # the confusion matrix's non-zero cells: label, prediction and count
    spot_check: Score | None  # with unknown as an additional class
    classes: list[ClassSummary]
    unknown: ClassSummary
    confused: list[CaptionedImage]
    novel: list[CaptionedImage]
    embedding_sample: StoredEmbeddingSample | None

    def build_confusion_matrix(self) -> Indices:
        matrix = np.zeros((len(self.classes), len(self.classes)), np.int64)
        for label, prediction, count in self.test:
            matrix[label, prediction] = count
        return matrix


class _Predictions:
    """The model's predictions on one split, as arrays [N]."""

    def __init__(self, split_outputs: SplitOutputs, novelty: NoveltyScorer) -> None:
        self.split, outputs = split_outputs
        self.logits, best = outputs.logits, outputs.logits.topk(2)
        self.top1, self.top2 = best.indices.numpy().T
        # The log-odds of the top class. Unlike confidence, they do not saturate, so they order all images.
        other_logits = self.logits.scatter(1, best.indices[:, :1], -torch.inf)
        self.margin = (best.values[:, 0] - other_logits.logsumexp(1)).numpy()
        self.confidence = self.logits.softmax(dim=1).amax(dim=1).numpy()
        self.novelty = novelty(outputs).numpy()
        self.open_set_labels = np.where(is_unknown(self.novelty), UNKNOWN, self.top1)


def build_summary(
    outputs: DomainOutputs,
    test: SplitOutputs | None,
    diagnostics: Diagnostics | None,
    embedding_sample: EmbeddingSample | None,
    classes: list[str],
    spot_check: SplitOutputs | None = None,
) -> Summary:
    """Return the scores and example images that the verdict and the report need."""
    real = _Predictions(outputs.real, outputs.novelty) if outputs.real else None
    test_predictions = _Predictions(test, outputs.novelty) if test else None
    cells, gallery_predictions = [], test_predictions or real
    if test:
        confusion = compute_confusion_matrix(test.split.labels, test.predictions, len(classes))
        cells = [(row, column, int(confusion[row, column])) for row, column in np.argwhere(confusion).tolist()]
    return Summary(
        diagnostics=diagnostics,
        test=cells,
        spot_check=_score_spot_check(_Predictions(spot_check, outputs.novelty)) if spot_check else None,
        classes=[
            _summarise_class(label, outputs.source, real, test_predictions, classes) for label in range(len(classes))
        ],
        unknown=_summarise_unknown(real, test_predictions, classes),
        confused=_select_confused_images(gallery_predictions, classes) if gallery_predictions else [],
        novel=_caption_with_novelty(real, (-real.novelty).argsort()[:GALLERY_SIZE], classes) if real else [],
        embedding_sample=StoredEmbeddingSample.from_sample(embedding_sample) if embedding_sample else None,
    )


def _rank_rows(mask: NDArray[np.bool_], scores: NDArray[np.float32]) -> Indices:
    """Return the rows in `mask`, in order of decreasing `scores`."""
    return (rows := np.flatnonzero(mask))[(-scores[rows]).argsort()]


def _select_head_and_tail(rows: Indices, max_count: int) -> tuple[Indices, Indices]:
    """Return up to `max_count` rows from each end of `rows`, with no overlap."""
    head = min(max_count, (len(rows) + 1) // 2)
    return rows[:head], rows[head:][-max_count:]


def _summarise_class(
    label: int, source: SplitOutputs, real: _Predictions | None, test: _Predictions | None, classes: list[str]
) -> ClassSummary:
    is_full_size = len(classes) <= MAX_FULL_SIZE_CLASSES
    max_count, side = (STRIP_SIZE, IMAGE_SIDE) if is_full_size else (STRIP_SIZE // 2, SMALL_IMAGE_SIDE)

    def caption_with_prediction(predictions: _Predictions, rows: Indices) -> list[CaptionedImage]:
        return [
            CaptionedImage.from_row(predictions.split, row, f"as {classes[predictions.top1[row]]}", side)
            for row in rows
        ]

    # Show the render nearest to the class mean, because the most confident one is often an extreme view.
    source_rows = np.flatnonzero(source.split.labels == label)
    features = normalize(source.outputs.pooled[source_rows.tolist()])
    medoid_row = int(source_rows[int((features @ features.mean(dim=0)).argmax())])
    summary = ClassSummary(
        render=CaptionedImage.from_row(source.split, medoid_row, side=RENDER_SIDE * side // IMAGE_SIDE)
    )
    if real and len(rows := _rank_rows(real.open_set_labels == label, real.margin)):
        summary.count, summary.confidence = len(rows), float(real.confidence[rows].mean())
        summary.high_confidence, summary.low_confidence = (
            [CaptionedImage.from_row(real.split, row, f"{real.confidence[row]:.0%}", side) for row in end_rows]
            for end_rows in _select_head_and_tail(rows, max_count)
        )
    elif real:
        logit_gap = real.logits[torch.arange(len(real.top1)), real.top1] - real.logits[:, label]
        nearest_rows = _rank_rows(real.top1 != label, -logit_gap.numpy())[:max_count]
        summary.low_confidence = caption_with_prediction(real, nearest_rows)
    if test:
        is_member, is_rejected = test.split.labels == label, test.open_set_labels == UNKNOWN
        misclassified_rows = _rank_rows(is_member & (test.top1 != label), test.margin)
        rejected_rows = _rank_rows(is_member & (test.top1 == label) & is_rejected, test.novelty)
        summary.error_count = len(misclassified_rows) + len(rejected_rows)
        summary.rejected_count = int((is_member & is_rejected).sum())
        max_error_count = max(max_count, MAX_ERROR_IMAGES // len(classes))
        summary.errors = caption_with_prediction(test, misclassified_rows[:max_error_count])
        summary.errors += [
            CaptionedImage.from_row(test.split, row, "as unknown", side)
            for row in rejected_rows[: max_error_count - len(summary.errors)]
        ]
    return summary


def _summarise_unknown(real: _Predictions | None, test: _Predictions | None, classes: list[str]) -> ClassSummary:
    summary = ClassSummary()
    if real:
        summary.count = len(rows := _rank_rows(real.open_set_labels == UNKNOWN, real.novelty))
        summary.high_confidence, summary.low_confidence = (
            _caption_with_novelty(real, end_rows, classes) for end_rows in _select_head_and_tail(rows, STRIP_SIZE)
        )
    if test:
        accepted_rows = _rank_rows((test.split.labels == UNKNOWN) & (test.open_set_labels != UNKNOWN), -test.novelty)
        summary.error_count, max_error_count = len(accepted_rows), max(STRIP_SIZE, MAX_ERROR_IMAGES // len(classes))
        summary.errors = _caption_with_novelty(test, accepted_rows[:max_error_count], classes)
    return summary


def _caption_with_novelty(predictions: _Predictions, rows: Indices, classes: list[str]) -> list[CaptionedImage]:
    return [
        CaptionedImage.from_row(
            predictions.split, row, f"{predictions.novelty[row]:.2f}, near {classes[predictions.top1[row]]}"
        )
        for row in rows
    ]


def _select_confused_images(predictions: _Predictions, classes: list[str]) -> list[CaptionedImage]:
    """Return the most confident errors, if there are labels, followed by the images with the lowest margin."""
    labels, images = predictions.split.labels, []
    is_error = (labels >= 0) & (predictions.top1 != labels)
    for row in np.where(is_error, -predictions.margin, predictions.margin).argsort()[:GALLERY_SIZE]:
        top1, top2 = classes[predictions.top1[row]], classes[predictions.top2[row]]
        caption = f"{classes[labels[row]]} → {top1}" if is_error[row] else f"{top1} or {top2}?"
        images.append(CaptionedImage.from_row(predictions.split, row, caption))
    return images


def _score_spot_check(predictions: _Predictions) -> Score:
    labels = predictions.split.labels
    correct = predictions.open_set_labels == labels
    recalls = [correct[labels == label].mean() for label in {*labels}]
    return Score(float(correct.mean()), float(np.mean(recalls)), len(correct))

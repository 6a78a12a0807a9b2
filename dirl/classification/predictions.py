"""One prediction, for an image or a box, and the CSV file of many."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from dirl.data.samples import Box
from dirl.inference.novelty import MAX_NOVELTY
from dirl.storage.csv_files import write_csv


class Prediction(NamedTuple):
    path: str  # the file path, or the image's index in an array or list
    label: str
    confidence: float
    box: Box | None
    novelty: float | None  # None for a detector, and for a run that has no reference
    probabilities: tuple[float, ...]  # in the order of the run's classes
    max_novelty: float = MAX_NOVELTY

    @property
    def unknown(self) -> bool:
        """Whether the image is of none of the known classes. `label` is still the most probable class."""
        return self.novelty is not None and self.novelty > self.max_novelty


def write_prediction_table(
    file: Path,
    predictions: Iterable[Prediction],
    has_boxes: bool,
    probability_classes: Sequence[str],
    max_novelty: float = MAX_NOVELTY,
    flag_without_novelty: str | None = None,
) -> None:
    """Write a row for each of `predictions` to the CSV `file`, with a column for each of `probability_classes`.

    A `max_novelty` other than the default is written too, so that a reader can tell which `unknown` flags were edited.
    """
    box_columns = Box._fields if has_boxes else ()
    threshold_column = {} if max_novelty == MAX_NOVELTY else {"max_novelty": max_novelty}
    probability_columns = [f"p({name})" for name in probability_classes]
    header = [
        "path",
        "label",
        "confidence",
        "novelty",
        *box_columns,
        *probability_columns,
        *threshold_column,
        "unknown",
    ]
    rows = (
        [
            prediction.path,
            prediction.label,
            f"{prediction.confidence:.6g}",
            None if prediction.novelty is None else f"{prediction.novelty:.5g}",
            *(prediction.box or [None] * len(box_columns)),
            *(f"{value:.6g}" for value in prediction.probabilities[: len(probability_classes)]),
            *threshold_column.values(),
            flag_without_novelty if prediction.novelty is None else str(prediction.unknown).lower(),
        ]
        for prediction in predictions
    )
    write_csv(file, header, rows)

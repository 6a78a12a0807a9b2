"""The labelling page, on which the user confirms or corrects groups of photos, and the CSV that it saves."""

import csv
import hashlib
import io
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from dirl.data.formats.table import format_table_cells
from dirl.data.sample_set import SampleSet
from dirl.metrics.accuracy import Z_95
from dirl.metrics.thumbnails import encode_jpeg
from dirl.report.html import encode_data_url, write_page
from dirl.report.update_command import UpdateCommand
from dirl.runs.holdout import PREDICTED_COLUMN, SPOT_CHECK_COLUMN
from dirl.storage.csv_files import escape_cell, write_csv
from dirl.storage.plain_text import escape_control_characters

IMAGE_SIDE = 192
# Above this photo count, the smaller size is used.
MAX_FULL_SIZE_PHOTOS, SMALL_IMAGE_SIDE = 2000, 96


class LabelQuery(NamedTuple):
    """Photos that receive one label. A label is an index into `LabellingPage.labels`."""

    rows: list[int]
    ranked_labels: list[int]  # the prediction for all of `rows`, then other labels by decreasing probability
    cluster_size: int  # the number of photos that `rows` represent
    answer: int | None = None  # the label from a previous round


@dataclass(frozen=True)
class LabellingPage:
    photos: SampleSet  # labelled with the model's predictions
    labels: list[str]  # the classes, and unknown
    unknown_index: int  # in `labels`
    renders: dict[int, bytes]  # a JPEG of each class
    groups: list[LabelQuery]
    spot_check: list[LabelQuery]
    shows_detections: bool = False

    def write_table(self, file: Path, rows: Sequence[int]) -> None:
        """Write a CSV of `rows` with an empty `label` column, for manual labelling."""
        write_csv(file, *self._build_table(rows))

    def write_page(self, file: Path, update: UpdateCommand) -> None:
        """Write the page to `file`. The CSV that it downloads replaces `update.table`."""
        rows = [row for query in self.groups + self.spot_check for row in query.rows]
        header, cells = self._build_table(rows)
        side = IMAGE_SIDE if len(rows) <= MAX_FULL_SIZE_PHOTOS else SMALL_IMAGE_SIDE
        photos = {
            row: {
                "image": encode_data_url(encode_jpeg(self.photos.images.read(slice(row, row + 1))[0], side)),
                "path": escape_control_characters(self.photos.samples[row].path),
                "cells": [*map(_encode_csv_cell, row_cells)],
            }
            for row, row_cells in zip(rows, cells, strict=True)
        }
        renders = {index: encode_data_url(jpeg) for index, jpeg in self.renders.items()}
        data: dict[str, Any] = {
            "labels": [
                {"name": escape_control_characters(name), "cell": _encode_csv_cell(name), "render": renders.get(index)}
                for index, name in enumerate(self.labels)
            ],
            "unknown": self.unknown_index,
            "header": [*header, SPOT_CHECK_COLUMN],
            "labelColumn": header.index("label"),
            "photos": photos,
            "groups": [query._asdict() for query in self.groups],
            "spot": [query._asdict() for query in self.spot_check],
            "showsDetections": self.shows_detections,
            "z": Z_95,
        }
        # The page stores its state in localStorage under this hash, so saved labels never apply to other queries.
        data |= {
            "key": hashlib.sha256(json.dumps(data).encode()).hexdigest(),
            "file": escape_control_characters(update.table.name),
        }
        write_page(
            file, "labelling.html", title=update.run_directory.name, data=data, table=str(update.table), update=update
        )

    def _build_table(self, rows: Sequence[int]) -> tuple[list[str], list[list[object]]]:
        header, cells = format_table_cells([self.photos.samples[row]._replace(label=None) for row in rows])
        predicted = (self.labels[self.photos.labels[row]] for row in rows)
        return [*header, PREDICTED_COLUMN], [
            [*row_cells, label] for row_cells, label in zip(cells, predicted, strict=True)
        ]


def _encode_csv_cell(cell: object) -> str:
    """Return `cell` as CSV text with one character per byte, because a file name need not be valid Unicode."""
    csv.writer(text := io.StringIO()).writerow([escape_cell(cell), None])
    return text.getvalue().removesuffix(",\r\n").encode("utf-8", "surrogateescape").decode("latin-1")

"""The rows that the user edited in a table that `dirl predict` wrote.

The other rows are the model's own output, and may be unchecked. As labels, they would make its errors permanent.
"""

import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from dirl.classification.predictor import Run
from dirl.data.classes import UNKNOWN_LABEL, match_labels_by_value
from dirl.data.formats.cell_grid import TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from dirl.data.formats.entry import Entry
from dirl.data.formats.table import probe_table
from dirl.data.formats.table_header import get_cell, read_data_rows
from dirl.data.formats.table_rows import TRUE_VALUES, RowReader
from dirl.data.role import Role
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError
from dirl.inference.novelty import MAX_NOVELTY
from dirl.recipe.data import DataConfig

LABELS_ROLE = Role("--labels")
PREDICTION_COLUMNS = {"confidence", "novelty"}
# The table was written by another run if its novelty typically differs from the run's by more than this fraction.
NOVELTY_TOLERANCE = 0.05
# The table stores novelty to five significant digits.
ROUNDING_TOLERANCE = 1e-4

log = logging.getLogger("dirl")


class PredictionRow(NamedTuple):
    sample: Sample  # with the row's `label` cell
    confidence: float  # NaN if the cell is not a number, as is `novelty`
    novelty: float
    max_novelty: float
    is_marked_unknown: bool | None  # the `unknown` cell, or None if it is empty

    def find_correction(self, predicted_label: str) -> str | None:
        """Return the label that the user gave this row by editing it, or None if it is as the model wrote it."""
        if self.sample.label != predicted_label:
            return self.sample.label
        is_ambiguous = math.isclose(self.novelty, self.max_novelty, rel_tol=ROUNDING_TOLERANCE)
        if is_ambiguous or self.is_marked_unknown in (None, self.novelty > self.max_novelty):
            return None
        return UNKNOWN_LABEL if self.is_marked_unknown else predicted_label


class EditedPredictions(NamedTuple):
    corrections: list[Sample]
    unedited: list[Sample]  # without labels


def is_prediction_table(entry: str) -> bool:
    """Return whether the recipe entry `entry` is a table with the columns of `dirl predict`."""
    table_entry = Entry(entry, LABELS_ROLE, DataConfig(source=[entry]), ValidationReport())
    if not (table_entry.path.is_file() and table_entry.has_suffix(*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES)):
        return False
    try:
        return set(probe_table(table_entry, table_entry.path).header) >= PREDICTION_COLUMNS
    except DirlError:  # It is reported when the table is read as labels.
        return False


def read_prediction_rows(file: Path, classes: list[str], target: Sequence[Sample] = ()) -> list[PredictionRow]:
    """Return the rows of the prediction table `file`. Row numbers refer to `target`."""
    report = ValidationReport()
    rows = [*_iterate_rows(Entry(str(file), LABELS_ROLE, DataConfig(source=[str(file)]), report, target, classes))]
    samples = match_labels_by_value(LABELS_ROLE.name, [row.sample for row in rows], classes, report)
    for note in report.notes:
        log.warning("%s", note)
    report.require_sound()
    return [row._replace(sample=sample) for row, sample in zip(rows, samples, strict=True)]


def find_corrections(run: Run, file: Path, classes: list[str], target: Sequence[Sample]) -> EditedPredictions:
    """Predict the images of `file` with `run` again, and return its rows by whether they differ.

    `classes` are the valid labels, and row numbers refer to `target`.
    """
    rows, novelty_errors = read_prediction_rows(file, classes, target), []
    edits = EditedPredictions([], [])
    for batch in run.read_batches([row.sample for row in rows], np.arange(len(rows))):
        outputs = run.compute_cached_outputs(batch.images)
        predictions, novelties = outputs.logits.argmax(dim=1).tolist(), run.reference.novelty(outputs).tolist()
        for row, prediction, novelty in zip(
            (rows[index] for index in batch.labels), predictions, novelties, strict=True
        ):
            label = row.find_correction(run.classes[prediction])
            (edits.corrections if label else edits.unedited).append(row.sample._replace(label=label))
            if math.isfinite(error := abs(row.novelty - novelty) / max(novelty, ROUNDING_TOLERANCE)):
                novelty_errors.append(error)
    report_edits(run.folder, file, edits, not novelty_errors or np.median(novelty_errors) <= NOVELTY_TOLERANCE)
    return edits


def report_edits(run_directory: Path, file: Path, edits: EditedPredictions, is_from_run: bool | np.bool_) -> None:
    """Log how the rows of `file` are used. Raise `DirlError` unless it `is_from_run` and has a correction."""
    if not is_from_run:
        raise DirlError(
            f"--labels: {file} was not predicted by {run_directory} from these images, so its edited rows cannot be "
            "identified. Update the run that wrote it, and pass an array that it lists as --target. "
            "Or keep only the rows that you checked, and delete the confidence column."
        )
    if not edits.corrections:
        raise DirlError(
            f"--labels: {file} has no edited rows, so it holds only the run's own predictions. "
            "Correct some rows. If you checked them all, delete the confidence column to make every row a label."
        )
    log.warning(
        "%s rows of %s differ from the run's predictions, and are labels. The other %s are used without labels. "
        "If you checked those too, delete the confidence column to make every row a label.",
        f"{len(edits.corrections):,}",
        file,
        f"{len(edits.unedited):,}",
    )


def _iterate_rows(entry: Entry) -> Iterator[PredictionRow]:
    table = probe_table(entry, entry.path)
    # With this role, the reader would discard the label of every row that is marked unknown.
    table.columns.pop("unknown", None)
    rows = read_data_rows(entry, entry.path, table)
    reader = RowReader(entry, entry.path, table, rows)
    for line_number, cells in rows:
        try:
            images = reader.read(line_number, cells)
        except ValueError as error:
            entry.report.problems.append(f"{entry.path}, line {line_number}: {error}")
            continue
        values = {name: get_cell(cells, index) for index, name in enumerate(table.header)}
        confidence, novelty = (_parse_number(values[name], math.nan) for name in ("confidence", "novelty"))
        max_novelty = _parse_number(values.get("max_novelty", ""), MAX_NOVELTY)
        is_marked_unknown = values["unknown"].lower() in TRUE_VALUES if values.get("unknown") else None
        for image in images:
            for annotation in image.annotations:
                yield PredictionRow(image.make_sample(annotation), confidence, novelty, max_novelty, is_marked_unknown)


def _parse_number(cell: str, default: float) -> float:
    """Return the value of `cell`, which a spreadsheet may have saved with a decimal comma, or else `default`."""
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return default

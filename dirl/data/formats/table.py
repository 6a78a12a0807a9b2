"""Tables of paths, labels and boxes, as spreadsheets, scripts and labelling tools write them."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.decoding.images import BadImageError, read_oriented_size
from dirl.data.formats.annotated_image import AnnotatedImage, merge_by_image
from dirl.data.formats.cell_grid import JSON_LINES_SUFFIXES, TEXT_SUFFIXES, WORKBOOK_SUFFIXES
from dirl.data.formats.columns import BOX_ROLES, OBJECTS_COLUMN, normalise_header
from dirl.data.formats.entry import Entry
from dirl.data.formats.folder import infer_directory_labels
from dirl.data.formats.names import is_image_name
from dirl.data.formats.one_hot_labels import collapse_class_columns, find_class_columns
from dirl.data.formats.shapes import denormalise_box
from dirl.data.formats.splits import parse_split_name, record_file_split
from dirl.data.formats.table_boxes import are_normalised, may_be_centres
from dirl.data.formats.table_header import Table, get_cell, open_table, read_data_rows
from dirl.data.formats.table_rows import RowReader
from dirl.data.formats.unknown_formats import UNKNOWN_JSON_FORMAT, identify_format
from dirl.data.role import Role
from dirl.data.samples import Box, Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError, format_examples
from dirl.recipe.data import DataConfig
from dirl.storage.csv_files import write_csv

MAX_PROBED_TABLES = 20  # per directory
# The dates and exponents to which spreadsheets convert names such as 1-2 and 12E3.
_AUTOFORMATTED_LABEL = re.compile(
    r"\d([.,]\d+)?E\+\d+|\d\d?[-. ]+(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)|\d{4}-\d\d-\d\d.*"
)


def matches_format(entry: Entry) -> bool:
    if entry.has_suffix(*TEXT_SUFFIXES, *WORKBOOK_SUFFIXES):
        return identify_format(entry.path) in (None, UNKNOWN_JSON_FORMAT)
    return bool(_find_label_tables(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    if not entry.files:
        return merge_by_image(_read_table(entry, entry.path))
    files = _find_label_tables(entry)
    names = format_examples([*map(str, files)])
    if len({file.parent for file in files}) < len(files) and not all(parse_split_name(file.stem) for file in files):
        raise DirlError(f"{entry.name} holds several tables of labels: {names}. Give one.")
    return read_tables(entry, files)


def read_tables(entry: Entry, files: list[Path]) -> list[AnnotatedImage]:
    """Return the images that the tables `files`, which are in the directory `entry.path`, list."""
    entry.add_note(f"the labels of {entry.name} are read from {format_examples([*map(str, files)])}.")
    records = []
    for file in files:
        records += (file_records := _read_table(entry, file))
        record_file_split(entry, file, file_records)
    return merge_by_image(records)


def probe_table(entry: Entry, file: Path) -> Table:
    """Return the table in `file`, without adding to the report or the parse log of `entry`."""
    return open_table(replace(entry, report=ValidationReport()), file)


def list_table(
    table: Path, report: ValidationReport, target: Sequence[Sample] = (), label_column: str = ""
) -> list[Sample]:
    """Return the rows of `table` as samples, without a recipe. An integer in the path column indexes `target`."""
    config = DataConfig(source=[str(table)], columns={"label": label_column} if label_column else {})
    entry = Entry(str(table), Role(table.name), config, report, target)
    records = _read_table(entry, table, exact_label_column=bool(label_column))
    return [record.make_sample(annotation) for record in records for annotation in record.annotations]


def write_table(table: Path, samples: Sequence[Sample]) -> None:
    """Write `samples` to the CSV file `table`, so that `list_table` reads back the same samples."""
    write_csv(table, *format_table_cells(samples))


def format_table_cells(samples: Sequence[Sample]) -> tuple[list[str], list[list[str | float | None]]]:
    """Return the header and one row per sample. The first two columns are `path` and `label`."""
    has_boxes, has_arrays = any(sample.box for sample in samples), any(sample.row for sample in samples)
    header = ["path", "label", *(Box._fields if has_boxes else ()), *(("array", "checksum") if has_arrays else ())]
    rows: list[list[str | float | None]] = []
    for sample in samples:
        array_cells = (sample.source, sample.row.checksum) if sample.row else (None,) * 2 * has_arrays
        rows.append([sample.path, sample.label, *(sample.box or (None,) * 4 * has_boxes), *array_cells])
    return header, rows


def _find_label_tables(entry: Entry) -> list[Path]:
    """Return the tables that label a directory's images, if labels are required and subdirectories do not give them."""
    suffixes = (".csv", ".tsv", *JSON_LINES_SUFFIXES, *WORKBOOK_SUFFIXES)
    files = [Path(entry.join_path(file)) for file in entry.files if file.lower().endswith(suffixes)]
    if not (files and entry.role.requires_labels):
        return []
    classes = set(infer_directory_labels([*filter(is_image_name, entry.files)]).values()) - {None, "images"}
    if len(classes) >= (1 if entry.role.real else 2):
        return []
    label_tables = []
    for file in files[:MAX_PROBED_TABLES]:
        with suppress(DirlError):
            table, class_columns = find_class_columns(file, probe_table(entry, file))
            if class_columns or ("label" in table.columns and not _is_own_output(table)):
                label_tables.append(file)
    return label_tables


def _is_own_output(table: Table) -> bool:
    """Return whether `table` holds the predictions of `dirl predict`, or is from `dirl suggest` and not filled in."""
    is_blank = "predicted" in table.header and not any(get_cell(row, table.columns["label"]) for _, row in table.rows)
    return is_blank or {"confidence", "novelty"} <= set(table.header)


def _read_table(entry: Entry, file: Path, exact_label_column: bool = False) -> list[AnnotatedImage]:
    """Return one record per distinct (image, box) in row order, then one for each row that has no annotation."""
    table, class_columns = find_class_columns(file, open_table(entry, file))
    if class_columns and not exact_label_column:
        table = collapse_class_columns(entry, file, table, class_columns)
    if exact_label_column and entry.config.columns["label"] not in table.header:
        table.columns.pop("label", None)
    rows = read_data_rows(entry, file, table)
    reader, line_numbers, empty_records = RowReader(entry, file, table, rows), {}, []
    records: dict[object, AnnotatedImage] = {}
    for line_number, cells in rows:
        try:
            row_records = reader.read(line_number, cells)
        except ValueError as error:
            entry.report.problems.append(f"{file}, line {line_number}: {error}")
            continue
        for record in row_records:
            if not record.annotations:
                empty_records.append(record)
                continue
            sample = record.make_sample(record.annotations[0])
            key = sample.identity
            previous_label = records[key].annotations[0].label if key in records else None
            if previous_label is None:
                records[key], line_numbers[key] = record, line_number
            elif sample.label not in (None, previous_label):
                entry.report.problems.append(
                    f"{file}: {sample.path} is '{previous_label}' on line {line_numbers[key]} "
                    f"and '{sample.label}' on line {line_number}. Keep one."
                )
    if reader.rejected_row_count:
        entry.add_note(
            f"{reader.rejected_row_count:,} rows of {file} have unknown=true, so their labels are left out. "
            f"To use one, set its label to {UNKNOWN_LABEL}, or set its unknown cell to false."
        )
    labels = {record.annotations[0].label for record in records.values()}
    if autoformatted := sorted(label for label in labels if label and _AUTOFORMATTED_LABEL.fullmatch(label)):
        entry.add_note(
            f"a spreadsheet may have changed these labels of {file}: {format_examples(autoformatted)}. "
            "Format them as text."
        )
    return _denormalise_boxes(entry, file, table, list(records.values())) + empty_records


def _denormalise_boxes(entry: Entry, file: Path, table: Table, records: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Convert the boxes of `records`, which have one annotation each, to pixels if they are normalised."""
    boxes = [box for record in records if (box := record.annotations[0].box)]
    if "objects" in table.columns and boxes and OBJECTS_COLUMN not in entry.config.columns.values():
        _check_objects_layout(entry, file, boxes)
    if not BOX_ROLES & table.columns.keys() or not are_normalised(boxes):
        return records
    if "w" in table.columns and "x" in table.columns and "x" not in entry.config.columns:
        x, y = (table.header[table.columns[role]] for role in "xy")
        if normalise_header(x)[-1] == "x" and may_be_centres(boxes):
            raise DirlError(
                f"{file} gives fractions of the image size, in which {x} and {y} could be the corner or the centre. "
                f"Set data.columns.x='{x}' for the corner, or data.columns.cx='{x}' data.columns.cy='{y}'."
            )
    entry.add_note(f"the boxes of {file} are read as fractions of the image's width and height.")
    sizes: dict[str, tuple[int, int] | None] = {}
    converted = []
    for record in records:
        if (source := record.source) not in sizes:
            try:
                sizes[source] = record.row.pixels.shape[1::-1] if record.row else read_oriented_size(source)
            except BadImageError as error:
                entry.report.bad_images.append(f"{source} {error}")
                sizes[source] = None
        if size := sizes[source]:
            (annotation,) = record.annotations
            box = annotation.box and denormalise_box(annotation.box, size)
            converted.append(record.with_annotations(annotation._replace(box=box)))
    return converted


def _check_objects_layout(entry: Entry, file: Path, boxes: list[Box]) -> None:
    """Report `boxes`, which were read as COCO's (x, y, w, h), if they all fit another layout. Datasets differ in it."""
    remedy = f"Set data.columns.xywh={OBJECTS_COLUMN} for a corner and a size"
    remedy += f", or data.columns.xyxy={OBJECTS_COLUMN} for two corners"
    if are_normalised(boxes) and may_be_centres(boxes):
        raise DirlError(
            f"{file} gives fractions of the image size, in which a box could start with its corner or its centre. "
            f"{remedy}, or data.columns.cx={OBJECTS_COLUMN} for a centre and a size."
        )
    if all(box.w > box.x and box.h > box.y for box in boxes):
        entry.add_note(f"the boxes of {file} are read as x, y, width and height, but could be two corners. {remedy}.")

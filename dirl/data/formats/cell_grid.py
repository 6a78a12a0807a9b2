"""Reads a delimited text file, JSON Lines or a workbook as rows of cells."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook

from dirl.data.formats.annotations import read_json_lines
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import MEDIA_SUFFIXES
from dirl.data.formats.text import read_text
from dirl.errors import DirlError, get_first_line

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
TEXT_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".lst", ".list", *JSON_LINES_SUFFIXES)
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_LIST_LINE = re.compile(
    rf"(.{{1,4096}}?(?:{'|'.join(map(re.escape, MEDIA_SUFFIXES))})(?:#\d+)?)(?:\s+(.+))?", re.IGNORECASE
)

# Label Studio stores all regions of an image in one cell.
csv.field_size_limit(max(csv.field_size_limit(), 1 << 26))

Row = tuple[int, list[str]]  # the line number and the cells


class CellGrid(NamedTuple):
    rows: Iterator[Row]  # the non-empty rows
    delimiter: str = ""
    sheet: str = ""


def read_grids(entry: Entry, file: Path) -> list[CellGrid]:
    """Return a grid for each sheet of a workbook, or for each candidate delimiter of a text file."""
    if file.suffix.lower() in JSON_LINES_SUFFIXES:
        return [CellGrid(_drop_empty_rows(_tabulate_records(read_json_lines(entry, file))), ",")]
    if file.suffix.lower() not in WORKBOOK_SUFFIXES:
        text = read_text(entry, file)
        grids = [CellGrid(_drop_empty_rows(_parse_delimited(text, delimiter)), delimiter) for delimiter in ",;\t|"]
        return [*grids, CellGrid(_drop_empty_rows(_parse_path_list(text)), " ")]
    entry.parse_log.used_files.add(str(file))
    try:
        workbook = CalamineWorkbook.from_filelike(io.BytesIO(file.read_bytes()))
        sheets = {name: _read_sheet(workbook, name, file.suffix.lower() != ".ods") for name in workbook.sheet_names}
    except CalamineError as error:
        raise DirlError(
            f"{file} is not a workbook ({get_first_line(error)}). Save it again, with no password."
        ) from None
    return [
        CellGrid(_drop_empty_rows(enumerate(([*map(_format_cell, row)] for row in rows), 1)), sheet=name)
        for name, rows in sheets.items()
        if rows
    ]


def _tabulate_records(records: dict[int, dict[str, Any]]) -> Iterator[Row]:
    """Yield a header of all the keys of `records`, then a row for each. A list or an object stays JSON."""
    keys = list(dict.fromkeys(key for record in records.values() for key in record))
    yield 0, keys
    for line_number, record in records.items():
        values = ("" if record.get(key) is None else record[key] for key in keys)
        yield line_number, [json.dumps(v) if isinstance(v, list | dict) else _format_cell(v) for v in values]


def _read_sheet(workbook: CalamineWorkbook, name: str, fill_merged_cells: bool) -> list[list[Any]]:
    """Return the sheet's rows. With `fill_merged_cells`, a vertically merged cell is copied to each of its rows."""
    sheet = workbook.get_sheet_by_name(name, load_merged_cells=fill_merged_cells)
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges if fill_merged_cells else []:
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return rows


def _format_cell(cell: object) -> str:
    """Return `cell` as text. Workbooks store integers as floats, so 7.0 becomes "7"."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _drop_empty_rows(rows: Iterator[Row]) -> Iterator[Row]:
    return ((line_number, cells) for line_number, row in rows if any(cells := [cell.strip() for cell in row]))


def _parse_delimited(text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    yield from ((reader.line_num, cells) for cells in reader)


def _parse_path_list(text: str) -> Iterator[Row]:
    """Parse `path label` lines. The path ends at its suffix, so both fields may contain spaces."""
    for line_number, line in enumerate(map(str.strip, io.StringIO(text, newline=None)), 1):
        if not line.startswith("#"):
            yield line_number, list(match.groups("")) if (match := _LIST_LINE.fullmatch(line)) else line.split()

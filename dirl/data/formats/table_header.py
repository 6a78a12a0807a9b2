"""Locates a table's header and data rows among titles, comment rows and other sheets."""

import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from dirl.data.decoding.frames import supports_multiple_frames
from dirl.data.formats.cell_grid import JSON_LINES_SUFFIXES, CellGrid, Row, read_grids
from dirl.data.formats.columns import (
    ANGLE_HEADER,
    BOX_ROLES,
    NO_BOXES,
    NUMBER,
    find_box_like_columns,
    find_columns,
    find_unused_columns,
    is_image_reference,
    normalise_header,
)
from dirl.data.formats.entry import Entry
from dirl.data.formats.splits import parse_split_name
from dirl.errors import DirlError, format_examples

MAX_HEADER_ROWS = 20
ROBOFLOW_BOX_FILE = "_annotations.csv"
RETINANET_HEADER = ["path", "xmin", "ymin", "xmax", "ymax", "label"]
_NUMERIC_ROLES = BOX_ROLES - {"objects"}
_COMMENT_OR_TOTAL = re.compile(r"# .*|```\w*|(grand )?total:?|sum(me)?:?|gesamt:?", re.IGNORECASE)


class Table(NamedTuple):
    header: list[str]  # empty if there is none
    columns: dict[str, int]  # the column index of each role
    rows: Iterator[Row]
    grid: CellGrid
    has_image_cells: bool = True  # with the wrong delimiter, no cell is the name of an image


def open_table(entry: Entry, file: Path) -> Table:
    """Return the table for the sheet or delimiter, and the header row, with the most recognised columns."""
    grids = read_grids(entry, file)
    tables = [table for grid in grids if (table := _find_header(entry, file, grid))]
    if not tables:
        remedy = "Give each record a file_name"
        if file.suffix.lower() not in JSON_LINES_SUFFIXES:
            remedy = "Start it with a header, such as path,label or path,label,x,y,w,h,"
        raise DirlError(f"{file} has no 'path' column. {remedy} or set data.columns.path=NAME.")
    best = max(tables, key=lambda table: (table.has_image_cells, len(table.columns), len(table.header)))
    if best.header is RETINANET_HEADER:
        entry.add_note(f"{file} has no header, so its columns are read as RetinaNet's: {','.join(best.header)}.")
    if other_sheets := [grid.sheet for grid in grids if grid.sheet != best.grid.sheet]:
        entry.add_note(
            f"the sheet {best.grid.sheet} of {file} is read, and not {format_examples(other_sheets)}. "
            "Save those as tables too."
        )
    return best


def _find_header(entry: Entry, file: Path, grid: CellGrid) -> Table | None:
    """Return the table in `grid`. Data starts at the first row that names an image, after the header and titles."""
    top_rows = list(islice(grid.rows, MAX_HEADER_ROWS))
    image_rows = (index for index, (_, cells) in enumerate(top_rows) if any(map(is_image_reference, cells)))
    data_start = next(image_rows, len(top_rows))
    first_row, tables = top_rows[data_start][1] if data_start < len(top_rows) else [], []
    for index, (_, cells) in enumerate(top_rows[:data_start]):
        columns = find_columns(cells, first_row, entry.config.columns)
        if "path" in columns and sum(map(bool, cells)) >= min(2, sum(map(bool, first_row))):
            tables.append(Table(cells, columns, chain(top_rows[index + 1 :], grid.rows), grid, bool(first_row)))
    if not tables and _has_retinanet_layout(file, [cells for _, cells in top_rows[data_start:]]):
        columns = find_columns(RETINANET_HEADER, first_row, {})
        return Table(RETINANET_HEADER, columns, chain(top_rows[data_start:], grid.rows), grid)
    if tables or not first_row or any(first_row[2:]):
        return max(reversed(tables), key=lambda table: len(table.columns), default=None)
    # Without a header, the columns are a path and an optional label, in either order.
    path_column, label_column = (0, 1) if is_image_reference(first_row[0]) else (1, 0)
    has_labels = any(get_cell(cells, label_column) for _, cells in top_rows[data_start:])
    columns = {"path": path_column} | ({"label": label_column} if has_labels else {})
    return Table([], columns, chain(top_rows[data_start:], grid.rows), grid)


def _has_retinanet_layout(file: Path, rows: list[list[str]]) -> bool:
    """Return whether `rows`, which have no header, are an image, two ordered corners and a class, or only an image."""
    rows = [cells for cells in rows if is_image_reference(cells[0])]
    if not rows or any(len(cells) < len(RETINANET_HEADER) or any(cells[len(RETINANET_HEADER) :]) for cells in rows):
        return False
    if file.name == ROBOFLOW_BOX_FILE:
        return True
    numbers = [[cell.replace(",", ".") for cell in cells[1 : len(RETINANET_HEADER)]] for cells in rows]
    if any(NUMBER.fullmatch(label) for *_, label in numbers):  # the class could be the first of five numbers
        return False
    corners = [[*map(float, cells)] for *cells, _ in numbers if all(map(NUMBER.fullmatch, cells))]
    return bool(corners) and all(left <= right and top <= bottom for left, top, right, bottom in corners)


def get_cell(cells: list[str], index: int) -> str:
    """Return `cells[index]`, or "" if the row is shorter."""
    return cells[index] if index < len(cells) else ""


def read_data_rows(entry: Entry, file: Path, table: Table) -> list[Row]:
    """Return the data rows of `table`. Report its unused columns, and raise `DirlError` for ambiguous ones."""
    rows = [(line_number, cells) for line_number, cells in table.rows if cells != table.header]
    non_data_lines = {
        line_number for index, (line_number, cells) in enumerate(rows) if _is_non_data_row(table, cells, index == 0)
    }
    if non_data_lines:
        line_numbers = format_examples([*map(str, sorted(non_data_lines))])
        entry.add_note(f"these lines of {file} hold comments, units or totals: {line_numbers}.")
        rows = [row for row in rows if row[0] not in non_data_lines]
    _check_columns(entry, file, table, rows)
    return rows


def _is_non_data_row(table: Table, cells: list[str], is_first_row: bool) -> bool:
    """Return whether `cells` is a comment, a total or, in the first row only, the units of the box columns."""
    box_text = "".join(get_cell(cells, index) for role, index in table.columns.items() if role in _NUMERIC_ROLES)
    is_unit_row = is_first_row and box_text and not re.search(r"\d", box_text)
    is_comment = _COMMENT_OR_TOTAL.fullmatch(get_cell(cells, table.columns["path"]) or cells[0])
    return bool(is_unit_row or is_comment) and not any(map(is_image_reference, cells))


def _check_columns(entry: Entry, file: Path, table: Table, rows: list[Row]) -> None:
    header, columns, configured = table.header, table.columns, entry.config.columns
    names = [normalise_header(cell) for cell in header]
    for index in columns.values() if header else ():
        if names[index] and names.count(names[index]) > 1:
            raise DirlError(f"{file} has two columns named '{names[index]}'. Rename one.")
    if missing := [name for name in configured.values() if normalise_header(name) not in names and name != NO_BOXES]:
        entry.add_note(f"{file} has no column {format_examples(missing)}, which data.columns names.")
    if "frame" in columns and not any(supports_multiple_frames(get_cell(row, columns["path"])) for _, row in rows):
        del columns["frame"]
    if "split" in columns and not any(parse_split_name(get_cell(row, columns["split"])) for _, row in rows):
        del columns["split"]
    unused = [index for index in find_unused_columns(header, columns) if any(get_cell(row, index) for _, row in rows)]
    box_like = find_box_like_columns(header, [cells for _, cells in rows[:: 1 + len(rows) // 1000]], unused)
    if box_like and not BOX_ROLES & columns.keys() and NO_BOXES not in configured.values():
        remedy = "Give all of x, y, w and h, or name their columns, as in data.columns.x=NAME (or cx, cy, x2, y2)"
        box_cells = [get_cell(cells, header.index(box_like[0])) for _, cells in rows]
        if any(re.match(r"\{|\[\s*[\[{]", cell) or len(NUMBER.findall(cell)) > 4 for cell in box_cells):
            remedy = "Export them as COCO, or give one row for each box"
        elif len(box_like) == 1:
            remedy = f"Set data.columns.xywh='{box_like[0]}', or for two corners data.columns.xyxy='{box_like[0]}'"
        raise DirlError(
            f"{file} has box-like columns that do not determine a box: {format_examples(box_like, 8)}. {remedy}. "
            f"For whole images, set data.columns.x={NO_BOXES}."
        )
    unused_names = [header[index] for index in unused]
    angle_names = [name for name in unused_names if re.match(ANGLE_HEADER, normalise_header(name))]
    if angle_names and BOX_ROLES & columns.keys():
        entry.add_note(
            f"the boxes of {file} are not rotated by its column {angle_names[0]}. To rotate each about its centre, "
            f"set data.columns.degrees='{angle_names[0]}' or data.columns.radians='{angle_names[0]}'."
        )
    if not {"label", "objects"} & columns.keys() and entry.role.requires_labels and unused_names:
        raise DirlError(
            f"{file} has no label column. Name one of {format_examples(unused_names, 8)}, "
            f"as in data.columns.label='{unused_names[0]}'."
        )
    if unused_names:
        entry.add_note(
            f"these columns of {file} are not used: {format_examples(unused_names, 10)}. data.columns chooses others."
        )

"""Parses the rows of a table."""

import json
import os
import re
from pathlib import Path

from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.decoding.frames import supports_multiple_frames
from dirl.data.formats import label_studio
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import record_unused_attributes, translate_parse_errors
from dirl.data.formats.array_rows import ArrayRowResolver
from dirl.data.formats.cell_grid import Row
from dirl.data.formats.columns import BOX_LAYOUTS, OBJECTS_COLUMN, normalise_header
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label, is_image_name
from dirl.data.formats.shapes import rotate_box
from dirl.data.formats.table_boxes import are_normalised, infer_decimal_marks, read_angle, read_box
from dirl.data.formats.table_header import RETINANET_HEADER, ROBOFLOW_BOX_FILE, Table, get_cell
from dirl.data.formats.table_objects import parse_label_cell, parse_objects
from dirl.errors import DirlError
from dirl.storage.csv_files import unescape_cell

# The placeholders that pandas, R, databases and spreadsheets write for a missing value.
_MISSING_VALUE = re.compile(r"(?i:nan|#?n/a|<na>|#[a-z/0]+[!?])|NULL|\\N")
# Excel translates the values of a boolean column.
TRUE_VALUES = {"true", "1", "1.0", "yes", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda"}
_LABEL_STUDIO_CELL = re.compile(r'\{"choices"|\[\{(?=").*"(original_width|choices|taxonomy|sequence)"', re.DOTALL)
# The meaning of the numbers of a box in the objects column, by the role in `data.columns` that names that column.
_XYWH = ("x", "y", "w", "h")
_OBJECTS_LAYOUTS = {"xyxy": ("x", "y", "x2", "y2"), "cx": ("cx", "cy", "w", "h")}


class RowReader:
    """Parses one row at a time. The image directory and the number format are inferred from all `rows`."""

    def __init__(self, entry: Entry, file: Path, table: Table, rows: list[Row]) -> None:
        self._entry, self._file, self._table, columns = entry, file, table, table.columns
        paths = (unescape_cell(row[columns["path"]]) for _, row in rows if columns["path"] < len(row))
        self._resolve_image = ImageResolver(entry, file, (re.sub(r"#\d+$", "", path) for path in paths))
        self._resolve_array_row = ArrayRowResolver(entry, file)
        self._layout = next((layout for layout in BOX_LAYOUTS if set(layout) <= columns.keys()), ())
        box_cells = (get_cell(row, columns[role]) for _, row in rows for role in self._layout)
        self._decimal_marks = infer_decimal_marks(box_cells, table.grid.delimiter)
        layout_roles = {role for role, name in entry.config.columns.items() if name == OBJECTS_COLUMN}
        self._objects_layout = next(
            (_OBJECTS_LAYOUTS[role] for role in _OBJECTS_LAYOUTS if role in layout_roles), _XYWH
        )
        self._has_regions = "label" in columns and any(
            "original_width" in get_cell(row, columns["label"]) for _, row in rows
        )
        # In these layouts, a row with only a path is a frame that contains no object.
        self._is_frame_list = bool(self._layout) and (
            table.header is RETINANET_HEADER or file.name == ROBOFLOW_BOX_FILE
        )
        self.rejected_row_count = 0  # the rows read so far that `dirl predict` marked as unknown
        self._numbers_are_rows = not table.header or not normalise_header(table.header[columns["path"]]).endswith("id")

    def read(self, line_number: int, row: list[str]) -> list[AnnotatedImage]:
        """Return the records of `row`, with at most one annotation each. A cell of regions may yield several."""
        entry, table = self._entry, self._table
        cells = {role: get_cell(row, index) for role, index in table.columns.items()}
        has_extra_cells = any(row[len(table.header) or 2 :])
        if has_extra_cells or any("\n" in cell and not is_image_name(cell) for cell in cells.values()):
            raise DirlError(
                f"{self._file}, line {line_number}: the row does not fit the columns. "
                f"Put text that holds '{table.grid.delimiter}' in double quotes, and close every quote."
            )
        if not any(cells.values()):
            return []
        image, label = self._parse_image_reference(cells), unescape_cell(cells.get("label", ""))
        if cells.get("split"):
            entry.parse_log.splits[image.source] = cells["split"]
        if "objects" in cells:
            record_unused_attributes(entry, {"an image-level label": label})
            with translate_parse_errors(f"{self._file}, line {line_number},", "a row with Hugging Face's objects"):
                annotations = parse_objects(entry, cells["objects"], self._objects_layout)
            entry.parse_log.empty_image_counts.update([] if annotations else ["images with no box"])
            return [image.with_annotations(annotation) for annotation in annotations] or [image.with_annotations()]
        if _LABEL_STUDIO_CELL.match(label):
            with translate_parse_errors(f"{self._file}, line {line_number},", label_studio.FORMAT_NAME):
                regions = json.loads(label if label[0] == "[" else f"[{label}]")
                return label_studio.parse_regions(entry, image.source, regions) or [image.with_annotations()]
        if label not in entry.classes:
            label = parse_label_cell(label)
        if not label and self._has_regions:  # Label Studio's image without a region
            entry.parse_log.empty_image_counts["tasks with no region"] += 1
            return [image.with_annotations()]
        if cells.get("unknown", "").lower() in TRUE_VALUES and label.casefold() not in ("", UNKNOWN_LABEL):
            self.rejected_row_count += 1
            if entry.role.requires_labels:
                return []
            label = ""
        if _MISSING_VALUE.fullmatch(label) and label not in entry.classes:
            entry.parse_log.skipped_counts[f"labels that read '{label}'"] += 1
            label = ""
        box_cells = ["" if _MISSING_VALUE.fullmatch(cells[role]) else cells[role] for role in self._layout]
        box = read_box(self._layout, box_cells, self._decimal_marks)
        if self._is_frame_list and not (box or label):
            entry.parse_log.empty_image_counts["images with no box"] += 1
            return [image.with_annotations()]
        degrees = sum(read_angle(cells[unit], unit) for unit in ("degrees", "radians") if unit in cells)
        if box and degrees and are_normalised([box]):
            raise ValueError("a rotated box is in fractions of the image size. Give it in pixels.")
        return [image.with_annotations(Annotation(clean_label(label), box and rotate_box(box, degrees)))]

    def _parse_image_reference(self, cells: dict[str, str]) -> AnnotatedImage:
        """Return the image that the path cell refers to: a file, `file#frame`, or an array's row number."""
        if not (path := unescape_cell(cells["path"])):
            raise ValueError("the path is empty. Fill it in, or delete the row.")
        is_number = re.fullmatch(r"\d{1,18}(\.0)?", path)
        if is_number and (self._numbers_are_rows or not os.path.isfile(self._resolve_image(path))):
            row_index = int(path.removesuffix(".0"))
            return self._resolve_array_row(row_index, cells.get("array", ""), cells.get("checksum", ""))
        name, _, frame = path.rpartition("#")
        if not (frame.isdecimal() and is_image_name(name)):
            name, frame = path, cells.get("frame", "") if supports_multiple_frames(path) else ""
        if not re.fullmatch(r"(\d{1,9}(\.0)?)?", frame):
            raise ValueError(f"the frame '{frame}' is not a whole number. The first frame is 0.")
        return AnnotatedImage(self._resolve_image(name), frame=int(float(frame)) if frame else None)

"""Parses a table's boxes, in any coordinate layout and any locale's number format."""

import math
import re
import unicodedata
from collections.abc import Iterable, Sequence

from dirl.data.formats.columns import NUMBER, QUADRILATERAL
from dirl.data.formats.shapes import MAX_COORDINATE
from dirl.data.samples import Box

_THOUSANDS_GROUPED = re.compile(r"-?[1-9]\d?([.,])\d{3}")
ROUNDING_TOLERANCE = 0.01  # how far a normalised coordinate may be outside [0, 1]


def infer_decimal_marks(cells: Iterable[str], delimiter: str) -> dict[str, bool]:
    """Return whether "." and "," are decimal marks. Omit a mark that `cells` and `delimiter` do not determine."""
    unambiguous_cells = (cell for cell in cells if not _THOUSANDS_GROUPED.fullmatch(cell))
    observed_marks = {match[0] for cell in unambiguous_cells if (match := re.search(r"[.,](?=\d+$)", cell))}
    if observed_marks:
        return {mark: mark in observed_marks for mark in ".,"}
    return {} if delimiter == ";" else {".": True}


def read_box(layout: Sequence[str], cells: list[str], decimal_marks: dict[str, bool]) -> Box | None:
    """Return the box in the table's units, from one cell per role in `layout`, or None if all `cells` are empty."""
    if not any(cells):
        return None
    try:
        if len(cells) == 1:
            x, y, w, h = map(float, NUMBER.findall(cells[0]))
        elif tuple(layout) == QUADRILATERAL:
            values = [_parse_number(cell, decimal_marks) for cell in cells]
            (x, *_, right), (y, *_, bottom) = sorted(values[::2]), sorted(values[1::2])
            w, h = right - x if math.isfinite(sum(values)) else math.nan, bottom - y
        else:
            x, y, w, h = (_parse_number(cell, decimal_marks) for cell in cells)
    except ValueError:
        x = y = w = h = float("nan")
    if layout[-1] in ("y2", "xyxy"):
        w, h = w - x, h - y
    if layout[0] == "cx":
        x, y = x - w / 2, y - h / 2
    for cell in cells:
        if (match := _THOUSANDS_GROUPED.fullmatch(cell)) and match[1] not in decimal_marks:
            raise ValueError(f"'{cell}' could be thousands or decimals. Write it without a separator, or append a 0.")
    if not all(abs(value) < MAX_COORDINATE for value in (x, y, w, h)) or min(w, h) < 0:
        raise ValueError(
            f"the box {cells} is not four numbers with a size of 0 or more. Give {', '.join(layout)} in pixels."
        )
    return Box(x, y, w, h)


def read_angle(cell: str, unit: str) -> float:
    """Return the angle in `cell` in degrees. `unit` is its column's role, `degrees` or `radians`."""
    try:
        angle = float(cell.removesuffix("°").replace(",", ".").replace("−", "-") or 0)
    except ValueError:
        angle = math.nan
    if not abs(angle) < MAX_COORDINATE:
        raise ValueError(f"the angle '{cell}' is not a number. Give it in {unit}.")
    return math.degrees(angle) if unit == "radians" else angle


def _parse_number(text: str, decimal_marks: dict[str, bool]) -> float:
    if text.isdecimal():
        return float(text)
    text = re.sub(r"[\s'’]|px$", "", unicodedata.normalize("NFKC", text)).replace("−", "-")
    if (match := _THOUSANDS_GROUPED.fullmatch(text)) and not decimal_marks.get(match[1]):
        return float(text.replace(match[1], ""))
    # If there are several marks, the last is the decimal mark.
    return float(re.sub(r"[.,](?=.*[.,])", "", text).replace(",", "."))


def are_normalised(boxes: list[Box]) -> bool:
    """Return whether `boxes` are in fractions of the image size. No box in pixels has only values up to 1."""
    return all(max(box) <= 1 + ROUNDING_TOLERANCE for box in boxes) and any(0 < box.w < 1 for box in boxes)


def may_be_centres(boxes: list[Box]) -> bool:
    """Return whether the normalised `boxes` would also be inside the image if x and y were centres, as in YOLO."""
    return all(box.x - box.w / 2 >= -ROUNDING_TOLERANCE and box.y - box.h / 2 >= -ROUNDING_TOLERANCE for box in boxes)

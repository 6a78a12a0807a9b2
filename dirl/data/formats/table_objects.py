"""Parses the table cells that hold a structure: Hugging Face's `objects`, and lists of labels."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter

from dirl.data.formats.annotated_image import Annotation
from dirl.data.formats.annotations import record_unused_attributes
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label
from dirl.data.formats.table_boxes import read_box

BOX_KEYS = ("bbox", "bboxes", "box", "boxes")
LABEL_KEYS = (
    *("category_name", "class_name", "name", "names", "label", "labels"),
    *("category", "categories", "class", "classes", "category_id", "class_id"),
)
_OBJECTS = TypeAdapter(dict[str, list[Any]] | list[dict[str, Any]])
_BOX = TypeAdapter(tuple[float, float, float, float])
_NUMBER = r"-?\d{1,9}(\.\d+)?"
# Four numbers in a row, a JSON structure or a location token.
_STRUCTURED_LABEL = re.compile(rf"(?<![\w.])({_NUMBER}[,;\s\"]+){{3}}{_NUMBER}(?![\w.])|^\[?\s*\{{\s*['\"]|<loc_?\d+>")


def parse_structure(cell: str) -> Any:
    """Return the value of `cell`, which is JSON or, as pandas writes it, a Python literal."""
    try:
        return json.loads(cell)
    except ValueError, RecursionError:
        try:
            with warnings.catch_warnings(action="ignore"):
                return ast.literal_eval(cell)
        except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
            raise ValueError(f"'{cell:.60}' is neither JSON nor a Python literal") from None


def parse_objects(entry: Entry, cell: str, layout: Sequence[str]) -> list[Annotation]:
    """Return the objects in `cell`: a list of records, or a record of lists. `layout` defines each box's numbers."""
    objects = _OBJECTS.validate_python(parse_structure(cell or "[]"))
    if isinstance(objects, dict):
        if len({*map(len, objects.values())}) > 1:
            raise ValueError(f"its lists {', '.join(objects)} differ in length")
        objects = [dict(zip(objects, values, strict=True)) for values in zip(*objects.values(), strict=True)]
    annotations = []
    for item in objects:
        box_key = next((key for key in BOX_KEYS if key in item), BOX_KEYS[0])
        label = item.get(label_key := next((key for key in LABEL_KEYS if key in item), ""))
        if isinstance(label, list | dict):
            raise ValueError(f"its {label_key} is not one name or number")
        box = read_box(layout, [f"{value:f}" for value in _BOX.validate_python(item[box_key])], {".": True})
        is_crowd = bool(item.get("iscrowd"))
        annotations.append(Annotation(None if label is None else clean_label(str(label)), box, is_crowd=is_crowd))
        used_keys = (box_key, label_key, "id", "area", "iscrowd", "segmentation")
        record_unused_attributes(entry, {key: value for key, value in item.items() if key not in used_keys})
    return annotations


def parse_label_cell(cell: str) -> str:
    """Return the label in `cell`, which may be a list of one or none. Raise `ValueError` if it holds more."""
    if _STRUCTURED_LABEL.search(cell):
        raise ValueError(
            f"the label '{cell:.60}' holds coordinates or a structure that dirl does not read. "
            "Give the columns path,label,x,y,w,h, or export the annotations as COCO."
        )
    if not re.fullmatch(r"\[\s*(['\"\d].*)?\]", cell):
        return cell
    try:
        labels = parse_structure(cell)
    except ValueError:  # a name in brackets, such as [3 mm]
        return cell
    if len(labels) > 1:
        raise ValueError(f"the label {cell:.60} lists several classes, and dirl predicts one. Keep one.")
    return str(labels[0]) if labels else ""

"""DOTA's label files, which Roboflow exports as "YOLOv5 oriented bounding boxes". `yolo` pairs them with images."""

import re
from collections.abc import Iterable
from pathlib import Path

from dirl.data.formats.annotated_image import Annotation
from dirl.data.formats.annotations import record_unused_attributes, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import polygon_to_box

LABEL_DIRECTORY = "labelTxt"
# Four corners in pixels, a class name and a difficulty, separated by single spaces.
_ROW = re.compile(r"((?:-?[\d.]+(?:e[-+]?\d+)? ){8})(.+?)(?: ([012]))?")
_METADATA_PREFIXES = ("imagesource:", "gsd:")


def has_dota_rows(directory: Path, lines: Iterable[str]) -> bool:
    """Return whether the label files in `directory`, whose lines are `lines`, are in this format."""
    match = _match_row(next((line for line in lines if not line.startswith(_METADATA_PREFIXES)), ""))
    return directory.name == LABEL_DIRECTORY or bool(match and match[2][0].isalpha())


def parse_dota_rows(entry: Entry, file: Path, lines: list[str]) -> tuple[Annotation, ...]:
    """Return the bounding box of the quadrilateral on each of `lines`, which are the non-empty lines of `file`."""
    annotations = []
    with translate_parse_errors(file, "DOTA text"):
        for line in (line for line in lines if not line.startswith(_METADATA_PREFIXES)):
            if not (match := _match_row(line)):
                raise ValueError(f"'{line:.60}' is not four corners and a class")
            record_unused_attributes(entry, {"difficult": match[3]})
            annotations.append(Annotation(clean_label(match[2]), polygon_to_box([*map(float, match[1].split())])))
    return tuple(annotations)


def _match_row(line: str) -> re.Match[str] | None:
    return _ROW.fullmatch(" ".join(line.split()))

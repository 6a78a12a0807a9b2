"""Parsing of JSON and XML annotation files, with validation against each format's schema."""

import io
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError

from dirl.data.formats.entry import Entry
from dirl.data.formats.text import read_text
from dirl.errors import DirlError, get_first_line

# The default values that labelling tools write for an attribute that was never set.
UNSET_VALUES: tuple[object, ...] = (
    *(None, False, [], {}),
    *("", "0", "0.0", "false", "no", "False", "Unspecified", "__undefined__"),
)
# The exceptions that malformed content raises.
PARSE_ERRORS = (KeyError, ValueError, TypeError, IndexError, OverflowError, RecursionError, ElementTree.ParseError)
# Keys of `ParseLog.skipped_counts` that both a format and the flattening use.
OCCLUDED_BOXES = "boxes whose occlusion exceeds data.boxes.max_occlusion"
CROWD_BOXES = "crowd boxes"
_JSON_OBJECT = TypeAdapter(dict[str, Any])


class AnnotationSchema(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, allow_inf_nan=False)


@contextmanager
def translate_parse_errors(file: Path | str, format_name: str) -> Iterator[None]:
    """Convert an exception from malformed content to a `DirlError` that names `file` and `format_name`."""
    try:
        yield
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "the file"
        raise DirlError(f"{file} is not {format_name} ({location}: {first_error['msg']}). Export it again.") from None
    except KeyError as error:
        raise DirlError(f"{file} is not {format_name} ({error} is missing). Export it again.") from None
    except PARSE_ERRORS as error:
        raise DirlError(f"{file} is not {format_name} ({get_first_line(error):.200}). Export it again.") from None


def read_json[Content](entry: Entry, file: Path, schema: TypeAdapter[Content]) -> Content:
    return schema.validate_python(json.loads(read_text(entry, file)))


def read_json_lines(entry: Entry, file: Path) -> dict[int, dict[str, Any]]:
    """Return the JSON object on each non-empty line of `file`, by line number."""
    records = {}
    for line_number, line in enumerate(io.StringIO(read_text(entry, file), newline=None), 1):
        if line.strip():
            with translate_parse_errors(f"{file}, line {line_number},", "a JSON object"):
                records[line_number] = _JSON_OBJECT.validate_python(json.loads(line))
    return records


def read_xml(entry: Entry, file: Path) -> ElementTree.Element:
    text = read_text(entry, file)
    if "<!ENTITY" in text:
        raise ValueError("it defines entities, which no labelling tool does")
    return ElementTree.fromstring(text.lstrip())


def record_unused_attributes(entry: Entry, attributes: Mapping[str, Any]) -> None:
    """Log the names of the `attributes` of a box or image that are set, so that they are reported as unused."""
    entry.parse_log.unused_attributes.update(name for name, value in attributes.items() if value not in UNSET_VALUES)


def parse_frame_size(width: str | float | None, height: str | float | None) -> tuple[int, int] | None:
    """Return the (width, height) that boxes refer to, or None. Tools write 0 or nothing for an unknown size."""
    size = round(float(width or 0)), round(float(height or 0))
    return size if min(size) > 0 else None

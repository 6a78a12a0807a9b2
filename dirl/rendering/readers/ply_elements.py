"""Parse an ASCII or binary PLY file into the properties of its elements."""

import re
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.rendering.readers.model import EXPORT_HINT, IndexArray, MeshError
from dirl.rendering.readers.text import decode_text, parse_numbers

# The other type names, such as uint8 and float32, are also NumPy's.
TYPE_CODES = {"char": "i1", "uchar": "u1", "short": "i2", "ushort": "u2", "int": "i4", "uint": "u4", "float": "f4"}
TYPE_PATTERN = r"(u?(?:char|short|int(?:8|16|32|64)?)|float(?:16|32|64)?|double)"


class Column(NamedTuple):
    """The values of one property, for all rows of an element."""

    values: NDArray[Any]  # concatenated, for a list property
    lengths: IndexArray  # the number of values in each row
    declared_type: np.dtype[Any]


class _Property(NamedTuple):
    name: str
    value_type: np.dtype[Any]
    length_type: np.dtype[Any] | None  # None for a scalar


def parse_ply(content: bytes) -> tuple[dict[str, dict[str, Column]], list[str]]:
    """Return the columns of each element by name, and the header's lines."""
    binary_format = re.search(rb"(?i)[\r\n]\s*format\s+binary_(little|big)_endian", content[:10_000])
    if not binary_format:
        content = decode_text(content).encode(errors="surrogateescape")
    if not re.match(rb"(?i)(\xef\xbb\xbf)?\s*ply\s", content):
        raise MeshError("is not a PLY file: it does not start with 'ply'.")
    if not (header_end := re.search(rb"(?i)[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r|$)", content)):
        raise MeshError(f"is truncated: its header has no 'end_header'. {EXPORT_HINT}")
    header, data = decode_text(content[: header_end.start()]).split("\n"), content[header_end.end() :]
    if binary_format:
        byte_order = "<" if binary_format[1].lower() == b"little" else ">"
    else:
        # As an array of doubles, ASCII data is parsed by the same code as binary data.
        text = re.sub(r"(?m)(#|^comment).*", "", data.decode(errors="replace"))
        byte_order, data = None, parse_numbers(text).tobytes()
    elements, offset = {}, 0
    for name, row_count, properties in _parse_header(header):
        try:
            elements[name], offset = _read_element(data, offset, row_count, properties, byte_order)
        except ValueError, OverflowError:
            raise MeshError(
                f"is truncated or damaged: it has fewer than the {row_count:,} '{name}' elements that its header "
                f"declares. {EXPORT_HINT}"
            ) from None
    if data[offset:].strip(b"\0 \r\n" if byte_order else b""):
        raise MeshError(f"is damaged: it has more data than its header declares. {EXPORT_HINT}")
    return elements, header


def _parse_header(lines: list[str]) -> list[tuple[str, int, list[_Property]]]:
    elements: list[tuple[str, int, list[_Property]]] = []
    for line in (" ".join(line.lower().split()) for line in lines):
        if match := re.fullmatch(r"element (\S+) (\d+)", line):
            elements.append((match[1], int(match[2]), []))
        elif elements and (match := re.fullmatch(rf"property (?:list {TYPE_PATTERN} )?{TYPE_PATTERN} (\S+)", line)):
            length_type = np.dtype(TYPE_CODES.get(match[1], match[1])) if match[1] else None
            elements[-1][2].append(_Property(match[3], np.dtype(TYPE_CODES.get(match[2], match[2])), length_type))
        elif line.startswith(("element", "property")):
            raise MeshError(f"is damaged: its header has the invalid line {line[:60]!r}. {EXPORT_HINT}")
    return elements


def _read_element(
    data: bytes, offset: int, row_count: int, properties: list[_Property], byte_order: str | None
) -> tuple[dict[str, Column], int]:
    """Return the columns of the element at `offset`, and its end offset. Raise ValueError if `data` is too short."""

    def get_stored_type(declared_type: np.dtype[Any]) -> np.dtype[Any]:
        return declared_type.newbyteorder(byte_order) if byte_order else np.dtype(float)  # type: ignore[arg-type]

    def read_row(position: int) -> tuple[list[NDArray[Any]], int]:
        row = []
        for _, value_type, length_type in properties:
            length = 1
            if length_type is not None:
                stored_length = np.frombuffer(data, get_stored_type(length_type), 1, position)
                length, position = int(stored_length[0]), position + stored_length.nbytes
            if length < 0:
                raise ValueError(f"The list length {length} is negative.")
            row.append(np.frombuffer(data, get_stored_type(value_type), length, position))
            position += row[-1].nbytes
        return row, position

    if not row_count or not properties:
        return {}, offset
    if row_count > len(data):
        raise ValueError(f"{len(data)} bytes cannot hold {row_count} rows.")
    first_row, first_end = read_row(offset)
    end = offset + row_count * (first_end - offset)
    # Usually every row has the list lengths of the first, and the element is one structured array.
    if end <= len(data):
        fields: list[Any] = []
        for index, (item, values) in enumerate(zip(properties, first_row, strict=True)):
            fields += [] if item.length_type is None else [(f"length{index}", get_stored_type(item.length_type))]
            fields.append((f"values{index}", values.dtype, values.shape))
        table = np.frombuffer(data, np.dtype(fields), row_count, offset)
        if all((table[name] == table[name][0]).all() for name, *_ in fields if name.startswith("length")):
            return {
                item.name: Column(table[f"values{index}"].ravel(), np.full(row_count, len(values)), item.value_type)
                for index, (item, values) in enumerate(zip(properties, first_row, strict=True))
            }, end
    rows = []
    for _ in range(row_count):
        row, offset = read_row(offset)
        rows.append(row)
    return {
        item.name: Column(np.concatenate(arrays), np.array([*map(len, arrays)]), item.value_type)
        for item, arrays in zip(properties, zip(*rows, strict=True), strict=True)
    }, offset

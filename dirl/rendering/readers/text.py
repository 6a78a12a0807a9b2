"""Decode the text of a mesh file, and parse its numbers."""

import json
import re

import numpy as np

from dirl.rendering.readers.model import EXPORT_HINT, FloatArray, MeshError


def decode_text(content: bytes) -> str:
    """Return `content` as text with LF line endings.

    Keywords and numbers are ASCII in every legacy encoding, so bytes that are not UTF-8 are kept as surrogates.
    """
    text = content.decode(json.detect_encoding(content), "surrogateescape").removesuffix("\0").removesuffix("\x1a")
    if "\0" in text:
        raise MeshError(f"is damaged, or is not the text format that its name says: it has NUL bytes. {EXPORT_HINT}")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_numbers(text: str) -> FloatArray:
    """Parse whitespace-separated numbers. Exporters that follow the system's locale write decimal commas."""
    if "," in text:
        text = re.sub(r"(?<=\d),(?=\d)", ".", text)
    try:
        return np.array(text.split(), dtype=float)
    except ValueError as error:
        token = str(error).partition(": ")[2][:40]
        raise MeshError(f"is damaged: it has {token} where a number is expected. {EXPORT_HINT}") from None


def parse_rows(lines: list[str], min_width: int, max_width: int, name: str) -> FloatArray:
    """Return the first `max_width` numbers of each of `lines`, padded with infinity. `name` describes one line."""
    widths = np.array([len(line.split()) for line in lines], dtype=int)
    if (widths < min_width).any():
        line = lines[int((widths < min_width).argmax())].strip()[:60]
        raise MeshError(f"is truncated or damaged: the {name} '{line}' has under {min_width} values. {EXPORT_HINT}")
    values, columns = parse_numbers(" ".join(lines)), np.arange(max_width)
    is_present = columns < widths[:, None]
    rows = np.full(is_present.shape, np.inf)
    rows[is_present] = values[((widths.cumsum() - widths)[:, None] + columns)[is_present]]
    return rows

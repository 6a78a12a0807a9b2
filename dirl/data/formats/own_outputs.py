"""Recognises dirl's own outputs by their content, so that they are not read as data. Names alone prove nothing."""

import os
import re
from collections.abc import Container

# The keyword and text of the PNG chunk that marks a sample sheet, a contact sheet or a plot.
FIGURE_TEXT_CHUNK = ("Software", "dirl figure")
_FIGURE_MARKER = ("tEXt" + "\0".join(FIGURE_TEXT_CHUNK)).encode()
OVERLAY_COMMENT = b"dirl overlay"  # the JPEG comment of a frame with its boxes drawn
COCO_DESCRIPTION = "dirl predictions"  # the first value in a detector's COCO file
_COMPARISON_HEADER = b"recipe,method,accuracy,deviation,lowest,highest,"
# `train`, `eval` and `shift` require an empty directory, so all of it is theirs. These files identify one.
_DIRECTORY_MARKERS = {
    "run.json": re.compile(rb'"versions": \{[^{}]*"dirl":'),
    "metrics.json": re.compile(rb'\A\{\s*"format": \d+,\s*"(temperature|threshold)": [^,]+,\s*"predicted":'),
    "projector_config.pbtxt": re.compile(rb'image_path: "embeddings/sprite\.jpg"'),
}
FILE_HEAD_BYTES, MAX_MARKER_FILE_BYTES = 128, 1 << 22


def is_output_directory(path: str, child_names: Container[str]) -> bool:
    """Return whether the directory `path` is a run, finished or not, or the output of `eval` or `shift`."""
    return any(
        name in child_names and marker.search(_read_head(os.path.join(path, name), MAX_MARKER_FILE_BYTES))
        for name, marker in _DIRECTORY_MARKERS.items()
    )


def is_output_file(path: str) -> bool:
    """Return whether `path` is a figure, an overlay, a COCO file or a comparison table that dirl wrote."""
    if path.endswith("comparison.csv"):
        return _COMPARISON_HEADER in _read_head(path, FILE_HEAD_BYTES)
    if path.endswith(".json"):
        return f'"description": "{COCO_DESCRIPTION}"'.encode() in _read_head(path, FILE_HEAD_BYTES)
    if path.endswith(".jpg"):
        return OVERLAY_COMMENT in _read_head(path, FILE_HEAD_BYTES)
    return path[-4:].lower() == ".png" and _FIGURE_MARKER in _read_head(path, FILE_HEAD_BYTES)


def _read_head(path: str, byte_count: int) -> bytes:
    """Return the first `byte_count` bytes of `path`, or none if it is unreadable, which its reader then reports."""
    if not os.path.isfile(path):  # reading a pipe would block forever
        return b""
    try:
        with open(path, "rb", buffering=0) as stream:
            return stream.read(byte_count)
    except OSError:
        return b""

"""Hugging Face's `imagefolder`: a table named `metadata.jsonl` or `metadata.csv`, with a `file_name` column."""

import re
from pathlib import Path

from dirl.data.formats import table
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.unknown_formats import is_geometry_key
from dirl.errors import DirlError

FILE_NAMES = ("metadata.jsonl", "metadata.csv")
SIGNATURE = re.compile(rb"file_name")


def matches_format(entry: Entry) -> bool:
    return bool(_find_metadata_files(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    return table.read_tables(entry, _find_metadata_files(entry))


def _find_metadata_files(entry: Entry) -> list[Path]:
    files = [Path(entry.join_path(file)) for file in entry.files if file.rpartition("/")[2] in FILE_NAMES]
    return [file for file in files if _states_annotations(entry, file)]


def _states_annotations(entry: Entry, file: Path) -> bool:
    """Return whether `file` has labels or boxes. If it has only captions, the directories are the classes."""
    try:
        probed = table.probe_table(entry, file)
    except DirlError:  # a damaged file is claimed, so that reading it reports the cause
        return file in entry.find_documents(file.name, SIGNATURE)
    return "file_name" in probed.header and (
        bool(probed.columns.keys() - {"path", "split", "frame"}) or any(map(is_geometry_key, probed.header))
    )

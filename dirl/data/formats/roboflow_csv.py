"""Roboflow's tables: `_annotations.csv` in the TensorFlow or RetinaNet layout, and the multi-label `_classes.csv`."""

import re
from pathlib import Path

from dirl.data.formats import table
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.one_hot_labels import ROBOFLOW_CLASS_FILE
from dirl.data.formats.table_header import ROBOFLOW_BOX_FILE

# A semantic segmentation export also has a `_classes.csv`, which lists pixel values.
_MULTI_LABEL_SIGNATURE = re.compile(rb"\A\W*filename", re.IGNORECASE)


def matches_format(entry: Entry) -> bool:
    return bool(_find_tables(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    return table.read_tables(entry, _find_tables(entry))


def _find_tables(entry: Entry) -> list[Path]:
    if not entry.files:  # a table that is given as a file is read as any other
        return []
    files = [Path(entry.join_path(file)) for file in entry.files if file.rpartition("/")[2] == ROBOFLOW_BOX_FILE]
    multi_label_files = entry.find_documents(ROBOFLOW_CLASS_FILE, _MULTI_LABEL_SIGNATURE)
    return files or [file for file in multi_label_files if file.name == ROBOFLOW_CLASS_FILE]

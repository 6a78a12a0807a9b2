"""One image per class, with the class name as the file name: `bolt.png`, `nut.png`."""

import os
import re
from collections import defaultdict

from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label
from dirl.errors import format_examples

# The file names that cameras, phones and renderers generate.
_SERIAL_NAME = re.compile(
    r"(.*[\W_])?(img|image|dsc[nf]?|pxl|photo|pic|picture|frame|render|rgb|screenshot|capture|step|scan|untitled)"
    r"[\W_]*\d.*|.*[0-9a-f]{12}.*|\d{4}-?\d\d-?\d\d.*|0\d{3,}",
    re.IGNORECASE,
)


def are_class_names(entry: Entry, image_files: list[str]) -> bool:
    """Return whether the stems of `image_files` are class names rather than serial numbers."""
    if entry.format == "named_files":
        return True
    if not entry.role.requires_labels or entry.format != "auto" or any("/" in file for file in image_files):
        return False
    stems = [_get_stem(file) for file in image_files]
    if entry.role.real:
        return bool(stems) and set(stems) <= set(entry.classes)
    numbers_by_affixes = defaultdict(set)
    for stem in stems:
        if match := re.fullmatch(r"(.*?)(\d{1,9})(\D*)", stem):
            numbers_by_affixes[match[1], match[3]].add(int(match[2]))
    is_sequential = any(numbers >= {1, 2} or numbers >= {0, 1} for numbers in numbers_by_affixes.values())
    return not is_sequential and not any(map(_SERIAL_NAME.fullmatch, stems))


def infer_file_labels(entry: Entry, image_files: list[str]) -> dict[str, str | None]:
    """Return the label of each of `image_files`, which is its stem."""
    if len(image_files) > 1:
        names = format_examples([*map(_get_stem, image_files)], 6)
        entry.add_note(f"each file in {entry.name} is the class that it names: {names}.")
    return {file: _get_stem(file) or None for file in image_files}


def _get_stem(file: str) -> str:
    return clean_label(os.path.splitext(os.path.basename(file))[0]) or ""

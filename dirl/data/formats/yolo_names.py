"""Finds the class names of a YOLO dataset, in its YAML file or in a text file with a name on each line."""

import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from dirl.data.formats.annotations import translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label, fold_name
from dirl.data.formats.text import read_text
from dirl.errors import DirlError, get_first_line

CLASS_NAMES_FILE = re.compile(r".*\.names|_darknet\.labels|(_?classes|labels|class_names|classes\.names)\.txt", re.I)
MIN_SEARCH_LEVELS = 3  # directories searched for class names, from the label directory upwards


class ClassList(NamedTuple):
    names: dict[int, str | None]  # by class index
    file: Path | None = None
    has_keypoints: bool = False


def find_class_names(
    entry: Entry, label_directory: Path, explicit_configs: list[Path], used_indices: Collection[int]
) -> ClassList:
    """Return the class names for `label_directory`. Raise `DirlError` if two files disagree on one of `used_indices`.

    The user selects a file by giving it as the entry, in `explicit_configs`. A disagreement is then only a note.
    """
    class_lists = list(_read_class_lists(entry, label_directory, explicit_configs))
    # Among the files that name the most classes in use, the YAML file, which is last, has priority.
    selected = max(
        class_lists[::-1],
        key=lambda candidate: (candidate.file in explicit_configs, len(candidate.names.keys() & set(used_indices))),
        default=ClassList({}),
    )
    for other in class_lists:
        for index in sorted(selected.names.keys() & other.names.keys() & set(used_indices)):
            name, other_name = selected.names[index] or "", other.names[index] or ""
            if fold_name(name) != fold_name(other_name):
                conflict = f"the class {index} is '{name}' in {selected.file} and '{other_name}' in {other.file}."
                if not explicit_configs:
                    raise DirlError(f"{conflict} Correct or delete the file that is wrong.")
                entry.add_note(f"{conflict} The first is used.")
                break
    return selected._replace(has_keypoints=any(candidate.has_keypoints for candidate in class_lists))


def _read_class_lists(entry: Entry, label_directory: Path, explicit_configs: list[Path]) -> Iterator[ClassList]:
    """Yield the nearest text files of class names, then the nearest YAML file, which ends the search."""
    depth, has_text_files = len(label_directory.parts) - len(entry.path.parts), False
    for directory in [label_directory, *label_directory.parents][: max(MIN_SEARCH_LEVELS, depth + 1)]:
        # The files above the entry may belong to another dataset, so they are only a fallback.
        if has_text_files and not directory.is_relative_to(entry.path if entry.files else entry.path.parent):
            break
        for name in () if has_text_files else sorted(filter(CLASS_NAMES_FILE.fullmatch, os.listdir(directory))):
            lines = read_text(entry, directory / name).rstrip().splitlines()
            has_text_files = True
            yield ClassList(dict(enumerate(map(clean_label, lines))), directory / name)
        if not explicit_configs and (config_files := find_config_files(entry, directory)):
            for file in config_files[:1] if config_files[0].stem == "data" else config_files[::-1]:
                yield _read_config_names(entry, file)
            return
    yield from (_read_config_names(entry, file) for file in explicit_configs)


def _read_config_names(entry: Entry, file: Path) -> ClassList:
    config = read_config(entry, file)
    with translate_parse_errors(file, "a YOLO dataset"):
        names = config["names"]
        pairs = list(names.items() if isinstance(names, dict) else enumerate(names))
        if isinstance(names, str) or not all(isinstance(name, str) for _, name in pairs):
            raise ValueError("names is not a list of names")
        return ClassList({int(index): clean_label(name) for index, name in pairs}, file, "kpt_shape" in config)


def find_config_files(entry: Entry, directory: Path) -> list[Path]:
    """Return the YAML files in `directory` that define `names`, with `data.yaml` first."""
    files = sorted((*directory.glob("*.yaml"), *directory.glob("*.yml")), key=lambda file: (file.stem != "data", file))
    return [file for file in files if file.is_file() and "names" in read_config(entry, file, strict=False)]


def read_config(entry: Entry, file: Path, strict: bool = True) -> dict[str, Any]:
    """Load every value as a string, so that a class may be named `no` or `007`.

    Without `strict`, return {} for a file that has no `names` key.
    """
    if not strict and not re.search(rb"(?m)^\W*names\W*:", file.read_bytes().replace(b"\0", b"")):
        return {}
    try:
        content = yaml.load(read_text(entry, file), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DirlError(f"{file} is not YAML ({get_first_line(error)}). Correct its syntax.") from None
    if not isinstance(content, dict) or "names" not in content:
        raise DirlError(f"{file} is not a YOLO dataset, as it has no 'names'. Give the dataset's directory.")
    return content

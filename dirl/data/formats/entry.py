"""The `Format` protocol and its input, an `Entry`. A format is a module with the protocol's two functions."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Protocol

from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.names import list_files
from dirl.data.role import Role
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig

SNIFF_BYTES = 8192  # read from each end of a file to detect its format


@dataclass
class ParseLog:
    """What a format used, skipped and inferred. The listing reports every file that is not accounted for here."""

    used_files: set[str] = field(default_factory=set)  # files that were read, or that are redundant with those
    skipped_paths: list[str] = field(default_factory=list)  # hidden names, and links to directories already listed
    output_paths: list[str] = field(default_factory=list)  # the files and directories that dirl wrote
    skipped_counts: Counter[str] = field(default_factory=Counter)  # by description, such as "crowd boxes"
    unused_attributes: set[str] = field(default_factory=set)  # of boxes or images, other than the class
    splits: dict[str, str] = field(default_factory=dict)  # by image path, if the annotations state the split
    relocated_images: dict[str, str] = field(default_factory=dict)  # the actual path, by the path in the annotations
    selected_split: str = ""  # the split that was read, if there are several
    detected_encodings: dict[str, str] = field(default_factory=dict)  # the code page and some decoded words, by file
    # Classification drops the images that have no annotation, so it reports them as skipped and ignores their splits.
    empty_image_counts: Counter[str] = field(default_factory=Counter)
    empty_image_splits: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """One data input that the user specified, with the configuration for reading it."""

    name: str  # a path, or the name of a dataset
    role: Role
    config: DataConfig
    report: ValidationReport
    target: Sequence[Sample] = ()  # the samples that a table's row numbers refer to
    classes: Sequence[str] = ()  # the class names, if they are already known

    @property
    def path(self) -> Path:
        return Path(self.name)

    @property
    def include(self) -> str | None:
        return self.config.target_include if self.role.real else self.config.source_include

    @property
    def format(self) -> str:
        return self.config.target_format if self.role.real else self.config.source_format

    @cached_property
    def parse_log(self) -> ParseLog:
        return ParseLog()

    @cached_property
    def files(self) -> list[str]:
        """The relative paths of all files under `path`. Empty if `path` is not a directory."""
        log = self.parse_log
        return list_files(self.path, log.skipped_paths, log.output_paths) if self.path.is_dir() else []

    def join_path(self, file: str) -> str:
        """Return the full path of `file`, an element of `files`."""
        return os.path.join(self.name, file.replace("/", os.sep))

    def has_suffix(self, *suffixes: str) -> bool:
        """Return whether `path` is a file with one of the lower-case `suffixes`."""
        return self.path.suffix.lower() in suffixes and not self.path.is_dir()

    def find_documents(self, suffix: str, signature: re.Pattern[bytes]) -> list[Path]:
        """Return the files at or under `path` that end with `suffix` and match `signature` near their start or end."""
        if self.has_suffix(suffix):
            files = [self.name]
        else:
            files = [self.join_path(file) for file in self.files if file.lower().endswith(suffix)]
        return [Path(file) for file in files if os.path.isfile(file) and signature.search(read_head_and_tail(file))]

    def add_note(self, text: str) -> None:
        """Append `text` to `report.notes`, prefixed with the role's name."""
        self.report.notes.append(f"{self.role.name}: {text}")


def read_head_and_tail(file: str) -> bytes:
    """Return the first and the last `SNIFF_BYTES` of `file`."""
    with open(file, "rb") as stream:
        head = stream.read(SNIFF_BYTES)
        stream.seek(max(len(head), os.fstat(stream.fileno()).st_size - SNIFF_BYTES))
        return (head + stream.read()).replace(b"\0", b"")  # so that ASCII patterns match UTF-16


class Format(Protocol):
    def matches_format(self, entry: Entry) -> bool:
        """Return whether `entry` is in this format."""

    def list_images(self, entry: Entry) -> list[AnnotatedImage]:
        """Return each image of `entry` with all its annotations, including images that have none. Decode no image.

        Report invalid input by raising `DirlError` or by appending to `entry.report`.
        """

"""Datasets with train, validation and test splits. Each role reads one split, and a split name is never a class."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.text import read_text
from dirl.data.samples import Sample
from dirl.errors import format_examples

_SPLIT_WORD = r"(?P<train>train(ing|val)?)|(?P<val>val(id(ation)?)?|eval(uation)?|dev)|(?P<test>test(ing)?|holdout)"
_STRICT_SPLIT_NAME = re.compile(rf"({_SPLIT_WORD})[\W_]?(set|data|images?|imgs?|split|pbr|\d{{4}})?")
# Such as seg_train and test_primesense. A class may be named test_tube, so these count only if all siblings match.
_LOOSE_SPLIT_NAME = re.compile(rf"(.*[\W_])?({_SPLIT_WORD})(set|data)?([\W_\d].*)?")
SPLIT_PRIORITY = {"train": ("train", "val", "test"), "test": ("test", "val", "train")}

DirectoryParts = tuple[str, ...]


def parse_split_name(name: str, strict: bool = False) -> str | None:
    """Return "train", "val" or "test" if `name` denotes that split, or else None."""
    match = _STRICT_SPLIT_NAME.fullmatch(name.lower()) or (
        None if strict else _LOOSE_SPLIT_NAME.fullmatch(name.lower())
    )
    return match and next(kind for kind in SPLIT_PRIORITY["train"] if match[kind])


def find_split_levels(directories: Iterable[DirectoryParts]) -> dict[DirectoryParts, int | None]:
    """Return the index of the part that names each directory's split. Next to `bus`, `train` is a class."""
    directories, children = set(directories), defaultdict(set)
    for parts in directories:
        for level, part in enumerate(parts):
            children[parts[:level]].add(part)
    split_parents = {parent for parent, names in children.items() if _are_splits(names)}
    return {
        parts: next((level for level in range(len(parts)) if parts[:level] in split_parents), None)
        for parts in directories
    }


def _are_splits(names: set[str]) -> bool:
    strict_kinds, loose_kinds = ({parse_split_name(name, strict) for name in names} for strict in (True, False))
    return (
        None not in strict_kinds or len(strict_kinds - {None}) > 1 or (None not in loose_kinds and len(loose_kinds) > 1)
    )


def read_split_lists(entry: Entry, images: list[AnnotatedImage]) -> None:
    """Log the splits of `images` from list files such as `ImageSets/Main/val.txt`, as in Pascal VOC and Darknet."""
    split_files = [
        PurePosixPath(file)
        for file in entry.files
        if file.endswith(".txt") and re.search(r"^[^/]*$|ImageSets/(Main/|Segmentation/)?[^/]*$", file)
    ]
    splits_by_path_end: dict[tuple[str, ...], str] = {}
    # Later files override earlier ones: trainval.txt repeats train.txt and val.txt, and Main has the highest priority.
    for file in sorted(split_files, key=lambda file: (file.parent.name == "Main", file.stem != "trainval")):
        if parse_split_name(file.stem, strict=True):
            for line in filter(str.strip, read_text(entry, Path(entry.join_path(str(file)))).splitlines()):
                parts = tuple(re.sub(r"\.[a-zA-Z]+$", "", line.strip()).replace("\\", "/").split("/"))
                splits_by_path_end[parts[-2:]] = file.stem
    for image in images if splits_by_path_end else ():
        parts = Path(image.source).with_suffix("").parts
        if split := splits_by_path_end.get(parts[-2:]) or splits_by_path_end.get(parts[-1:]):
            splits = entry.parse_log.splits if image.annotations else entry.parse_log.empty_image_splits
            splits.setdefault(image.source, split)


def record_file_split(entry: Entry, file: Path, images: list[AnnotatedImage]) -> None:
    """Log the split of `images` if the name of their annotation `file`, such as `train.csv`, denotes one."""
    for image in images if parse_split_name(file.stem) else ():
        splits = entry.parse_log.splits if image.annotations else entry.parse_log.empty_image_splits
        splits[image.source] = file.stem


def choose_split[Item: (Sample, AnnotatedImage)](entry: Entry, items: list[Item]) -> list[Item]:
    """Return the `items` in the split for `entry.role`, and add a note. A command's argument reads all splits."""
    splits = _infer_directory_splits(entry, {item.source for item in items}) | entry.parse_log.splits
    kinds = {name: parse_split_name(name) for name in set(splits.values())}
    if len(set(kinds.values()) - {None}) < 2:
        return items
    if not entry.role.in_recipe:
        entry.add_note(f"{entry.name} holds the splits {format_examples(sorted(kinds), 6)}, and all are read.")
        return items
    present_kinds = {kinds.get(splits.get(item.source, "")) for item in items}
    # Competition datasets have no labels in their test split.
    labelled_kinds = {kinds.get(splits.get(item.source, "")) for item in items if _has_label(item)} - {None}
    usable_kinds = labelled_kinds if entry.role.requires_labels and labelled_kinds else present_kinds
    selected_kind = next(kind for kind in SPLIT_PRIORITY[entry.role.split] if kind in usable_kinds)
    entry.parse_log.selected_split = selected_kind
    selected, excluded_counts = [], Counter[str]()
    for item in items:
        kind = kinds.get(split := splits.get(item.source, ""))
        if kind == selected_kind or (kind is None and not entry.role.requires_labels):
            selected.append(item)
        else:
            excluded_counts[split or "no split"] += 1
    names = format_examples(sorted(name for name, kind in kinds.items() if kind == selected_kind))
    excluded = format_examples([f"{count:,} in {name}" for name, count in sorted(excluded_counts.items())], 6)
    entry.add_note(
        f"{entry.name} is split, so {names} is read. Left out: {excluded}. To read one of those, give it too."
    )
    return selected


def _has_label(item: Sample | AnnotatedImage) -> bool:
    return bool(item.label) if isinstance(item, Sample) else any(annotation.label for annotation in item.annotations)


def _infer_directory_splits(entry: Entry, sources: set[str]) -> dict[str, str]:
    """Return the name of the split directory for each of `sources` that is inside one."""
    root = os.path.join(entry.name, "")
    directories = {
        source: tuple(source.removeprefix(root).split(os.sep)[:-1]) for source in sources if source.startswith(root)
    }
    levels = find_split_levels(directories.values())
    return {source: parts[level] for source, parts in directories.items() if (level := levels[parts]) is not None}

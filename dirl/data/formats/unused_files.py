"""Reports all input of an entry that was not used."""

import os
import re
from collections import defaultdict

from dirl.data.formats.entry import Entry
from dirl.data.formats.names import is_image_name
from dirl.errors import format_examples

_NON_DATA_FILE = re.compile(r"(.*/)?([^/]*(readme|licen[cs]e)[^/]*|[^/]*\.(md|pdf|html|log|py|ipynb|sh|cache))", re.I)
_ADVICE_BY_SUFFIX = (
    (r"\.(csv|tsv|xlsx?|ods|txt)", "If a table holds the labels or boxes, give that file."),
    (r"\.(json|jsonl|xml|yaml|yml|mat)", "If they are annotations, export them as COCO, or give a table."),
    (
        r"\.(exr|hdr|dng|cr2|cr3|nef|arw|raw|jp2|jxl|dcm|svg|npy|hdf5|h5)",
        "If they are images, convert them to PNG or TIFF.",
    ),
)


def report_unused_input(entry: Entry, listed_paths: set[str]) -> None:
    """Add notes on the files that are neither parsed nor in `listed_paths`, and on the rest of `entry.parse_log`."""
    log = entry.parse_log
    used_paths, unused_by_type = log.used_files | listed_paths, defaultdict(list)
    for file in entry.files:
        if entry.join_path(file) not in used_paths and not _NON_DATA_FILE.fullmatch(file):
            file_type = "image" if is_image_name(file) else os.path.splitext(file)[1].lower() or "other"
            unused_by_type[file_type].append(file)
    if images := unused_by_type.pop("image", None):
        entry.add_note(
            f"{len(images):,} images in {entry.name} have no usable annotation, and are left out: "
            f"{format_examples(images)}."
        )
    if unused_by_type:
        summaries = [
            f"{len(files):,} {suffix} ({format_examples(files, 2)})" for suffix, files in unused_by_type.items()
        ]
        advice = [
            text
            for pattern, text in _ADVICE_BY_SUFFIX
            if any(re.fullmatch(pattern, suffix) for suffix in unused_by_type)
        ]
        entry.add_note(
            " ".join([f"{entry.name} holds files that are not used: {format_examples(summaries, 6)}.", *advice])
        )
    if log.skipped_paths:
        entry.add_note(
            f"hidden names and repeated links in {entry.name} are left out: {format_examples(log.skipped_paths)}."
        )
    if log.output_paths:
        entry.add_note(f"dirl's own outputs in {entry.name} are left out: {format_examples(log.output_paths)}.")
    for description, count in log.skipped_counts.items():
        entry.add_note(f"in {entry.name}, {count:,} {description} are left out.")
    if log.unused_attributes:
        names = format_examples(sorted(log.unused_attributes), 10)
        entry.add_note(f"{entry.name} also states {names}, which changes no label or box.")
    if log.relocated_images:
        reference, path = next(iter(log.relocated_images.items()))
        entry.add_note(f"{len(log.relocated_images):,} images were found by their names, as {reference} was at {path}.")
    if log.detected_encodings:
        entry.add_note(
            f"the text of {format_examples([*log.detected_encodings])} is not UTF-8, so its encoding is ambiguous. "
            f"It is read as {next(iter(log.detected_encodings.values()))}. If that is misspelt, save it as UTF-8."
        )

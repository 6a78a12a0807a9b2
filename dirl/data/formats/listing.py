"""Detects an entry's format and lists its contents. No other module selects among the formats.

`list_annotated_images` returns whole frames with all their boxes. `list_entry` returns classification samples.
"""

import json
from collections.abc import Callable
from dataclasses import replace
from importlib import import_module
from typing import cast

from dirl.data.classes import rename_classes
from dirl.data.datasets.cards import load_named_dataset
from dirl.data.formats import arrays, folder, image, memory, table
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import CROWD_BOXES, OCCLUDED_BOXES, translate_parse_errors
from dirl.data.formats.entry import Entry, Format
from dirl.data.formats.names import is_image_name, matches_pattern
from dirl.data.formats.sequences import expand_sequences
from dirl.data.formats.splits import choose_split
from dirl.data.formats.text import read_text
from dirl.data.formats.unknown_formats import describe_unread_annotations
from dirl.data.formats.unused_files import report_unused_input
from dirl.data.samples import Sample
from dirl.errors import DirlError, format_examples
from dirl.recipe.bundled import is_dataset_name
from dirl.recipe.data import ANNOTATION_FORMATS
from dirl.recipe.paths import require_path

# Keyed by the value of `data.source_format`.
ANNOTATION_READERS = {name: cast(Format, import_module(f"dirl.data.formats.{name}")) for name in ANNOTATION_FORMATS}
# The first format that matches an entry reads it.
FORMATS: list[Format] = [arrays, image, *ANNOTATION_READERS.values(), table, folder]
MAX_REPORTED_PROBLEMS = 5  # per entry; the rest are only counted


def list_entry(entry: Entry) -> list[Sample]:
    """Return the classification samples of `entry`. Errors and unused input are added to `entry.report`."""
    return _collect_problems(entry, lambda: _rename_classes(entry, _list_samples(entry)))


def list_annotated_images(entry: Entry) -> list[AnnotatedImage]:
    """Return the images of `entry` with all their annotations, including frames that have no box.

    The include pattern, the split and `data.class_names` apply as in `list_entry`, but no box filter does. Errors and
    unused input are added to `entry.report`.
    """
    return _collect_problems(entry, lambda: _rename_image_classes(entry, _list_images(entry)))


def flatten_images(entry: Entry, images: list[AnnotatedImage]) -> list[Sample]:
    """Return a classification sample for each annotation of `images`, in input order.

    Crowd boxes, boxes whose occlusion exceeds `data.boxes.max_occlusion` and images with no annotation yield no sample.
    They are counted in `entry.parse_log`.
    """
    skipped_counts, max_occlusion = entry.parse_log.skipped_counts, entry.config.boxes.max_occlusion
    pairs = [(annotation, annotated) for annotated in images for annotation in annotated.annotations]
    samples = []
    for annotation, annotated in sorted(pairs, key=lambda pair: pair[0].order):
        if annotation.is_crowd:
            skipped_counts[CROWD_BOXES] += 1
        elif annotation.is_occluded(max_occlusion):
            skipped_counts[OCCLUDED_BOXES] += 1
        else:
            samples.append(annotated.make_sample(annotation))
    skipped_counts.update(entry.parse_log.empty_image_counts)
    return samples


def _list_samples(entry: Entry) -> list[Sample]:
    if memory.matches_format(entry):
        images = memory.list_images(entry, lambda path: [*map(AnnotatedImage.from_sample, _list_samples(path))])
        return flatten_images(entry, images)
    entry, reader, images = _read_entry(entry)
    samples = flatten_images(entry, images)
    if reader is arrays:
        return samples
    if reader in ANNOTATION_READERS.values():
        samples = list(dict.fromkeys(samples))
        _report_format(entry, reader, len(samples), len({sample.identity[:2] for sample in samples}))
        if not any(sample.box for sample in samples):
            samples += map(Sample, _find_unlabelled_files(entry, {sample.source for sample in samples}))
    return _apply_selection(entry, samples)


def _list_images(entry: Entry) -> list[AnnotatedImage]:
    if memory.matches_format(entry):
        return memory.list_images(entry, _list_images)
    entry, reader, images = _read_entry(entry)
    if reader is arrays:
        return images
    if reader in ANNOTATION_READERS.values():
        images = [*map(_drop_duplicate_annotations, images)]
        _report_format(entry, reader, sum(len(annotated.annotations) for annotated in images), len(images))
        if not any(annotated.boxes for annotated in images):
            paths = _find_unlabelled_files(entry, {annotated.source for annotated in images})
            images += [AnnotatedImage.from_label(path, None) for path in paths]
    entry.parse_log.splits = entry.parse_log.empty_image_splits | entry.parse_log.splits
    return _apply_selection(entry, images)


def _collect_problems[Item](entry: Entry, list_items: Callable[[], list[Item]]) -> list[Item]:
    """Return `list_items()`. Add its exception, or the fact that it is empty, to `entry.report.problems`."""
    key, report = entry.role.name, entry.report
    problem_count, bad_image_count, items = len(report.problems), len(report.bad_images), []
    try:
        items = list_items()
    except DirlError as error:
        report.problems.append(f"{key}: {str(error).removeprefix(f'{key}: ')}")
    except OSError as error:
        report.problems.append(f"{key}: cannot read {error.filename or entry.name}: {error.strerror or error}.")
    if not items and (len(report.problems), len(report.bad_images)) == (problem_count, bad_image_count):
        report.problems.append(f"{key}: {entry.name} lists no images or boxes. Add some, or name other data.")
    if (excess_count := len(report.problems) - problem_count - MAX_REPORTED_PROBLEMS) > 1:
        report.problems[-excess_count:] = [f"{key}: {entry.name} has {excess_count:,} more problems."]
    return items


def _read_entry(entry: Entry) -> tuple[Entry, Format, list[AnnotatedImage]]:
    """Return `entry` with a dataset name resolved to its path, its format, and the images that the format lists."""
    if is_dataset_name(entry.name):
        dataset = load_named_dataset(entry.name, entry.role.split)
        if isinstance(dataset, tuple):
            return entry, arrays, arrays.list_arrays(entry.name, *dataset)
        entry = replace(entry, name=str(dataset))
    require_path(entry.role.name, entry.path)
    reader = _detect_format(entry)
    try:
        return entry, reader, reader.list_images(entry)
    except DirlError as error:
        if reader in ANNOTATION_READERS.values():
            raise DirlError(f"{error}{_format_whole_image_hint(entry)}") from None
        raise


def _detect_format(entry: Entry) -> Format:
    if entry.path.is_dir() and entry.format != "auto":
        if (configured := ANNOTATION_READERS.get(entry.format, folder)).matches_format(entry):
            return configured
        entry.add_note(
            f"{entry.name} does not match {entry.role.format_key}={entry.format}, "
            "so the format is detected from its files."
        )
    if reader := next((reader for reader in FORMATS if reader.matches_format(entry)), None):
        return reader
    description = describe_unread_annotations(entry)
    if entry.has_suffix(".json"):
        with translate_parse_errors(entry.path, "valid JSON"):
            json.loads(read_text(entry, entry.path))
    raise DirlError(
        description
        or f"{entry.name} has no known format. Give a directory, an image, a video, a table, an .npz, "
        "or annotations in a format such as COCO."
    )


def _format_whole_image_hint(entry: Entry) -> str:
    return f" For its whole images, set {entry.role.format_key}=folder." if entry.files else ""


def _report_format(entry: Entry, reader: Format, annotation_count: int, image_count: int) -> None:
    """Add a note that names the annotation format of a directory."""
    if entry.files:
        name = next(name for name, candidate in ANNOTATION_READERS.items() if candidate is reader)
        entry.add_note(
            f"{entry.name} is read as {name}, with {annotation_count:,} annotations of {image_count:,} images."
            f"{_format_whole_image_hint(entry)}"
        )


def _find_unlabelled_files(entry: Entry, listed_paths: set[str]) -> list[str]:
    """Return the images outside `listed_paths`, if the role accepts unlabelled data.

    Image-level labels for some images do not imply that the others are unusable.
    """
    if entry.role.requires_labels:
        return []
    return [path for path in map(entry.join_path, filter(is_image_name, entry.files)) if path not in listed_paths]


def _drop_duplicate_annotations(annotated: AnnotatedImage) -> AnnotatedImage:
    unique: dict[Annotation, Annotation] = {}
    for annotation in annotated.annotations:
        unique.setdefault(annotation._replace(order=0), annotation)
    return annotated.with_annotations(*unique.values())


def _apply_selection[Item: (Sample, AnnotatedImage)](entry: Entry, items: list[Item]) -> list[Item]:
    """Report unused input, apply the include pattern and the split, and expand multi-frame files."""
    report_unused_input(entry, {item.source for item in items})
    return expand_sequences(entry, choose_split(entry, _apply_include_pattern(entry, items)))


def _apply_include_pattern[Item: (Sample, AnnotatedImage)](entry: Entry, items: list[Item]) -> list[Item]:
    """Filter a directory's `items` by `entry.include`. A table or annotation file is already an explicit selection."""
    if entry.include is None or not entry.files:
        return items
    sources, key = dict.fromkeys(item.source for item in items), entry.role.include_key
    root = entry.join_path("")
    excluded = {source: source.removeprefix(root) for source in sources if not matches_pattern(source, entry.include)}
    names = format_examples(list(excluded.values()))
    if excluded and len(excluded) == len(sources):
        raise DirlError(
            f"no image in {entry.name} matches {key}='{entry.include}'. It holds {names}. {key}='*' takes all."
        )
    if excluded:
        entry.add_note(f"{key}='{entry.include}' leaves out {len(excluded):,} images of {entry.name}: {names}.")
    return [item for item in items if item.source not in excluded]


def _rename_classes(entry: Entry, samples: list[Sample]) -> list[Sample]:
    renamed = rename_classes(samples, entry.config.class_names)
    if dropped_count := len(samples) - len(renamed):
        entry.add_note(f"data.class_names leaves out {dropped_count:,} samples of {entry.name}.")
    return renamed


def _rename_image_classes(entry: Entry, images: list[AnnotatedImage]) -> list[AnnotatedImage]:
    """Apply `data.class_names`. A frame whose boxes are dropped remains; an image whose label is dropped does not."""
    if not (class_names := entry.config.class_names):
        return images
    labels = {annotation.label for annotated in images for annotation in annotated.annotations}
    # A dropped class has no key.
    new_labels = {label: new.label for label in labels for new in rename_classes([Sample("", label)], class_names)}
    renamed, dropped_count = [], 0
    for annotated in images:
        annotations = [
            annotation._replace(label=new_labels[annotation.label])
            for annotation in annotated.annotations
            if annotation.label in new_labels
        ]
        dropped_count += len(annotated.annotations) - len(annotations)
        if annotations or annotated.label is None:
            renamed.append(annotated.with_annotations(*annotations))
    if dropped_count:
        entry.add_note(f"data.class_names leaves out {dropped_count:,} annotations of {entry.name}.")
    return renamed

"""Directories of images. The first level of subdirectories that is not a split defines the classes."""

import os
import re
from collections import Counter

from dirl.data.formats import named_files
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.auxiliary_maps import find_auxiliary_map
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import IGNORED_NAME, IMAGE_SUFFIXES, clean_label, is_image_name, matches_pattern
from dirl.data.formats.splits import DirectoryParts, find_split_levels
from dirl.data.formats.unknown_formats import describe_unread_annotations
from dirl.errors import DirlError, format_examples

NON_CLASS_DIRECTORY = re.compile(
    r"sequence\.\d+|rgb|RenderProduct.*|Replicator.*|JPEGImages|Segmentation(Class|Object)|obj_\w+_data"
)
CAMERA_DIRECTORY = re.compile(
    r"cam(era)?[\W_]?(\d+|left|right|top|front|side)|(left|right|top|front|side)[\W_]?cam(era)?", re.IGNORECASE
)
# The annotation files and directories that formats store in a parent of their image directory.
ANNOTATION_NAME = re.compile(
    r"annotations?(\.xml)?|scene_gt\.json|(coco_annotations|bbox|instances|result)\.json|bounding_box_2d_tight", re.I
)
IMAGE_DIRECTORY = re.compile(r"(jpeg)?images|rgb|gray|data|(train|val|test)\w*", re.IGNORECASE)


def matches_format(entry: Entry) -> bool:
    return entry.path.is_dir()


def list_images(entry: Entry) -> list[AnnotatedImage]:
    image_files = [file for file in entry.files if is_image_name(file)]
    _report_unread_annotations(entry, image_files)
    if not image_files:
        suffix_counts = Counter(os.path.splitext(file)[1].lower() for file in entry.files).most_common(3)
        contents = ", ".join(f"{count:,} {suffix} files" for suffix, count in suffix_counts)
        remedy = f"Convert its {contents} to" if contents else "Fill it with, or specify a directory of,"
        raise DirlError(
            f"{entry.name} holds no images. {remedy} videos or files of these types: {' '.join(IMAGE_SUFFIXES)}"
        )
    if entry.include is None and (pair := find_auxiliary_map(image_files)):
        (map_file, image_file), key = pair, entry.role.include_key
        raise DirlError(
            f"{entry.name} holds masks or depth maps beside the images: {map_file} goes with {image_file}. "
            f"Choose the images with a pattern, as in {key}='{_suggest_include_pattern(image_file, image_files)}', "
            f"or take all with {key}='*'."
        )
    _report_empty_directories_and_annotations(entry)
    included = [file for file in image_files if matches_pattern(entry.join_path(file), entry.include)]
    labels = infer_directory_labels(included)
    if not any(labels.values()) and named_files.are_class_names(entry, included):
        labels = named_files.infer_file_labels(entry, included)
    return [AnnotatedImage.from_label(entry.join_path(file), labels.get(file)) for file in image_files]


def infer_directory_labels(image_files: list[str]) -> dict[str, str | None]:
    """Return the class name that the directory of each relative path in `image_files` defines, or None."""
    directories = {file: tuple(file.split("/")[:-1]) for file in image_files}
    split_levels = find_split_levels(directories.values())
    # The layout is either SPLIT/CLASS or CLASS/SPLIT.
    split_parents = {directory[:level] for directory, level in split_levels.items() if level is not None}
    is_class_first = sum(not any(map(IMAGE_DIRECTORY.fullmatch, parent)) for parent in split_parents) > 1
    names = {
        directory: _get_class_name(directory, None if is_class_first else level, len(split_levels))
        for directory, level in split_levels.items()
    }
    if all(CAMERA_DIRECTORY.fullmatch(name) for name in names.values() if name):
        return dict.fromkeys(image_files)
    return {file: names[directory] for file, directory in directories.items()}


def _get_class_name(parts: DirectoryParts, split_level: int | None, directory_count: int) -> str | None:
    if split_level is not None and (directory_count > 1 or len(parts) > 1):
        # An archive often unpacks to train/train/.
        parts = tuple(part for part in parts[split_level:] if part != parts[split_level] and part != "images")
    return clean_label(parts[0]) if parts and not NON_CLASS_DIRECTORY.fullmatch(parts[0]) else None


def _suggest_include_pattern(image_file: str, image_files: list[str]) -> str:
    """Return the glob that matches `image_file` and the most other `image_files`, but none of their auxiliary maps."""
    directory, _, name = image_file.rpartition("/")
    suffix = os.path.splitext(name)[1]
    patterns = [*(f"*{word}*" for word in re.findall(r"rgba?|colou?r", name)), f"{directory.rpartition('/')[2]}/*"]
    patterns += [re.sub(r"\d+", "*", name), re.sub(r"\d+", "[0-9]*", name), f"*[0-9]{suffix}", f"*{suffix}"]
    matches = {
        pattern: [file for file in image_files if matches_pattern(file, pattern)]
        for pattern in patterns
        if matches_pattern(image_file, pattern)
    }
    valid_patterns = [pattern for pattern, files in matches.items() if not find_auxiliary_map(files)]
    return max(valid_patterns, key=lambda pattern: len(matches[pattern]), default="rgb_*.png")


def _report_unread_annotations(entry: Entry, image_files: list[str]) -> None:
    """Name annotations that no format reads. It is an error if they are the only possible source of needed labels."""
    if entry.format != "auto" or not (message := describe_unread_annotations(entry)):
        return
    classes = set(infer_directory_labels(image_files).values()) - {None, "images"}
    if not image_files or (entry.role.requires_labels and len(classes) < (1 if entry.role.real else 2)):
        hint = f" If each image's file name is its class, set {entry.role.format_key}=named_files."
        raise DirlError(message + (hint if image_files and not any("/" in file for file in image_files) else ""))
    entry.add_note(f"{message} The whole images are read without it.")


def _report_empty_directories_and_annotations(entry: Entry) -> None:
    """Add notes on empty subdirectories, and on annotations in a parent directory that are not read."""
    log = entry.parse_log
    non_empty = {file.partition("/")[0] for file in [*entry.files, *log.skipped_paths, *log.output_paths]}
    names = [child.name for child in sorted(entry.path.iterdir()) if child.is_dir()]
    if empty := [name for name in names if name not in non_empty and not IGNORED_NAME.fullmatch(name)]:
        entry.add_note(f"{entry.name} has empty directories, which are not classes: {format_examples(empty, 10)}.")
    directory = entry.path
    while IMAGE_DIRECTORY.fullmatch(directory.name) and os.access(directory := directory.parent, os.R_OK):
        if name := next(filter(ANNOTATION_NAME.fullmatch, sorted(os.listdir(directory))), None):
            entry.add_note(
                f"{entry.name} is read without {directory / name}. To use those annotations, give {directory}."
            )
            break

"""YOLO: one text file per image, in the same directory or under `labels/`, with class names in a YAML or text file."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import chain
from pathlib import Path

from dirl.data.decoding.images import BadImageError, read_oriented_size
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import translate_parse_errors
from dirl.data.formats.dota_rows import LABEL_DIRECTORY, has_dota_rows, parse_dota_rows
from dirl.data.formats.entry import SNIFF_BYTES, Entry
from dirl.data.formats.names import is_image_name, list_files
from dirl.data.formats.shapes import denormalise_box
from dirl.data.formats.splits import read_split_lists
from dirl.data.formats.text import read_text
from dirl.data.formats.yolo_names import ClassList, find_class_names, find_config_files, read_config
from dirl.errors import DirlError

FORMAT_NAME = "YOLO"
LABEL_ROW = re.compile(rb"\W*imagesource:|\W*\d+(\.\d*)?([ \t]+-?[\d.,]+(e[-+]?\d+)?){4}", re.IGNORECASE)
COORDINATE_TOLERANCE = 0.5  # a coordinate further than this outside [0, 1] is assumed to be in pixels


def matches_format(entry: Entry) -> bool:
    if entry.has_suffix(".yaml", ".yml"):
        return True
    for _, label_file in _pair_with_label_files(entry.join_path(file) for file in entry.files if is_image_name(file)):
        with open(label_file, "rb") as stream:
            if LABEL_ROW.match(stream.read(SNIFF_BYTES).replace(b"\0", b"")):
                return True
    return False


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Return every image. As in YOLO training, one whose label file is empty or missing contains no object."""
    image_paths = [entry.join_path(file) for file in entry.files if is_image_name(file)]
    config_files = [entry.path] if entry.has_suffix(".yaml", ".yml") else find_config_files(entry, entry.path)
    splits = _read_config_splits(entry, config_files[0]) if config_files else {}
    entry.parse_log.splits |= splits
    image_paths = image_paths or sorted(splits)
    images = {path: AnnotatedImage(path) for path in image_paths}
    pairs_by_directory = defaultdict(list)
    for path, label_file in _pair_with_label_files(image_paths):
        pairs_by_directory[Path(label_file).parent].append((path, Path(label_file)))
    has_names = True
    for directory, pairs in pairs_by_directory.items():
        lines = {file: [*filter(str.strip, read_text(entry, file).splitlines())] for _, file in pairs}
        if has_dota_rows(directory, chain.from_iterable(lines.values())):
            images |= {path: AnnotatedImage(path, parse_dota_rows(entry, file, lines[file])) for path, file in pairs}
            continue
        first_tokens = {line.split()[0].partition(".")[0] for line in chain.from_iterable(lines.values())}
        indices = {int(token) for token in first_tokens if re.fullmatch(r"\d{1,9}", token)}
        classes = find_class_names(entry, directory, [] if entry.files else config_files, indices)
        has_names &= bool(classes.names)
        for path, file in pairs:
            try:
                images[path] = _parse_label_file(entry, path, file, lines[file], classes)
            except BadImageError as error:
                entry.report.bad_images.append(f"{path} {error}")
                del images[path]
    if not has_names:
        entry.add_note(f"{entry.name} has no data.yaml or classes.txt, so its classes are numbers.")
    empty_count = len(image_paths) - sum(bool(image.annotations) for image in images.values())
    if empty_count and not entry.files:
        entry.parse_log.empty_image_counts["images with no box"] += empty_count
    read_split_lists(entry, list(images.values()))
    return list(images.values())


def _parse_label_file(entry: Entry, path: str, file: Path, lines: list[str], classes: ClassList) -> AnnotatedImage:
    """Return the image `path` with the boxes in `lines`, which are the non-empty lines of its label `file`."""
    with translate_parse_errors(file, FORMAT_NAME):
        rows = [_parse_row(entry, line, classes.has_keypoints) for line in lines]
    if unnamed := [index for index, _ in rows if classes.names and index not in classes.names]:
        raise DirlError(f"{file} has the class {unnamed[0]}, but only {len(classes.names)} are named. Name them all.")
    if not rows:
        return AnnotatedImage(path)
    size = read_oriented_size(path)
    annotations = (Annotation(classes.names.get(index, str(index)), denormalise_box(box, size)) for index, box in rows)
    return AnnotatedImage(path, tuple(annotations), frame_size=size)


def _pair_with_label_files(image_paths: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield (image path, label file) for each image that has a label file."""

    @lru_cache
    def index_label_files(image_directory: str) -> dict[str, str]:
        parts = Path(image_directory).parts
        levels = [level for level, part in enumerate(parts) if part.lower() in ("images", "jpegimages")][-1:]
        parallel = [
            Path(*parts[:level], name, *parts[level + 1 :])
            for level in levels
            for name in (LABEL_DIRECTORY, "Labels", "labels")
        ]
        directories = [Path(image_directory), *parallel]
        return {file.stem: str(file) for directory in directories for file in directory.glob("*.txt") if file.is_file()}

    for path in image_paths:
        directory, name = os.path.split(path)
        if label_file := index_label_files(directory).get(os.path.splitext(name)[0]):
            yield path, label_file


def _parse_row(entry: Entry, line: str, has_keypoints: bool) -> tuple[int, tuple[float, ...]]:
    """Return the class index and the normalised (x, y, w, h) of `line`, which has a centre and size, or a polygon."""
    class_index, *values = (float(token.replace(",", ".")) for token in line.split())
    if class_index % 1 or class_index < 0 or len(values) < 4:
        raise ValueError(f"'{line:.60}' is not a class number and a box")
    if len(values) == 5 and not has_keypoints and not 0 <= values[4] <= 1:
        raise ValueError(f"'{line:.60}' may end in an angle; give a rotated box as its four corners")
    if len(values) > 4 and (has_keypoints or len(values) % 2):
        entry.parse_log.unused_attributes.add("key points" if has_keypoints else "confidence")
        values = values[: 4 if has_keypoints else -1]
    if not all(-COORDINATE_TOLERANCE <= value <= 1 + COORDINATE_TOLERANCE for value in values):
        raise ValueError(f"'{line:.60}' is not in fractions of the image size, from 0 to 1")
    if len(values) == 4:
        x, y, w, h = values
        return int(class_index), (x - w / 2, y - h / 2, w, h)
    xs, ys = values[::2], values[1::2]
    return int(class_index), (min(xs), min(ys), max(xs) - min(xs), max(ys) - min(ys))


def _read_config_splits(entry: Entry, file: Path) -> dict[str, str]:
    """Return the split of each image that the YAML `file` refers to. Its paths are often from another machine."""
    config = read_config(entry, file)
    splits: dict[str, str] = {}
    roots = [file.parent / str(config.get("path", "")), file.parent]
    for split in ("test", "val", "train"):
        value = config.get(split) or []
        for reference in [value] if isinstance(value, str) else value:
            if isinstance(reference, str) and (path := _resolve_path_suffix(roots, reference.replace("\\", "/"))):
                splits |= {os.path.normpath(image): split for image in _list_split_images(entry, path, roots)}
    if not splits and not entry.files:
        raise DirlError(f"{file} names no train, val or test images that exist. Give the dataset's directory.")
    return splits


def _list_split_images(entry: Entry, path: Path, roots: list[Path]) -> list[Path]:
    """Return the images under the directory `path`, or those that the text file `path` lists."""
    if path.is_dir():
        return [path / name for name in list_files(path) if is_image_name(name)]
    lines = filter(str.strip, read_text(entry, path).replace("\\", "/").splitlines())
    return [_resolve_path_suffix([path.parent, *roots], line.strip()) or path.parent / line for line in lines]


def _resolve_path_suffix(roots: list[Path], reference: str) -> Path | None:
    """Return the longest suffix of the path `reference` that exists under one of `roots`, joined to that root."""
    parts = [part for part in reference.split("/") if part not in ("", ".", "..")]
    suffixes = ["/".join(parts), reference, *("/".join(parts[start:]) for start in range(1, len(parts)))]
    if os.path.isabs(reference):
        suffixes.insert(0, reference)
    return next(
        (root / suffix for suffix in suffixes for root in roots if suffix and os.path.exists(root / suffix)), None
    )

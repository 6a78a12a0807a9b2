"""Pascal VOC masks without XML, as CVAT exports them: `labelmap.txt` maps `SegmentationClass` colours to classes."""

import os
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.images import BadImageError, decode_image
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label, is_image_name
from dirl.data.formats.shapes import polygon_to_box
from dirl.data.formats.splits import read_split_lists
from dirl.data.formats.text import read_text
from dirl.data.samples import Box

LABEL_MAP_FILE = "labelmap.txt"
CLASS_MASK_DIRECTORY, INSTANCE_MASK_DIRECTORY = "SegmentationClass/", "SegmentationObject/"
CHANNEL_MULTIPLIERS = (1 << 16, 1 << 8, 1)  # pack red, green and blue into one integer


def matches_format(entry: Entry) -> bool:
    return LABEL_MAP_FILE in entry.files and any(file.startswith(CLASS_MASK_DIRECTORY) for file in entry.files)


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Return each image with a box per instance or, without an instance mask, per connected component of a class."""
    with translate_parse_errors(label_map := entry.path / LABEL_MAP_FILE, "a list of name:r,g,b lines"):
        rows = [line.split(":") for line in read_text(entry, label_map).splitlines() if line.strip() and line[0] != "#"]
        labels = {_parse_colour(row[1], index): clean_label(row[0]) for index, row in enumerate(rows)}
    foreground_colours = {colour for colour, label in labels.items() if label != "background"}
    files_by_stem = {os.path.splitext(file)[0]: file for file in entry.files if is_image_name(file)}
    images = []
    for mask_file in (file for file in entry.files if file.startswith(CLASS_MASK_DIRECTORY)):
        name = mask_file.removeprefix(CLASS_MASK_DIRECTORY)
        try:
            class_mask, instance_mask = _read_packed_colours(entry, mask_file), None
            if os.path.isfile(entry.join_path(instance_file := INSTANCE_MASK_DIRECTORY + name)):
                instance_mask = _read_packed_colours(entry, instance_file)
                if instance_mask.shape != class_mask.shape:
                    raise BadImageError(f"and {instance_file} differ in size")
        except BadImageError as error:
            entry.report.bad_images.append(f"{entry.join_path(mask_file)} {error}")
            continue
        colours = set(np.unique(class_mask).tolist())
        if unmapped := colours - labels.keys() - {0}:
            entry.parse_log.skipped_counts[f"masks' colours that {LABEL_MAP_FILE} does not name"] += len(unmapped)
        annotations = tuple(
            Annotation(labels[colour], box)
            for colour in sorted(colours & foreground_colours)
            for box in _find_instance_boxes(class_mask == colour, instance_mask)
        )
        stem = f"JPEGImages/{os.path.splitext(name)[0]}"
        source = entry.join_path(files_by_stem.get(stem, f"{stem}.jpg"))
        images.append(AnnotatedImage(source, annotations, frame_size=(class_mask.shape[1], class_mask.shape[0])))
    read_split_lists(entry, images)
    return images


def _find_instance_boxes(mask: NDArray[np.bool_], instance_mask: NDArray[np.int64] | None) -> Iterator[Box]:
    """Yield the box of each instance within `mask` [H, W], or of each connected component without `instance_mask`."""
    from scipy import ndimage

    instance_ids = (
        ndimage.label(mask, np.ones((3, 3)))[0] if instance_mask is None else _number_instances(instance_mask, mask)
    )
    for rows, columns in ndimage.find_objects(instance_ids):
        yield polygon_to_box([columns.start, rows.start, columns.stop, rows.stop])


def _parse_colour(text: str, class_index: int) -> int:
    """Pack the "r,g,b" in `text`. If it is empty, use VOC's palette, which interleaves the bits of `class_index`."""
    if not text.strip():
        return sum((class_index >> bit & 1) * (128 >> bit // 3) * CHANNEL_MULTIPLIERS[bit % 3] for bit in range(24))
    return sum(int(value) * multiplier for value, multiplier in zip(text.split(","), CHANNEL_MULTIPLIERS, strict=True))


def _read_packed_colours(entry: Entry, file: str) -> NDArray[np.int64]:
    """Return the image `file` as packed colours [H, W]."""
    entry.parse_log.used_files.add(path := entry.join_path(file))
    pixels = np.asarray(decode_image(path, apply_profile=False).pixels)
    return (pixels[..., :3] * CHANNEL_MULTIPLIERS).sum(axis=2).astype(np.int64)


def _number_instances(instance_mask: NDArray[np.int64], mask: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return ids [H, W]: consecutive from 1 for the colours of `instance_mask` within `mask`, and 0 elsewhere."""
    instance_ids = np.zeros_like(instance_mask)
    instance_ids[mask] = np.unique(instance_mask[mask], return_inverse=True)[1] + 1
    return instance_ids

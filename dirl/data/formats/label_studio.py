"""Label Studio's JSON and JSON-MIN exports. Its CSV export is a table whose cells contain the same regions."""

import re
from collections import defaultdict
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from dirl.data.decoding.images import MAX_PIXELS
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import (
    AnnotationSchema,
    parse_frame_size,
    read_json,
    record_unused_attributes,
    translate_parse_errors,
)
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label, is_image_name
from dirl.data.formats.shapes import denormalise_box, ellipse_to_box, mask_to_box, polygon_to_box, rotate_box
from dirl.data.formats.unknown_formats import GEOMETRY_KEY
from dirl.data.samples import Box
from dirl.errors import DirlError

FORMAT_NAME = "a Label Studio export"
SIGNATURE = re.compile(
    rb'"(from_name|was_cancelled|file_upload)"\s*:|\A\W*\[\s*\{.*"(lead_time|annotation_id)"\s*:'
    # Without that metadata, other formats look similar: require Label Studio's own regions, or no geometry at all.
    rb'|\A\W*\[\s*\{(?=.*"(image|img)"\s*:)((?=.*"(original_width|result)"\s*:)'
    rb'|(?=.*"(choice|label)"\s*:)(?!.*"(?i:annotations?|objects|%b)"\s*:))' % GEOMETRY_KEY.encode(),
    re.DOTALL,
)
METADATA_KEYS = {"id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement"}

Region = dict[str, Any]


class _Result(AnnotationSchema):
    id: str | None = None
    value: Region = {}  # noqa: RUF012
    from_name: str = ""
    original_width: float | None = None
    original_height: float | None = None


class _Annotation(AnnotationSchema):
    result: list[_Result] = []  # noqa: RUF012
    was_cancelled: bool = False
    ground_truth: bool = False


_TASKS = TypeAdapter(list[dict[str, Any]] | dict[str, Any])
_ANNOTATIONS, _REGIONS = TypeAdapter(list[_Annotation]), TypeAdapter(list[Region])


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".json", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Return each task's image. A task with no region is an empty frame if its file has boxes, or else unlabelled."""
    records = []
    for file in entry.find_documents(".json", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            content = read_json(entry, file, _TASKS)
            tasks = [_parse_task(entry, task) for task in ([content] if isinstance(content, dict) else content)]
            resolve_image = ImageResolver(entry, file, (reference for reference, _ in tasks), [".", "images"])
            by_task = [parse_regions(entry, resolve_image(reference), regions) for reference, regions in tasks]
        has_boxes = any(record.boxes for task_records in by_task for record in task_records)
        for (reference, _), task_records in zip(tasks, by_task, strict=True):
            if task_records:
                records += task_records
            elif has_boxes:
                entry.parse_log.empty_image_counts["tasks with no region"] += 1
                records.append(AnnotatedImage(resolve_image(reference)))
            else:
                records.append(AnnotatedImage.from_label(resolve_image(reference), None))
    return merge_by_image(records)


def _parse_task(entry: Entry, task: dict[str, Any]) -> tuple[str, list[Region]]:
    """Return the image reference of `task`, and its regions and choices in the JSON-MIN structure."""
    if isinstance(task.get("task"), dict):  # a cloud storage export has one file per annotation
        task = task["task"] | {"annotations": [task]}
    data = task["data"] if isinstance(task.get("data"), dict) else task
    keys = [key for key, value in data.items() if isinstance(value, str) and is_image_name(value.partition("?X")[0])]
    image_key = "image" if "image" in data or not keys else keys[0]
    if not isinstance(data[image_key], str):
        raise ValueError("a task's image is not a path")
    if data is task:  # JSON-MIN
        regions: list[Region] = []
        for name, value in task.items():
            if isinstance(value, list):
                regions += _REGIONS.validate_python(value)
            elif name != image_key and name not in METADATA_KEYS and value not in (None, ""):
                regions.append((value if isinstance(value, dict) else {"choices": [value]}) | {"from_name": name})
        return data[image_key], regions
    annotations = _ANNOTATIONS.validate_python(task.get("annotations") or task.get("completions") or [])
    submitted = [annotation for annotation in annotations if not annotation.was_cancelled]
    submitted.sort(key=lambda annotation: annotation.ground_truth)
    if len(submitted) > 1:
        entry.parse_log.skipped_counts["annotations that a later or ground-truth one replaces"] += len(submitted) - 1
    if task.get("predictions") and not submitted:
        entry.parse_log.skipped_counts["unconfirmed predictions"] += 1
    # A region's shape, label and choices may be separate results with the same id.
    merged: dict[str | int, Region] = defaultdict(dict)
    for index, result in enumerate(submitted[-1].result if submitted else []):
        merged[result.id or index] |= result.value | result.model_dump(exclude={"id", "value"}, exclude_none=True)
    return data[image_key], list(merged.values())


def parse_regions(entry: Entry, source: str, regions: Any) -> list[AnnotatedImage]:
    """Return a record of the image `source` for each labelled box in `regions` or, if there is none, for its choice.

    Each region states its own frame size, so each record has one annotation.
    """
    records, choices_by_name = [], {}
    for region in _REGIONS.validate_python(regions):
        name = region.get("from_name") or "choices"
        labels = [label for key, value in region.items() if key.endswith("labels") for label in value]
        choices = region.get("choices") or [path[-1] for path in region.get("taxonomy", [])]
        size = parse_frame_size(region.get("original_width"), region.get("original_height"))
        if size and (box := _parse_box(region, size)):
            record_unused_attributes(entry, {name: labels and choices, "text": region.get("text")})
            for label in labels or choices or [""]:
                records.append(AnnotatedImage(source, (Annotation(clean_label(str(label)), box),), frame_size=size))
        elif choices:
            choices_by_name[name] = choices
        elif region.keys() & {"x", "points", "rle", "sequence"}:
            entry.parse_log.skipped_counts["key points, tracks and regions with no area or image size"] += 1
        else:
            entry.parse_log.unused_attributes.add(name)

    only_name = list(choices_by_name) if len(choices_by_name) == 1 else []
    candidates = (entry.config.columns.get("label"), "choice", "label", "class", *only_name)
    class_field = None if records else next((name for name in candidates if name in choices_by_name), None)
    if choices_by_name and not records and class_field is None:
        raise DirlError(
            f"{entry.name} has the choices {', '.join(choices_by_name)}. "
            f"Name the one that is the class, as in data.columns.label='{min(choices_by_name)}'."
        )
    record_unused_attributes(entry, {name: True for name in choices_by_name if name != class_field})
    image_labels = choices_by_name.get(class_field, [])
    return records + [AnnotatedImage.from_label(source, clean_label(str(label))) for label in image_labels]


def _parse_box(region: Region, size: tuple[int, int]) -> Box | None:
    """Return the box in pixels. Except in a brush mask, coordinates are percentages of `size`, (width, height)."""
    degrees = float(region.get("rotation") or 0)
    if "rle" in region:
        return _decode_brush_box(region["rle"], size)
    if "points" in region:
        return polygon_to_box(
            [percent * side / 100 for point in region["points"] for percent, side in zip(point, size, strict=True)]
        )
    if "radiusX" in region:
        x, y, radius_x, radius_y = (
            region[key] * side / 100 for key, side in zip(("x", "y", "radiusX", "radiusY"), size * 2, strict=True)
        )
        return ellipse_to_box(x, y, radius_x, radius_y, degrees)
    if "height" in region:
        box = denormalise_box([region[key] / 100 for key in ("x", "y", "width", "height")], size)
        return rotate_box(box, degrees, about_corner=True)
    return None


def _decode_brush_box(packed: list[int], size: tuple[int, int]) -> Box | None:
    """Return the box of a brush mask: an RGBA image as a bit stream of a header, then repeated or literal runs."""
    bits, bit_offset = "".join(f"{byte:08b}" for byte in bytes(list(packed))), 0

    def read_bits(count: int) -> int:
        nonlocal bit_offset
        bit_offset += count
        return int(bits[bit_offset - count : bit_offset], 2)

    value_count, value_bits, length_bits = read_bits(32), read_bits(5) + 1, [read_bits(4) + 1 for _ in range(4)]
    if value_count != 4 * size[0] * size[1] or value_count > 4 * MAX_PIXELS:
        raise ValueError("a brush is not the size of its image")
    values, start = np.zeros(value_count, bool), 0
    while start < value_count:
        is_repeated, run_length = read_bits(1), read_bits(length_bits[read_bits(2)]) + 1
        run = read_bits(value_bits) if is_repeated else [read_bits(value_bits) for _ in range(run_length)]
        values[start : start + run_length] = run
        start += run_length
    return mask_to_box(values.reshape(size[1], size[0], 4)[..., 3])

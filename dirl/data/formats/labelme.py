"""LabelMe's format, which other tools also write: one JSON file per image."""

import math
import re
from typing import Any

from pydantic import AliasChoices, Field, TypeAdapter

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import (
    AnnotationSchema,
    parse_frame_size,
    read_json,
    record_unused_attributes,
    translate_parse_errors,
)
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import SidecarResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import ellipse_to_box, make_box, polygon_to_box
from dirl.data.samples import Box

FORMAT_NAME = "LabelMe JSON"
SIGNATURE = re.compile(rb'\A(?=.*"shapes"\s*:)(?=.*"(imagePath|shape_type|imageData)")', re.DOTALL)
ZERO_AREA_SHAPES = ("point", "points", "line", "linestrip")


class _Shape(AnnotationSchema):
    label: str
    points: list[tuple[float, float]]
    shape_type: str | None = None
    group_id: str | None = None
    flags: dict[str, Any] | None = None
    attributes: dict[str, Any] | None = None
    description: str | None = None
    difficult: bool = False
    # Forks of LabelMe differ in the unit and the pivot of this angle.
    angle: Any = Field(None, validation_alias=AliasChoices("angle", "rotation", "direction"))


class _File(AnnotationSchema):
    shapes: list[_Shape]
    flags: dict[str, bool] | None = None
    path: str | None = Field(None, alias="imagePath")
    width: float | None = Field(None, alias="imageWidth")
    height: float | None = Field(None, alias="imageHeight")


_FILE = TypeAdapter(_File)


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".json", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    records, resolve_image = [], SidecarResolver(entry)
    for file in entry.find_documents(".json", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            content = read_json(entry, file, _FILE)
            source, size = resolve_image(file, content.path or ""), parse_frame_size(content.width, content.height)
            records.append(AnnotatedImage(source, _parse_annotations(entry, content), frame_size=size))
    return merge_by_image(records)


def _parse_annotations(entry: Entry, content: _File) -> tuple[Annotation, ...]:
    """Return a box for each shape or group of shapes. If there is none, a single flag is the image-level label."""
    corners_by_object: dict[tuple[str, str | int], list[float]] = {}
    for index, shape in enumerate(content.shapes):
        attributes = {"description": shape.description, "difficult": shape.difficult}
        attributes["a rotation angle"] = len(shape.points) == 2 and shape.angle  # more points are already rotated
        record_unused_attributes(entry, attributes | (shape.flags or {}) | (shape.attributes or {}))
        if shape.shape_type in ZERO_AREA_SHAPES or shape.label in ("__ignore__", "_background_"):
            entry.parse_log.skipped_counts["points, lines and ignored regions"] += 1
            continue
        x, y, w, h = _parse_box(shape)
        corners_by_object.setdefault((shape.label, shape.group_id or index), []).extend([x, y, x + w, y + h])
    flags = {name: True for name, is_set in (content.flags or {}).items() if is_set and name != "__ignore__"}
    if not corners_by_object and len(flags) <= 1:
        return tuple(Annotation(clean_label(name)) for name in flags)
    record_unused_attributes(entry, flags)
    return tuple(
        Annotation(clean_label(label), polygon_to_box(corners)) for (label, _), corners in corners_by_object.items()
    )


def _parse_box(shape: _Shape) -> Box:
    if shape.shape_type == "circle":
        centre, perimeter_point = shape.points
        radius = math.dist(centre, perimeter_point)
        return ellipse_to_box(*centre, radius, radius)
    box = polygon_to_box([coordinate for point in shape.points for coordinate in point])
    # A mask's two points are its first and last pixels, inclusive.
    return make_box(box.x, box.y, box.w + 1, box.h + 1) if shape.shape_type == "mask" else box

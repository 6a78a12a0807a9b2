"""Datumaro's JSON, which CVAT also exports: `annotations/SUBSET.json` and `images/SUBSET`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import AnnotationSchema, read_json, record_unused_attributes, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import coco_rle_to_box, ellipse_to_box, make_box, polygon_to_box, rotate_box
from dirl.data.samples import Box

FORMAT_NAME = "Datumaro JSON"
SIGNATURE = re.compile(rb'"categories"\s*:\s*\{\s*"(label|mask|points)"')


class _Annotation(AnnotationSchema):
    type: str
    label_id: int | None = None
    bbox: tuple[float, float, float, float] | None = None
    points: list[float] | None = None
    rle: dict[str, Any] | None = None
    attributes: dict[str, Any] | None = None


class _Image(AnnotationSchema):
    path: str = ""


class _Item(AnnotationSchema):
    id: str
    image: _Image = _Image()
    annotations: list[_Annotation]


class _File(AnnotationSchema):
    categories: dict[str, Any]
    items: list[_Item]


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".json", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    records: list[AnnotatedImage] = []
    for file in entry.find_documents(".json", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            records += _read_items(entry, file)
    return merge_by_image(records)


def _read_items(entry: Entry, file: Path) -> Iterator[AnnotatedImage]:
    """Yield each item of `file`. An annotation of type `label` is an image-level label, unless the item has shapes."""
    content = read_json(entry, file, TypeAdapter(_File))
    names = dict(enumerate(clean_label(str(label["name"])) for label in content.categories["label"]["labels"]))
    references = [item.image.path or item.id for item in content.items]
    resolver = ImageResolver(entry, file, references, [f"../images/{file.stem}", "../images", ".."])
    for reference, item in zip(references, content.items, strict=True):
        shapes = [(annotation, box) for annotation in item.annotations if (box := _parse_box(entry, annotation))]
        tags = [(annotation, None) for annotation in item.annotations if annotation.type == "label"]
        if skipped_count := len(item.annotations) - len(shapes or tags):
            entry.parse_log.skipped_counts["annotations that have no area"] += skipped_count
        annotations = tuple(
            Annotation(None if annotation.label_id is None else names[annotation.label_id], box)
            for annotation, box in shapes or tags
        )
        yield AnnotatedImage(resolver(reference) if annotations else resolver.resolve_unlogged(reference), annotations)


def _parse_box(entry: Entry, annotation: _Annotation) -> Box | None:
    attributes = dict(annotation.attributes or {})
    degrees = float(attributes.pop("rotation", 0))
    record_unused_attributes(entry, attributes)
    if annotation.bbox:
        return rotate_box(make_box(*annotation.bbox), degrees)
    if annotation.rle:
        return coco_rle_to_box(annotation.rle)
    if annotation.type == "rotated_bbox":
        x, y, w, h, degrees = annotation.points or []
        return rotate_box(make_box(x - w / 2, y - h / 2, w, h), degrees)
    if annotation.type == "ellipse":  # its points are two corners of the box before the rotation
        x, y, w, h = polygon_to_box(annotation.points or [])
        return ellipse_to_box(x + w / 2, y + h / 2, w / 2, h / 2, degrees)
    return polygon_to_box(annotation.points or []) if annotation.type == "polygon" else None

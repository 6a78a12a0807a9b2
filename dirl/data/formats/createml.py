"""Apple's Create ML JSON, as Roboflow writes it for a directory and labelImg for each image."""

import re

from pydantic import AliasChoices, ConfigDict, Field, TypeAdapter

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import AnnotationSchema, read_json, record_unused_attributes, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import make_box
from dirl.data.formats.splits import record_file_split

FORMAT_NAME = "Create ML JSON"
# A list of records with an image, whose annotations have coordinates, or else are all empty or class names.
SIGNATURE = re.compile(
    rb'\A\W*\[\s*\{(?=.*"image(?i:filename)?"\s*:\s*")(?=.*"annotations?"\s*:\s*\[)'
    rb'((?=.*"coordinates"\s*:\s*\{)|(?!.*"annotations?"\s*:\s*\[\s*[^\s\]"]))',
    re.DOTALL,
)


class _Coordinates(AnnotationSchema):
    """The centre and the size, in pixels. Another key, such as an angle, would change their meaning."""

    model_config = ConfigDict(extra="forbid")
    x: float
    y: float
    width: float
    height: float


class _Object(AnnotationSchema):
    model_config = ConfigDict(extra="allow")
    label: str
    coordinates: _Coordinates


class _Record(AnnotationSchema):
    model_config = ConfigDict(extra="allow")
    image: str = Field(validation_alias=AliasChoices("image", "imagefilename", "imageFilename"))
    annotations: list[_Object | str] = Field(validation_alias=AliasChoices("annotations", "annotation"))
    verified: bool = False  # labelImg's review flag


_RECORDS = TypeAdapter(list[_Record])


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".json", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    images = []
    for file in entry.find_documents(".json", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            records = read_json(entry, file, _RECORDS)
            resolve_image = ImageResolver(entry, file, (record.image for record in records), [".", "images"])
            file_images = [
                AnnotatedImage(resolve_image(record.image), _parse_record(entry, record)) for record in records
            ]
        record_file_split(entry, file, file_images)
        images += file_images
    return merge_by_image(images)


def _parse_record(entry: Entry, record: _Record) -> tuple[Annotation, ...]:
    record_unused_attributes(entry, record.model_extra or {})
    annotations = []
    for item in record.annotations:
        if isinstance(item, str):
            annotations.append(Annotation(clean_label(item)))
            continue
        record_unused_attributes(entry, item.model_extra or {})
        x, y, w, h = item.coordinates.x, item.coordinates.y, item.coordinates.width, item.coordinates.height
        annotations.append(Annotation(clean_label(item.label), make_box(x - w / 2, y - h / 2, w, h)))
    return tuple(annotations)

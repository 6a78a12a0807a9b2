"""Unity Perception's SOLO output: `sequence.N/stepN.frame_data.json`, in the directory of that step's images."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import Field, TypeAdapter

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import AnnotationSchema, parse_frame_size, read_json, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import make_box
from dirl.errors import DirlError

FORMAT_NAME = "Unity SOLO"


class _Box(AnnotationSchema):
    name: str = Field(alias="labelName")
    origin: tuple[float, float]
    dimension: tuple[float, float]


class _Annotation(AnnotationSchema):
    kind: str = Field(alias="@type")
    values: Any = None


class _Capture(AnnotationSchema):
    filename: str | None = None
    dimension: tuple[float, float] = (0, 0)
    annotations: list[_Annotation] | None = None


class _Step(AnnotationSchema):
    captures: list[_Capture] | None = None


_STEP, _BOXES = TypeAdapter(_Step), TypeAdapter(list[_Box])


def matches_format(entry: Entry) -> bool:
    return bool(_find_step_files(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    images = []
    for file in _find_step_files(entry):
        with translate_parse_errors(file, FORMAT_NAME):
            for capture in read_json(entry, file, _STEP).captures or []:
                source, size = str(file.parent / (capture.filename or "")), parse_frame_size(*capture.dimension)
                annotations = tuple(_parse_boxes(entry, capture))
                if annotations or capture.filename:
                    images.append(AnnotatedImage(source, annotations, frame_size=size))
    if not any(image.annotations for image in images):
        raise DirlError(
            f"{entry.name} has no 2D boxes. Add a BoundingBox2DLabeler, or convert its masks with solo2coco."
        )
    return images


def _parse_boxes(entry: Entry, capture: _Capture) -> Iterator[Annotation]:
    for annotation in capture.annotations or []:
        if annotation.kind.endswith("BoundingBox2DAnnotation"):
            for box in _BOXES.validate_python(annotation.values or []):
                yield Annotation(clean_label(box.name), make_box(*box.origin, *box.dimension))
        else:
            entry.parse_log.unused_attributes.add(annotation.kind.rpartition(".")[2])


def _find_step_files(entry: Entry) -> list[Path]:
    return [Path(entry.join_path(file)) for file in entry.files if file.endswith(".frame_data.json")]

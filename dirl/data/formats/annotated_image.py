"""The output type of every format: one image with all its annotations."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from dirl.data.samples import ArrayRow, Box, Sample


class Annotation(NamedTuple):
    """A labelled box or, if `box` is None, a label of the whole image. `label` is None if the class is not stated."""

    label: str | None
    box: Box | None = None
    occlusion: float = 0.0  # the occluded fraction of the object; 0 if the format does not state it
    is_crowd: bool = False  # the box covers a group of objects
    order: int = 0  # the index in the input, whose annotations need not be grouped by image; see `merge_by_image`

    def is_occluded(self, max_occlusion: float) -> bool:
        return self.occlusion > max_occlusion


class AnnotatedImage(NamedTuple):
    """An image file, a video frame or an array row, with all its annotations.

    A frame that contains no object has no annotations. An unlabelled photo has one, with neither label nor box.
    """

    source: str  # the file, or the name of an array
    annotations: tuple[Annotation, ...] = ()
    frame: int | None = None  # the row index in an array, or the frame index in a multi-frame file
    row: ArrayRow | None = None  # the pixels, if they are in memory
    frame_size: tuple[int, int] | None = None  # the (width, height) that the boxes refer to, if stated

    @classmethod
    def from_label(
        cls, source: str, label: str | None, frame: int | None = None, row: ArrayRow | None = None
    ) -> AnnotatedImage:
        """Return an image whose only annotation is the image-level `label`."""
        return cls(source, (Annotation(label),), frame, row)

    @classmethod
    def from_sample(cls, sample: Sample) -> AnnotatedImage:
        """Return the image of `sample`, with its label and box as the only annotation."""
        return cls(sample.source, (Annotation(sample.label, sample.box),), sample.frame, sample.row, sample.frame_size)

    @property
    def label(self) -> str | None:
        """The image-level label. If the input states several, this is the first and `annotations` has them all."""
        return next((annotation.label for annotation in self.annotations if annotation.box is None), None)

    @property
    def boxes(self) -> list[Annotation]:
        """The annotations that have a box."""
        return [annotation for annotation in self.annotations if annotation.box is not None]

    @property
    def path(self) -> str:
        """The image's name in tables and messages, as in `Sample.path`."""
        return self.make_sample(Annotation(None)).path

    def with_annotations(self, *annotations: Annotation) -> AnnotatedImage:
        """Return a copy in which `annotations` replace the current ones."""
        return AnnotatedImage(self.source, annotations, self.frame, self.row, self.frame_size)

    def make_sample(self, annotation: Annotation) -> Sample:
        """Return the classification sample for one `annotation` of this image."""
        return Sample(self.source, annotation.label, annotation.box, self.frame, self.row, self.frame_size)


def merge_by_image(records: Iterable[AnnotatedImage]) -> list[AnnotatedImage]:
    """Merge the `records` that refer to the same image, and store each annotation's input index in its `order`.

    Records with different `frame_size` values stay separate, because their coordinates are not comparable.
    """
    first_records: dict[object, AnnotatedImage] = {}
    annotations: dict[object, dict[tuple[int, int] | None, list[Annotation]]] = defaultdict(dict)
    annotation_count = 0
    for record in records:
        key: object = record.source, record.frame, record.row and (record.row.digest, record.row.offset)
        first_records.setdefault(key, record)
        for annotation in record.annotations:
            annotations[key].setdefault(record.frame_size, []).append(annotation._replace(order=annotation_count))
            annotation_count += 1
    images = []
    for key, record in first_records.items():
        for frame_size, group in annotations.get(key, {record.frame_size: []}).items():
            images.append(record._replace(annotations=tuple(group), frame_size=frame_size))
    return images

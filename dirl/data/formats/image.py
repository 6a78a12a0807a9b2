"""A single image or video file."""

from dirl.data.formats import named_files
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import MEDIA_SUFFIXES


def matches_format(entry: Entry) -> bool:
    return entry.has_suffix(*MEDIA_SUFFIXES)


def list_images(entry: Entry) -> list[AnnotatedImage]:
    name = entry.path.name
    labels = named_files.infer_file_labels(entry, [name]) if named_files.are_class_names(entry, [name]) else {}
    return [AnnotatedImage.from_label(entry.name, labels.get(name))]

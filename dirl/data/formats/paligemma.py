"""The JSON Lines of PaliGemma and Florence-2, in which the `suffix` text states boxes as location tokens."""

import re
from collections.abc import Iterator
from itertools import batched
from pathlib import Path

from dirl.data.decoding.images import BadImageError, read_oriented_size
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import AnnotationSchema, read_json_lines, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import denormalise_box
from dirl.data.formats.splits import record_file_split

FORMAT_NAME = "PaliGemma or Florence-2 detection data"
SIGNATURE = re.compile(rb'"prefix"\s*:\s*"(detect |segment |(<|\\u003c)OD)|"suffix"\s*:\s*"[^"]*<loc_?\d')
PALIGEMMA_BINS, FLORENCE_BINS = 1024, 1000
_PALIGEMMA_OBJECT = re.compile(r"\s*((?:<loc\d{4}>){4})(?:<seg\d{3}>)*([^<>]+)")
_FLORENCE_OBJECTS = re.compile(r"([^<>]+)((?:(?:<loc_\d{1,4}>){4})+)")


class _Record(AnnotationSchema):
    image: str
    prefix: str
    suffix: str


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".jsonl", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    images = []
    for file in entry.find_documents(".jsonl", SIGNATURE):
        file_images = list(_list_file(entry, file))
        record_file_split(entry, file, file_images)
        images += file_images
    return merge_by_image(images)


def _list_file(entry: Entry, file: Path) -> Iterator[AnnotatedImage]:
    lines = read_json_lines(entry, file)
    resolve_image = ImageResolver(entry, file, (str(line.get("image")) for line in lines.values()), [".", "images"])
    for line_number, line in lines.items():
        with translate_parse_errors(f"{file}, line {line_number},", FORMAT_NAME):
            record = _Record.model_validate(line)
            source, objects = resolve_image(record.image), list(_parse_objects(record))
        try:
            size = read_oriented_size(source)
        except BadImageError as error:
            entry.report.bad_images.append(f"{source} {error}")
            continue
        annotations = tuple(Annotation(clean_label(label), denormalise_box(box, size)) for label, box in objects)
        yield AnnotatedImage(source, annotations, frame_size=size)


def _parse_objects(record: _Record) -> Iterator[tuple[str, tuple[float, ...]]]:
    """Yield the label and the normalised (x, y, w, h) of each object in `record.suffix`."""
    if record.prefix.strip() == "<OD>":
        offset, text = 0, record.suffix.strip()
        while offset < len(text):
            if not (match := _FLORENCE_OBJECTS.match(text, offset)):
                raise ValueError(f"'{text[offset:]:.60}' is not a label and four location tokens")
            for left, top, right, bottom in batched(_parse_tokens(match[2], FLORENCE_BINS), 4, strict=True):
                yield match[1], (left, top, right - left, bottom - top)
            offset = match.end()
        return
    for text in filter(str.strip, re.split(r";(?=\s*(?:<|$))", record.suffix)):
        if not (match := _PALIGEMMA_OBJECT.fullmatch(text)):
            raise ValueError(f"'{text:.60}' is not four location tokens and a label")
        top, left, bottom, right = _parse_tokens(match[1], PALIGEMMA_BINS)
        yield match[2], (left, top, right - left, bottom - top)


def _parse_tokens(tokens: str, bin_count: int) -> list[float]:
    return [int(digits) / bin_count for digits in re.findall(r"\d+", tokens)]

"""The text format of Keras YOLOv3 and PyTorch YOLOv4: an image on each line, then `x1,y1,x2,y2,class` for each box."""

import io
import re
from pathlib import Path

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import is_image_name
from dirl.data.formats.shapes import make_box
from dirl.data.formats.splits import record_file_split
from dirl.data.formats.text import read_text
from dirl.data.formats.yolo_names import find_class_names
from dirl.data.samples import Box
from dirl.errors import DirlError

FORMAT_NAME = "Keras YOLO text"
_BOX_TOKEN = r"(?:-?\d+(?:\.\d+)?,){4}\d+"
SIGNATURE = re.compile(rf"\.[A-Za-z]{{3,4}}\"?[ \t]+{_BOX_TOKEN}(\s|\Z)".encode())


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".txt", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    images = []
    for file in entry.find_documents(".txt", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            file_images = _list_file(entry, file)
        record_file_split(entry, file, file_images)
        images += file_images
    return merge_by_image(images)


def _list_file(entry: Entry, file: Path) -> list[AnnotatedImage]:
    lines = enumerate(map(str.strip, io.StringIO(read_text(entry, file), newline=None)), 1)
    rows = [_parse_line(line_number, line) for line_number, line in lines if line and not line.startswith("# ")]
    indices = {index for _, boxes in rows for index, _ in boxes}
    names = find_class_names(entry, file.parent, [], indices).names
    if not names:
        entry.add_note(f"{file} has no _classes.txt beside it, so its classes are numbers.")
    elif unnamed := sorted(indices - names.keys()):
        raise DirlError(f"{file} has the class {unnamed[0]}, but only {len(names)} are named. Name them all.")
    resolve_image = ImageResolver(entry, file, (reference for reference, _ in rows), [".", "images", ".."])
    return [
        AnnotatedImage(resolve_image(reference), tuple(Annotation(names.get(i, str(i)), box) for i, box in boxes))
        for reference, boxes in rows
    ]


def _parse_line(line_number: int, line: str) -> tuple[str, list[tuple[int, Box]]]:
    """Return the image reference, which may contain spaces, and the class index and box of each object."""
    tokens, boxes = re.split(r"(\s+)", line), []
    while len(tokens) > 1 and re.fullmatch(_BOX_TOKEN, tokens[-1]):
        left, top, right, bottom, index = map(float, tokens[-1].split(","))
        if right < left or bottom < top:
            raise ValueError(f"line {line_number}: {tokens[-1]} does not start with xmin,ymin,xmax,ymax")
        boxes.append((int(index), make_box(left, top, right - left, bottom - top)))
        del tokens[-2:]
    if not is_image_name(reference := "".join(tokens).strip('"')):
        raise ValueError(f"line {line_number}: '{line:.80}' is not an image, then x1,y1,x2,y2,class for each box")
    return reference, boxes[::-1]

"""Pascal VOC: one XML file per image. LabelMe's older XML, which CVAT exports, differs only in its shape elements."""

import math
import re
from xml.etree.ElementTree import Element

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import parse_frame_size, read_xml, record_unused_attributes, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import SidecarResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import make_box, polygon_to_box, rotate_box
from dirl.data.formats.splits import read_split_lists
from dirl.data.samples import Box

FORMAT_NAME = "Pascal VOC"
SIGNATURE = re.compile(rb"<annotation[\s>]")
CORNER_TAGS = ("xmin", "ymin", "xmax", "ymax")
KNOWN_TAGS = {"name", "bndbox", "robndbox", "polygon", "segm", "attributes", "id", "date", "deleted", "type"}


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".xml", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    parsed_files, resolve_image = [], SidecarResolver(entry)
    # VOC's `bndbox` has one-based, inclusive pixel indices. A 0 or a decimal point anywhere implies edge coordinates.
    is_one_based = True
    for file in entry.find_documents(".xml", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            root = read_xml(entry, file)
            source = resolve_image(file, (root.findtext("filename") or "").strip())
            size = parse_frame_size(root.findtext("size/width"), root.findtext("size/height"))
            objects = []
            for element in root.findall("object"):
                if (box := _parse_box(entry, element)) is None:
                    entry.parse_log.skipped_counts["objects that are deleted or have no box"] += 1
                    continue
                top_left = [element.findtext(f"bndbox/{tag}", "").strip() for tag in CORNER_TAGS[:2]]
                is_bndbox = any(top_left)
                is_one_based &= not is_bndbox or all(text.isdecimal() and int(text) for text in top_left)
                objects.append((clean_label(element.findtext("name", "")), box, is_bndbox))
            parsed_files.append((source, size, objects))
    records = []
    for source, size, objects in parsed_files:
        annotations = tuple(
            Annotation(label, _convert_one_based_box(box) if is_bndbox and is_one_based else box)
            for label, box, is_bndbox in objects
        )
        records.append(AnnotatedImage(source, annotations, frame_size=size))
    read_split_lists(entry, records)
    return merge_by_image(records)


def _convert_one_based_box(box: Box) -> Box:
    return Box(box.x - 1, box.y - 1, box.w + 1, box.h + 1)


def _parse_box(entry: Entry, element: Element) -> Box | None:
    """Return the bounding box of an `<object>`, or None if it is deleted or has no geometry."""
    attributes = {
        child.findtext("name", ""): child.findtext("value") for child in element.findall("attributes/attribute")
    }
    # LabelMe's XML has its attributes as text: "rotation=30.0, occluded=False".
    text_attributes = (item.strip().partition("=") for item in element.findtext("attributes", "").split(","))
    attributes |= {name: value if separator else "true" for name, separator, value in text_attributes if name}
    degrees = float(attributes.pop("rotation", 0) or 0)
    attributes |= {child.tag: child.text for child in element.findall("bndbox/*") if child.tag not in CORNER_TAGS}
    attributes |= {child.tag: "".join(child.itertext()).strip() for child in element if child.tag not in KNOWN_TAGS}
    record_unused_attributes(entry, attributes)
    if element.findtext("deleted") == "1":
        return None
    if (box := element.find("bndbox")) is not None:
        return rotate_box(polygon_to_box(_parse_numbers(box, *CORNER_TAGS)), degrees)
    if (box := element.find("segm/box")) is not None:  # the box of a mask, whose pixels are already rotated
        return polygon_to_box(_parse_numbers(box, *CORNER_TAGS))
    if (box := element.find("robndbox")) is not None:
        x, y, w, h, radians = _parse_numbers(box, "cx", "cy", "w", "h", "angle")
        return rotate_box(make_box(x - w / 2, y - h / 2, w, h), math.degrees(radians))
    points = [coordinate for point in element.findall("polygon/pt") for coordinate in _parse_numbers(point, "x", "y")]
    points = points or [float(child.text or "") for child in element.findall("polygon/*") if child.tag[0] in "xy"]
    is_rectangle = element.findtext("type") == "bounding_box"
    return rotate_box(polygon_to_box(points), degrees if is_rectangle else 0) if points else None


def _parse_numbers(element: Element, *tags: str) -> list[float]:
    texts = {child.tag: child.text or "" for child in element}
    return [float(texts[tag].replace(",", ".")) for tag in tags]

"""COCO JSON, in the layouts of the official dataset, BlenderProc, Unity's converter and most labelling tools."""

import re
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from pydantic import ConfigDict, TypeAdapter, with_config

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import (
    CROWD_BOXES,
    PARSE_ERRORS,
    AnnotationSchema,
    parse_frame_size,
    read_json,
    record_unused_attributes,
    translate_parse_errors,
)
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import clean_label
from dirl.data.formats.shapes import coco_rle_to_box, make_box, polygon_to_box, rotate_box
from dirl.data.formats.splits import parse_split_name
from dirl.data.formats.unknown_formats import is_geometry_key
from dirl.data.samples import Box

FORMAT_NAME = "COCO JSON"
SIGNATURE = re.compile(
    rb'\A\W*\{(?=.*"(images|annotations|categories)"\s*:\s*\[)(?=.*"(file_name|image_id|supercategory)")'
    rb'(?!.*"image"\s*:\s*\{)',  # SA-1B has one file for each image
    re.DOTALL,
)
_IMAGE_LIST = re.compile(rb'"images"\s*:\s*\[\s*\{[^{}]{0,4096}"file_name"')
SUPERVISION_SUPERCATEGORY = "common-objects"
# Files with these names are read even without the signature, so that a corrupt one is reported.
CONVENTIONAL_FILE_NAME = re.compile(r"(.*/)?(coco_annotations|bbox|instances(_\w+)?|_annotations\.coco)\.json")
# Files in one directory describe the same objects in several ways. Only those that match the earliest pattern are read.
FILE_NAME_PRIORITY = (
    "bbox",
    "instances|(?!labels_|person_keypoints|captions|stuff|panoptic|semantic|image_info)",
    "labels",
    "person",
)
STANDARD_KEYS = {
    *("id", "image_id", "category_id", "bbox", "segmentation"),
    *("area", "iscrowd", "attributes", "width", "height"),
}


class _Image(AnnotationSchema):
    model_config = ConfigDict(extra="allow")
    id: str
    file_name: str
    width: float | None = None
    height: float | None = None


@with_config(ConfigDict(**AnnotationSchema.model_config, extra="allow"))
class _Annotation(TypedDict):
    """A dict rather than a model, for speed: a file may have a million annotations."""

    image_id: str
    category_id: NotRequired[str | None]
    bbox: NotRequired[list[float] | None]
    segmentation: NotRequired[Any]
    iscrowd: NotRequired[bool | None]
    attributes: NotRequired[Any]


class _Category(AnnotationSchema):
    id: str
    name: str
    supercategory: Any = None


class _Coco(AnnotationSchema):
    images: list[_Image]
    annotations: list[_Annotation] = []  # noqa: RUF012
    categories: list[_Category] = []  # noqa: RUF012


def matches_format(entry: Entry) -> bool:
    return bool(_find_annotation_files(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    records = []
    for file in _find_annotation_files(entry):
        with translate_parse_errors(file, FORMAT_NAME):
            records += _list_file(entry, file)
    return merge_by_image(records)


def _find_annotation_files(entry: Entry) -> list[Path]:
    if entry.has_suffix(".json"):
        # The signature may be too far from both ends of the file.
        is_coco = entry.find_documents(".json", SIGNATURE) or CONVENTIONAL_FILE_NAME.fullmatch(entry.path.name)
        return [entry.path] if is_coco or _IMAGE_LIST.search(entry.path.read_bytes().replace(b"\0", b"")) else []
    conventional = [Path(entry.join_path(file)) for file in entry.files if CONVENTIONAL_FILE_NAME.fullmatch(file)]
    by_directory = defaultdict(list)
    for file in sorted({*conventional, *entry.find_documents(".json", SIGNATURE)}):
        ranks = (rank for rank, pattern in enumerate(FILE_NAME_PRIORITY) if re.match(pattern, file.name))
        by_directory[file.parent].append((next(ranks, len(FILE_NAME_PRIORITY)), file))
    return [file for files in by_directory.values() for rank, file in files if rank == min(files)[0]]


def _list_file(entry: Entry, file: Path) -> list[AnnotatedImage]:
    """Return an empty record for each image in `file`, and a record for each annotation."""
    coco, problems = read_json(entry, file, TypeAdapter(_Coco)), entry.report.problems
    names = {category.id: clean_label(category.name) for category in coco.categories}
    subset = re.sub(r"^(instances|labels|person_keypoints|image_info|annotations)_", "", file.stem)
    directories = [
        *(f"../images/{subset}", f"../{subset}", f"images/{subset}", subset),
        *(".", "images", "data", "..", "../images"),
    ]
    resolve_image = ImageResolver(entry, file, (image.file_name for image in coco.images), directories)
    images = {
        image.id: AnnotatedImage(resolve_image(image.file_name), frame_size=parse_frame_size(image.width, image.height))
        for image in coco.images
    }
    category_count = len({(category.id, category.name) for category in coco.categories})
    if len(images) < len(coco.images) or len(names) < category_count:
        problems.append(f"{file} gives two images or two categories the same id, so it is ambiguous. Export it again.")
    if parse_split_name(subset):
        entry.parse_log.splits |= {image.source: subset for image in images.values()}
    if not coco.annotations:  # as in an image_info file: the images are unlabelled, not empty
        keys = {key for image in coco.images for key in image.model_extra or {}}
        if nested := sorted(key for key in keys if is_geometry_key(key) or key in ("annotations", "objects", "label")):
            raise ValueError(f"its images have their own '{nested[0]}', in place of one list of annotations")
        return [image.with_annotations(Annotation(None)) for image in images.values()]

    records = list(images.values())
    # supervision sets `iscrowd` on each mask that has holes or several parts, because polygons cannot represent it.
    is_supervision = {str(category.supercategory) for category in coco.categories} == {SUPERVISION_SUPERCATEGORY}
    if is_supervision and (mask_count := sum(map(_is_flagged_mask, coco.annotations))):
        entry.add_note(f"{file} is from supervision, so its {mask_count:,} masks with iscrowd=1 are single objects.")
    for index, annotation in enumerate(coco.annotations):
        image_id, category_id = annotation["image_id"], annotation.get("category_id")
        label = names.get(category_id or "") if names else category_id
        if image_id not in images:
            problems.append(f"{file}: annotation {index} names the image id {image_id}, which is not listed.")
        elif names and category_id is not None and category_id not in names:
            problems.append(f"{file}: annotation {index} names the category id {category_id}, which is not listed.")
        elif not _is_crowd(annotation, is_supervision):
            record_unused_attributes(entry, _get_unused_attributes(annotation))
            records.append(images[image_id].with_annotations(Annotation(label, _parse_box(annotation))))
        elif box := _parse_crowd_box(annotation):
            records.append(images[image_id].with_annotations(Annotation(label, box, is_crowd=True)))
        else:
            entry.parse_log.skipped_counts[CROWD_BOXES] += 1
    empty_count = len(images) - len({annotation["image_id"] for annotation in coco.annotations})
    if not entry.files and empty_count > 0:
        entry.parse_log.empty_image_counts["images with no annotation"] += empty_count
    return records


def _is_flagged_mask(annotation: _Annotation) -> bool:
    return bool(annotation.get("iscrowd")) and isinstance(annotation.get("segmentation"), dict)


def _is_crowd(annotation: _Annotation, is_supervision: bool) -> bool:
    # CVAT, which writes `attributes` in every annotation, sets `iscrowd` on every mask.
    is_single_mask = (is_supervision or "attributes" in annotation) and _is_flagged_mask(annotation)
    return bool(annotation.get("iscrowd")) and not is_single_mask


def _get_attributes(annotation: _Annotation) -> dict[str, Any]:
    attributes = annotation.get("attributes") or {}
    return attributes if isinstance(attributes, dict) else {"attributes": attributes}


def _get_unused_attributes(annotation: _Annotation) -> dict[str, Any]:
    attributes = {name: value for name, value in _get_attributes(annotation).items() if name != "rotation"}
    return attributes | {key: value for key, value in annotation.items() if key not in STANDARD_KEYS}


def _parse_box(annotation: _Annotation) -> Box | None:
    """Return the box from `bbox` or else from `segmentation`, or None for an image-level label."""
    degrees = float(_get_attributes(annotation).get("rotation", 0))
    bbox, segmentation = annotation.get("bbox"), annotation.get("segmentation")
    if bbox and len(bbox) == 5 and not segmentation:
        raise ValueError(f"the bbox {bbox} is rotated, and tools differ in its origin and unit; add its segmentation")
    if bbox and len(bbox) not in (4, 5):
        raise ValueError(f"the bbox {bbox} is not x, y, width and height")
    if bbox and len(bbox) == 4 and (any(bbox) or not segmentation):
        box = make_box(*bbox)
        # CVAT keeps the rotation of an ellipse on its mask, whose pixels are already rotated.
        return box if isinstance(segmentation, dict) else rotate_box(box, degrees)
    if isinstance(segmentation, dict):
        return coco_rle_to_box(segmentation)
    if not segmentation:
        if key := next((key for key in annotation if key not in STANDARD_KEYS and is_geometry_key(key)), None):
            raise ValueError(f"an annotation has '{key}' in place of bbox or segmentation")
        return None
    polygons = segmentation if isinstance(segmentation[0], list) else [segmentation]
    return polygon_to_box([coordinate for polygon in polygons for coordinate in polygon])


def _parse_crowd_box(annotation: _Annotation) -> Box | None:
    """Return None if the geometry is malformed. A crowd is no training example, so it must not invalidate the file."""
    with suppress(*PARSE_ERRORS):
        return _parse_box(annotation)
    return None

"""Identifies annotation files that no format reads, so that a message can name them and their format."""

import re
from pathlib import Path

from dirl.data.formats.entry import Entry, read_head_and_tail

GEOMETRY_KEY = (
    r"\w{0,20}b(?:ounding_?)?box(?:es)?(?:_?2d)?|r?box(?:es)?(?:_?2d)?|rect(?:angle)?s?|coordinates|polygons?|points"
    r"|vertices|segmentation|segments_info|[xy]_?m(?:in|ax)|[xy][12]|xy(?:wh|xy)|left|x"
)
_GEOMETRY = rf'"(?i:{GEOMETRY_KEY})"\s*:'
_IMAGE_NAME = r"(?i:\.(?:jpe?g|png|bmp|tiff?|webp))"
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".manifest", ".labels")
UNKNOWN_JSON_FORMAT = "an unknown JSON annotation format"
# Each format's description, its suffixes, and a pattern for the head and tail of its files. The first match counts.
SIGNATURES = (
    ("TensorFlow's TFRecord", (".tfrecord", ".tfrecords", ".record"), ""),
    ("Parquet", (".parquet",), ""),
    ("a SageMaker Ground Truth manifest", _JSON_SUFFIXES, r'"source-ref"\s*:'),
    ("OpenAI's fine-tuning format", _JSON_SUFFIXES, r'(?s)\A(?=.*"messages"\s*:)(?=.*"image_url")'),
    ("SAM 2's SA-1B format", _JSON_SUFFIXES, r'(?s)\A(?=.*"image"\s*:\s*\{)(?=.*"segmentation"\s*:)'),
    ("Supervisely JSON", _JSON_SUFFIXES, r'"classTitle"\s*:'),
    ("VGG Image Annotator JSON", _JSON_SUFFIXES, r'"shape_attributes"\s*:'),
    ("Labelbox JSON", _JSON_SUFFIXES, r'"(data_row|Labeled Data)"\s*:'),
    (UNKNOWN_JSON_FORMAT, _JSON_SUFFIXES, rf"(?s)\A(?=.*{_IMAGE_NAME})(?=.*{_GEOMETRY})"),
    ("an unknown XML annotation format", (".xml",), rf"(?s)\A(?=.*{_IMAGE_NAME})(?=.*<(?i:{GEOMETRY_KEY})[\s>])"),
    ("Google AutoML CSV", (".csv",), r"(?m)^\W*(TRAIN(ING)?|VALIDAT(E|ION)|TEST|UNASSIGNED),gs://"),
    ("VGG Image Annotator CSV", (".csv",), "region_shape_attributes"),
    ("Roboflow's semantic segmentation masks", (".csv",), r"\A\W*Pixel Value\W+Class"),
    ("KITTI", (".txt",), r"\A\W*[A-Za-z]\S*( -?[\d.]+){14}"),
)
MAX_PROBED_FILES = 50  # per directory


def is_geometry_key(name: str) -> bool:
    """Return whether the JSON key or column `name` denotes a box, a shape or a coordinate."""
    return bool(re.fullmatch(GEOMETRY_KEY, name, re.IGNORECASE))


def identify_format(file: Path) -> str | None:
    """Return the description of the annotation format of `file`, or None if it matches none of `SIGNATURES`."""
    candidates = [(name, pattern) for name, suffixes, pattern in SIGNATURES if file.suffix.lower() in suffixes]
    content = read_head_and_tail(str(file)).decode("latin-1") if candidates and file.is_file() else ""
    return next((name for name, pattern in candidates if re.search(pattern, content)), None)


def describe_unread_annotations(entry: Entry) -> str | None:
    """Return a message for the first file at or under `entry.path` that is in one of these formats, or None."""
    suffixes = tuple({suffix for _, format_suffixes, _ in SIGNATURES for suffix in format_suffixes})
    paths = [entry.join_path(file) for file in entry.files if file.lower().endswith(suffixes)] or [entry.name]
    for path in [path for path in paths if path not in entry.parse_log.used_files][:MAX_PROBED_FILES]:
        if name := identify_format(Path(path)):
            return f"{path} is in a format that dirl does not read: {name}. Export it as COCO, Pascal VOC or YOLO."
    return None

"""CVAT's native XML, for images and for video."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from xml.etree.ElementTree import Element

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import parse_frame_size, read_xml, record_unused_attributes, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.image_resolver import ImageResolver
from dirl.data.formats.names import VIDEO_SUFFIXES, clean_label, is_image_name, list_files
from dirl.data.formats.shapes import ellipse_to_box, make_box, polygon_to_box, rle_to_box, rotate_box
from dirl.data.formats.splits import parse_split_name
from dirl.data.samples import Box
from dirl.errors import DirlError

FORMAT_NAME = "CVAT XML"
SIGNATURE = re.compile(rb"<annotations[\s>]")
AREA_SHAPES = ("box", "polygon", "ellipse", "mask")


def matches_format(entry: Entry) -> bool:
    return bool(entry.find_documents(".xml", SIGNATURE))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    records: list[AnnotatedImage] = []
    for file in entry.find_documents(".xml", SIGNATURE):
        with translate_parse_errors(file, FORMAT_NAME):
            root = read_xml(entry, file)
            frames = _VideoFrames(file, root.findtext(".//source"))
            records += [*_read_images(entry, file, root, frames), *_read_tracks(entry, file, root, frames)]
    return merge_by_image(records)


def _read_images(entry: Entry, file: Path, root: Element, frames: _VideoFrames) -> Iterator[AnnotatedImage]:
    """Yield each `<image>`. A single tag is the image-level label, unless the image has shapes."""
    resolvers: dict[str, ImageResolver] = {}
    elements = root.findall("image")
    for element in elements:
        if (subset := element.get("subset", "")) not in resolvers:
            names = (other.attrib["name"] for other in elements if other.get("subset", "") == subset)
            directories = [f"images/{subset}", f"images/{file.stem}", "images", "."]
            resolvers[subset] = ImageResolver(entry, file, names, directories)
        size = parse_frame_size(element.get("width"), element.get("height"))
        shapes = [child for child in element if child.tag != "tag" and _has_area(entry, child)]
        tags = element.findall("tag")
        if shapes or len(tags) > 1:
            entry.parse_log.unused_attributes.update(f"the tag {tag.get('label')}" for tag in tags)
        is_empty = not (shapes or tags)
        if is_empty and "name" not in element.attrib:
            continue
        name, resolver = element.attrib["name"], resolvers[subset]
        image = AnnotatedImage(resolver.resolve_unlogged(name) if is_empty else resolver(name))
        # An export without images names each frame by its index in the video.
        if (match := re.fullmatch(r"frame_(\d+)(\.\w+)?", name)) and not Path(image.source).is_file():
            with suppress(*(DirlError, OSError) if is_empty else ()):  # an empty frame does not require the video
                image = frames[int(match[1])]
        if subset or parse_split_name(file.stem):
            splits = entry.parse_log.empty_image_splits if is_empty else entry.parse_log.splits
            splits[image.source] = subset or file.stem
        annotations = tuple(
            Annotation(clean_label(child.attrib["label"]), _parse_box(entry, child))
            for child in shapes or (tags if len(tags) == 1 else [])
        )
        yield image._replace(annotations=annotations, frame_size=size)


def _read_tracks(entry: Entry, file: Path, root: Element, frames: _VideoFrames) -> Iterator[AnnotatedImage]:
    """Yield a record for each shape of each `<track>`, then an empty record for every frame of the video."""
    tracks = root.findall("track")
    if len({track.get("task_id") for track in tracks}) > 1:
        raise DirlError(f"{file} holds the tracks of several videos. Export each task, or the project as COCO.")
    size = parse_frame_size(root.findtext(".//original_size/width"), root.findtext(".//original_size/height"))
    for track in tracks:
        for shape in track:
            if shape.get("outside") != "1" and _has_area(entry, shape):
                image = frames[int(shape.attrib["frame"])]
                annotation = Annotation(clean_label(track.attrib["label"]), _parse_box(entry, shape))
                yield image._replace(annotations=(annotation,), frame_size=size)
    if tracks:
        with suppress(DirlError, OSError):  # an empty frame does not require the video
            for index in frames.list_exported_indices() or _parse_frame_range(root):
                yield frames[index]._replace(frame_size=size)


def _parse_frame_range(root: Element) -> range:
    """Return the frame indices that the task's metadata states, or an empty range if it states none."""
    start, stop = (root.findtext(f"meta//{tag}", "").strip() for tag in ("start_frame", "stop_frame"))
    if not all(re.fullmatch(r"[0-9]{1,6}", text) for text in (start, stop)):
        return range(0)
    step = re.search(r"step=([1-9][0-9]{0,5})", root.findtext("meta//frame_filter", ""))
    return range(int(start), int(stop) + 1, int(step[1]) if step else 1)


class _VideoFrames:
    """A video's frames by index: the images that were exported with the XML, or else the frames of the video file."""

    def __init__(self, file: Path, video_name: str | None) -> None:
        self._file, self._video_name = file, video_name

    @cached_property
    def _media_files(self) -> tuple[dict[str, str], list[Path]]:
        """The media files under the XML's directory by stem, and the candidates for the video file."""
        files = [self._file.parent / name for name in list_files(self._file.parent) if is_image_name(name)]
        videos = [file for file in files if file.suffix.lower() in VIDEO_SUFFIXES]
        named_videos = [video for video in videos if video.name == self._video_name]
        return {file.stem: str(file) for file in files}, named_videos or videos

    def list_exported_indices(self) -> list[int]:
        """Return the indices of the frames that were exported as image files."""
        return sorted(int(stem[-6:]) for stem in self._media_files[0] if re.fullmatch(r"frame_[0-9]{6}", stem))

    def __getitem__(self, index: int) -> AnnotatedImage:
        paths_by_stem, videos = self._media_files
        if path := paths_by_stem.get(f"frame_{index:06}"):
            return AnnotatedImage(path)
        if len(videos) != 1:
            raise DirlError(f"{self._file} annotates a video. Export it with its images, or put the video beside it.")
        return AnnotatedImage(str(videos[0]), frame=index)


def _has_area(entry: Entry, shape: Element) -> bool:
    """Return whether `shape` defines a box. If it does not, log it as skipped."""
    if shape.tag not in AREA_SHAPES:
        entry.parse_log.skipped_counts[f"shapes of the kind {shape.tag}"] += 1
    return shape.tag in AREA_SHAPES


def _parse_box(entry: Entry, shape: Element) -> Box | None:
    """Return the bounding box of `shape`, or None for a tag."""
    attributes = {attribute.get("name", ""): attribute.text for attribute in shape.findall("attribute")}
    record_unused_attributes(entry, attributes | {"occluded": shape.get("occluded"), "group_id": shape.get("group_id")})

    def parse_numbers(*names: str) -> list[float]:
        return [float(shape.attrib[name]) for name in names]

    degrees = float(shape.get("rotation", 0))
    if shape.tag == "box":
        return rotate_box(polygon_to_box(parse_numbers("xtl", "ytl", "xbr", "ybr")), degrees)
    if shape.tag == "ellipse":
        x, y, radius_x, radius_y = parse_numbers("cx", "cy", "rx", "ry")
        return ellipse_to_box(x, y, radius_x, radius_y, degrees)
    if shape.tag == "mask":
        left, top, width = parse_numbers("left", "top", "width")
        x, y, w, h = rle_to_box(map(int, shape.attrib["rle"].split(",")), int(width)) or [0] * 4
        return make_box(left + x, top + y, w, h)
    return polygon_to_box([*map(float, re.split("[,;]", shape.attrib["points"]))]) if shape.tag == "polygon" else None

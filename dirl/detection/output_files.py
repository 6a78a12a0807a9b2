"""A detector's predictions as a COCO file, and as frames with their boxes drawn."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count, groupby
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from dirl.classification.predictions import Prediction
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.own_outputs import COCO_DESCRIPTION, OVERLAY_COMMENT, is_output_file
from dirl.detection.frames import Frame
from dirl.errors import DirlError
from dirl.report.box_figures import LabelledBox, draw_boxes
from dirl.storage.files import atomic_write, write_json

JPEG_QUALITY = 90
MAX_STEM_LENGTH = 50  # in characters, of up to four bytes each

FrameDecoder = Callable[[Sequence[AnnotatedImage], tuple[int, int]], Iterator[Frame]]


class FrameResult(NamedTuple):
    image: AnnotatedImage
    predictions: list[Prediction]  # by descending confidence
    size: tuple[int, int]  # (width, height) in pixels

    @property
    def path(self) -> str:
        return self.image.path


def write_coco(file: Path, results: Sequence[FrameResult], classes: list[str]) -> None:
    """Write a COCO data set whose annotations have a `score`. Ids start at 1, and file names are relative to `file`."""
    category_ids = {name: index for index, name in enumerate(classes, 1)}
    images, annotations = [], list[dict[str, object]]()
    for image_id, result in enumerate(results, 1):
        width, height = result.size
        file_name = _get_relative_name(result.image, file.parent)
        images.append({"id": image_id, "file_name": file_name, "width": width, "height": height})
        for prediction in result.predictions:
            assert prediction.box
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": category_ids[prediction.label],
                    "bbox": prediction.box,
                    "area": round(prediction.box.w * prediction.box.h, 2),
                    "iscrowd": 0,
                    "score": round(prediction.confidence, 6),
                }
            )
    categories = [{"id": index, "name": name} for name, index in category_ids.items()]
    info = {"description": COCO_DESCRIPTION}
    write_json(file, {"info": info, "images": images, "annotations": annotations, "categories": categories})


def check_overlay_directory(directory: Path, overwrite: bool) -> None:
    """Create `directory`. Raise `DirlError` if it has overlays without `overwrite`, or images that are not overlays."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        files = sorted(file for file in directory.iterdir() if file.suffix.lower() == ".jpg")
    except OSError as error:
        raise DirlError(f"--overlay: cannot write to {directory} ({error.strerror}). Give a directory.") from None
    if not os.access(directory, os.W_OK):
        raise DirlError(f"--overlay: cannot write in {directory}. Choose another directory.")
    if other_file := next((file for file in files if not is_output_file(str(file))), None):
        raise DirlError(f"--overlay: {other_file} is not an overlay, and could be replaced. Choose a new directory.")
    if files and not overwrite:
        raise DirlError(f"--overlay: {directory} has overlays. Choose another directory, or pass --overwrite.")


def write_overlays(directory: Path, results: Sequence[FrameResult], classes: list[str], decode: FrameDecoder) -> None:
    """Write a JPEG file for each of `results` to `directory`, at the frame's own size."""
    class_indices, used_names = {name: index for index, name in enumerate(classes)}, set[str]()
    for (width, height), same_size_results in groupby(results, key=lambda result: result.size):
        group = [*same_size_results]
        for result, frame in zip(group, decode([result.image for result in group], (height, width)), strict=True):
            corners = frame.letterbox.to_input_corners([item.box for item in result.predictions if item.box])
            boxes = [
                LabelledBox(box, class_indices[prediction.label], prediction.label, prediction.confidence)
                for box, prediction in zip(corners.tolist(), result.predictions, strict=True)
            ]
            with atomic_write(directory / _reserve_file_name(result.image, used_names)) as file:
                overlay = Image.fromarray(draw_boxes(frame.pixels, boxes))
                overlay.save(file, "JPEG", quality=JPEG_QUALITY, subsampling=0, comment=OVERLAY_COMMENT)


def _get_relative_name(image: AnnotatedImage, directory: Path) -> str:
    if not image.row:
        with suppress(ValueError):  # on another drive
            return Path(os.path.relpath(image.path, directory.resolve())).as_posix()
    return image.path


def _reserve_file_name(image: AnnotatedImage, used_names: set[str]) -> str:
    """Return STEM.jpg, STEM_FRAME.jpg or ROW.jpg, numbered if `used_names` has it, and add it to `used_names`."""
    stem = re.sub(r"^\.+", "", Path(image.source).stem[:MAX_STEM_LENGTH])
    if image.row:
        stem = image.path.zfill(6)
    elif image.frame is not None:
        stem += f"_{image.frame:06}"
    names = (f"{stem}-{number}.jpg" if number > 1 else f"{stem}.jpg" for number in count(1))
    name = next(name for name in names if name.casefold() not in used_names)
    used_names.add(name.casefold())
    return name

"""The BOP benchmark's layout, which BlenderProc also writes: scenes with `scene_gt.json` and `scene_gt_info.json`."""

import os
import re
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from dirl.data.decoding.images import BadImageError, decode_image
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.annotations import OCCLUDED_BOXES, AnnotationSchema, read_json, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import is_image_name, matches_pattern
from dirl.data.formats.shapes import make_box, mask_to_box
from dirl.data.samples import Box
from dirl.errors import DirlError

FORMAT_NAME = "a BOP scene"
# In a multi-camera scene, the name of every file and directory ends with the camera's name.
GROUND_TRUTH_FILE = re.compile(r"scene_gt(?!_info|_coco)(_\w+)?\.json")
IMAGE_MODALITIES = ("rgb", "gray", "depth")


class _Object(AnnotationSchema):
    obj_id: int


class _Visibility(AnnotationSchema):
    bbox_visib: tuple[float, float, float, float]
    visib_fract: float = 1.0


_OBJECTS, _VISIBILITIES = TypeAdapter(dict[int, list[_Object]]), TypeAdapter(dict[int, list[_Visibility]])


def matches_format(entry: Entry) -> bool:
    return bool(_find_ground_truth_files(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Return each frame with a box around the visible part of each object. The label is the object's `obj_id`."""
    images = []
    for file in _find_ground_truth_files(entry):
        with translate_parse_errors(file, FORMAT_NAME):
            images += _list_scene(entry, file)
    return images


def _find_ground_truth_files(entry: Entry) -> list[Path]:
    if entry.has_suffix(".json"):
        name = entry.path.name.replace("scene_gt_info", "scene_gt")
        return [entry.path.with_name(name)] if GROUND_TRUTH_FILE.fullmatch(name) else []
    return [Path(entry.join_path(file)) for file in entry.files if GROUND_TRUTH_FILE.fullmatch(file.rpartition("/")[2])]


def _list_scene(entry: Entry, file: Path) -> list[AnnotatedImage]:
    scene, camera = file.parent, file.stem.removeprefix("scene_gt")
    info_file, mask_directory = scene / f"scene_gt_info{camera}.json", scene / f"mask_visib{camera}"
    if not info_file.is_file() and not mask_directory.is_dir():
        raise DirlError(
            f"{scene} has neither {info_file.name} nor {mask_directory.name}. "
            "Make them with the BOP toolkit's calc_gt_info."
        )
    objects_by_frame = read_json(entry, file, _OBJECTS)
    with translate_parse_errors(info_file, FORMAT_NAME):
        visibilities = read_json(entry, info_file, _VISIBILITIES) if info_file.is_file() else None
    image_paths, images = _find_frame_images(entry, scene, camera), []
    entry.parse_log.used_files.add(str(scene / f"scene_camera{camera}.json"))
    for frame, objects in objects_by_frame.items():
        if frame not in image_paths:
            entry.report.bad_images.append(f"{file} lists frame {frame}, which has no image")
            continue
        if visibilities is not None and len(visibilities.get(frame, [])) != len(objects):
            raise DirlError(f"{file} and {info_file.name} list different objects in frame {frame}. Export them again.")
        annotations = []
        for index, instance in enumerate(objects):
            box, visible_fraction = None, 1.0
            if visibilities is None:
                box = _read_mask_box(entry, mask_directory / f"{frame:06}_{index:06}.png")
            elif min((visibility := visibilities[frame][index]).bbox_visib[2:]) >= 0:
                box, visible_fraction = make_box(*visibility.bbox_visib), visibility.visib_fract
            if box is None or not visible_fraction:  # an object with no visible pixel has no box
                entry.parse_log.skipped_counts[OCCLUDED_BOXES] += 1
            else:
                annotations.append(Annotation(str(instance.obj_id), box, occlusion=1 - visible_fraction))
        images.append(AnnotatedImage(image_paths[frame], tuple(annotations)))
    return images


def _find_frame_images(entry: Entry, scene: Path, camera: str) -> dict[int, str]:
    """Return the image path of each frame. RGB has priority, unless `entry.include` matches another modality."""
    modalities = []
    for directory in (scene / f"{modality}{camera}" for modality in IMAGE_MODALITIES):
        names = sorted(filter(is_image_name, os.listdir(directory))) if directory.is_dir() else []
        modalities.append(
            {int(stem): str(directory / name) for name in names if (stem := name.partition(".")[0]).isdecimal()}
        )
    included = [paths for paths in modalities if any(matches_pattern(path, entry.include) for path in paths.values())]
    return next(filter(None, included + modalities), {})


def _read_mask_box(entry: Entry, mask_file: Path) -> Box | None:
    entry.parse_log.used_files.add(str(mask_file))
    try:
        return mask_to_box(np.asarray(decode_image(str(mask_file), apply_profile=False).pixels)[..., 0])
    except BadImageError as error:
        entry.report.bad_images.append(f"{mask_file} {error}")
        return None

"""Isaac Sim Replicator's output: `rgb_N.png`, `bounding_box_2d_tight_N.npy` and its label JSON."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import TypeAdapter

from dirl.data.formats.annotated_image import AnnotatedImage, Annotation, merge_by_image
from dirl.data.formats.annotations import read_json, translate_parse_errors
from dirl.data.formats.entry import Entry
from dirl.data.formats.names import clean_label, is_image_name
from dirl.data.formats.shapes import polygon_to_box
from dirl.data.samples import Box
from dirl.errors import DirlError, format_examples

FORMAT_NAME = "Replicator's output"
# The name may start with a camera name, and a sequence number may precede the frame number.
BOX_FILE = re.compile(
    r"(?P<directory>(.*/)?)(?P<camera>[^/]*?)(?P<kind>bounding_box_2d_(tight|loose)(_fast)?)_(?P<frame>[^/]*\d)\.npy"
)
BOX_FIELDS = ("semanticId", "x_min", "y_min", "x_max", "y_max")
NON_OBJECT_LABELS = {"BACKGROUND", "UNLABELLED"}
_LABELS, _PATHS = TypeAdapter(dict[int, dict[str, str] | str]), TypeAdapter(list[str])


class _Prim(NamedTuple):
    box: Box
    names: frozenset[str]  # its own labels and those of its ancestors
    occlusion: float  # negative if unknown
    path: str


def matches_format(entry: Entry) -> bool:
    return bool(_find_box_files(entry))


def list_images(entry: Entry) -> list[AnnotatedImage]:
    """Return each frame with one box per object. Semantic ids are resolved per frame, as Replicator reuses them."""
    files_by_stem = {file.rpartition(".")[0]: file for file in entry.files if is_image_name(file)}
    records, nested_labels = [], {}
    for match in _find_box_files(entry):
        directory, camera, frame = match["directory"], match["camera"], match["frame"]
        stem, parent = f"{camera}rgb_{frame}", directory.removesuffix(f"{match['kind']}/")
        image_file = files_by_stem.get(directory + stem) or files_by_stem.get(f"{parent}rgb/{stem}")
        labels_file, paths_file = (
            Path(entry.join_path(f"{directory}{camera}{match['kind']}_{part}_{frame}.json"))
            for part in ("labels", "prim_paths")
        )
        if image_file is None or not labels_file.is_file():
            missing_name = labels_file.name if image_file else f"{stem}.png"
            entry.report.bad_images.append(f"{entry.join_path(match[0])} has no {missing_name}")
            continue
        try:
            prims = _read_prims(entry, entry.join_path(match[0]), labels_file, paths_file)
        except DirlError as error:
            entry.report.bad_images.append(str(error))
            continue
        annotations = []
        for prim, own_names in _resolve_prim_hierarchy(entry, prims):
            label = ",".join(sorted(own_names))
            annotation = Annotation(clean_label(label), prim.box, occlusion=max(0.0, prim.occlusion))
            annotations.append(annotation)
            # The note omits boxes that are too occluded to train on.
            if len(prim.names) > 1 and not annotation.is_occluded(entry.config.boxes.max_occlusion):
                nested_labels[",".join(sorted(prim.names))] = label
        records.append(AnnotatedImage(entry.join_path(image_file), tuple(annotations)))
    if nested_labels:
        examples = format_examples([f"'{names}' as '{label}'" for names, label in nested_labels.items()], 6)
        entry.add_note(
            f"a prim keeps its own labels, and not its parent's: {examples}. data.class_names renames a class."
        )
    return merge_by_image(records)


def _find_box_files(entry: Entry) -> list[re.Match[str]]:
    """Return the tight box files or, if there are none, the loose ones, whose boxes include occluded parts."""
    matches = [match for file in entry.files if file.endswith(".npy") and (match := BOX_FILE.fullmatch(file))]
    return [match for match in matches if "tight" in match["kind"]] or matches


def _read_prims(entry: Entry, box_file: str, labels_file: Path, paths_file: Path) -> list[_Prim]:
    entry.parse_log.used_files.add(box_file)
    try:
        array = np.array(np.load(box_file, mmap_mode="r", allow_pickle=False)).ravel()
    except Exception:  # NumPy's header parser raises many exception types
        raise DirlError(f"{box_file} is damaged or pickled") from None
    if not array.size:
        return []
    field_names = array.dtype.names or ()
    if not set(BOX_FIELDS) <= set(field_names):
        raise DirlError(f"{box_file} lacks some of the fields {', '.join(BOX_FIELDS)}")
    with translate_parse_errors(labels_file, "a Replicator label file"):
        semantics_by_id = read_json(entry, labels_file, _LABELS)
        names = {semantic_id: _parse_semantics(entry, semantics) for semantic_id, semantics in semantics_by_id.items()}
    with translate_parse_errors(paths_file, "a list of prim paths"):
        paths = read_json(entry, paths_file, _PATHS) if paths_file.is_file() else []
    occlusions = array["occlusionRatio"].tolist() if "occlusionRatio" in field_names else [-1] * len(array)
    prims = []
    with translate_parse_errors(box_file, FORMAT_NAME):
        for row, (semantic_id, *corners) in enumerate(zip(*(array[name].tolist() for name in BOX_FIELDS), strict=True)):
            if not names.get(semantic_id):
                entry.report.problems.append(f"{labels_file} gives no class for id {semantic_id}. Export it again.")
            # A prim that is not in view has the integer limits as its corners, so that x_min > x_max.
            elif not names[semantic_id] <= NON_OBJECT_LABELS and corners[0] <= corners[2]:
                path = paths[row] if len(paths) == len(array) else ""
                prims.append(_Prim(polygon_to_box(corners), names[semantic_id], float(occlusions[row]), path))
    return prims


def _parse_semantics(entry: Entry, semantics: dict[str, str] | str) -> frozenset[str]:
    if isinstance(semantics, dict):
        class_key = next(iter(semantics)) if len(semantics) == 1 else "class"
        entry.parse_log.unused_attributes.update(semantics.keys() - {class_key})
        semantics = semantics.get(class_key, "")
    return frozenset(filter(None, map(str.strip, semantics.split(","))))


def _resolve_prim_hierarchy(entry: Entry, prims: list[_Prim]) -> list[tuple[_Prim, frozenset[str]]]:
    """Return each object once, with the labels that it does not inherit.

    A child prim repeats its parent's labels, and an only child also repeats its parent's box.
    """
    by_path, by_box, by_names = {prim.path: prim for prim in prims}, defaultdict(list), defaultdict(list)
    for prim in prims:
        by_box[prim.box].append(prim)
        by_names[prim.names].append(prim)
    objects = []
    for box, coincident in by_box.items():
        occlusion = max(prim.occlusion for prim in coincident)
        shallowest = {prim.names: prim for prim in sorted(coincident, key=lambda prim: -len(prim.path))}
        for prim in shallowest.values():
            if any(prim.names < other.names for other in coincident):
                continue
            if prim.path:
                prefixes = (prim.path[:end] for end, character in enumerate(prim.path) if end and character == "/")
                parents = [by_path[prefix] for prefix in prefixes if prefix in by_path]
            else:
                candidates = [other for names, group in by_names.items() if names < prim.names for other in group]
                parents = [other for other in candidates if other.box == box]
                parents = parents or [other for other in candidates if _contains_box(other.box, box)]
            if any(parent.names == prim.names for parent in parents):
                entry.parse_log.skipped_counts["parts of a prim that has the same label"] += 1
                continue
            own_names = prim.names.difference(*(parent.names for parent in parents))
            objects.append((prim._replace(occlusion=occlusion), own_names or prim.names))
    return objects


def _contains_box(outer: Box, inner: Box) -> bool:
    return (
        outer.x <= inner.x
        and outer.y <= inner.y
        and inner.x + inner.w <= outer.x + outer.w
        and inner.y + inner.h <= outer.y + outer.h
    )

"""What an update of a detector trains on in the real frames: corrected boxes, and those of its parent run."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from shlex import quote

import numpy as np

from dirl.active_learning.box_queries import overlaps_any
from dirl.active_learning.corrections import (
    LABELS_ROLE,
    EditedPredictions,
    PredictionRow,
    is_prediction_table,
    read_prediction_rows,
    report_edits,
)
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_annotated_images
from dirl.data.role import LABELLED, TARGET, TEST, Role
from dirl.data.sample_set import sample_rows
from dirl.data.samples import Box, Sample
from dirl.data.validation.report import ValidationReport
from dirl.detection.predictor import DetectorRun, FrameOutputs
from dirl.errors import DirlError
from dirl.recipe.schema import Recipe
from dirl.runs.directory import LABELLED_FILE, RunDirectory
from dirl.runs.update_inputs import UpdateInputs, append_entries, read_existing_samples, read_table_samples

# A row is unedited if a detection has its label, and its box within this many pixels.
BOX_TOLERANCE = 0.75
# The run wrote a table if most rows' confidence is this close to that of a detection in the same frame.
CONFIDENCE_TOLERANCE = 0.005

type FrameIdentity = tuple[str, int | None]

log = logging.getLogger("dirl")


def add_real_boxes(recipe: Recipe, parent: DetectorRun, inputs: UpdateInputs, classes: list[str]) -> Recipe:
    """Return `recipe` with the labelled boxes of `parent`, and its detections of removed classes as unknown.

    `recipe.data.labelled` are the new labels, and `classes` those of the new run. The tables are written to `inputs`.
    """
    target = _list_samples(TARGET, recipe, is_whole_frame=True)
    label_entries, corrections = [], list[Sample]()
    frames = read_table_samples(RunDirectory(parent.folder), "data.target", target)
    for entry in recipe.data.labelled or []:
        if is_prediction_table(entry):
            edits = _find_corrections(parent, Path(entry), classes, target)
            corrections, frames = corrections + edits.corrections, frames + edits.unedited
        else:
            label_entries.append(entry)
    recipe = recipe.replace_values({"data.labelled": label_entries + inputs.write_table("corrections", corrections)})
    target_identities = {sample.identity for sample in target}
    frames = [*{sample.identity: sample for sample in frames if sample.identity not in target_identities}.values()]
    recipe = append_entries(recipe, "data.target", inputs.write_table("data.target", frames))

    new_labels = [sample for sample in _list_samples(LABELLED, recipe, target) if sample.label]
    inherited = _exclude_relabelled(_read_parent_boxes(parent, classes, target), new_labels)
    if not {*parent.classes} <= {*classes}:
        # A frame with a labelled box is not scored, so the test frames get none.
        test_identities = {sample.identity for sample in _list_samples(TEST, recipe, is_whole_frame=True)}
        frames = [sample for sample in target + frames if sample.identity not in test_identities]
        inherited += _exclude_relabelled(_detect_removed_classes(parent, frames, classes), inherited + new_labels)
    return append_entries(recipe, "data.labelled", inputs.write_table("data.labelled", inherited))


def _list_samples(
    role: Role, recipe: Recipe, target: list[Sample] | None = None, *, is_whole_frame: bool = False
) -> list[Sample]:
    """Return the boxes or the whole frames of `role`. Training reports their problems."""
    entries = (
        Entry(name, role, recipe.data, ValidationReport(), target or ()) for name in recipe.data.get_entries(role.name)
    )
    images = (image for entry in entries for image in list_annotated_images(entry))
    return [
        image.make_sample(box) for image in images for box in ([Annotation(None)] if is_whole_frame else image.boxes)
    ]


def _read_parent_boxes(parent: DetectorRun, classes: list[str], target: list[Sample]) -> list[Sample]:
    """Return the labelled boxes of `parent`. Those labelled unknown are omitted if they may show an added class."""
    samples = read_existing_samples(table := parent.folder / LABELLED_FILE, target)
    known_samples = [sample for sample in samples if str(sample.label).casefold() != UNKNOWN_LABEL]
    if {*classes} <= {*parent.classes} or len(known_samples) == len(samples):
        return samples
    log.warning(
        "%s boxes that were labelled unknown may show an added class, so they are now unlabelled. "
        "If none does, add --labels %s.",
        f"{len(samples) - len(known_samples):,}",
        quote(str(table)),
    )
    return known_samples


def _exclude_relabelled(samples: Iterable[Sample], new_samples: list[Sample]) -> list[Sample]:
    """Return the `samples` whose box is not the same object as one of `new_samples`."""
    new_boxes = defaultdict[FrameIdentity, list[Box]](list)
    for sample in new_samples:
        new_boxes[sample.identity[:2]] += [sample.box] if sample.box else []
    return [sample for sample in samples if sample.box and not overlaps_any(sample.box, new_boxes[sample.identity[:2]])]


def _detect(run: DetectorRun, frames: Iterable[Sample]) -> Iterator[FrameOutputs]:
    return run.compute_outputs(run.read_frames([*map(AnnotatedImage.from_sample, frames)]))


def _detect_removed_classes(parent: DetectorRun, frames: list[Sample], classes: list[str]) -> Iterator[Sample]:
    """Yield the detections in `frames` of the classes of `parent` that `classes` lack, labelled unknown."""
    rows = sample_rows(len(frames), parent.recipe.detection.frames or len(frames))
    for frame, detected, *_ in _detect(parent, (frames[row] for row in rows)):
        for box, label, score in zip(*(array.tolist() for array in detected), strict=True):
            if score >= parent.threshold and parent.classes[label] not in classes:
                yield frame.image.make_sample(Annotation(UNKNOWN_LABEL, Box(*box)))


def _find_corrections(run: DetectorRun, file: Path, classes: list[str], target: list[Sample]) -> EditedPredictions:
    """Return the rows of `file` that `run` does not predict or that are marked unknown, and the others' frames."""
    rows_by_frame = defaultdict[FrameIdentity, list[PredictionRow]](list)
    for row in read_prediction_rows(file, classes, target):
        if row.sample.box is None:
            raise DirlError(f"{LABELS_ROLE.name}: a row of {row.sample.path} in {file} has no box. Give x, y, w and h.")
        rows_by_frame[row.sample.identity[:2]].append(row)
    edits, confidence_errors = EditedPredictions([], []), []
    frames = (rows[0].sample._replace(label=None, box=None) for rows in rows_by_frame.values())
    for frame, detected, *_ in _detect(run, frames):
        whole_frame = frame.image.make_sample(Annotation(None))
        names = np.array(run.classes, object)[detected.labels]
        for sample, confidence, *_, is_marked_unknown in rows_by_frame[whole_frame.identity[:2]]:
            is_same = (names == sample.label) & (abs(detected.boxes - np.array(sample.box)) <= BOX_TOLERANCE).all(
                axis=1
            )
            if is_marked_unknown or (sample.label and not is_same.any()):
                edits.corrections.append(sample._replace(label=UNKNOWN_LABEL) if is_marked_unknown else sample)
            else:
                edits.unedited.append(whole_frame)
            if not np.isnan(confidence):
                confidence_errors.append(abs(detected.scores - confidence).min(initial=1))
    report_edits(run.folder, file, edits, not confidence_errors or np.median(confidence_errors) <= CONFIDENCE_TOLERANCE)
    return edits

"""Load what a detector trains and is tested on: transparent renders, annotated scenes, and real frames."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dirl.data.backgrounds import read_backgrounds
from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL, encode_labels, get_source_classes, require_labels
from dirl.data.decoding.pixel_cache import GREY_TOLERANCE
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.decoding.sample_decoder import Framing, decode_samples
from dirl.data.decoding.value_range import ValueScale, fit_scale
from dirl.data.domains import load_domains
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_annotated_images
from dirl.data.image_store import ImageStore, compute_pixel_digest
from dirl.data.reader import SplitReader
from dirl.data.role import LABELLED, SOURCE, TARGET, TEST, Role
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.decode_report import DecodeReporter
from dirl.data.validation.overlap import describe_target_overlap
from dirl.data.validation.report import ValidationReport
from dirl.detection.annotations import IGNORED, Annotations
from dirl.detection.frames import Frame, decode_frames
from dirl.detection.scoring import encode_truths
from dirl.errors import DirlError, format_examples
from dirl.metrics.average_precision import TrueBoxes
from dirl.recipe.data import DataConfig
from dirl.recipe.schema import Recipe
from dirl.rendering.source import list_mesh_entries, render_negatives, render_source_samples

# The number of frames from which the value range and the aspect ratio are measured.
MEASURED_FRAME_COUNT = 16
DEFAULT_FRAME_SIZE = (480, 640)


@dataclass(frozen=True)
class FrameSet:
    """N decoded frames, with boxes in their pixels."""

    images: list[AnnotatedImage]
    pixels: Tensor  # uint8 [N, H, W, 3]
    annotations: Annotations
    digests: NDArray[np.uint64]

    def __len__(self) -> int:
        return len(self.images)


@dataclass(frozen=True)
class DetectionData:
    """The class index K, the number of classes, marks an object of none of them."""

    classes: list[str]
    renders: SampleSet  # transparent, labelled with a class
    negatives: SampleSet  # labelled `UNKNOWN` if they are the user's, and −1 if they are distractors
    uncoloured_classes: set[str]  # those whose meshes have no colour
    scenes: FrameSet  # a simulator's, fully annotated
    frames: FrameSet  # real: those of `data.labelled`, which may be partly annotated, and then those of `data.target`
    labelled_count: int
    target: list[AnnotatedImage]  # those of `data.target` that are used
    backgrounds: ImageStore  # from `augment.background_folder`
    test: list[AnnotatedImage]  # not decoded, as there may be many
    test_in_target_count: int
    preprocessing: Preprocessing
    findings: ValidationReport

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of the classes, and of the training images and their labels."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for split in (self.renders, self.negatives):
            digest.update(split.images.records["digest"].tobytes() + split.labels.tobytes())
        for frames in (self.scenes, self.frames):
            digest.update(b"".join([frames.digests.tobytes(), *(t.numpy().tobytes() for t in frames.annotations)]))
        return digest.hexdigest()

    def list_real_labels(self) -> list[Sample]:
        """Return a sample for each labelled real box."""
        images = self.frames.images[: self.labelled_count]
        return [image.make_sample(annotation) for image in images for annotation in image.boxes]

    def describe_contents(self) -> str:
        return (
            f"{len(self.classes)} classes. {len(self.renders):,} renders, {len(self.scenes):,} simulated scenes, "
            f"{len(self.frames):,} real frames with {len(self.list_real_labels()):,} labelled boxes, "
            f"and {len(self.test):,} frames to test on."
        )


def load_detection_data(recipe: Recipe, frame_side: int) -> tuple[Recipe, DetectionData]:
    """Return the data of `recipe`, and `recipe` with `render` and `detection.frame_size` resolved.

    An automatic frame size has the frames' aspect ratio, and the longer side `frame_side`. Problems are collected in
    `DetectionData.findings`, not raised.
    """
    config, report = recipe.data, ValidationReport()
    source = _list_source(recipe, report)
    target = _list_frames(TARGET, config, report)
    target_samples = [image.make_sample(Annotation(None)) for image in target]
    labelled = _keep_labelled_boxes(_list_frames(LABELLED, config, report, target_samples, source.classes), report)
    test = _list_frames(TEST, config, report, classes=source.classes)

    target_scale, target_shape = _measure_frames([*target, *labelled] or test, config, real=True)
    source_scale, source_shape = _measure_frames(source.scenes, config, real=False)
    height, width = target_shape or source_shape or DEFAULT_FRAME_SIZE
    factor = frame_side / max(height, width)
    size = recipe.detection.frame_size or (max(8, round(factor * height)), max(8, round(factor * width)))
    recipe = source.recipe.replace_values({"detection.frame_size": size})

    reader = _FrameReader(config, size, source.classes, report)
    scene_images = _select_evenly(source.scenes, config.max_frames, SOURCE, "data.max_frames", report)
    scenes = reader.build_frame_set([*reader.read_frames(SOURCE, scene_images, source_scale)], SOURCE)
    target = _select_evenly(target, recipe.detection.frames or len(target), TARGET, "detection.frames", report)
    labelled_frames = _merge_copies(reader.read_frames(LABELLED, labelled, target_scale))
    target = [image.with_annotations() for image in target]
    real_frames = _merge_copies([*labelled_frames, *reader.read_frames(TARGET, target, target_scale)])
    frames = reader.build_frame_set(real_frames, LABELLED)
    test, test_in_target_count = reader.validate_test_frames(test, target_scale, frames, len(labelled_frames))
    backgrounds = read_backgrounds(recipe.augment.background_folder, (size[0] // 2, size[1] // 2), report)
    report.report_bad_images(config.skip_bad)

    is_grey = bool(frames) and not any(map(_has_colour, frames.pixels)) if config.grey == "auto" else config.grey
    if is_grey and config.grey == "auto":
        report.notes.append("The real frames are read without colour, so the model sees both domains in grey.")
    preprocessing = Preprocessing(
        grey=is_grey, source_range=source_scale.range, target_range=target_scale.range, levels=target_scale.levels
    )
    return recipe, DetectionData(
        source.classes,
        source.renders,
        source.negatives,
        source.uncoloured_classes,
        scenes,
        frames,
        len(labelled_frames),
        target,
        backgrounds,
        test,
        test_in_target_count,
        preprocessing,
        report,
    )


@dataclass(frozen=True)
class _Source:
    recipe: Recipe  # with `render` resolved
    classes: list[str]
    renders: SampleSet
    negatives: SampleSet
    uncoloured_classes: set[str]
    scenes: list[AnnotatedImage]


def _list_source(recipe: Recipe, report: ValidationReport) -> _Source:
    """Render the meshes, read the transparent images, and list the entries that have boxes as scenes."""
    config, mesh_entries = recipe.data, list_mesh_entries(recipe.data)
    rendered, negative_renders, negative_entries = None, list[Sample](), None
    try:
        if mesh_entries:
            rendered = render_source_samples(recipe, mesh_entries)
            recipe = recipe.model_copy(update={"render": rendered.config})
            report.notes += rendered.notes
        negative_renders, negative_entries, notes = render_negatives(recipe)
        report.notes += notes
    except DirlError as error:
        report.problems.append(str(error) if str(error).startswith("data.") else f"data.source: {error}")

    image_entries, scenes = [], list[AnnotatedImage]()
    for name in (name for name in config.source if name not in mesh_entries):
        entry = Entry(name, SOURCE, config, ValidationReport())
        if any(image.boxes for image in list_annotated_images(entry)):
            scenes += list_annotated_images(replace(entry, report=report))
        else:
            image_entries.append(name)
    config = config.model_copy(update={"fit": "pad"})
    reader = SplitReader(SOURCE, image_entries, config, report, rendered_samples=rendered.samples if rendered else ())
    statistics = [*reader.high_bit_depth_statistics.values()]
    renders = reader.read_with_scale(fit_scale(statistics, reader.has_8bit_images, config.source_range))
    require_labels(SOURCE, renders.samples, report)
    if opaque_rows := np.flatnonzero(renders.images.records["channels"] < 4).tolist():
        report.problems.append(
            f"data.source: {len(opaque_rows):,} images have neither transparency nor boxes "
            f"({format_examples([renders.samples[row].path for row in opaque_rows])}). "
            "A detector needs meshes, transparent renders, or scenes annotated with boxes."
        )

    samples = renders.samples + [image.make_sample(box) for image in scenes for box in image.boxes]
    samples = [sample for sample in samples if sample.label and sample.label.casefold() != UNKNOWN_LABEL]
    names = {sample.label for sample in samples if sample.label}
    # The background is a class too, so one part suffices.
    classes = [*names] if len(names) == 1 else get_source_classes(samples, report)
    if not (classes or report.problems):
        report.problems.append("data.source has no labelled part. Give meshes, renders, or boxes with class names.")
    renders = replace(renders, labels=encode_labels(SOURCE.name, renders.samples, classes, report))

    no_entries = {f"data.{key}": None for key in ("target", "labelled", "test", "class_prior")}
    other_values = {"data.negatives": negative_entries, "data.shots": 0, "augment.background_folder": None}
    domains = load_domains(
        recipe.replace_values({"data.source": [], **no_entries, **other_values}), rendered_negatives=negative_renders
    )
    report.problems += domains.findings.problems
    report.notes += domains.findings.notes
    negatives = domains.negatives.concatenate(renders.take(np.flatnonzero(renders.labels == UNKNOWN)))
    renders = renders.take(np.flatnonzero(renders.labels >= 0))
    return _Source(recipe, classes, renders, negatives, rendered.uncoloured_classes if rendered else set(), scenes)


def _list_frames(
    role: Role, config: DataConfig, report: ValidationReport, target: Sequence[Sample] = (), classes: Sequence[str] = ()
) -> list[AnnotatedImage]:
    entries = (Entry(name, role, config, report, target, classes) for name in config.get_entries(role.name))
    return [image for entry in entries for image in list_annotated_images(entry)]


def _keep_labelled_boxes(images: list[AnnotatedImage], report: ValidationReport) -> list[AnnotatedImage]:
    """Drop the rows that were left unlabelled, and refuse labels of whole frames."""
    if paths := [image.path for image in images if image.label]:
        report.problems.append(
            f"data.labelled: {len(paths):,} frames have a label but no box ({format_examples(paths)}). "
            "A detector's labels are boxes: give annotations, or a table with path, label, x, y, w and h columns."
        )
    images = [image.with_annotations(*(box for box in image.boxes if box.label)) for image in images]
    return [image for image in images if image.annotations]


def _select_evenly(
    images: list[AnnotatedImage], max_count: int, role: Role, key: str, report: ValidationReport
) -> list[AnnotatedImage]:
    if len(images) > max_count:
        report.notes.append(
            f"{role.name}: {max_count:,} evenly spaced frames of the {len(images):,} are used. For more, raise {key}."
        )
    return _take_evenly(images, max_count)


def _take_evenly(images: list[AnnotatedImage], max_count: int) -> list[AnnotatedImage]:
    count = min(max_count, len(images))
    return [images[index * len(images) // count] for index in range(count)]


def _measure_frames(
    images: list[AnnotatedImage], config: DataConfig, real: bool
) -> tuple[ValueScale, tuple[float, float] | None]:
    """Return the scale to 8 bits, and the median displayed (height, width), of a sample of `images`."""
    samples = [image.make_sample(Annotation(None)) for image in _take_evenly(images, MEASURED_FRAME_COUNT)]
    framing = Framing.from_config(config, real)
    results = [*decode_samples(samples, framing, None)]
    statistics = [result.statistics for result in results if result.statistics]
    has_8bit_images = any(result.pixels is not None for result in results)
    scale = fit_scale(statistics, has_8bit_images, config.target_range if real else config.source_range)
    results = [*decode_samples(samples, framing, scale)] if statistics else results
    shapes = [(result.region.h, result.region.w * result.pixel_aspect_ratio) for result in results if result.region]
    return scale, sorted(shapes, key=lambda shape: shape[0] / shape[1])[len(shapes) // 2] if shapes else None


def _merge_copies(frames: Sequence[Frame] | Iterator[Frame]) -> list[Frame]:
    """Return each distinct frame once, with the boxes of all its copies. A later label of a box replaces an earlier."""
    merged: dict[int, Frame] = {}
    for frame in frames:
        first = merged.setdefault(digest := compute_pixel_digest(frame.pixels), frame)
        annotations = {annotation.box: annotation for annotation in (*first.image.boxes, *frame.image.boxes)}
        merged[digest] = first._replace(image=first.image.with_annotations(*annotations.values()))
    return [*merged.values()]


def _has_colour(pixels: Tensor) -> bool:
    return bool((pixels.amax(dim=2) - pixels.amin(dim=2)).max() > GREY_TOLERANCE)


@dataclass(frozen=True)
class _FrameReader:
    config: DataConfig
    size: tuple[int, int]
    classes: list[str]
    report: ValidationReport

    def read_frames(self, role: Role, images: list[AnnotatedImage], scale: ValueScale) -> Iterator[Frame]:
        """Yield the frames that decode, and then report on the others."""
        reporter, usable = DecodeReporter(role, scale, self.report), []
        for frame in decode_frames(images, self.config, self.size, scale, reporter, role.real):
            usable.append(frame.image.make_sample(Annotation(None)))
            yield frame
        reporter.report_for_training([image.make_sample(Annotation(None)) for image in images], usable, 1)

    def build_frame_set(self, frames: list[Frame], role: Role) -> FrameSet:
        images, boxes, labels = [frame.image for frame in frames], [], []
        config = self.config if role.real else self.config.model_copy(update={"target_region": None})
        for frame, truth in zip(frames, encode_truths(role, images, self.classes, config, self.report), strict=True):
            truth = truth or TrueBoxes(np.empty((0, 4)), np.empty(0, np.int64), np.empty(0, bool))
            corners = frame.letterbox.to_input_corners(truth.boxes.tolist())
            is_ignored = truth.is_crowd | (corners[:, 2:] - corners[:, :2] < 1).any(axis=1)
            frame_labels = np.where(truth.labels == UNKNOWN, len(self.classes), truth.labels)
            boxes.append(torch.from_numpy(corners))
            labels.append(torch.from_numpy(np.where(is_ignored, IGNORED, frame_labels)))
        pixels = np.array([frame.pixels for frame in frames], np.uint8).reshape(-1, *self.size, 3)
        digests = np.array([compute_pixel_digest(frame.pixels) for frame in frames], np.uint64)
        return FrameSet(images, torch.from_numpy(pixels), Annotations.from_lists(boxes, labels), digests)

    def validate_test_frames(
        self, images: list[AnnotatedImage], scale: ValueScale, training: FrameSet, labelled_count: int
    ) -> tuple[list[AnnotatedImage], int]:
        """Return the test frames that can be scored, and the number of them that are also in the unlabelled target."""
        report, truths = self.report, encode_truths(TEST, images, self.classes, self.config, self.report)
        if paths := [image.path for image, truth in zip(images, truths, strict=True) if truth is None]:
            report.problems.append(
                f"data.test: {len(paths):,} frames have no boxes ({format_examples(paths)}). "
                "Give annotations, such as a COCO file."
            )
        elif images and not any(((truth.labels >= 0) & ~truth.is_crowd).any() for truth in truths if truth):
            report.problems.append("data.test has no box of any class. Add frames that show the parts.")
        labelled_digests, digests = {*training.digests[:labelled_count].tolist()}, {*training.digests.tolist()}
        scored, labelled_paths, in_target_count = [], [], 0
        for frame in self.read_frames(TEST, images, scale):
            if (digest := compute_pixel_digest(frame.pixels)) in labelled_digests:
                labelled_paths.append(frame.image.path)
            else:
                scored.append(frame.image)
                in_target_count += digest in digests
        if labelled_paths and not scored:
            report.problems.append("data.test: every frame also has real training labels. Hold other frames out.")
        elif labelled_paths:
            report.notes.append(
                f"{len(labelled_paths):,} test frames also have real training labels, and are not scored: "
                f"{format_examples(labelled_paths)}."
            )
        if in_target_count:
            report.notes.append(describe_target_overlap(in_target_count, len(scored)))
        return scored, in_target_count

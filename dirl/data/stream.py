"""Read new real images in bounded memory, with the preprocessing of a finished run."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from dirl.data.classes import UNKNOWN_LABEL, encode_labels, list_class_names, match_labels_by_value
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.decoding.sample_decoder import Framing, decode_samples, get_decoding_order
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_annotated_images, list_entry
from dirl.data.image_store import ImageStore
from dirl.data.role import Role
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Indices, Pixels, Sample
from dirl.data.validation.decode_report import DecodeReporter
from dirl.data.validation.report import ValidationReport
from dirl.data.validation.size_limits import describe_box_excess
from dirl.errors import format_examples
from dirl.ops.progress import track_progress
from dirl.recipe.data import DataConfig
from dirl.recipe.in_memory import InMemoryEntry, is_path
from dirl.recipe.paths import resolve_path

log = logging.getLogger("dirl")


def list_input_samples(
    role: Role, data: Any, config: DataConfig, skip_bad: bool, classes: Sequence[str] = ()
) -> list[Sample]:
    """Return the samples of `data`, a path or in-memory images. Raise one `DirlError` that lists all its problems."""
    entry = _create_entry(role, data, config, classes)
    samples, report = list_entry(entry), entry.report
    if problem := describe_box_excess(role, samples):
        report.problems.append(problem)
    log_and_raise(report, skip_bad)
    return samples


def list_input_images(
    role: Role, data: Any, config: DataConfig, skip_bad: bool, classes: Sequence[str] = ()
) -> list[AnnotatedImage]:
    """Like `list_input_samples`, but return whole frames with all their annotations."""
    images = list_annotated_images(entry := _create_entry(role, data, config, classes))
    log_and_raise(entry.report, skip_bad)
    return images


def encode_known_labels(role: Role, samples: list[Sample], classes: list[str]) -> Indices:
    """Return each sample's index [N] in `classes`, or −1 if it is unlabelled.

    If no label is a class, as with one subdirectory per day, all the samples count as unlabelled.
    """
    report = ValidationReport()
    samples = match_labels_by_value(role.name, samples, classes, report)
    names = list_class_names(samples)
    if names and set(names).isdisjoint(classes) and UNKNOWN_LABEL not in map(str.casefold, names):
        log.warning("%s is read as unlabelled, as none of %s is a class.", role.name, format_examples(names))
        return np.full(len(samples), -1)
    labels = encode_labels(role.name, samples, classes, report, "the run")
    log_and_raise(report, skip_bad=False)
    return labels


def stream_samples(
    samples: list[Sample],
    labels: Indices | None,
    config: DataConfig,
    preprocessing: Preprocessing,
    batch_size: int,
    skip_bad: bool,
) -> Iterator[SampleSet]:
    """Yield the decoded `samples` in batches of up to `batch_size`, with the boxes of one frame adjacent.

    Bad images are reported after the last batch.
    """
    decoded_images = _decode_usable_images(samples, config, preprocessing, skip_bad)
    while batch := list(islice(decoded_images, batch_size)):
        rows = [row for row, _ in batch]
        images = ImageStore.from_arrays([pixels for _, pixels in batch])
        batch_labels = np.full(len(rows), -1) if labels is None else labels[rows]
        yield SampleSet([samples[row] for row in rows], images, batch_labels)


def restore_input_order[Result](samples: list[Sample], results: Iterable[tuple[Sample, Result]]) -> Iterator[Result]:
    """Return the `results` of streamed samples in the order of `samples`."""
    if (order := get_decoding_order(samples)) != sorted(order):
        rows = {id(sample): row for row, sample in enumerate(samples)}
        results = sorted(results, key=lambda pair: rows[id(pair[0])])
    return (result for _, result in results)


def _create_entry(role: Role, data: Any, config: DataConfig, classes: Sequence[str]) -> Entry:
    name = resolve_path(role.name, str(data), Path.cwd()) if is_path(data) else InMemoryEntry.from_data("images", data)
    return Entry(name, role, config, ValidationReport(), classes=classes)


def _decode_usable_images(
    samples: list[Sample], config: DataConfig, preprocessing: Preprocessing, skip_bad: bool
) -> Iterator[tuple[int, Pixels]]:
    """Yield the row and the pixels of each sample that decodes, in decoding order."""
    # Inference returns a result for every box, however small.
    framing = Framing.from_config(config, real=True)._replace(min_size=1)
    scale, report = preprocessing.target_scale, ValidationReport()
    reporter = DecodeReporter(Role("DATA"), scale, report)
    order = get_decoding_order(samples)
    results = decode_samples([samples[row] for row in order], framing, scale)
    for row, result in zip(order, track_progress(results, "Images", len(samples)), strict=True):
        reporter.add_outcome(samples[row], result.pixels is not None, result.error, result.statistics, result.warnings)
        if result.pixels is not None:
            yield row, result.pixels
    reporter.report_for_inference(skip_bad)
    log_and_raise(report, skip_bad)


def log_and_raise(report: ValidationReport, skip_bad: bool) -> None:
    """Log the notes of `report`, and raise its problems. Bad images are problems unless `skip_bad` is set."""
    report.report_bad_images(skip_bad, "pass --skip-bad")
    for note in report.notes:
        log.warning("%s", note)
    report.require_sound()

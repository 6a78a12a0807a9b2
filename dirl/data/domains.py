"""Load the splits that a run trains and is evaluated on, from a recipe's `data` section."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from dirl.data.backgrounds import read_backgrounds
from dirl.data.classes import (
    UNKNOWN,
    encode_labels,
    get_source_classes,
    list_class_names,
    match_labels_by_value,
    report_unknown_target_labels,
    require_labels,
    resolve_class_prior,
)
from dirl.data.decoding.domain_scales import find_scales
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.few_shot import sample_shots
from dirl.data.image_store import ImageStore
from dirl.data.reader import SplitReader
from dirl.data.removed_classes import keep_removed_labels, split_removed_classes
from dirl.data.role import LABELLED, NEGATIVES, SOURCE, TARGET, TEST
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.content_checks import drop_blank_images, report_contradictions
from dirl.data.validation.overlap import describe_target_overlap, drop_training_overlap
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig
from dirl.recipe.schema import Recipe

# These select or interpret the files of the two domains, and do not apply to `data.negatives`.
DOMAIN_ONLY_KEYS = ("class_names", "source_include", "target_include", "source_format", "target_format")


@dataclass(frozen=True)
class Domains:
    """The decoded splits of a run, with the preprocessing and the validation report derived from them."""

    classes: list[str]
    source: SampleSet
    labelled: SampleSet  # the real images that are labelled with a class
    unknown: SampleSet  # the real images that are labelled unknown
    negatives: SampleSet  # images of none of the classes: `data.negatives` labelled `UNKNOWN`, and distractors −1
    target: SampleSet  # with its labels removed, so that training cannot read them
    test: SampleSet  # its labels may be `UNKNOWN`
    class_prior: list[float] | None  # proportions that sum to 1, in the order of `classes`
    backgrounds: ImageStore  # for transparent renders; empty without `augment.background_folder`
    preprocessing: Preprocessing
    source_digests: NDArray[np.uint64]  # as decoded: backdrop removal changes those in `source`
    test_in_target_count: int  # the number of test images that are also in the unlabelled target
    findings: ValidationReport

    @property
    def real_labels(self) -> SampleSet:
        """All the real images that are labelled for training, including the unknown samples."""
        return self.labelled.concatenate(self.unknown)

    def compute_fingerprint(self) -> str:
        """Return a SHA-256 digest of the classes, and of the images and labels of the training splits."""
        digest = hashlib.sha256(ascii(self.classes).encode())
        for split in (self.source, self.labelled, self.unknown, self.target, self.negatives):
            digest.update(split.images.records["digest"].tobytes() + split.labels.tobytes())
        return digest.hexdigest()


def load_domains(
    recipe: Recipe,
    stored_source: SampleSet | None = None,
    *,
    rendered_samples: Sequence[Sample] = (),
    rendered_negatives: Sequence[Sample] = (),
) -> Domains:
    """Return the splits of `recipe`. Problems are collected in `Domains.findings`, not raised.

    The source is `rendered_samples` (labelled image files), followed by the entries of `data.source`, which may be
    empty. A `stored_source` is already decoded, and replaces both. `rendered_negatives` are added to `data.negatives`.
    """
    config, report = recipe.data, ValidationReport()
    backgrounds = read_backgrounds(recipe.augment.background_folder, config.image_size, report)
    source, target, labelled, test, preprocessing = _read_splits(config, stored_source, rendered_samples, report)
    source, removed = split_removed_classes(source, config)
    negatives = _read_negatives(config, rendered_negatives, target.samples, preprocessing, report).concatenate(removed)

    classes = get_source_classes(source.samples, report)
    target, labelled, test = (
        replace(split, samples=match_labels_by_value(role.name, split.samples, classes, report))
        for role, split in ((TARGET, target), (LABELLED, labelled), (TEST, test))
    )
    labelled = _drop_repeated_labels(labelled)
    for role, split in ((SOURCE, source), (LABELLED, labelled), (TEST, test)):
        require_labels(role, split.samples, report)
        report_contradictions(role, split, report)
    report_unknown_target_labels(target.samples, classes, report)
    if config.shots and classes and target:
        labelled = target.take(sample_shots(target.samples, classes, config.shots, recipe.train.seed, report))

    test = drop_training_overlap(test, source, labelled, report)
    test_in_target_count = int(np.isin(test.images.records["digest"], target.images.records["digest"]).sum())
    if test_in_target_count:
        report.notes.append(describe_target_overlap(test_in_target_count, len(test)))
    if _has_boxes(source) and not config.target_region:
        for role, split in ((TARGET, target), (LABELLED, labelled), (TEST, test)):
            if split and not _has_boxes(split):
                report.notes.append(
                    f"data.source is cropped to boxes, but {role.name} is whole images. Unless each of those shows "
                    "one object up close, give it boxes too, or one fixed data.target_region."
                )
    if backgrounds and source and source.images.channels == 3:
        report.notes.append("augment.background_folder is not used, as no source image has transparency.")

    target = replace(target, samples=[sample._replace(label=None) for sample in target.samples])
    source, labelled, target, test = (
        replace(split, labels=encode_labels(role.name, split.samples, classes, report))
        for role, split in ((SOURCE, source), (LABELLED, labelled), (TARGET, target), (TEST, test))
    )
    if test and (test.labels == UNKNOWN).all():
        report.problems.append("data.test: every image is labelled unknown. Add images of the classes.")
    return Domains(
        classes=classes,
        source=source,
        labelled=labelled.take(np.flatnonzero(labelled.labels != UNKNOWN)),
        unknown=labelled.take(np.flatnonzero(labelled.labels == UNKNOWN)),
        negatives=negatives,
        target=target,
        test=test,
        class_prior=resolve_class_prior(config.class_prior, classes, report),
        backgrounds=backgrounds,
        preprocessing=preprocessing,
        source_digests=source.images.records["digest"],
        test_in_target_count=test_in_target_count,
        findings=report,
    )


def _read_splits(
    config: DataConfig, stored_source: SampleSet | None, rendered_samples: Sequence[Sample], report: ValidationReport
) -> tuple[SampleSet, SampleSet, SampleSet, SampleSet, Preprocessing]:
    """Return the decoded source, target, labelled and test splits, and the preprocessing derived from them."""
    if stored_source:
        source_reader = SplitReader(SOURCE, [], config, report)
    else:
        source_reader = SplitReader(
            SOURCE, config.source, keep_removed_labels(config), report, rendered_samples=rendered_samples
        )
    classes = list_class_names((stored_source or source_reader).samples)
    target_reader = SplitReader(TARGET, config.target or [], config, report)
    labelled_reader = SplitReader(LABELLED, config.labelled or [], config, report, target_reader.samples, classes)
    test_reader = SplitReader(TEST, config.test or [], config, report, classes=classes)

    # The test images determine the value range and the colour mode only if there are no other real images.
    has_real_training_images = target_reader.samples or labelled_reader.samples
    real_readers = [target_reader, labelled_reader] if has_real_training_images else [test_reader]
    source_scale, target_scale = find_scales(config, source_reader, real_readers, report)
    source = drop_blank_images(SOURCE, source_reader.read_with_scale(source_scale), report)
    target, labelled, test = (
        drop_blank_images(reader.role, reader.read_with_scale(target_scale), report)
        for reader in (target_reader, labelled_reader, test_reader)
    )
    report.report_bad_images(config.skip_bad)

    if config.grey == "auto":
        reference_splits = [split for split in (target, labelled) if split] or [test or source]
        grey = not any(map(_has_colour, reference_splits))
        if grey and _has_colour(source):
            report.notes.append("The real images are read without colour, so the model sees both domains in grey.")
    else:
        grey = config.grey
    has_target_range = config.target_range or any(reader.high_bit_depth_statistics for reader in real_readers)
    preprocessing = Preprocessing(
        grey=grey,
        source_range=source_scale.range,
        target_range=target_scale.range if has_target_range else None,
        depth=source_scale.depth,
        levels=target_scale.levels,
    )
    return stored_source or source, target, labelled, test, preprocessing


def _read_negatives(
    config: DataConfig,
    renders: Sequence[Sample],
    target: Sequence[Sample],
    preprocessing: Preprocessing,
    report: ValidationReport,
) -> SampleSet:
    """Return the images of `config.negatives`, whatever their labels, after `renders`. A distractor has no label."""
    config = config.model_copy(update={key: DataConfig.model_fields[key].default for key in DOMAIN_ONLY_KEYS})
    negatives_report = ValidationReport(report.problems, notes=report.notes)
    readers = (
        SplitReader(NEGATIVES._replace(real=False), [], config, negatives_report, rendered_samples=renders),
        SplitReader(NEGATIVES, config.negatives or [], config, negatives_report, target),
    )
    rendered, photos = (reader.read_with_preprocessing(preprocessing) for reader in readers)
    negatives_report.report_bad_images(config.skip_bad)
    labels = [UNKNOWN if sample.label else -1 for sample in rendered.samples] + [UNKNOWN] * len(photos)
    return replace(rendered.concatenate(photos), labels=np.array(labels, np.int64))


def _drop_repeated_labels(labelled: SampleSet) -> SampleSet:
    """Keep the first of the samples with one identity and label: a later table may repeat an earlier one's rows."""
    first_rows: dict[object, int] = {}
    for row, sample in enumerate(labelled.samples):
        first_rows.setdefault((sample.identity, sample.label), row)
    return labelled.take(np.array(list(first_rows.values()), np.int64))


def _has_boxes(split: SampleSet) -> bool:
    return any(sample.box for sample in split.samples)


def _has_colour(split: SampleSet) -> bool:
    return bool(split.images.records["coloured"].any())

"""What an update takes from its parent run about the real images: labels, and the photos of removed classes."""

import logging
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from torch import nn
from torch.nn.functional import normalize

from dirl.active_learning.corrections import find_corrections, is_prediction_table
from dirl.active_learning.label_transfer import transfer_labels
from dirl.autoconfig.resolve import resolve_recipe
from dirl.classification.parent_run import infer_with_parent, name_predictions
from dirl.classification.predictor import Run
from dirl.data.classes import UNKNOWN_LABEL
from dirl.data.domains import Domains
from dirl.data.reader import SplitReader
from dirl.data.role import LABELLED, TARGET
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_examples
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.ridge import compute_balanced_weights, solve_ridge, subtract_mean
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RunDirectory
from dirl.runs.holdout import read_spot_check
from dirl.runs.update_inputs import UpdateInputs, append_entries, read_table_samples

MAX_ADDED_CLASS_IMAGES = 64
# A photo's class scores are averaged over this many of the nearest photos that are labelled unknown, itself included.
SMOOTHING_NEIGHBOUR_COUNT = 3

log = logging.getLogger("dirl")


def add_real_images(
    recipe: Recipe, parent: Run, inputs: UpdateInputs, classes: list[str], backbone: nn.Module | None
) -> Recipe:
    """Return `recipe` with the labels of `parent` and the photos of removed classes, as tables in `inputs`.

    `recipe.data.labelled` are the new labels, and `classes` those of the new run.
    """
    directory, config = RunDirectory(parent.folder), recipe.data
    target = SplitReader(TARGET, config.target or [], config, ValidationReport()).samples
    parent_recipe = parent.recipe.replace_values({"data.target_region": config.target_region})
    parent = replace(parent, recipe=parent_recipe, skip_bad=config.skip_bad)
    label_entries, corrections, photos = [], list[Sample](), read_table_samples(directory, "data.target", target)
    for entry in config.labelled or []:
        if is_prediction_table(entry):
            edits = find_corrections(parent, Path(entry), classes, target)
            corrections, photos = corrections + edits.corrections, photos + edits.unedited
        else:
            label_entries.append(entry)
    label_entries += inputs.write_table("corrections", corrections)
    target_identities = {sample.identity for sample in target}
    photos = [*{sample.identity: sample for sample in photos if sample.identity not in target_identities}.values()]
    recipe = recipe.replace_values({"data.labelled": label_entries or None})
    recipe = append_entries(recipe, "data.target", inputs.write_table("data.target", photos))
    _, domains = resolve_recipe(recipe, parent.model.device, backbone)
    domains.findings.require_sound()

    labelled_digests = {*domains.real_labels.images.records["digest"].tolist()}
    inherited = _exclude_images(_read_parent_labels(parent, recipe, domains.target), labelled_digests)
    inherited = _drop_outdated_unknown_labels(parent, inherited, recipe, domains)
    labelled_digests.update(inherited.images.records["digest"].tolist(), read_spot_check(recipe, domains.target))
    negatives = _find_removed_photos(parent, _exclude_images(domains.target, labelled_digests), recipe, classes)
    recipe = append_entries(recipe, "data.labelled", inputs.write_table("data.labelled", inherited.samples))
    return append_entries(recipe, "data.negatives", inputs.write_table("data.negatives", negatives))


def _read_parent_labels(parent: Run, recipe: Recipe, target: SampleSet) -> SampleSet:
    """Return the images that `parent` had labels for, under the class names of `recipe`.

    A label follows its image to a new path in `target`. Labels whose images are gone are counted in a warning.
    """
    with TemporaryDirectory() as directory:
        entries = transfer_labels(parent, target, Path(directory, "labels.csv"))
        reader = SplitReader(LABELLED, entries, recipe.data, ValidationReport(), target.samples)
    return reader.read_with_preprocessing(parent.preprocessing)


def _exclude_images(images: SampleSet, digests: Collection[int]) -> SampleSet:
    """Return the `images` whose pixel digest is not in `digests`."""
    return images.take(np.flatnonzero(~np.isin(images.images.records["digest"], np.array([*digests], np.uint64))))


def _drop_outdated_unknown_labels(parent: Run, labelled: SampleSet, recipe: Recipe, domains: Domains) -> SampleSet:
    """Return `labelled` without the images labelled unknown that resemble a class that `parent` lacks.

    Unknown meant none of the classes at that time, and such a label would train the new class's photos to be rejected.
    """
    rows = np.flatnonzero([str(sample.label).casefold() == UNKNOWN_LABEL for sample in labelled.samples])
    added_labels = [label for label, name in enumerate(domains.classes) if name not in parent.classes]
    if not (len(rows) and added_labels):
        return labelled
    source = _extract_source_features(parent, added_labels, recipe, domains)
    source_features, class_count = normalize(source.features), len(parent.classes) + len(added_labels)
    centred_features, sample_weights = (
        normalize(subtract_mean(source_features)),
        compute_balanced_weights(source.labels),
    )
    weights = solve_ridge(centred_features, source.labels, sample_weights, class_count)
    features = normalize(infer_with_parent(parent, labelled.take(rows), recipe).pooled)
    # Centre the photos as the source is, by the offset between the domains in the classes that both have features of.
    stored = normalize(parent.reference.kept_pooled, dim=2)
    domain_offset = (stored[:, 1] - stored[:, 0]).mean(dim=0) if len(stored) else 0
    scores = (features - domain_offset - source_features.mean(dim=0)) @ weights
    neighbours = (features @ features.T).topk(min(SMOOTHING_NEIGHBOUR_COUNT, len(rows))).indices
    outdated_rows = rows[(scores[neighbours].mean(dim=1).argmax(dim=1) >= len(parent.classes)).numpy()]
    if len(outdated_rows):
        log.warning(
            "%s photos that were labelled unknown resemble an added class, so they are now unlabelled: %s. "
            "To keep one unknown, label it again.",
            f"{len(outdated_rows):,}",
            format_examples([labelled.samples[row].display_name for row in outdated_rows]),
        )
    return labelled.take(np.setdiff1d(np.arange(len(labelled)), outdated_rows))


def _find_removed_photos(parent: Run, photos: SampleSet, recipe: Recipe, classes: list[str]) -> list[Sample]:
    """Return the `photos` that `parent` or an ancestor accepted as a class that `classes` lack, with that label."""
    previous_samples = read_table_samples(RunDirectory(parent.folder), "data.negatives", photos.samples)
    labels = {sample.identity: sample.label for sample in previous_samples}
    if photos and not {*parent.classes} <= {*classes}:
        outputs = infer_with_parent(parent, photos, recipe)
        predictions = name_predictions(outputs, parent.reference.novelty, parent.classes)
        labels = dict(zip((sample.identity for sample in photos.samples), predictions, strict=True)) | labels
    samples = (sample._replace(label=labels.get(sample.identity)) for sample in photos.samples)
    return [sample for sample in samples if sample.label not in (None, UNKNOWN_LABEL, *classes)]


def _extract_source_features(
    parent: Run, added_labels: list[int], recipe: Recipe, domains: Domains
) -> LabelledFeatures:
    """Return the backbone features of source images. The added classes are numbered after those of `parent`."""
    stored, source = parent.reference.kept_pooled, domains.source
    indices = {name: index for index, name in enumerate([*parent.classes, *(domains.classes[i] for i in added_labels)])}
    if len(stored):  # The stored features stand in for the other classes.
        source = source.take(np.flatnonzero(np.isin(source.labels, added_labels)))
    source = source.sample_balanced_subset(MAX_ADDED_CLASS_IMAGES * len({*source.labels.tolist()}))
    features = parent.compute_cached_outputs(source.images).pooled
    labels = torch.tensor([indices[domains.classes[label]] for label in source.labels])
    if not len(stored):
        return LabelledFeatures(features, labels)
    return LabelledFeatures(torch.cat([stored[:, 0], features]), torch.cat([parent.reference.source_labels, labels]))

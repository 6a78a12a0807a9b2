"""The recipe changes that add classes to a finished run, or remove them from it."""

import logging
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from shlex import quote
from typing import Any

from dirl.data.classes import UNKNOWN_LABEL, list_class_names, rename_classes
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_entry
from dirl.data.formats.names import clean_label
from dirl.data.role import SOURCE, Role
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError, format_choices
from dirl.recipe.data import DataConfig
from dirl.recipe.paths import require_path
from dirl.recipe.schema import Recipe
from dirl.rendering.mesh_files import is_mesh_source, list_meshes
from dirl.runs.source_replay import find_source_run

ADD_ROLE = Role("--add", real=False, split="train")

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class ClassChanges:
    classes: list[str]  # of the new run
    class_names: dict[str, str | None]  # its `data.class_names`
    source_entries: list[str]  # to append to its `data.source`
    source_samples: list[Sample]  # added images that are labelled by the name of their file or directory


def plan_class_changes(
    recipe: Recipe,
    parent_classes: list[str],
    inherited_samples: list[Sample],
    added_paths: Sequence[Path],
    removed_classes: Sequence[str],
) -> ClassChanges:
    """Return the changes to `recipe` that add the meshes or images at `added_paths`, and remove `removed_classes`.

    `inherited_samples` are the parent's `source_samples`.
    """
    config, is_replayed = recipe.data, find_source_run(recipe) is not None
    for name in removed_classes:
        if name not in parent_classes:
            raise DirlError(f"--remove: '{name}' is not a class of the run. {format_choices(name, parent_classes)}")
    source = (
        [] if is_replayed else [sample for entry in config.source for sample in _list_source(entry, SOURCE, config)]
    )
    source += inherited_samples
    added, entries, unlisted_samples = list[Sample](), [], list[Sample]()
    for path in added_paths:
        require_path(ADD_ROLE.name, path)
        if samples := [sample for sample in source if Path(sample.source).is_relative_to(path)]:
            added += samples
        elif list_class_names(samples := _list_source(str(path), ADD_ROLE, config)):
            added += samples
            entries.append(str(path))
        else:
            label = clean_label(path.name if path.is_dir() else path.stem)
            unlisted_samples += [sample._replace(label=label) for sample in samples]
    added_labels = list_class_names(added + unlisted_samples)
    class_names = _build_class_names(config, added_labels, removed_classes)
    classes = [name for name in parent_classes if name not in removed_classes]
    if not is_replayed:
        source_classes = _list_classes(source + added + unlisted_samples, class_names)
        if missing_classes := [name for name in classes if name not in source_classes]:
            name = missing_classes[0]
            raise DirlError(f"data.source no longer has '{name}'. Restore that class, or pass --remove {quote(name)}.")
        classes = source_classes
    if len(classes) < (1 if recipe.task == "detection" else 2):
        raise DirlError("--remove: too few classes would remain. A classifier needs two, and a detector one.")
    for name in classes:
        if name not in parent_classes:
            log.info("Adding the class '%s'.", name)
    return ClassChanges(classes, class_names, entries, inherited_samples + unlisted_samples)


def _list_source(entry: str, role: Role, config: DataConfig) -> list[Sample]:
    """Return a sample for each mesh or image of `entry`, with its label before `config.class_names` applies."""
    if is_mesh_source(Path(entry), config.source_include):
        return [Sample(str(mesh.path), mesh.label) for mesh in list_meshes(Path(entry), [], config.source_include)]
    samples = list_entry(
        Entry(entry, role, config.model_copy(update={"class_names": {}}), report := ValidationReport())
    )
    report.require_sound()
    return samples


def _build_class_names(
    config: DataConfig, added_labels: list[str], removed_classes: Sequence[str]
) -> dict[str, str | None]:
    """Return `config.class_names` with `removed_classes` mapped to unknown, and `added_labels` no longer excluded."""
    if name := next((name for name in removed_classes if name in added_labels), None):
        raise DirlError(f"'{name}' is both added and removed. To revise a part, replace its file and pass only --add.")
    class_names = {
        old: UNKNOWN_LABEL if new in removed_classes else new
        for old, new in config.class_names.items()
        if not (old in added_labels and new in (None, UNKNOWN_LABEL))
    }
    return class_names | dict.fromkeys(removed_classes, UNKNOWN_LABEL)


def _list_classes(source: list[Sample], class_names: dict[str, str | None]) -> list[str]:
    """Return the classes of a run whose source is `source`. Unknown is one only if the source itself names it."""
    classes = list_class_names(rename_classes(source, class_names))
    return [name for name in classes if name != UNKNOWN_LABEL or name in list_class_names(source)]


def rearrange_class_settings(recipe: Recipe, parent_classes: list[str], classes: list[str]) -> list[dict[str, Any]]:
    """Return the overrides that rearrange the per-class settings of `recipe` from `parent_classes` to `classes`.

    An added class gets the mean prior. It is recoloured if every other class is.
    """

    def rearrange_weights(weights: Sequence[float]) -> list[float]:
        weight_by_class = dict(zip(parent_classes, weights, strict=True))
        return [weight_by_class.get(name, statistics.mean(weights)) for name in classes]

    recoloured, prior = recipe.augment.recolour, recipe.data.class_prior
    overrides: dict[str, Any] = {
        "augment.recolour": [name for name in classes if name in recoloured or {*parent_classes} <= {*recoloured}],
        "data.descriptions": {name: text for name, text in recipe.data.descriptions.items() if name in classes},
    }
    if isinstance(prior, dict):
        prior = {clean_label(name) or name: weight for name, weight in prior.items()}
        overrides["data.class_prior"] = rearrange_weights([prior[name] for name in parent_classes])
    elif isinstance(prior, list):
        overrides["data.class_prior"] = rearrange_weights(prior)
    if head_priors := recipe.model.head_options.get("priors"):
        overrides["model.head_options.priors"] = rearrange_weights(head_priors)
    return [{"data.descriptions": {}}, overrides]  # A mapping is merged into the old one, unless it is empty.

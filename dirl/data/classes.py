"""Class names and their indices. Classes are matched by name, never by position."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from decimal import Decimal
from shlex import quote

import numpy as np

from dirl.data.formats.names import clean_label
from dirl.data.role import Role
from dirl.data.samples import Indices, Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_choices, format_examples, format_suggestion
from dirl.recipe.fields import ClassPrior

MAX_LISTED_LABELS = 20
# The class index and the label of a real image that shows none of the classes. Index −1 means unlabelled.
UNKNOWN, UNKNOWN_LABEL = -2, "unknown"


def natural_sort_key(name: str) -> tuple[list[int | str], str]:
    """Return a sort key that orders '2' before '10'."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))], name


def list_class_names(samples: Iterable[Sample]) -> list[str]:
    """Return the distinct labels of `samples`, in natural order."""
    return sorted({sample.label for sample in samples if sample.label is not None}, key=natural_sort_key)


def rename_classes(samples: list[Sample], class_names: Mapping[str, str | None]) -> list[Sample]:
    """Apply `data.class_names` to the labels of `samples`, and drop the samples whose class maps to None."""
    new_labels = {clean_label(old): new and clean_label(new) for old, new in class_names.items()}
    if not new_labels:
        return samples
    return [
        sample._replace(label=new_labels.get(sample.label, sample.label))
        for sample in samples
        if new_labels.get(sample.label, True)
    ]


def _normalise_spelling(name: str) -> str:
    """Return `name` without Unicode and case variations. One letter keeps its case: 'a' and 'A' may be two classes."""
    name = "".join(filter(str.isprintable, unicodedata.normalize("NFKC", name)))
    return name.casefold() if len(name) > 1 else name


def get_source_classes(samples: list[Sample], report: ValidationReport) -> list[str]:
    """Return the run's classes, which are the labels of the source `samples`, or [] if those are invalid."""
    classes = list_class_names(samples)
    if not classes:
        return []
    spellings = {_normalise_spelling(name): name for name in classes}
    if len(classes) == 1:
        problem = f"has the one class '{classes[0]}'. Set it to the directory that has one subdirectory per class"
    elif variant := next((name for name in classes if spellings[_normalise_spelling(name)] != name), None):
        other_variant = spellings[_normalise_spelling(variant)]
        problem = f"has both '{variant}' and '{other_variant}'. Use one spelling, or rename one class"
    else:
        return classes
    report.problems.append(f"data.source {problem}.")
    return []


def require_labels(role: Role, samples: list[Sample], report: ValidationReport) -> None:
    """Add a problem to `report` if any of `samples` has no label."""
    paths = [sample.path for sample in samples if sample.label is None]
    if not paths:
        return
    remedy = "Put each image in its class's directory, or give annotations, or a table with path and label columns."
    if len(paths) == len(samples):
        remedy += f" If each file's name is its class, set {role.format_key}=named_files."
    report.problems.append(f"{role.name}: {len(paths):,} images have no label ({format_examples(paths)}). {remedy}")


def match_labels_by_value(
    key: str, samples: list[Sample], classes: list[str], report: ValidationReport
) -> list[Sample]:
    """Return `samples` with numeric and Boolean labels replaced by the class of equal value.

    Spreadsheets and pandas rewrite such labels: 007 as 7, and 7 as 7.0.
    """
    value_counts = Counter(map(_parse_label_value, classes))
    class_by_value = {value: name for name in classes if value_counts[value := _parse_label_value(name)] == 1}
    class_set = set(classes)
    replacements = {
        label: class_by_value[value]
        for label in list_class_names(samples)
        if label not in class_set and (value := _parse_label_value(label)) in class_by_value
    }
    if not replacements:
        return samples
    pairs = format_examples([f"'{old}' as '{new}'" for old, new in replacements.items()])
    report.notes.append(f"{key}: labels are read as the class of the same value: {pairs}.")
    return [sample._replace(label=replacements.get(sample.label or "", sample.label)) for sample in samples]


def _parse_label_value(label: str) -> Decimal | str:
    if re.fullmatch(r"\d{1,30}([.,]\d{1,30})?", label):
        return Decimal(label.replace(",", "."))
    return label.lower() if label.lower() in ("true", "false") else label


def report_unknown_target_labels(target: list[Sample], classes: list[str], report: ValidationReport) -> None:
    """Add a note for the labels of `target` that are not in `classes`. Real photos may show other objects."""
    labels = [name for name in list_class_names(target) if name not in classes and name.casefold() != UNKNOWN_LABEL]
    if not (labels and classes):
        return
    suggestions = (
        f"For '{name}': {hint}" for name in labels[:MAX_LISTED_LABELS] if (hint := format_suggestion(name, classes))
    )
    report.notes.append(
        f"data.target has directories or labels that data.source lacks: {format_examples(labels, MAX_LISTED_LABELS)}. "
        f"{next(suggestions, '')}"
        "Their images are used without labels, and can only be given the source's classes, or unknown."
    )


def encode_labels(
    key: str, samples: list[Sample], classes: list[str], report: ValidationReport, owner: str = "data.source"
) -> Indices:
    """Return each sample's index [N] in `classes`: `UNKNOWN` for the label 'unknown', and −1 if it has no class.

    Messages name the samples as `key`, and the origin of `classes` as `owner`.
    """
    class_indices: dict[str | None, int] = {name: index for index, name in enumerate(classes)}
    labels = list_class_names(samples)
    if UNKNOWN_LABEL not in map(str.casefold, classes):
        class_indices |= {label: UNKNOWN for label in labels if label.casefold() == UNKNOWN_LABEL}
    invalid_labels = [label for label in labels if classes and label not in class_indices]
    for label in invalid_labels[:MAX_LISTED_LABELS]:
        report.problems.append(
            f"{key} has the label '{label}', which {owner} lacks. {format_choices(label, classes)} "
            f"For none of them, write '{UNKNOWN_LABEL}', or set {quote(f'data.class_names.{label}={UNKNOWN_LABEL}')}."
        )
    if remaining := invalid_labels[MAX_LISTED_LABELS:]:
        report.problems.append(
            f"{key} has more labels that {owner} lacks: {format_examples(remaining, MAX_LISTED_LABELS)}."
        )
    return np.array([class_indices.get(sample.label, -1) for sample in samples], np.int64)


def resolve_class_prior(prior: ClassPrior | None, classes: list[str], report: ValidationReport) -> list[float] | None:
    """Return `data.class_prior` as proportions that sum to 1, in the order of `classes`."""
    if prior is None or not classes:
        return None
    if isinstance(prior, dict):
        weight_by_class = {clean_label(name) or name: weight for name, weight in prior.items()}
        if invalid := [name for name in weight_by_class if name not in classes]:
            report.problems.append(
                f"data.class_prior: '{invalid[0]}' is not a class. {format_choices(invalid[0], classes)}"
            )
        elif missing := [name for name in classes if name not in weight_by_class]:
            report.problems.append(
                f"data.class_prior lacks {format_examples(missing)}. Give 0 for a class that is absent."
            )
        weights = [weight_by_class.get(name, 1.0) for name in classes]
    else:
        weights = [1.0] * len(classes) if prior == "uniform" else prior
    if len(weights) != len(classes):
        report.problems.append(
            f"data.class_prior has {len(weights)} numbers. "
            f"Give one for each of: {format_examples(classes, MAX_LISTED_LABELS)}."
        )
    return [weight / sum(weights) for weight in weights]

"""The label-free verdict on a run: warning flags and an accuracy estimate."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from dirl.errors import format_examples
from dirl.metrics.accuracy import Z_95, compute_required_label_count
from dirl.metrics.diagnostics import MAX_CONSISTENCY_IMAGES, Diagnostics
from dirl.metrics.domain_gap import DomainGap

COLLAPSE_FRACTION = 0.9  # of the real images, predicted as one class
MIN_RELATIVE_CLASS_SIZE = 0.1  # as a fraction of the class's expected proportion
MIN_EXPECTED_COUNT = 10  # with fewer expected images, an empty class is not significant
MIN_CONFIDENT_COUNT = 3  # this many confident predictions show that a rare class is present
# If a larger fraction of the classes is empty, they are probably absent from the real images.
MAX_EMPTY_CLASS_FRACTION = 0.25
MIN_SOURCE_ACCURACY = 0.8
POLARITY_THRESHOLD = 0.4
MIN_RELATIVE_CONSISTENCY = 0.75
# Below this source consistency, strong views measure the model's sensitivity to augmentation and not its errors.
MIN_SOURCE_CONSISTENCY = 0.85
MIN_IMAGE_COUNT = 100


@dataclass(frozen=True)
class Flag:
    name: str
    finding: str
    remedy: str
    classes: list[str] = field(default_factory=list)  # the affected classes


@dataclass(frozen=True)
class Verdict:
    headline: str
    flags: list[Flag]
    accuracy: str  # a text description of the measured or estimated accuracy
    estimate: float | None = None  # None where the estimate has not been validated
    range: tuple[float, float] | None = None
    unchecked: list[str] = field(default_factory=list)  # what could not be checked without labels
    gap: DomainGap | None = None


def build_verdict(diagnostics: Diagnostics, classes: list[str], gap: DomainGap | None = None) -> Verdict:
    """Return the flags that `diagnostics` and `gap` raise, with an accuracy estimate where one is valid."""
    empty_classes = _find_empty_classes(diagnostics, classes)
    few_are_empty = len(empty_classes) <= MAX_EMPTY_CLASS_FRACTION * len(classes)
    flag_empty = diagnostics.prior is not None or (few_are_empty and not diagnostics.uses_propagation)
    flags = list(_iterate_flags(diagnostics, classes, list(empty_classes) if flag_empty else []))
    flags += _iterate_gap_flags(gap) if gap else []
    headline = "Check this run before you use it." if flags else "Not verified: no real image was scored."
    unchecked = ["whether any classes are swapped. The report shows each class's render beside its photos."]
    if empty_classes and not flag_empty:
        names = _format_class_names(empty_classes)
        unchecked.append(f"whether these classes are absent from the photos: {names}. They are almost never predicted.")
    if reason := _explain_missing_estimate(diagnostics, flags):
        text = f"Accuracy cannot be estimated without labels, because {reason}. {_describe_required_labels(0.5)}"
        return Verdict(headline, flags, text, unchecked=unchecked, gap=gap)

    # The rate at which a strong view changes a prediction approximates the error rate.
    assert diagnostics.consistency is not None
    estimate, sample_size = diagnostics.consistency, min(diagnostics.image_count, MAX_CONSISTENCY_IMAGES)
    half_width = 0.03 + 0.25 * (1 - estimate) + Z_95 * math.sqrt(estimate * (1 - estimate) / sample_size)
    # All the images of an empty class may be consistently misclassified.
    low, high = max(0.0, estimate - half_width - sum(empty_classes.values())), min(1.0, estimate + half_width)
    text = (
        f"Estimated accuracy on the real images: {estimate:.0%}, probably between {low:.0%} and {high:.0%}. "
        f"The estimate cannot detect swapped classes. {_describe_required_labels(max(0.5, low))}"
    )
    return Verdict(headline, flags, text, estimate, (low, high), unchecked, gap)


def _find_empty_classes(diagnostics: Diagnostics, classes: list[str]) -> dict[str, float]:
    """Return the expected proportion of each class that is almost never predicted, by name."""
    image_count, has_prior = diagnostics.image_count, diagnostics.prior is not None
    counts = diagnostics.predicted_counts, diagnostics.confident_counts
    return {
        name: proportion
        for name, proportion, predicted_count, confident_count in zip(
            classes, _get_expected_proportions(diagnostics), *counts, strict=True
        )
        if predicted_count < MIN_RELATIVE_CLASS_SIZE * proportion * image_count
        and proportion * image_count >= MIN_EXPECTED_COUNT
        and (has_prior or confident_count < MIN_CONFIDENT_COUNT)
    }


def _get_expected_proportions(diagnostics: Diagnostics) -> list[float]:
    class_count = len(diagnostics.predicted_counts)
    return diagnostics.prior or [1 / class_count] * class_count


def _format_class_names(names: Iterable[str]) -> str:
    return format_examples([f"'{name}'" for name in names], 8)


def _explain_missing_estimate(diagnostics: Diagnostics, flags: list[Flag]) -> str | None:
    if diagnostics.source_consistency is None:
        return "the estimate is validated only for small images and networks trained from scratch"
    if any(flag.name in ("collapse", "polarity", "unlearnt") for flag in flags):
        return "a model with these flags can be consistently wrong"
    if diagnostics.source_consistency < MIN_SOURCE_CONSISTENCY:
        return "strong augmentation also changes many predictions on simulated images"
    return f"there are fewer than {MIN_IMAGE_COUNT} real images" if diagnostics.image_count < MIN_IMAGE_COUNT else None


def _describe_required_labels(accuracy: float) -> str:
    """Return a sentence on the labels needed to measure `accuracy`, the plausible value with the most variance."""
    half_width = 0.02 if accuracy >= 0.9 else 0.05
    count = 10 * math.ceil(compute_required_label_count(accuracy, half_width) / 10)
    margin = f"±{100 * half_width:.0f} points"
    return f"Labels for {count} random real images, passed to dirl eval, would measure it to {margin}."


def _iterate_flags(diagnostics: Diagnostics, classes: list[str], empty_classes: list[str]) -> Iterator[Flag]:
    labelling_hint = "Label a few photos with dirl suggest, and continue training."
    prior_hint = "" if diagnostics.prior else " If the class proportions are correct, set data.class_prior."
    if diagnostics.source_accuracy < MIN_SOURCE_ACCURACY:
        yield Flag(
            "unlearnt",
            f"Accuracy on the simulated images is only {diagnostics.source_accuracy:.0%}.",
            "Raise train.steps, and see in dirl check whether data.image_size or an augmentation hides the class.",
        )
    proportions = _get_expected_proportions(diagnostics)
    count, expected_fraction, name = max(zip(diagnostics.predicted_counts, proportions, classes, strict=True))
    fraction = count / diagnostics.image_count
    if fraction >= COLLAPSE_FRACTION and fraction - expected_fraction > 0.25:
        finding = f"{fraction:.0%} of the real images are predicted as one class, '{name}'."
        yield Flag("collapse", finding, labelling_hint + prior_hint, [name])
    elif empty_classes:
        yield Flag(
            "starved",
            f"Almost no real image is predicted as {'the class' if len(empty_classes) == 1 else 'these classes:'} "
            f"{_format_class_names(empty_classes)}. If you have such photos, they are misclassified.",
            f"Label a few of each, as data.labelled.{prior_hint}",
            empty_classes,
        )
    if diagnostics.polarity >= POLARITY_THRESHOLD:
        yield Flag(
            "polarity",
            "The real images appear to be both light-on-dark and dark-on-light, and inverting an image changes its "
            "predicted class.",
            "Unless polarity distinguishes your classes, set augment.invert=true.",
        )
    min_consistency = MIN_RELATIVE_CONSISTENCY * (diagnostics.source_consistency or 1)
    if diagnostics.consistency is not None and diagnostics.consistency < min_consistency:
        yield Flag(
            "unsteady",
            f"Strong augmentation changes the prediction for {1 - diagnostics.consistency:.0%} of the real images.",
            f"Raise train.steps. {labelling_hint}",
        )


def _iterate_gap_flags(gap: DomainGap) -> Iterator[Flag]:
    remedy = "Lower train.lr, or compare with method=fixmatch, which has no adversarial terms."
    if gap.before and gap.has_widened:
        if gap.discriminator_accuracy is None:
            remedy = "Compare with method=dirl, which aligns the domains."
        finding = (
            f"Training widened the domain gap, from {max(0.0, gap.before.distance):.2f} to {gap.after.distance:.2f}."
        )
        yield Flag("gap_widened", finding, remedy)
    if gap.has_discriminator_won:
        yield Flag(
            "discriminator_won",
            f"A domain discriminator ends at {gap.discriminator_accuracy:.0%} accuracy. Aligned domains give 50%.",
            remedy,
        )

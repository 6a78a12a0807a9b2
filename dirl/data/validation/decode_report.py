"""The errors and warnings of decoding, classified and reported in one way for training and for inference."""

from collections import defaultdict
from enum import Enum, auto
from typing import NamedTuple

from dirl.data.decoding.decode_warnings import WARNING_TEMPLATES, DecodeWarning
from dirl.data.decoding.value_range import ValueScale, format_range
from dirl.data.decoding.value_statistics import ValueStatistics
from dirl.data.role import Role
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import format_examples

# Training drops and names images with incompatible values, up to this fraction of a split. More are an error.
MAX_INCOMPATIBLE_FRACTION = 0.1


class _Cause(Enum):
    UNREADABLE = auto()
    INCOMPATIBLE_VALUES = auto()
    BOX_TOO_SMALL = auto()


class _Failure(NamedTuple):
    cause: _Cause
    sample: Sample
    message: str


class DecodeReporter:
    """Collects the outcome of decoding each sample of `role` with `scale`, and adds the messages to `report`.

    Training may drop a few samples with a note. Inference owes a result for every sample, so each failure counts.
    """

    def __init__(self, role: Role, scale: ValueScale, report: ValidationReport) -> None:
        self._role, self._scale, self._report = role, scale, report
        self._failures: list[_Failure] = []
        self._samples_by_warning: dict[DecodeWarning, list[Sample]] = defaultdict(list)
        self._peak_levels: list[float] = []

    def add_outcome(
        self,
        sample: Sample,
        has_pixels: bool,
        error: str | None,
        statistics: ValueStatistics | None,
        warnings: DecodeWarning,
    ) -> None:
        """Record the outcome of `sample`. One with pixels, and no warnings or statistics, may be omitted."""
        if statistics:
            warnings |= self._scale.get_warnings(statistics)
        for warning in warnings:
            self._samples_by_warning[warning].append(sample)
        if has_pixels:
            if statistics:
                self._peak_levels.append(self._scale.get_peak_level(statistics))
        elif error:
            self._failures.append(_Failure(_Cause.UNREADABLE, sample, error))
        elif statistics:
            message = f"{sample.display_name} {self._scale.describe_incompatibility(statistics)}"
            self._failures.append(_Failure(_Cause.INCOMPATIBLE_VALUES, sample, message))
        elif DecodeWarning.FRAME_PAST_END not in warnings:
            message = f"{sample.display_name}: the box {tuple(sample.box or ())} is outside the image."
            self._failures.append(_Failure(_Cause.BOX_TOO_SMALL, sample, message))

    def report_for_training(self, samples: list[Sample], usable_samples: list[Sample], min_box_size: int) -> None:
        """Report on a split of `samples`, of which `usable_samples` have pixels."""
        key, report = self._role.name, self._report
        self._report_value_ranges(len(samples))
        self._report_warnings()
        report.bad_images += [failure.message for failure in self._get_failures(_Cause.UNREADABLE)]
        if small_count := len(self._get_failures(_Cause.BOX_TOO_SMALL)):
            message = f"{key}: {small_count:,} boxes have under {min_box_size} px a side inside their image"
            if usable_samples:
                labels = {sample.label for sample in samples} - {sample.label for sample in usable_samples}
                empty_classes = sorted(label for label in labels if label is not None)
                detail = f" No box remains of {format_examples(empty_classes)}." if empty_classes else ""
                report.notes.append(f"{message}, and are left out.{detail}")
            else:
                report.problems.append(f"{message}. Give boxes in pixels, or lower data.boxes.min_size.")
        elif samples and not usable_samples and not self._get_failures(_Cause.INCOMPATIBLE_VALUES):
            report.problems.append(f"{key}: none of its images can be read.")

    def report_for_inference(self, skip_bad: bool) -> None:
        """Report every sample without pixels as a bad image, and a value range unlike the run's as a problem."""
        report = self._report
        report.bad_images += [failure.message for failure in self._failures]
        self._report_warnings()
        if skip_bad or not self._get_failures(_Cause.INCOMPATIBLE_VALUES):
            if not (mismatch := self._scale.describe_median_mismatch(self._peak_levels)):
                return
            report.problems.append(f"The data has another bit depth, alignment or exposure: {mismatch}.")
        low, high = self._scale.range or (0, 4095)
        report.problems.append(
            "To read these images unchanged, set their black and white levels, "
            f"as in 'data.target_range=[{low:g},{high:g}]'."
        )

    def _get_failures(self, cause: _Cause) -> list[_Failure]:
        return [failure for failure in self._failures if failure.cause is cause]

    def _report_warnings(self) -> None:
        for warning, template in WARNING_TEMPLATES.items():
            if samples := self._samples_by_warning[warning]:
                text = template.format(
                    names=_format_names(samples), range=format_range(self._scale.range), range_key=self._role.range_key
                )
                self._report.notes.append(f"{self._role.name}: {len(samples):,} {text}")

    def _report_value_ranges(self, sample_count: int) -> None:
        key, report = self._role.name, self._report
        remedy = f"Save all at one bit depth, or set {self._role.range_key}=[BLACK,WHITE] to read all in that range."
        if failures := self._get_failures(_Cause.INCOMPATIBLE_VALUES):
            count, names = len(failures), _format_names([failure.sample for failure in failures])
            message = f"{key}: {count:,} images have values unlike the rest ({names}): {failures[0].message}."
            if count <= MAX_INCOMPATIBLE_FRACTION * sample_count or (count == 1 and sample_count > 2):
                report.notes.append(f"{message} They are left out.")
            else:
                report.problems.append(f"{message} {remedy}")
        elif mismatch := self._scale.describe_median_mismatch(self._peak_levels):
            report.problems.append(f"{key}: {mismatch}. {remedy}")


def _format_names(samples: list[Sample]) -> str:
    return format_examples(list(dict.fromkeys(sample.display_name for sample in samples)))

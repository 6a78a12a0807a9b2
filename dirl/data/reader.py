"""List the entries of one split, and decode their samples through the pixel cache."""

import hashlib
from collections.abc import Sequence

import numpy as np

from dirl.data.classes import rename_classes
from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.pixel_cache import load_cached_images
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.decoding.sample_decoder import Framing
from dirl.data.decoding.value_range import ValueScale
from dirl.data.decoding.value_statistics import ValueStatistics
from dirl.data.formats.entry import Entry
from dirl.data.formats.listing import list_entry
from dirl.data.formats.names import clean_label
from dirl.data.image_store import ImageStore
from dirl.data.role import Role
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.data.samples import Box, Sample
from dirl.data.validation.decode_report import DecodeReporter
from dirl.data.validation.report import ValidationReport
from dirl.data.validation.size_limits import describe_box_excess, describe_class_excess
from dirl.errors import format_examples
from dirl.recipe.data import DataConfig

LARGE_DOWNSCALE_FACTOR = 4


class SplitReader:
    """Lists and decodes the `entries` of one role.

    Construction decodes the 8-bit images, and only measures those of a higher bit depth: their scale depends on the
    whole domain. `read_with_scale` decodes them.

    Row numbers in a table refer to the samples in `target`. `classes` are the run's classes, if already known.
    With `max_samples`, only a fixed random subset of that size is decoded. `rendered_samples` precede the entries.
    """

    def __init__(
        self,
        role: Role,
        entries: list[str],
        config: DataConfig,
        report: ValidationReport,
        target: Sequence[Sample] = (),
        classes: Sequence[str] = (),
        max_samples: int = 0,
        *,
        rendered_samples: Sequence[Sample] = (),
    ) -> None:
        self.role = role
        self.samples: list[Sample] = []
        self._report = report
        self._framing = Framing.from_config(config, role.real)
        self._configured_range = config.target_range if role.real else config.source_range
        # Pairs of a cache scope and its samples. Each selection from an entry has its own scope, because reading a
        # small selection would clear the cache of a large one.
        self._scoped_samples: list[tuple[tuple[str, ...], list[Sample]]] = []
        if rendered_samples:
            self._add_renders(rendered_samples, config)
        for name in entries:
            self._add_entry(Entry(name, role, config, report, target, classes), max_samples)
        self._enforce_size_limits()
        if max_samples:
            self._subsample_rows(max_samples)
        self._decode_samples(None)

    @property
    def has_8bit_images(self) -> bool:
        records = self._store.records
        return bool((np.isnan(records["values"][:, 0]) & (records["channels"] > 0)).any())

    def read_with_preprocessing(self, preprocessing: Preprocessing) -> SampleSet:
        """Return the usable real images, scaled as those of the finished run that stored `preprocessing`."""
        return self.read_with_scale(preprocessing.target_scale)

    def read_with_scale(self, scale: ValueScale) -> SampleSet:
        """Return the usable images, converted to 8 bits with `scale`. Errors and warnings go to the report."""
        if scale.range and scale.range == self._configured_range:
            scale = scale._replace(levels=None)  # a configured range applies to every image, unchecked
        if self.high_bit_depth_statistics:
            self._decode_samples(scale)
        records = self._store.records
        has_pixels = records["channels"] > 0
        usable = SampleSet.from_unlabelled(self.samples, self._store).take(np.flatnonzero(has_pixels))

        reporter = DecodeReporter(self.role, scale, self._report)
        is_reportable = ~has_pixels | (records["warnings"] > 0) | ~np.isnan(records["values"][:, 0])
        for row in np.flatnonzero(is_reportable).tolist():
            reporter.add_outcome(
                self.samples[row],
                has_pixels[row],
                self._decode_errors.get(row),
                self.high_bit_depth_statistics.get(row),
                DecodeWarning(int(records["warnings"][row])),
            )
        reporter.report_for_training(self.samples, usable.samples, self._framing.min_size)
        if usable and (downscale_factor := np.median(usable.images.records["shrink"])) >= LARGE_DOWNSCALE_FACTOR:
            self._report.notes.append(
                f"{self.role.name}: images are scaled down {downscale_factor:.0f} times. "
                "If the classes differ in fine detail, raise data.image_size or give boxes."
            )
        return usable

    def _add_renders(self, renders: Sequence[Sample], config: DataConfig) -> None:
        key, problems = self.role.name, self._report.problems
        # Identical meshes share their files in the render cache.
        samples_by_file: dict[str, Sample] = {}
        conflicts: dict[str, None] = {}
        for render in renders:
            label = render.label and clean_label(render.label)
            first = samples_by_file.setdefault(render.source, render._replace(label=label))
            if first.label != label:
                conflicts[f"'{first.label}' and '{label}'"] = None
        if conflicts:
            problems.append(f"{key}: these classes have identical meshes: {format_examples([*conflicts])}. Keep one.")
        samples = rename_classes(sorted(samples_by_file.values(), key=_get_sort_key), config.class_names)
        if dropped_count := len(samples_by_file) - len(samples):
            self._report.notes.append(f"{key}: data.class_names leaves out {dropped_count:,} samples of the renders.")
        if not samples:
            problems.append(f"{key}: data.class_names leaves out every mesh. Keep at least two classes.")
        digest = hashlib.sha256(ascii([sample.source for sample in samples]).encode()).hexdigest()
        self._scoped_samples.append((("renders", digest), samples))
        self.samples += samples

    def _add_entry(self, entry: Entry, max_samples: int) -> None:
        role, samples = self.role, list_entry(entry)
        if role.only_labelled and any(sample.label for sample in samples):
            samples = [sample for sample in samples if sample.label]
        samples.sort(key=_get_sort_key)
        # Row numbers continue across the arrays of one key.
        if (offset := len(self.samples)) and not role.only_labelled:
            samples = [
                sample._replace(row=sample.row._replace(offset=offset)) if sample.row else sample for sample in samples
            ]
        role_name = role.name if role.only_labelled else ""
        scope = entry.name, entry.include or "", entry.parse_log.selected_split, role_name, str(max_samples)
        self._scoped_samples.append((scope, samples))
        self.samples += samples

    def _enforce_size_limits(self) -> None:
        """Report a split that exceeds a limit, and discard its samples so that none is decoded."""
        problem = describe_box_excess(self.role, self.samples)
        # Only the source defines classes. The target's directory names may be anything.
        if problem := problem or (None if self.role.real else describe_class_excess(self.role, self.samples)):
            self._report.problems.append(problem)
            self.samples, self._scoped_samples = [], []

    def _subsample_rows(self, max_samples: int) -> None:
        selected_ids = {id(self.samples[row]) for row in sample_rows(len(self.samples), max_samples)}
        self._scoped_samples = [
            (scope, [sample for sample in samples if id(sample) in selected_ids])
            for scope, samples in self._scoped_samples
        ]
        self.samples = [sample for sample in self.samples if id(sample) in selected_ids]

    def _decode_samples(self, scale: ValueScale | None) -> None:
        stores: list[ImageStore] = []
        self._decode_errors: dict[int, str] = {}
        for scope, samples in self._scoped_samples:
            if samples:
                store, errors = load_cached_images(scope, samples, self._framing, scale)
                first_row = sum(map(len, stores))
                self._decode_errors |= {first_row + row: error for row, error in errors.items()}
                stores.append(store)
        self._store = ImageStore.concatenate(self._framing.size, stores)
        values = self._store.records["values"]
        rows = np.flatnonzero(~np.isnan(values[:, 0]))
        self.high_bit_depth_statistics = {
            row: ValueStatistics(*fields) for row, fields in zip(rows.tolist(), values[rows].tolist(), strict=True)
        }


def _get_sort_key(sample: Sample) -> tuple[bool, str, int, Box | tuple[()]]:
    """Return the key of a canonical order, so that the order of a table's rows does not change a run."""
    return bool(sample.row), "" if sample.row else sample.source, sample.frame or 0, sample.box or ()

"""The labels that a run was trained on, and their transfer to a new target by image digest."""

import csv
import logging
from pathlib import Path

from dirl.classification.predictor import Run
from dirl.data.formats.table import write_table
from dirl.data.reader import SplitReader
from dirl.data.role import LABELLED, TARGET
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.detection.predictor import DetectorRun
from dirl.runs.directory import LABELLED_FILE, RunDirectory
from dirl.storage.csv_files import unescape_cell

log = logging.getLogger("dirl")


def list_label_entries(run: Run | DetectorRun) -> list[str]:
    """Return the `data.labelled` entries that hold the labels that `run` was trained on."""
    table_path = run.folder.resolve() / LABELLED_FILE
    return [str(table_path)] if table_path.is_file() else run.recipe.data.labelled or []


def transfer_labels(run: Run, new_target: SampleSet, output_path: Path) -> list[str]:
    """Return `data.labelled` entries that keep the labels of `run` on the same images when its target is replaced.

    Row indices would refer to other images of `new_target`, and files may have moved. In either case the labels are
    written to a new table at `output_path`.
    """
    if not (entries := list_label_entries(run)):
        return []
    config, report = RunDirectory(run.folder).read_recipe().data, ValidationReport()
    old_target = SplitReader(TARGET, config.target or [], config, ValidationReport()).samples
    labelled_set = SplitReader(LABELLED, entries, config, report, old_target).read_with_preprocessing(run.preprocessing)
    trained_digests = run.reference.labelled_digests.numpy().astype("u8").tolist()
    unchanged = {
        digest: sample
        for digest, sample in _index_by_digest(labelled_set).items()
        if digest in trained_digests or not trained_digests
    }
    is_complete = not (report.problems or report.bad_images) and len(unchanged) >= len(set(trained_digests))
    if is_complete and not any(sample.row for sample in unchanged.values()):
        return entries

    labels = _read_labels_by_digest(run, trained_digests)
    moved = {
        digest: sample._replace(label=labels[digest])
        for digest, sample in _index_by_digest(new_target).items()
        if digest in labels
    }
    if missing_count := len(set(trained_digests) - moved.keys() - unchanged.keys()):
        log.warning(
            "%s of the run's labelled images are missing or have changed. Their labels are omitted.",
            f"{missing_count:,}",
        )
    if not (samples := list((unchanged | moved).values())):
        return []
    write_table(output_path, samples)
    return [str(output_path)]


def _index_by_digest(sample_set: SampleSet) -> dict[int, Sample]:
    return dict(zip(sample_set.images.records["digest"].tolist(), sample_set.samples, strict=True))


def _read_labels_by_digest(run: Run, digests: list[int]) -> dict[int, str]:
    """Return the labels in the labelled.csv of `run` by digest. Its rows and `digests` are in the same order."""
    if not (table_path := run.folder / LABELLED_FILE).is_file():
        return {}
    with table_path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as stream:
        labels = [unescape_cell(row.get("label") or "") for row in csv.DictReader(stream)]
    return dict(zip(digests, labels, strict=True)) if len(labels) == len(digests) else {}

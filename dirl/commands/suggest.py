"""The `suggest` operation: select target images to label, and write a labelling page and a table for them."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dirl.active_learning.box_queries import build_box_labelling_page
from dirl.active_learning.fine_tuning import build_fine_tuning_overrides, list_data_overrides
from dirl.active_learning.label_transfer import list_label_entries, transfer_labels
from dirl.active_learning.queries import build_labelling_page
from dirl.classification.predictor import Run
from dirl.data.formats.annotated_image import AnnotatedImage
from dirl.data.reader import SplitReader
from dirl.data.role import TARGET
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.detection.predictor import DetectorRun
from dirl.errors import DirlError
from dirl.recipe.in_memory import IN_MEMORY_PREFIX, to_entries
from dirl.recipe.paths import DATA_KEYS, resolve_path
from dirl.report.contact_sheet import draw_contact_sheet
from dirl.report.figures import save_png
from dirl.report.update_command import UpdateCommand
from dirl.storage.files import check_output_file

MAX_GROUP_COUNT = 2000

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class Suggestions:
    samples: list[Sample]  # the rows of `table`: the most representative image of each group
    table: Path
    sheet: Path  # the contact sheet of `samples`
    overrides: list[str]  # recipe overrides that fine-tune the run on its own labels and those in `table`
    page: Path
    groups: list[list[Sample]]  # the highest priority first
    spot_check: list[Sample]
    from_python: list[str]  # the data keys that held in-memory images, which must be passed again with `overrides`
    update_command: UpdateCommand  # the `dirl update` command that trains on `table`


def suggest(
    run: Run | DetectorRun, count: int, out: str | Path, target: Any = None, overwrite: bool = False
) -> Suggestions:
    """Select `count` groups of images to label, from `target` or the run's `data.target`. Target labels are not read.

    The table is written to `out`, and the labelling page and a contact sheet to the same directory. For a detector,
    the images are crops of the boxes that it finds.

    >>> suggestions = dirl.suggest(dirl.load_run("runs/photos"), 50, "to_label.csv")  # then label in to_label.html
    >>> dirl.update_run("runs/photos", labels=suggestions.table, out="runs/photos_v2")
    """
    if not 1 <= count <= MAX_GROUP_COUNT:
        raise DirlError(f"--count must be from 1 to {MAX_GROUP_COUNT:,}, but is {count}.")
    if (table_path := Path(out)).suffix.lower() != ".csv":
        raise DirlError(f"--out: {table_path} must end in .csv, so that data.labelled can read it.")
    sheet_path, page_path, transferred_path = map(table_path.with_suffix, (".png", ".html", ".earlier.csv"))
    for path in (table_path, sheet_path, page_path, transferred_path):
        check_output_file(path, overwrite)
    previous_entries = list_label_entries(run)
    if table_path.resolve() in map(Path, [*previous_entries, *(run.recipe.data.labelled or [])]):
        raise DirlError(f"--out: {table_path} holds labels that the run trained on. Choose another name.")

    target_entries = [] if target is None else _resolve_target_entries(target)
    if not (entries := target_entries or run.recipe.data.target):
        raise DirlError(f"{run.folder} was trained without data.target. Pass the real images as --target.")
    if isinstance(run, DetectorRun):
        page = build_box_labelling_page(run, _list_frames(run, entries), count)
    else:
        page = build_labelling_page(run, target_set := _read_target(run, entries), count)
        if target_entries:
            previous_entries = transfer_labels(run, target_set, transferred_path.resolve())
    if len(page.groups) < count:
        log.warning("The unlabelled images form only %d groups that are not near-duplicates.", len(page.groups))
    table_rows = [group.rows[0] for group in page.groups]
    representatives = page.photos.take(np.array(table_rows))
    page.write_table(table_path, table_rows)
    save_png(sheet_path, draw_contact_sheet(representatives.samples, representatives.images))

    label_entries = [*previous_entries, str(table_path.resolve())]
    in_memory_keys = _list_in_memory_keys(run, label_entries, target_entries)
    target_paths = [] if "data.target" in in_memory_keys else target_entries
    data_overrides = list_data_overrides(run.recipe, run.folder)
    update = UpdateCommand(run.folder.resolve(), table_path.resolve(), target_paths, data_overrides, in_memory_keys)
    page.write_page(page_path, update)

    samples = page.photos.samples
    return Suggestions(
        samples=representatives.samples,
        table=table_path,
        sheet=sheet_path,
        overrides=build_fine_tuning_overrides(run, label_entries, target_paths),
        page=page_path,
        groups=[[samples[row] for row in group.rows] for group in page.groups],
        spot_check=[samples[query.rows[0]] for query in page.spot_check],
        from_python=in_memory_keys,
        update_command=update,
    )


def _resolve_target_entries(target: Any) -> list[str]:
    entries = resolve_path("data.target", to_entries("data.target", target), Path.cwd())
    return entries if isinstance(entries, list) else [entries]


def _list_in_memory_keys(run: Run | DetectorRun, label_entries: list[str], target_entries: list[str]) -> list[str]:
    """Return the data keys of the fine-tuning recipe that refer to in-memory images."""
    entries_by_key = {key: run.recipe.data.get_entries(key) for key in DATA_KEYS} | {"data.labelled": label_entries}
    entries_by_key["data.target"] = target_entries or entries_by_key["data.target"]
    return [
        key for key, entries in entries_by_key.items() if any(entry.startswith(IN_MEMORY_PREFIX) for entry in entries)
    ]


def _list_frames(run: DetectorRun, entries: list[str]) -> list[AnnotatedImage]:
    with _suggest_target_option():
        inputs = (getattr(entry, "data", entry) for entry in entries)  # an in-memory entry holds its images
        return [image for data in inputs for image in run.list_frames(data, role=TARGET)]


def _read_target(run: Run, entries: list[str]) -> SampleSet:
    """Return the images of `entries`, decoded with the preprocessing of `run`, without their labels."""
    config, report = run.recipe.data, ValidationReport()
    target = SplitReader(TARGET, entries, config, report).read_with_preprocessing(run.preprocessing)
    report.report_bad_images(config.skip_bad)
    with _suggest_target_option():
        report.require_sound()
    for note in report.notes:
        log.warning("%s", note)
    return replace(target, samples=[sample._replace(label=None) for sample in target.samples])


@contextmanager
def _suggest_target_option() -> Iterator[None]:
    try:
        yield
    except DirlError as error:
        raise DirlError(f"{error} If the real images have moved, pass them as --target.") from None

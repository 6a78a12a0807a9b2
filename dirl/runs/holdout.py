"""Real images that the labelling page showed and that have no training label: skipped and spot-check images."""

import logging
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from dirl.data.classes import UNKNOWN_LABEL, encode_labels
from dirl.data.domains import Domains
from dirl.data.formats.table import list_table
from dirl.data.removed_classes import list_removed_classes
from dirl.data.sample_set import SampleSet
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RESULTS_DIRECTORY, read_parent_lineage
from dirl.runs.serialised_names import HOLDOUT_KEYS, build_model_config
from dirl.storage.files import write_bytes

HOLDOUT_FILE = f"{RESULTS_DIRECTORY}/set_aside.json"
TABLE_SUFFIXES = ".csv", ".xlsx"
# The columns of the model's prediction and of the spot-check label. Training reads only `label`.
PREDICTED_COLUMN, SPOT_CHECK_COLUMN = "predicted", "spot_check"

log = logging.getLogger("dirl")


class Holdout(BaseModel):
    """The contents of `HOLDOUT_FILE`. Images are identified by their pixel digests."""

    model_config = build_model_config(HOLDOUT_KEYS)

    skipped: list[int] = []
    spot_check: dict[int, str] = {}  # labels by digest

    @classmethod
    def read(cls, run_directory: Path) -> Holdout:
        """Return the holdout of `run_directory`, which is empty if the file does not exist."""
        file = run_directory / HOLDOUT_FILE
        try:
            return cls.model_validate_json(file.read_bytes()) if file.is_file() else cls()
        except ValidationError:
            raise DirlError(f"{file} is damaged. Copy the run again, or delete the file.") from None

    def find_spot_check_samples(self, domains: Domains) -> SampleSet:
        """Return the spot-check images that are in `domains.target`, with their labels."""
        rows = {digest: row for row, digest in enumerate(domains.target.images.records["digest"].tolist())}
        labels_by_row = {rows[digest]: label for digest, label in self.spot_check.items() if digest in rows}
        subset = domains.target.take(np.array([*labels_by_row], np.int64))
        samples = [
            sample._replace(label=label) for sample, label in zip(subset.samples, labels_by_row.values(), strict=True)
        ]
        labels = encode_labels(SPOT_CHECK_COLUMN, samples, domains.classes, report := ValidationReport())
        for problem in report.problems:
            log.warning("%s That spot-check label is not counted.", problem)
        return SampleSet(samples, subset.images, labels).take(np.flatnonzero(labels != -1))


def write_holdout(run_directory: Path, recipe: Recipe, domains: Domains) -> None:
    """Write the holdout of the `data.labelled` tables, merged with that of the run at `model.weights`."""
    labelled_digests = set(domains.real_labels.images.records["digest"].tolist())
    spot_check = read_spot_check(recipe, domains.target)
    checked = domains.target.take(
        np.flatnonzero(np.isin(domains.target.images.records["digest"], np.array([*spot_check], np.uint64)))
    )
    if checked:
        overlap = read_parent_lineage(recipe).find_overlap(checked, recipe.data, domains.preprocessing)
        labelled_digests.update(checked.images.records["digest"][overlap.labelled].tolist())
    removed_classes = list_removed_classes(recipe.data)
    spot_check = {
        digest: UNKNOWN_LABEL if label in removed_classes else label
        for digest, label in spot_check.items()
        if digest not in labelled_digests
    }
    # Only rows with a prediction were shown for labelling, so an empty label in any other table is not a skip.
    queried_digests = {*_read_parent_holdout(recipe).skipped, *_read_column(PREDICTED_COLUMN, recipe, domains.target)}
    skipped = sorted(queried_digests - labelled_digests - {*spot_check})
    if skipped or spot_check:
        (run_directory / RESULTS_DIRECTORY).mkdir(exist_ok=True)
        holdout = Holdout(skipped=skipped, spot_check=spot_check)
        write_bytes(run_directory / HOLDOUT_FILE, holdout.model_dump_json().encode())


def read_spot_check(recipe: Recipe, target: SampleSet) -> dict[int, str]:
    """Return the spot-check labels of the run at `model.weights` and of the `data.labelled` tables, by image digest."""
    return _read_parent_holdout(recipe).spot_check | _read_column(SPOT_CHECK_COLUMN, recipe, target)


def _read_parent_holdout(recipe: Recipe) -> Holdout:
    return Holdout.read(Path(recipe.model.weights)) if recipe.model.weights else Holdout()


def _read_column(name: str, recipe: Recipe, target: SampleSet) -> dict[int, str]:
    """Return the non-empty cells of column `name` in the `data.labelled` tables, by image digest in `target`."""
    cells: dict[object, str] = {}
    for table in (path for path in map(Path, recipe.data.labelled or []) if path.suffix.lower() in TABLE_SUFFIXES):
        # A table that cannot be read with the default settings was not written by `dirl suggest`.
        with suppress(DirlError, OSError):
            cells |= {
                row.identity: row.label
                for row in list_table(table, ValidationReport(), target.samples, name)
                if row.label
            }
    if not cells:
        return {}
    images = zip(target.samples, target.images.records["digest"].tolist(), strict=True)
    return {digest: cells[sample.identity] for sample, digest in images if sample.identity in cells}

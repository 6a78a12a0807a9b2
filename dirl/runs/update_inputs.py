"""The files that `dirl update` derives from the parent run, and stores in the new run before it trains."""

import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from dirl.data.formats.table import list_table, write_table
from dirl.data.samples import Sample
from dirl.data.validation.report import ValidationReport
from dirl.errors import DirlError, format_examples
from dirl.recipe.schema import Recipe
from dirl.runs.directory import LOCK_FILE, RECIPE_FILE, UPDATE_INPUT_DIRECTORY, RunDirectory, serialise_recipe
from dirl.storage.files import write_bytes

log = logging.getLogger("dirl")


def get_table_path(run_directory: Path, key: str) -> Path:
    """Return the path of the table that an update adds to `key`, such as `data.target`."""
    return run_directory / UPDATE_INPUT_DIRECTORY / f"{key.removeprefix('data.')}.csv"


def read_full_recipe(directory: RunDirectory) -> Recipe:
    """Return the recipe of the run in `directory` or, if it is an update, of its latest ancestor that is not."""
    inputs = RunDirectory(directory.path / UPDATE_INPUT_DIRECTORY)
    return (inputs if inputs.has_file(RECIPE_FILE) else directory).read_recipe()


def list_user_entries(directory: RunDirectory, key: str) -> list[str]:
    """Return the entries of `key` in the recipe of `directory`, without its own table, wherever the run was then."""
    entries, table = directory.read_recipe().data.get_entries(key), get_table_path(directory.path, key)
    return [entry for entry in entries if not (table.is_file() and Path(entry).parts[-2:] == table.parts[-2:])]


def append_entries(recipe: Recipe, key: str, entries: list[str]) -> Recipe:
    """Return `recipe` with `entries` after those of `key`, such as `data.target`."""
    return recipe.replace_values({key: [*recipe.data.get_entries(key), *entries] or None})


def read_table_samples(directory: RunDirectory, key: str, target: Sequence[Sample] = ()) -> list[Sample]:
    """Return the rows of the table for `key` in `directory`, as `read_existing_samples` does."""
    return read_existing_samples(get_table_path(directory.path, key), target)


def read_existing_samples(table: Path, target: Sequence[Sample] = ()) -> list[Sample]:
    """Return the rows of the optional file `table` whose images still exist. Row numbers refer to `target`."""
    report = ValidationReport()
    samples = list_table(table, report, target) if table.is_file() else []
    missing = [sample.source for sample in samples if not (sample.row or Path(sample.source).is_file())]
    if missing := missing + report.problems:
        log.warning(
            "%s rows of %s are omitted, as their images are gone: %s", len(missing), table, format_examples(missing)
        )
    return [sample for sample in samples if sample.row or Path(sample.source).is_file()]


@dataclass(frozen=True)
class UpdateInputs:
    run: RunDirectory  # the new run

    @property
    def path(self) -> Path:
        return self.run.path / UPDATE_INPUT_DIRECTORY

    def write_table(self, key: str, samples: Sequence[Sample]) -> list[str]:
        """Write `samples` as the table for `key`, and return its recipe entries: none if there are no samples."""
        table = get_table_path(self.run.path, key)
        if not samples:
            return []
        with self._replace_file(table) as new_table:
            write_table(new_table, samples)
        return [str(table)]

    def write_full_recipe(self, recipe: Recipe) -> None:
        with self._replace_file(self.path / RECIPE_FILE) as new_file:
            write_bytes(new_file, serialise_recipe(recipe).encode())

    @contextmanager
    def _replace_file(self, file: Path) -> Iterator[Path]:
        """Yield a path whose content replaces `file`. Once the run has started, a different content is an error."""
        with FileLock(self.path / LOCK_FILE):  # under torchrun, every process writes the same files
            yield (new_file := file.with_suffix(".new"))
            if not self.run.has_file(RECIPE_FILE):
                new_file.replace(file)
                return
            is_unchanged = file.is_file() and file.read_bytes() == new_file.read_bytes()
            new_file.unlink()
        if not is_unchanged:
            raise DirlError(f"--resume: {self.run.path} began with another {file.name}. Choose another --out.")


@contextmanager
def create_update_inputs(parent: RunDirectory, output_directory: Path) -> Iterator[UpdateInputs]:
    """Create the input directory of an update of `parent`, and delete it if the body fails before the run starts."""
    inputs, is_new_directory = UpdateInputs(RunDirectory(output_directory)), not output_directory.exists()
    if inputs.run.has_file(RECIPE_FILE) and not inputs.path.is_dir():
        raise DirlError(f"--resume: {output_directory} is not an update. Choose another --out.")
    try:
        inputs.path.mkdir(parents=True, exist_ok=True)
        inputs.write_full_recipe(read_full_recipe(parent))
    except OSError as error:
        raise DirlError(f"--out: cannot write to {output_directory} ({error.strerror}). Choose another.") from None
    try:
        yield inputs
    except BaseException:
        if not inputs.run.has_file(RECIPE_FILE):
            shutil.rmtree(output_directory if is_new_directory else inputs.path, ignore_errors=True)
        raise

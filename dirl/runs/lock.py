"""Selection of a run's output directory, and the lock that excludes other processes from it."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dirl.errors import DirlError, format_examples
from dirl.recipe.schema import Recipe
from dirl.runs.directory import LOCK_FILE, RECIPE_FILE, UPDATE_INPUT_DIRECTORY, RunDirectory
from dirl.storage.files import PARTIAL_SUFFIX, create_unique_directory

# These keys select the output, the device and the checkpoint interval, not what is trained.
KEYS_IGNORED_ON_RESUME = ("name", "output", "train.device", "train.cuda_graph", "train.checkpoint_seconds")


def require_empty_output(output: str | None) -> None:
    """Raise `DirlError` if `output` exists and is not an empty directory."""
    if output is not None and not _is_empty_or_absent(path := Path(output)):
        resume_hint = " Pass --resume to continue its run." if RunDirectory(path).is_unfinished() else ""
        raise DirlError(
            f"output: {path} exists and is not an empty directory. "
            f"Choose another output=..., or delete it.{resume_hint}"
        )


def find_run_to_resume(recipe: Recipe, auto_keys: Collection[str] = ()) -> RunDirectory | None:
    """Return the run that `--resume` continues: `recipe.output`, or else the newest runs/NAME-N with equal settings.

    The values of `auto_keys` may differ.
    """
    if recipe.output:
        paths = [Path(recipe.output)]
    else:
        pattern = rf"{re.escape(recipe.name)}(?:-(\d+))?"
        matches = (re.fullmatch(pattern, path.name) for path in Path("runs").glob("*"))
        newest_first = sorted(filter(None, matches), key=lambda match: -int(match[1] or 1))
        paths = [Path("runs", match[0]) for match in newest_first]
    runs = [RunDirectory(path) for path in paths if (path / RECIPE_FILE).is_file()]
    changes_by_run = {}
    for run in runs:
        try:
            stored = run.read_recipe()
            changes_by_run[run] = _list_changed_settings(stored, copy_stored_values(recipe, stored, auto_keys))
        except DirlError:
            if run is runs[0]:
                raise
    if matching_runs := [run for run, keys in changes_by_run.items() if not keys]:
        return next(filter(RunDirectory.is_unfinished, matching_runs), matching_runs[0])
    if runs and (recipe.output or runs[0].is_unfinished()):
        raise DirlError(
            f"{runs[0].path} was trained with other settings: {format_examples(changes_by_run[runs[0]], 5)}. "
            "Pass the same settings to resume it, or train into another output=..."
        )
    return None


def copy_stored_values(recipe: Recipe, stored: Recipe, keys: Collection[str]) -> Recipe:
    """Return `recipe` with the values of `keys`, each of the form SECTION.NAME, taken from `stored`."""
    return recipe.replace_values({key: stored.get_value(key) for key in keys})


@contextmanager
def lock_run(recipe: Recipe, resumed_run: RunDirectory | None) -> Iterator[RunDirectory]:
    """Lock and yield `resumed_run`, or else `recipe.output`, or else the first unused of runs/NAME, runs/NAME-2, ..."""
    path = resumed_run.path if resumed_run else Path(recipe.output or Path("runs", recipe.name))
    try:
        if not resumed_run and recipe.output:
            require_empty_output(recipe.output)
        elif not resumed_run:
            path = create_unique_directory(path)
        path.mkdir(parents=True, exist_ok=True)
        # The operating system releases the lock when the process exits, even if it is killed.
        (lock := FileLock(path / LOCK_FILE, timeout=0)).acquire()
    except Timeout:
        raise DirlError(f"Another process is writing to {path}. Stop it, or choose another output=...") from None
    except OSError as error:
        raise DirlError(f"output: cannot write to {path} ({error.strerror}). Choose another output=...") from None
    try:
        if not resumed_run:
            # Another process may have written a whole run between the first check and the lock.
            require_empty_output(str(path))
        yield RunDirectory(path)
    finally:
        with suppress(OSError):
            lock.release()


def _is_empty_or_absent(path: Path) -> bool:
    ignored_names = LOCK_FILE, RECIPE_FILE + PARTIAL_SUFFIX, UPDATE_INPUT_DIRECTORY
    return not path.exists() or (path.is_dir() and all(entry.name in ignored_names for entry in path.iterdir()))


def _list_changed_settings(stored: Recipe, current: Recipe) -> list[str]:
    old_values, new_values = (dict(_flatten_settings(recipe.model_dump(mode="json"))) for recipe in (stored, current))
    # An option that a term has gained since the run was stored has no effect at 0.
    old_values = {key: 0 for key in new_values if key.endswith((".gradient_penalty", ".noise"))} | old_values
    keys = [
        key
        for key in old_values | new_values
        if key not in KEYS_IGNORED_ON_RESUME and old_values.get(key) != new_values.get(key)
    ]
    return [f"{key} was {old_values.get(key)}" for key in keys]


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flatten_settings(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value

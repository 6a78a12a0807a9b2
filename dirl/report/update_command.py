"""The `dirl update` command that trains on a labelling page's CSV."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TARGET_KEY = "data.target"


@dataclass(frozen=True)
class UpdateCommand:
    """The page's command may be run from any working directory, so its paths are absolute."""

    run_directory: Path
    table: Path
    target_entries: Sequence[str] = ()  # they replace the run's `data.target`, unless there are none
    overrides: Sequence[str] = ()  # KEY=VALUE
    in_memory_keys: Sequence[str] = ()  # the data keys whose images must be passed again in Python

    @property
    def requires_python(self) -> bool:
        """Whether the command line cannot express the data, as `--target` takes one path."""
        return bool(self.in_memory_keys) or len(self.target_entries) > 1

    def list_arguments(self) -> list[str]:
        """Return the command line."""
        target_options = ["--target", *self.target_entries] if self.target_entries else []
        options = ["--labels", str(self.table), *target_options, "--out", str(self.choose_output_directory())]
        return ["dirl", "update", str(self.run_directory), *options, *self.overrides]

    def format_python_call(self) -> str:
        """Return the equivalent call of `dirl.update_run`, with an ellipsis for each of `in_memory_keys`."""
        arguments = [repr(str(self.run_directory)), f"labels={str(self.table)!r}"]
        if TARGET_KEY in self.in_memory_keys:
            arguments.append("target=...")
        elif self.target_entries:
            arguments.append(f"target={[*self.target_entries]!r}")
        overrides = [
            *map(repr, self.overrides),
            *(f"{{{key!r}: ...}}" for key in self.in_memory_keys if key != TARGET_KEY),
        ]
        if overrides:
            arguments.append(f"overrides=[{', '.join(overrides)}]")
        return f"dirl.update_run({', '.join(arguments)}, out={str(self.choose_output_directory())!r})"

    def choose_output_directory(self) -> Path:
        """Return the first of NAME_v2, NAME_v3 and so on, after the run's own version, that does not exist."""
        match = re.fullmatch(r"(.+)_v(\d+)", self.run_directory.name)
        name, version = (match[1], int(match[2])) if match else (self.run_directory.name, 1)
        paths = (self.run_directory.with_name(f"{name}_v{number}") for number in itertools.count(version + 1))
        return next(path for path in paths if not path.exists())

"""Command-line parameters that the accuracy benchmarks share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_OUTPUT_DIRECTORY = Path("runs/accuracy")

DataDirectory = Annotated[Path, typer.Option("--data", resolve_path=True)]
OutputDirectory = Annotated[Path, typer.Option("--out")]
Overrides = Annotated[list[str] | None, typer.Argument()]

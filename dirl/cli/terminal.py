"""Terminal output and error handling for the commands."""

import io
import logging
import shlex
import shutil
import subprocess
import sys
import sysconfig
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import override

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dirl.errors import DirlError
from dirl.ops.allocator import retain_freed_memory
from dirl.ops.resource_errors import is_disk_full_error, translate_resource_errors
from dirl.storage.plain_text import escape_control_characters

# TensorBoard lists the projector as inactive on its first load, so the URL selects that tab.
PROJECTOR_URL = "http://localhost:6006/#projector"


def print_message(text: str, err: bool = False) -> None:
    """Print `text` with its control characters escaped, to stderr if `err` is set."""
    typer.echo("\n".join(map(escape_control_characters, text.split("\n"))), err=err)


class _TerminalLogHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_message(("Note: " if record.levelno >= logging.WARNING else "") + record.getMessage(), err=True)


@contextmanager
def command_context() -> Iterator[None]:
    """Print dirl's log to stderr, and convert a `DirlError` to its message and exit status 2."""
    retain_freed_memory()
    log, handler = logging.getLogger("dirl"), _TerminalLogHandler()
    log.addHandler(handler)
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    log.setLevel(logging.INFO)
    # TensorBoard's writer thread would print a traceback for a full disk, which the main thread also reports.
    previous_hook = threading.excepthook
    threading.excepthook = lambda args: None if is_disk_full_error(args.exc_value) else previous_hook(args)
    try:
        with translate_resource_errors(
            "Free some disk space, and run the command again.", "Stop other programs, or use less data."
        ):
            yield
    except DirlError as error:
        print_message(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    finally:
        log.removeHandler(handler)
        threading.excepthook = previous_hook


def print_table(header: list[str], rows: list[list[str]], bold_last_row: bool = False) -> None:
    """Print `rows` as plain text, without markup. All columns but the first are right-aligned."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        cells = [Text(escape_control_characters(cell)) for cell in row]
        table.add_row(*cells, style="bold" if bold_last_row and row is rows[-1] else None)
    Console().print(table)


def format_command(program: str, *arguments: str) -> str:
    """Return a quoted shell command. It uses the path of `program` if this Python environment is not activated."""
    installed_path = shutil.which(program, path=sysconfig.get_path("scripts"))
    if installed_path and installed_path != shutil.which(program):
        path = Path(installed_path)
        program = str(path.relative_to(Path.cwd())) if path.is_relative_to(Path.cwd()) else installed_path
    return (subprocess.list2cmdline if sys.platform == "win32" else shlex.join)([program, *arguments])


def format_percentages(*fractions: float | None) -> list[str]:
    """Return each of `fractions` as a percentage, or "-" for None."""
    return ["-" if fraction is None else f"{fraction:.1%}" for fraction in fractions]


def print_projector_hint(subject: str, log_directory: Path) -> None:
    """Print the TensorBoard command and the URL that display `subject` from `log_directory`."""
    command = format_command("tensorboard", "--logdir", str(log_directory))
    print_message(f"To see {subject}, run this and open {PROJECTOR_URL}\n\n  {command}")

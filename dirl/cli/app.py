"""The `dirl` and `dirl-train` commands."""

from importlib.metadata import version
from typing import Annotated

import typer

import dirl
from dirl.cli import deploy, prepare, review, train

app = typer.Typer(
    help=dirl.__doc__,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
train_app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(requested: bool) -> None:
    if requested:
        typer.echo(f"dirl {version('dirl')}")
        raise typer.Exit


@app.callback()
def parse_global_options(
    show_version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    # Typer reads the options from this signature, and `_print_version` handles --version during parsing.
    pass


for module in (prepare, train, review, deploy):
    app.add_typer(module.commands)
train_app.command(no_args_is_help=True)(train.train)

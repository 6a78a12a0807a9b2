"""The `render` and `check` commands, which precede training."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dirl
from dirl.cli.arguments import (
    OverridesArgument,
    OverwriteOption,
    RecipeArgument,
)
from dirl.cli.terminal import command_context, print_message, print_table
from dirl.errors import format_examples
from dirl.storage.files import check_output_file

if TYPE_CHECKING:
    from dirl.commands.check import CheckResult

commands = typer.Typer()


@commands.command()
def render(
    meshes: Annotated[
        Path,
        typer.Argument(metavar="MESHES", help="STL, OBJ, PLY, GLB, DAE or STEP: a file or subdirectory per class."),
    ],
    out: Annotated[Path, typer.Option(metavar="DIR", help="The output directory.")],
    views: Annotated[int | None, typer.Option(help="Views per class. [default: 60 to 160, by class count]")] = None,
    size: Annotated[int | None, typer.Option(help="Image side in pixels. [default: 224]")] = None,
    up: Annotated[
        str | None, typer.Option(metavar="AXIS", help="The up axis: x, y, z, -x, -y or -z. [default: random]")
    ] = None,
    resting: Annotated[bool, typer.Option("--resting", help="Render only stable resting poses on a plane.")] = False,
    elevation: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="Camera elevation in degrees: 90 is top-down."),
    ] = None,
    roll: Annotated[float, typer.Option(help="Maximum camera roll in degrees, with --up or --resting.")] = 15,
    colours: Annotated[str, typer.Option(help="own, random or auto (own, unless all have one colour).")] = "auto",
    scale: Annotated[str, typer.Option(help="shared, each or auto (shared by parts of one shape).")] = "auto",
    seed: int = 0,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace existing renders in DIR.")] = False,
) -> None:
    """Render CAD files as transparent images, in one directory per class."""
    with command_context():
        from dirl.commands.render import render

        pose_options = {"up": up and up.lower(), "resting": resting, "elevation": elevation, "roll": roll}
        result = render(
            meshes, out, overwrite, views=views, size=size, colours=colours, scale=scale, seed=seed, **pose_options
        )
        print_message(
            f"{sum(result.counts.values()):,} renders of {format_examples([*result.counts], 10)} are in {result.folder}"
        )


@commands.command()
def check(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    out: Annotated[
        Path | None, typer.Option(help="The output PNG of samples. [default: runs/NAME-samples.png]")
    ] = None,
    overwrite: OverwriteOption = False,
) -> None:
    """Validate and count the data, and draw augmented samples or scenes."""
    with command_context():
        loaded_recipe = dirl.load_recipe(recipe, overrides or ())
        check_output_file(
            sheet_path := out or Path("runs", f"{loaded_recipe.name}-samples.png"), overwrite or out is None
        )
        result = dirl.check(loaded_recipe)
        _print_check_result(result)
        if result.sheet is not None:
            from dirl.report.figures import save_png

            save_png(sheet_path, result.sheet)
            if loaded_recipe.task == "detection":
                print_message(
                    f"Open {sheet_path} to see simulated scenes with their boxes. "
                    "Training also hides the real parts in their backgrounds."
                )
            else:
                print_message(f"Open {sheet_path} to see decoded images and their augmented views.")
        result.findings.require_sound()
        print_message(f"Warning: {result.warning}" if result.warning else "No problems found.")


def _print_check_result(result: CheckResult) -> None:
    if splits := result.counts.values():
        has_unlabelled = any(None in counts for counts in splits)
        rows = [
            [name or "(no label)", *(f"{counts[name]:,}" if name in counts else "-" for counts in splits)]
            for name in [*result.classes, *([None] if has_unlabelled else [])]
        ]
        totals = ["total", *(f"{sum(counts.values()):,}" for counts in splits)]
        print_table(["class", *result.counts], [*rows, totals], bold_last_row=True)
    for note in result.findings.notes:
        if note != result.warning:
            print_message(f"Note: {note}")

"""The `suggest` and `shift` commands, which write pages for manual review."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dirl
from dirl.cli.arguments import (
    BackboneOption,
    DeviceOption,
    HeadOption,
    OverwriteOption,
    ReaderOverridesArgument,
    RunArgument,
    ThresholdOption,
    open_run,
)
from dirl.cli.terminal import (
    command_context,
    format_command,
    print_message,
    print_projector_hint,
    print_table,
)

if TYPE_CHECKING:
    from dirl.commands.suggest import Suggestions

commands = typer.Typer()


@commands.command()
def suggest(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="The output CSV. The page and contact sheet are written next to it.")],
    overrides: ReaderOverridesArgument = None,
    count: Annotated[int, typer.Option(help="The number of groups of similar images.")] = 50,
    target: Annotated[
        str | None, typer.Option(metavar="DATA", help="Real images. [default: the run's data.target]")
    ] = None,
    overwrite: OverwriteOption = False,
    threshold: ThresholdOption = None,
    device: DeviceOption = "auto",
    backbone: BackboneOption = None,
    head: HeadOption = None,
) -> None:
    """Write a page for labelling groups of real images or detected boxes, the most informative first."""
    with command_context():
        loaded_run = open_run(run, device, backbone, head, overrides=overrides, threshold=threshold)
        _print_suggestions(dirl.suggest(loaded_run, count, out, target, overwrite))


@commands.command()
def shift(
    a: Annotated[str, typer.Argument(metavar="A", help="Images in any form, such as renders.")],
    b: Annotated[str, typer.Argument(metavar="B", help="Other images, such as real photos.")],
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as log.embedded=1000 data.skip_bad=true.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="A new output directory. [default: runs/shift]")] = None,
    run: Annotated[Path | None, typer.Option(help="Use this run's features, not a pretrained backbone's.")] = None,
    device: DeviceOption = "auto",
    backbone: BackboneOption = None,
    head: HeadOption = None,
) -> None:
    """Measure the domain gap between two image sets, without training or labels."""
    with command_context():
        if not run and (backbone or head):
            raise dirl.DirlError("--backbone and --head require --run. For another network, pass model.backbone=NAME.")
        loaded_run = open_run(run, device, backbone, head) if run else None
        gap = dirl.shift(a, b, out, loaded_run, [f"train.device={device}", *(overrides or [])])
        print_table(["measure", "value"], [[name, f"{value:.3f}"] for name, value in gap.measures.items()])
        print_message("\n- ".join(gap.findings))
        print_message(f"The page is {gap.page}.")
        print_projector_hint("both sets", gap.folder)


def _print_suggestions(suggestions: Suggestions) -> None:
    table, group_count = suggestions.table, len(suggestions.groups)
    spot_check = f", and a spot check of {len(suggestions.spot_check)} random images" if suggestions.spot_check else ""
    print_message(f"Open {suggestions.page}. It has {group_count:,} groups to confirm or correct{spot_check}.")
    print_message(f"Replace {table} with the file that it saves, or fill in {table} manually from {suggestions.sheet}.")
    if suggestions.update_command.requires_python:
        print_message("Then update the run in Python. Pass the images again where the call has an ellipsis:")
        print_message(f"\n  {suggestions.update_command.format_python_call()}")
    else:
        print_message("Then update the run with it:")
        print_message(f"\n  {format_command(*suggestions.update_command.list_arguments())}")

"""The `train`, `adapt`, `update`, `compare` and `eval` commands."""

from pathlib import Path
from typing import Annotated

import typer

import dirl
from dirl.cli.arguments import (
    BackboneOption,
    CalibrateOption,
    DataArgument,
    DeviceOption,
    HeadOption,
    MaxNoveltyOption,
    OverridesArgument,
    ReaderOverridesArgument,
    RecipeArgument,
    RunArgument,
    SkipBadOption,
    ThresholdOption,
    open_recipe,
    open_run,
)
from dirl.cli.evaluation_summary import print_evaluation
from dirl.cli.summaries import print_comparison, print_training_result
from dirl.cli.terminal import command_context
from dirl.ops.progress import is_main_process

ResumeOption = Annotated[bool, typer.Option("--resume", help="Resume this command's interrupted run.")]

commands = typer.Typer()


@commands.command()
def train(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    resume: ResumeOption = False,
) -> None:
    """Train a classifier on simulated images and adapt it to real ones."""
    with command_context():
        result = dirl.fit(open_recipe(recipe, overrides or []), resume=resume)
        if is_main_process():
            print_training_result(result)


@commands.command()
def adapt(
    run: RunArgument,
    data: DataArgument,
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.labelled=few.csv data.test=test/."),
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The new run's directory. [default: under runs/]")] = None,
    resume: ResumeOption = False,
) -> None:
    """Adapt a finished run to new real images, without its source data."""
    with command_context():
        result = dirl.adapt_run(run, data, out, overrides or [], resume=resume)
        if is_main_process():
            print_training_result(result)


@commands.command()
def update(
    run: RunArgument,
    overrides: Annotated[
        list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as data.test=test/ train.steps=1000.")
    ] = None,
    labels: Annotated[
        list[str] | None,
        typer.Option(metavar="DATA", help="New labels: the labelling page's CSV, predict's edited CSV, or other data."),
    ] = None,
    add: Annotated[
        list[Path] | None, typer.Option(metavar="PATH", help="A new class: a mesh, or a directory of images.")
    ] = None,
    remove: Annotated[
        list[str] | None, typer.Option(metavar="CLASS", help="A class to predict as unknown from now on.")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="DATA", help="Real images. [default: the run's data.target]")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The new run's directory. [default: under runs/]")] = None,
    resume: ResumeOption = False,
) -> None:
    """Continue a finished run with new labels, or with classes added or removed. The first three options repeat."""
    with command_context():
        result = dirl.update_run(run, labels, add or [], remove or [], out, target, overrides or [], resume=resume)
        if is_main_process():
            print_training_result(result)


@commands.command()
def compare(
    arguments: Annotated[list[str], typer.Argument(metavar="RECIPE... [KEY=VALUE]...", help="Overrides apply to all.")],
    methods: Annotated[str, typer.Option(help="Such as dirl,dann,source_only. [default: each recipe's own]")] = "",
    seeds: Annotated[int, typer.Option(help="The number of seeds.")] = 3,
    out: Annotated[Path, typer.Option(help="The output directory. A rerun resumes.")] = Path("runs/compare"),
) -> None:
    """Score recipes and methods on data.test, over several seeds."""
    overrides = [argument for argument in arguments if "=" in argument and not Path(argument).is_file()]
    with command_context():
        recipes = [open_recipe(Path(argument), overrides) for argument in arguments if argument not in overrides]
        print_comparison(dirl.compare(recipes, methods.replace(",", " ").split(), seeds, out))


@commands.command("eval")
def evaluate(
    run: RunArgument,
    data: DataArgument,
    overrides: ReaderOverridesArgument = None,
    out: Annotated[Path | None, typer.Option(help="A new output directory. [default: RUN/eval/NAME]")] = None,
    max_novelty: MaxNoveltyOption = None,
    threshold: ThresholdOption = None,
    calibrate: CalibrateOption = None,
    skip_bad: SkipBadOption = False,
    device: DeviceOption = "auto",
    backbone: BackboneOption = None,
    head: HeadOption = None,
) -> None:
    """Score a run on labelled images or frames, and show the effect of its threshold."""
    with command_context():
        loaded_run = open_run(run, device, backbone, head, calibrate, overrides, skip_bad, max_novelty, threshold)
        print_evaluation(dirl.evaluate(loaded_run, data, out))

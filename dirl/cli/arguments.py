"""The arguments and options that several commands share, and the loading of the files that they name."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import dirl

if TYPE_CHECKING:
    from dirl.classification.predictor import Run
    from dirl.detection.predictor import DetectorRun

RecipeArgument = Annotated[
    Path,
    typer.Argument(metavar="RECIPE", help="A YAML file, or a bundled recipe such as recipes/digits_semi.yaml."),
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides, such as data.source=renders/ train.steps=1000."),
]
ReaderOverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="How to read the images, such as data.target_include='rgb_*.png'."),
]
RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="The directory of a finished run.")]
DataArgument = Annotated[
    str, typer.Argument(metavar="DATA", help="Real images: a file, directory, table, .npz or data set.")
]
BackboneOption = Annotated[
    str | None, typer.Option(metavar="MODULE:FACTORY", help="The run's custom backbone, if it has one.")
]
HeadOption = Annotated[str | None, typer.Option(metavar="MODULE:FACTORY", help="The run's custom head, if it has one.")]
DeviceOption = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:1 or mps.")]
CalibrateOption = Annotated[
    str | None, typer.Option(metavar="DATA", help="Held-out labelled real images for temperature scaling.")
]
MaxNoveltyOption = Annotated[
    float | None, typer.Option(metavar="X", help="A classifier predicts unknown above this novelty. [default: 1]")
]
ThresholdOption = Annotated[
    float | None,
    typer.Option(metavar="X", help="A detector keeps boxes from this score. [default: detection.threshold]"),
]
SkipBadOption = Annotated[bool, typer.Option("--skip-bad", help="Report and skip unreadable images.")]
OverwriteOption = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]


def open_recipe(path: Path, overrides: list[str]) -> dirl.Recipe:
    """Load the recipe at `path` with `overrides`, and check that the paths in it exist."""
    from dirl.recipe.paths import check_paths

    check_paths(recipe := dirl.load_recipe(path, overrides))
    return recipe


def open_run(
    path: Path,
    device: str,
    backbone: str | None,
    head: str | None,
    calibrate: str | None = None,
    overrides: list[str] | None = None,
    skip_bad: bool = False,
    max_novelty: float | None = None,
    threshold: float | None = None,
) -> Run | DetectorRun:
    """Load the run at `path` with the command's options, and temperature-scale it on `calibrate` if that is set."""
    if not path.is_dir():
        raise dirl.DirlError(f"RUN: {path} is not a directory. Pass the directory that dirl-train wrote.")
    all_overrides = [*(overrides or []), *(["data.skip_bad=true"] if skip_bad else [])]
    run = dirl.load_run(
        path, device, backbone, head, overrides=all_overrides, max_novelty=max_novelty, threshold=threshold
    )
    return run.calibrated(calibrate) if calibrate else run

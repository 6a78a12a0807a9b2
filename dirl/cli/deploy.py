"""The `predict`, `export` and `cache` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal

import dirl
from dirl.cli.arguments import (
    BackboneOption,
    CalibrateOption,
    DataArgument,
    DeviceOption,
    HeadOption,
    MaxNoveltyOption,
    OverwriteOption,
    ReaderOverridesArgument,
    RunArgument,
    SkipBadOption,
    ThresholdOption,
    open_run,
)
from dirl.cli.terminal import command_context, print_message, print_table
from dirl.storage.cache import (
    CACHE_KINDS,
    get_cache_directory,
    get_cache_limit,
    get_directory_size,
    list_cache,
    trim_cache,
)
from dirl.storage.files import check_output_file

commands = typer.Typer()


@commands.command()
def predict(
    run: RunArgument,
    data: DataArgument,
    out: Annotated[
        Path, typer.Option(help="The output CSV, with a row for each image or box. For a detector, F.json is COCO.")
    ],
    overrides: ReaderOverridesArgument = None,
    probabilities: Annotated[bool, typer.Option("--probabilities", help="Add one column per class.")] = False,
    overlay: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Also write each frame with a detector's boxes drawn.")
    ] = None,
    max_novelty: MaxNoveltyOption = None,
    threshold: ThresholdOption = None,
    calibrate: CalibrateOption = None,
    skip_bad: SkipBadOption = False,
    overwrite: OverwriteOption = False,
    device: DeviceOption = "auto",
    fp32: Annotated[bool, typer.Option("--fp32", help="Never use bf16: slower, with exact probabilities.")] = False,
    backbone: BackboneOption = None,
    head: HeadOption = None,
) -> None:
    """Classify real images, or find the parts in frames."""
    with command_context():
        check_output_file(out, overwrite)
        loaded_run = open_run(run, device, backbone, head, calibrate, overrides, skip_bad, max_novelty, threshold)
        if fp32:
            loaded_run = replace(loaded_run, bf16=False)
        loaded_run.write_predictions(data, out, probabilities, overwrite=overwrite, overlay=overlay)
        print_message(f"The predictions are in {out}." + (f" The overlays are in {overlay}." if overlay else ""))


@commands.command()
def export(
    run: RunArgument,
    out: Annotated[Path, typer.Option(help="The ONNX file.")],
    overrides: ReaderOverridesArgument = None,
    int8: Annotated[bool, typer.Option("--int8", help="Quantise the backbone, if it stays accurate.")] = False,
    images: Annotated[
        str | None,
        typer.Option(metavar="DATA", help="Real images to calibrate --int8. [default: the run's data.target]"),
    ] = None,
    max_novelty: MaxNoveltyOption = None,
    threshold: ThresholdOption = None,
    calibrate: CalibrateOption = None,
    skip_bad: SkipBadOption = False,
    overwrite: OverwriteOption = False,
    backbone: BackboneOption = None,
    head: HeadOption = None,
) -> None:
    """Write the model as one ONNX file, verified against the run."""
    with command_context():
        check_output_file(out, overwrite)
        loaded_run = open_run(run, "cpu", backbone, head, calibrate, overrides, skip_bad, max_novelty, threshold)
        result = dirl.export(loaded_run, out, overwrite, int8, images)
        summary = result.int8 or f"In onnxruntime, its outputs are within {result.difference:.0e} of the run's."
        print_message(f"The model is in {out}. {summary}")


@commands.command()
def cache(
    clear: Annotated[bool, typer.Option("--clear", help="Delete all unused entries except data sets.")] = False,
) -> None:
    """Show the size of the disk cache, or clear it."""
    with command_context():
        limit = get_cache_limit()
        if clear:
            print_message(f"Freed {decimal(sum(entry.size for entry in trim_cache(0)))}.")
        entries = list_cache()
        if clear and entries:
            print_message("The remaining entries are in use, or you lack permission to delete them.")
        sizes_by_kind = {kind: [entry.size for entry in entries if entry.kind == kind] for kind in CACHE_KINDS}
        rows = [[str(kind), f"{len(sizes):,}", decimal(sum(sizes))] for kind, sizes in sizes_by_kind.items()]
        print_message(f"The cache directory is {get_cache_directory()} (set by DIRL_CACHE).")
        print_table(["Kind", "Entries", "Size"], rows)
        total_size = sum(entry.size for entry in entries)
        print_message(f"They take {decimal(total_size)} of {decimal(limit)} (the limit set by DIRL_CACHE_GB).")
        if dataset_size := get_directory_size(get_cache_directory() / "datasets"):
            print_message(f"Data sets take {decimal(dataset_size)} more, and are never deleted.")

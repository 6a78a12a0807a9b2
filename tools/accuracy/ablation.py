"""Measure what each DIRL term, each head and DCNet earns on a recipe, in accuracy and in domain gap.

python -m tools.accuracy.ablation RECIPE [key=value ...] --out runs/ablation [--seeds 0,1,2] [--only NAME,NAME]

The recipe must set data.test. Finished runs in --out are reused.
"""

from statistics import mean
from typing import Annotated

import typer
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dirl.metrics.domain_gap import compute_final_discriminator_accuracy
from dirl.runs.directory import TENSORBOARD_DIRECTORY, RunDirectory
from tools.accuracy.heads_and_backbones import read_test_accuracy, train_seeds
from tools.accuracy.options import OutputDirectory, Overrides
from tools.formatting import format_percentages, format_table

# Each variant changes one thing in `dirl`. `fixmatch` is `dirl` without its three terms.
VARIANTS = {
    "source_only": "method=source_only",
    "fixmatch": "method=fixmatch",
    "dirl": "method=dirl",
    "no_marginal": "terms.marginal.weight=0",
    "no_conditional": "terms.conditional.weight=0",
    "no_triplet": "terms.triplet.weight=0",
    "lgm": "model.head=lgm",
    "rbf": "model.head=rbf",
    "dcnet": "model.decouple=true",
}
COMMON_OVERRIDES = "method=dirl", "baselines=[]", "log={snapshots: 1, report: false}"
SHIFT_MEASURES = {"Gap": "energy_distance", "Per-class distance": "class_distance"}


def read_final_shift(run: RunDirectory, measure: str) -> float:
    """Return the last value of `measure` that `run` logged, between its source and its test set."""
    events = EventAccumulator(str(run.path / TENSORBOARD_DIRECTORY / run.read_metrics().method)).Reload()
    return float(events.Scalars(f"shift/{measure}")[-1].value)


def format_row(name: str, runs: list[RunDirectory]) -> list[str]:
    """Return the table row of the variant `name`, averaged over its `runs`."""
    shifts = (mean(read_final_shift(run, measure) for run in runs) for measure in SHIFT_MEASURES.values())
    all_curves = (run.read_history(run.read_metrics().method).curves for run in runs)
    accuracies = [value for value in map(compute_final_discriminator_accuracy, all_curves) if value is not None]
    return [
        f"`{VARIANTS[name]}`",
        format_percentages([read_test_accuracy(run) for run in runs]),
        *(f"{shift:.3f}" for shift in shifts),
        f"{mean(accuracies):.0%}" if accuracies else "",
    ]


def main(
    recipe: str,
    output_directory: OutputDirectory,
    overrides: Overrides = None,
    seeds: str = "0,1,2",
    only: Annotated[str, typer.Option(help="The variants. Omit dcnet for a pretrained backbone.")] = ",".join(VARIANTS),
) -> None:
    names = only.split(",")
    if unknown_names := [name for name in names if name not in VARIANTS]:
        raise typer.BadParameter(f"{', '.join(unknown_names)}: choose from {', '.join(VARIANTS)}.", param_hint="--only")
    rows = [["Variant", "Accuracy", *SHIFT_MEASURES, "Best discriminator"]]
    for name in names:
        run_overrides = [*(overrides or []), *COMMON_OVERRIDES, VARIANTS[name]]
        rows.append(format_row(name, train_seeds(recipe, run_overrides, seeds, output_directory / name)))
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)

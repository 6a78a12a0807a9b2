"""Compare DIRL with other adaptation methods, each with the same tuning budget.

    python -m tools.accuracy.baselines --data DIR [--out runs/peers] [--only PATTERN]

Tuning has its own seed, and is scored on the target's training labels. The test files are used only for the report.
"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

import dirl
from dirl.recipe.augment import AugmentConfig
from tools.accuracy.options import DataDirectory, OutputDirectory
from tools.accuracy.sweep import Experiment, Sweep, enable_training_log
from tools.accuracy.tasks import SHORT_RUN_OVERRIDES, build_digit_overrides
from tools.formatting import format_table
from tools.recipes import SMALL_IMAGES_RECIPE


class Method(NamedTuple):
    title: str
    overrides: list[str]
    tuned_terms: tuple[str, ...]  # the loss terms whose weights are tuned


TUNING_SEED = 3
# The recipe's own values suit pseudo-labels alone, and its slow ramp would disadvantage the other methods.
COMMON_OVERRIDES = *SHORT_RUN_OVERRIDES, "terms.consistency.weight=1", "train.ramp=0.1"
DIRL_TERMS = "marginal", "conditional", "triplet"
METHODS = {
    "dirl": Method("`dirl`", ["method=dirl"], DIRL_TERMS),
    "three_terms": Method("`dirl` without pseudo-labels", ["method=dirl", "pseudo_labels.enabled=false"], DIRL_TERMS),
    "fixmatch": Method("`fixmatch`", ["method=fixmatch"], ("consistency",)),
    **{name: Method(f"`{name}`", [f"method={name}"], (name,)) for name in ("dann", "cdan", "mcc", "mme")},
    "source_target": Method("`source_target`", ["method=source_target"], ()),
}
NO_AUGMENTATION = (
    *(f"augment.{key}=0" for key, value in AugmentConfig() if type(value) in (int, float)),
    "augment.invert=false",
    "augment.backdrop=keep",
)
# Each value is a column title, a target data set and overrides.
TASKS = {
    "svhn": ("SVHN, 10 labels", "svhn", ["data.shots=10"]),
    "mnist_m_plain": ("MNIST-M, 1 label, no augmentation", "mnistm", ["data.shots=1", *NO_AUGMENTATION]),
}


def derive_experiment(experiment: Experiment, suffix: str, *overrides: str) -> Experiment:
    return experiment._replace(name=f"{experiment.name}_{suffix}", overrides=[*experiment.overrides, *overrides])


def tune_experiment(base: Experiment, term_names: tuple[str, ...], validation_file: Path, sweep: Sweep) -> Experiment:
    """Return the most accurate of four variants of `base` on `validation_file`.

    The weights of `term_names` are scaled by 1, by 3, and by 10 or 0.3, whichever continues the better direction.
    The best of these is also tried with `train.delay=0`.
    """
    terms = dirl.load_recipe(base.recipe, base.overrides).get_method_terms()
    tuning_sweep = replace(sweep, seeds=[TUNING_SEED])

    def score_experiment(experiment: Experiment) -> list[float]:
        return tuning_sweep.compute_accuracies(derive_experiment(experiment, "trial", f"data.test={validation_file}"))

    def scale_weights(factor: float) -> Experiment:
        weights = (f"terms.{name}.weight={factor * (terms[name].weight or 0):.3g}" for name in term_names)
        return derive_experiment(base, f"x{factor:g}", *weights)

    third_factor = 10 if score_experiment(scale_weights(3)) > score_experiment(scale_weights(1)) else 0.3
    best = max(map(scale_weights, (1, 3, third_factor)), key=score_experiment)
    return max(best, derive_experiment(best, "early", "train.delay=0"), key=score_experiment)


def main(
    data_directory: DataDirectory,
    output_directory: OutputDirectory = Path("runs/peers"),
    only: Annotated[str, typer.Option(help="Train only the experiments that match, such as 'svhn/dann*'.")] = "*",
    train: bool = True,
) -> None:
    enable_training_log()
    sweep = Sweep(output_directory, [0, 1, 2], only, train)
    rows = [["MNIST →", *(title for title, _, _ in TASKS.values())]]
    for method_name, method in METHODS.items():
        row = [method.title]
        for task_name, (_, target, task_overrides) in TASKS.items():
            overrides = build_digit_overrides(
                data_directory, "mnist", target, *COMMON_OVERRIDES, *task_overrides, *method.overrides
            )
            experiment = Experiment(f"{task_name}/{method_name}", SMALL_IMAGES_RECIPE, overrides)
            if method.tuned_terms:
                validation_file = data_directory / f"digits/{target}_train.npz"
                experiment = tune_experiment(experiment, method.tuned_terms, validation_file, sweep)
            row.append(sweep.format_accuracy(experiment))
        rows.append(row)
    print(format_table(rows))


if __name__ == "__main__":
    typer.run(main)

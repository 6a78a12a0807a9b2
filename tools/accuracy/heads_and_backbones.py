"""Compare heads, backbones and DCNet's operators on a recipe.

python -m tools.accuracy.heads_and_backbones accuracy RECIPE [key=value ...] --out runs/parts
python -m tools.accuracy.heads_and_backbones speed RECIPE [key=value ...]
python -m tools.accuracy.heads_and_backbones operators RECIPE [key=value ...] --out runs/operators
"""

import itertools
import statistics
import time
from pathlib import Path

import torch
import typer
from torch import Tensor
from torch.nn.functional import cross_entropy

import dirl
from dirl.autoconfig.component_defaults import resolve_component_defaults
from dirl.autoconfig.resolve import resolve_recipe
from dirl.classification.frozen_features import build_feature_provider
from dirl.classification.task import ClassificationTask
from dirl.commands.compare import train_or_reuse_run
from dirl.data.domains import load_domains
from dirl.models.dcnet.functions import ANGULAR_FUNCTIONS, MAGNITUDE_FUNCTIONS
from dirl.ops.devices import configure_torch_for_training, select_device
from dirl.runs.directory import RunDirectory
from dirl.training.trainer import Trainer
from dirl.transforms.views import to_float_images
from tools.accuracy.options import OutputDirectory, Overrides
from tools.formatting import format_percentages

PAIRS = [f"{backbone}/{head}" for backbone in ("convnet", "dcnet") for head in ("linear", "lgm", "rbf")]
NOISE_STD, FGSM_EPSILON = 0.05, 1 / 255  # for pixels from 0 to 1
EVALUATION_BATCH_SIZE = 200
ROUND_COUNT, STEPS_PER_ROUND = 20, 5

app = typer.Typer(add_completion=False)


def build_model_override(pair: str) -> str:
    """Return the override that selects `pair`, which is "BACKBONE/HEAD"."""
    backbone, head = pair.split("/")
    return f"model={{backbone: {backbone}, head: {head}}}"


def train_seeds(recipe: str, overrides: list[str], seeds: str, output_directory: Path) -> list[RunDirectory]:
    """Return a finished run for each of the comma-separated `seeds`."""
    runs = []
    for seed in seeds.split(","):
        run_overrides = [*overrides, f"train.seed={seed}", f"output={output_directory}/seed-{seed}"]
        runs.append(train_or_reuse_run(dirl.load_recipe(recipe, run_overrides)))
    return runs


def read_test_accuracy(directory: RunDirectory) -> float:
    score = directory.read_metrics().test
    assert score is not None, "The recipe must set data.test."
    return score.accuracy


def compute_perturbed_accuracy(directory: RunDirectory) -> tuple[float, float]:
    """Return the run's test accuracy under Gaussian noise, and under one FGSM step."""
    run, generator = dirl.load_run(directory.path), torch.Generator().manual_seed(0)
    test_set = load_domains(run.recipe).test
    pixel_batches = torch.from_numpy(test_set.images.read()).split(EVALUATION_BATCH_SIZE)
    label_batches = torch.from_numpy(test_set.labels).split(EVALUATION_BATCH_SIZE)
    is_correct: list[Tensor] = []
    for pixels, labels in zip(pixel_batches, label_batches, strict=True):
        images = to_float_images(pixels).requires_grad_()
        # In float32, a very confident model's gradient would underflow to zero and overstate its robustness.
        (gradient,) = torch.autograd.grad(cross_entropy(run.model(images).double(), labels), images)
        perturbations = (NOISE_STD * torch.randn(images.shape, generator=generator), FGSM_EPSILON * gradient.sign())
        with torch.no_grad():
            predictions = [run.model((images + delta).clamp(0, 1)).argmax(1) for delta in perturbations]
        is_correct.append(torch.stack(predictions) == labels)
    noise_accuracy, fgsm_accuracy = torch.cat(is_correct, dim=1).float().mean(dim=1).tolist()
    return noise_accuracy, fgsm_accuracy


@app.command("accuracy")
def compare_accuracy(
    recipe: str,
    output_directory: OutputDirectory,
    overrides: Overrides = None,
    seeds: str = "0,1,2",
    pairs: str = ",".join(PAIRS),
) -> None:
    """Print the test accuracy on clean images, under Gaussian noise, and under one FGSM step."""
    print(f"| Backbone/head | Accuracy (each seed) | Noise {NOISE_STD} | FGSM {FGSM_EPSILON * 255:g}/255 |")
    print("|---|---|---|---|")
    for pair in pairs.split(","):
        runs = train_seeds(recipe, [*(overrides or []), build_model_override(pair)], seeds, output_directory / pair)
        noise_accuracy, fgsm_accuracy = map(statistics.mean, zip(*map(compute_perturbed_accuracy, runs), strict=True))
        clean_accuracy = format_percentages([read_test_accuracy(run) for run in runs])
        print(f"| {pair} | {clean_accuracy} | {100 * noise_accuracy:.1f} | {100 * fgsm_accuracy:.1f} |", flush=True)


@app.command("speed")
def compare_speed(recipe: str, overrides: Overrides = None) -> None:
    """Print the median time of a whole eager step. The pairs are interleaved, so that load affects them equally."""
    overrides = overrides or []
    device = select_device(dirl.load_recipe(recipe, overrides).train.device)
    recipes = {
        pair: resolve_component_defaults(dirl.load_recipe(recipe, [*overrides, build_model_override(pair)]))
        for pair in PAIRS
    }
    provider = build_feature_provider(*resolve_recipe(recipes[PAIRS[0]], device), device)
    milliseconds: dict[str, list[float]] = {pair: [] for pair in PAIRS}
    with configure_torch_for_training(device):
        trainers = {pair: Trainer(ClassificationTask(recipes[pair], provider), device, provider.bf16) for pair in PAIRS}
        batches = list(itertools.islice(trainers[PAIRS[0]].iterate_batches(), STEPS_PER_ROUND))
        for _, (pair, trainer) in itertools.product(range(ROUND_COUNT), trainers.items()):
            start_time = time.perf_counter()
            metrics = [trainer.train_step(batch) for batch in batches]
            float(metrics[-1]["loss/total"])  # waits for the device
            milliseconds[pair].append(1000 * (time.perf_counter() - start_time) / STEPS_PER_ROUND)
    medians = {pair: statistics.median(times) for pair, times in milliseconds.items()}
    print("| Backbone/head | ms a step | Relative |\n|---|---|---|")
    for pair, median in medians.items():
        print(f"| {pair} | {median:.1f} | {median / medians[PAIRS[0]]:.2f} |")


@app.command("operators")
def compare_operators(recipe: str, output_directory: OutputDirectory, overrides: Overrides = None) -> None:
    """Print the test accuracy of `dcnet` with each pair of magnitude and angular function, at seed 0."""
    print(f"| | {' | '.join(ANGULAR_FUNCTIONS)} |\n|---{'|---' * len(ANGULAR_FUNCTIONS)}|")
    for magnitude in MAGNITUDE_FUNCTIONS:
        cells = []
        for angular in ANGULAR_FUNCTIONS:
            model = f"model={{backbone: dcnet, dcnet: {{magnitude: {magnitude}, angular: {angular}}}}}"
            (run,) = train_seeds(recipe, [*(overrides or []), model], "0", output_directory / f"{magnitude}-{angular}")
            cells.append(f"{100 * read_test_accuracy(run):.1f}")
        print(f"| {magnitude} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    app()

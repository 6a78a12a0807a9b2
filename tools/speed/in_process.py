"""Timings taken inside one process. `tools.speed.benchmark` runs each command, and reads the JSON that it prints."""

import json
import statistics
import time
from collections import Counter
from collections.abc import Callable
from copy import deepcopy
from dataclasses import asdict
from functools import wraps
from itertools import batched
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

import dirl
from dirl.autoconfig.resolve import resolve_recipe
from dirl.classification.frozen_features import build_feature_provider
from dirl.classification.monitor import ClassificationMonitor
from dirl.classification.task import ClassificationTask
from dirl.commands import fit
from dirl.deployment.int8_evaluation import Int8AccuracyError
from dirl.inference.outputs import compute_batch_size
from dirl.ops.devices import configure_torch_for_training, select_device
from dirl.report.tensorboard_logger import TensorBoardLogger
from dirl.training.metric_accumulator import MetricAccumulator
from dirl.training.trainer import Trainer
from dirl.transforms.views import to_float_images
from tools.classifiers import load_classifier_run
from tools.recipes import SMALL_IMAGES_RECIPE

WARMUP_CALL_COUNT, ROUND_COUNT, SECONDS_PER_ROUND = 5, 5, 1.0
MAX_FRAME_COUNT, FRAME_SIZE = 100, (640, 480)

app = typer.Typer(add_completion=False)


def measure_seconds(function: Callable[[], object], device: torch.device) -> float:
    """Return the wall time of one call of `function`, including the work that it queues on `device`."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start_time = time.perf_counter()
    function()
    synchronize()
    return time.perf_counter() - start_time


def measure_ms_per_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the median milliseconds per call of `function`, over `ROUND_COUNT` rounds after a warm-up."""
    min_seconds = min(measure_seconds(function, device) for _ in range(WARMUP_CALL_COUNT))
    call_count = max(1, round(SECONDS_PER_ROUND / min_seconds))
    rounds = [measure_seconds(lambda: [function() for _ in range(call_count)], device) for _ in range(ROUND_COUNT)]
    return 1000 / call_count * statistics.median(rounds)


@app.command("machine")
def describe_machine(device_name: str) -> None:
    """Print the device, the thread count and torch's version."""
    device = select_device(device_name, "--device")
    gpu = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    thread_count = torch.get_num_threads()
    print(json.dumps({"device": device.type, "gpu": gpu, "threads": thread_count, "torch": torch.__version__}))


@app.command("step")
def measure_step(
    recipe_file: str, device_name: str, overrides: Annotated[list[str], typer.Argument()], bare: bool = False
) -> None:
    """Time a step, with its batch and metrics. With --bare, also time the backbone alone on a resident batch."""
    device = select_device(device_name)
    recipe = dirl.load_recipe(recipe_file, [*overrides, "train={steps: 1000000, lend: 0}"])
    recipe, domains = resolve_recipe(recipe, device)
    provider = build_feature_provider(recipe, domains, device)
    with configure_torch_for_training(device):
        task = ClassificationTask(recipe, provider)
        trainer = Trainer(task, device, provider.bf16)
        batches, run_step = trainer.iterate_batches(), trainer.wrap_in_cuda_graph()
        times = {"ms_per_step": measure_ms_per_call(lambda: trainer.metrics.add_step(run_step(next(batches))), device)}
        if bare:
            backbone = deepcopy(task.model.backbone)
            optimiser = torch.optim.SGD(backbone.parameters(), 1e-4, 0.9, fused=True)
            images = torch.randn(sum(task.stream_sizes), 3, *recipe.data.image_size, device=device)
            images = images.contiguous(memory_format=torch.channels_last)

            def run_bare_step() -> None:
                optimiser.zero_grad()
                with torch.autocast(device.type, torch.bfloat16, enabled=provider.bf16):
                    backbone(images).mean().backward()
                optimiser.step()

            times["bare_ms_per_step"] = measure_ms_per_call(run_bare_step, device)
    print(json.dumps({"precision": "bf16" if provider.bf16 else "fp32"} | times))


@app.command("predict")
def measure_prediction(photo_directory: Path, device_name: str) -> None:
    """Time `write_predictions` against decoding with Pillow plus the forward pass."""
    device, files = select_device(device_name), sorted(photo_directory.rglob("*.jpg"))
    overrides = [f"data.source={photo_directory}", "method=source_only", "train.steps=2"]
    recipe = dirl.load_recipe(SMALL_IMAGES_RECIPE, [*overrides, "log={snapshots: 0, report: false}"])
    run = dirl.load_run(dirl.fit(recipe).folder, device_name)
    images: list[Any] = []

    def decode_images() -> None:
        images.extend(np.asarray(Image.open(file).convert("RGB")) for file in files)

    @torch.no_grad()
    def run_forward() -> None:
        for batch in batched(images, compute_batch_size(run.recipe.data.image_size, device), strict=False):
            run.model(to_float_images(torch.from_numpy(np.stack(batch)).to(device)))

    times = {
        "decoding_seconds": measure_seconds(decode_images, device),
        "forward_seconds": measure_seconds(run_forward, device),
    }
    seconds = measure_seconds(lambda: run.write_predictions(photo_directory, "predicted.csv", overwrite=True), device)
    print(json.dumps(times | {"seconds": seconds, "ratio": seconds / sum(times.values())}))


@app.command("frame")
def measure_frame_latency(run_directory: Path, photo_directory: Path, device_name: str) -> None:
    """Time `run.predict` on a camera's array, interleaved with the forward pass alone, in milliseconds."""
    run, device = load_classifier_run(run_directory, device_name), select_device(device_name)
    files = sorted(photo_directory.glob("*/*"))
    model_input = torch.rand(1, 3, *run.recipe.data.image_size, device=device)

    @torch.no_grad()
    def run_forward() -> None:
        run.model.head(run.model.bottleneck(run.model.extract_pooled(model_input, run.bf16)))

    def measure_frame(file: Path) -> tuple[float, float]:
        pixels = np.asarray(Image.open(file).convert("RGB").resize(FRAME_SIZE))
        return measure_seconds(lambda: next(run.predict(pixels)), device), measure_seconds(run_forward, device)

    indices = np.random.default_rng(0).integers(len(files), size=WARMUP_CALL_COUNT + min(MAX_FRAME_COUNT, len(files)))
    seconds = np.array([measure_frame(files[index]) for index in indices])
    predict_ms, forward_ms = 1000 * seconds[WARMUP_CALL_COUNT:].T
    measurements = {
        "mean": predict_ms.mean(),
        "forward_mean": forward_ms.mean(),
        "median": np.median(predict_ms),
        "forward_median": np.median(forward_ms),
        "precision": "bf16" if run.bf16 else "fp32",
    }
    print(json.dumps(measurements))


@app.command("int8")
def evaluate_int8(run_directory: Path, photo_directory: Path) -> None:
    """Print the evaluation that `dirl export --int8` makes, whether or not the model passes it."""
    try:
        evaluation = dirl.export(dirl.load_run(run_directory), "int8.onnx", int8=True, images=photo_directory).int8
    except Int8AccuracyError as error:
        evaluation = error.evaluation
    assert evaluation
    print(json.dumps(asdict(evaluation) | {"written": evaluation.passed}))


@app.command("dataset")
def run_on_dataset(operation: str, photo_directory: Path, device_name: str) -> None:
    """Run `fit` or `predict` on a torch `Dataset`. The caller times the process."""
    dataset = ImageFolder(photo_directory)
    if operation == "fit":
        data = {"source": Subset(dataset, range(0, len(dataset), len(dataset) // 500)), "target": dataset}
        overrides = {"data": data, "train": {"steps": 20, "device": device_name}, "output": "memory"}
        dirl.fit(dirl.load_recipe(SMALL_IMAGES_RECIPE, overrides))
    else:
        print(Counter(prediction.label for prediction in dirl.load_run("memory", device_name).predict(dataset)))


@app.command("logging")
def measure_logging(device_name: str, overrides: Annotated[list[str], typer.Argument()]) -> None:
    """Print the fraction of a `small_images.yaml` run that is spent outside data loading and training steps."""
    device = select_device(device_name)
    seconds = {"loop": 0.0, "logging_in_loop": 0.0, "loading": 0.0}

    def instrument_function(owner: Any, name: str, category: str) -> None:
        """Replace `owner.name` with a wrapper that adds its time to `seconds[category]`."""
        function = getattr(owner, name)

        @wraps(function)
        def timed_function(*arguments: Any) -> Any:
            results: list[Any] = []
            seconds[category] += measure_seconds(lambda: results.append(function(*arguments)), device)
            return results[0]

        setattr(owner, name, timed_function)

    instrument_function(Trainer, "train", "loop")
    instrument_function(fit, "resolve_recipe", "loading")
    instrument_function(fit, "ClassificationTask", "loading")
    logging_functions: list[tuple[Any, str]] = [
        (ClassificationMonitor, "log_first_batch"),
        (ClassificationMonitor, "log_embeddings"),
        (ClassificationMonitor, "save_checkpoint"),
        (TensorBoardLogger, "log_scalars"),
        (MetricAccumulator, "pop_means"),
        (Trainer, "state_dict"),
    ]
    # On a GPU, synchronising around each step's accumulator would time the step itself.
    if device.type == "cpu":
        logging_functions.append((MetricAccumulator, "add_step"))
    for owner, name in logging_functions:
        instrument_function(owner, name, "logging_in_loop")
    overrides = [*overrides, f"train.device={device_name}"]
    total_seconds = measure_seconds(lambda: dirl.fit(dirl.load_recipe(SMALL_IMAGES_RECIPE, overrides)), device)
    logging_seconds = total_seconds - seconds["loading"] - seconds["loop"] + seconds["logging_in_loop"]
    fraction = logging_seconds / total_seconds
    print(json.dumps({"seconds": total_seconds, "logging_seconds": logging_seconds, "fraction": fraction}))


if __name__ == "__main__":
    app()

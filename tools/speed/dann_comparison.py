"""Time one DANN training of LeNet, by dirl or by skada. `tools.speed.benchmark` runs this and reads its JSON.

Both libraries get the same network, images, batch size, optimiser and step count, with no augmentation.
"""

import json
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import typer

BATCH_SIZE, IMAGE_SIZE, CLASS_COUNT = 128, 28, 10
FEATURE_DIM, HIDDEN_DIM = 256, 1024
LEARNING_RATE = 0.01
# These first steps count as start-up time. They are also one epoch for skada.
WARMUP_STEP_COUNT = 50


def generate_domains() -> list[tuple[Any, Any]]:
    """Return the source's and the target's images and labels. Step time does not depend on content, so it is noise."""
    rng, image_count = np.random.default_rng(0), WARMUP_STEP_COUNT * BATCH_SIZE
    shape = image_count, IMAGE_SIZE, IMAGE_SIZE, 3
    return [(rng.integers(0, 256, shape, np.uint8), np.arange(image_count) % CLASS_COUNT) for _ in range(2)]


def train_with_dirl(step_count: int, device: str, precision: str) -> str:
    """Run `dirl.fit`, with its sampler, schedules, weight average, curves and checkpoints. Return the precision."""
    import dirl
    from dirl.ops.devices import select_device, uses_bf16
    from dirl.recipe.augment import AugmentConfig

    with tempfile.TemporaryDirectory() as directory:
        for name, (images, labels) in zip(("source", "target"), generate_domains(), strict=True):
            np.savez(Path(directory, name), images=images, labels=labels)
        config = {
            "data": {
                "source": f"{directory}/source.npz",
                "target": f"{directory}/target.npz",
                "image_size": IMAGE_SIZE,
            },
            "method": "dann",
            "terms": {"dann": {"hidden": [HIDDEN_DIM, HIDDEN_DIM]}},
            "model": {"backbone": "lenet", "features": FEATURE_DIM, "normalise": "none"},
            "augment": {name: 0 for name, value in AugmentConfig() if type(value) in (int, float)},
            "train": {
                "steps": step_count,
                "device": device,
                "precision": precision,
                "optimiser": "sgd",
                "lr": LEARNING_RATE,
                "batch": {"source": BATCH_SIZE, "unlabelled": BATCH_SIZE},
            },
            "log": {"snapshots": 0, "report": False},
            "output": f"{directory}/run",
        }
        dirl.fit(dirl.Recipe.model_validate(config))
    return "bf16" if uses_bf16(precision, select_device(device)) else "fp32"


def train_with_skada(step_count: int, device: str, precision: str) -> str:
    """Run skada's deep DANN on arrays in memory, and return the precision, which is always fp32.

    It uses channels-last tensors and fused SGD, with no validation split and no printing.
    """
    import torch
    from skada.deep import DANN
    from skada.deep.modules import GradientReversalLayer
    from torch import Tensor, nn

    from dirl.models.backbones.lenet import build_lenet
    from dirl.models.mlp import build_mlp

    class Network(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.encoder = nn.Sequential(
                build_lenet(20), nn.Linear(800, FEATURE_DIM, bias=False), nn.BatchNorm1d(FEATURE_DIM)
            )
            self.head = nn.Linear(FEATURE_DIM, CLASS_COUNT)

        def forward(self, images: Tensor, sample_weight: Tensor | None = None) -> Tensor:
            return self.head(self.encoder(images.contiguous(memory_format=torch.channels_last)))

    class Discriminator(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers = build_mlp(FEATURE_DIM, (HIDDEN_DIM, HIDDEN_DIM), 1)

        def forward(self, features: Tensor, sample_weight: Tensor | None = None) -> Tensor:
            return self.layers(GradientReversalLayer.apply(features, 1.0))[:, 0].sigmoid()

    (source_images, source_labels), (target_images, _) = generate_domains()
    images = np.concatenate([source_images, target_images]).transpose(0, 3, 1, 2).astype(np.float32) / 255
    labels = np.concatenate([source_labels, np.full(len(target_images), -1)])
    DANN(
        Network().to(memory_format=torch.channels_last),
        "encoder",
        reg=0.1,
        domain_classifier=Discriminator(),
        batch_size=BATCH_SIZE,
        max_epochs=step_count // WARMUP_STEP_COUNT,
        train_split=None,
        verbose=0,
        device=device,
        lr=LEARNING_RATE,
        optimizer=torch.optim.SGD,
        optimizer__momentum=0.9,
        optimizer__nesterov=True,
        optimizer__fused=True,
    ).fit(images, labels, sample_domain=np.repeat([1, -2], len(source_images)))
    return "fp32"


def main(library: str, launch_time: float, step_count: int, device: str, precision: str) -> None:
    """LIBRARY is dirl or skada. LAUNCH_TIME is the `time.time()` at which this process was started."""
    import torch
    from torch.optim.optimizer import register_optimizer_step_post_hook

    update_count, timestamps = 0, []

    def record_update(*_: object) -> None:
        nonlocal update_count
        if device == "cuda" and torch.cuda.is_current_stream_capturing():
            return
        update_count += 1
        if update_count in (WARMUP_STEP_COUNT, step_count):
            torch.get_device_module(device).synchronize()
            timestamps.append(time.time())

    register_optimizer_step_post_hook(record_update)
    if device == "cuda":
        # Replaying a CUDA graph does not run the optimiser's Python hooks.
        replay = torch.cuda.CUDAGraph.replay

        def replay_and_record(self: torch.cuda.CUDAGraph) -> None:
            replay(self)
            record_update()

        torch.cuda.CUDAGraph.replay = replay_and_record  # type: ignore[method-assign]
    used_precision = {"dirl": train_with_dirl, "skada": train_with_skada}[library](step_count, device, precision)
    assert update_count == step_count, f"{library} made {update_count} updates; expected {step_count}."
    warmup_end_time, end_time = timestamps[0], timestamps[1]
    measurements = {
        "precision": used_precision,
        "cold_start_seconds": warmup_end_time - launch_time,
        "ms_per_step": 1000 * (end_time - warmup_end_time) / (step_count - WARMUP_STEP_COUNT),
        "peak_host_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "peak_device_gb": torch.cuda.max_memory_allocated() / 1e9 if device == "cuda" else None,
    }
    print(json.dumps(measurements))


if __name__ == "__main__":
    typer.run(main)

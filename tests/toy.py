"""Small generated data, and quick runs on it."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator

import dirl
from dirl.autoconfig.component_defaults import resolve_component_defaults
from dirl.classification.frozen_features import build_feature_provider
from dirl.classification.task import ClassificationTask
from dirl.data.domains import load_domains
from dirl.ops.distributed import SINGLE_PROCESS
from dirl.training.trainer import Trainer

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
CLASSES = ["across", "down", "ring"]
SPECIAL_NAMES = ["=1+1", "<b>x<b>", "a\tb é"]
FAST_OVERRIDES = [
    "data.image_size=16",
    "model.width=4",
    "model.features=8",
    "train.steps=6",
    "train.device=cpu",
    "train.precision=fp32",
    "train.batch={source: 12, labelled: 6, unlabelled: 8}",
    "log={snapshots: 0, curve_points: 2, report: false}",
]


def make_shapes(count, seed=0, side=16, real=False):
    """Bars and rings [count, side, side, 3] with labels. The real ones are dimmer and noisier."""
    generator = np.random.default_rng(seed)
    labels = np.arange(count) % 3
    y, x = np.mgrid[:side, :side] / side - 0.5
    images = []
    for label in labels:
        dy, dx = y + generator.uniform(-0.1, 0.1), x + generator.uniform(-0.1, 0.1)
        mask = [abs(dy) < 0.12, abs(dx) < 0.12, abs(np.hypot(dx, dy) - 0.3) < 0.08][label]
        colour = generator.uniform(0.6, 1, 3) * (120 if real else 230)
        images.append(mask[..., None] * colour + 20 + generator.normal(0, 14 if real else 4, (side, side, 3)))
    return np.stack(images).clip(0, 255).astype(np.uint8), labels


def make_striped_shapes(count, seed):
    """Real shapes behind stripes, weak to strong, which a model of the source classifies as the class `across`."""
    images, labels = make_shapes(count, seed, real=True)
    generator, rows = np.random.default_rng(seed), np.arange(16)[:, None, None]
    phase, strength = generator.uniform(0, 7, (count, 1, 1, 1)), generator.uniform(0.2, 1, (count, 1, 1, 1))
    return (images + 100 * strength * (1 + np.sin(1.2 * rows + phase))).clip(0, 255).astype(np.uint8), labels


def save_npz(path, images, labels):
    np.savez(path, images=images, labels=labels, classes=CLASSES)
    return path


def save_class_directories(directory, images, labels, suffix=".png", classes=CLASSES, **options):
    files = [Path(directory, classes[label], f"{row:03}{suffix}") for row, label in enumerate(labels)]
    for file, image in zip(files, images, strict=True):
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(file, **options)
    return files


def load_recipe(*overrides):
    return dirl.load_recipe("recipes/small_images.yaml", [*FAST_OVERRIDES, *overrides])


def fit(*overrides, **arguments):
    return dirl.fit(load_recipe(*overrides), **arguments)


def build_trainer(recipe, device="cpu", distributed=SINGLE_PROCESS):
    device = torch.device(device)
    recipe = resolve_component_defaults(recipe)
    provider = build_feature_provider(recipe, load_domains(recipe), device)
    return Trainer(ClassificationTask(recipe, provider, distributed=distributed), device, provider.bf16, distributed)


def start_training(*overrides, device="cpu"):
    """Return a trainer and its batches."""
    trainer = build_trainer(load_recipe(*overrides), device)
    return trainer, trainer.iterate_batches()


def load_unchecked_domains(*overrides):
    return load_domains(load_recipe(*overrides))


def load_valid_domains(*overrides):
    domains = load_unchecked_domains(*overrides)
    domains.findings.require_sound()
    return domains


def read_rows(file):
    with open(file, encoding="utf-8-sig", newline="") as stream:
        return list(csv.DictReader(stream))


def have_same_weights(first, second):
    a, b = (load_file(Path(getattr(result, "folder", result)) / "weights.safetensors") for result in (first, second))
    return a.keys() == b.keys() and all(a[name].equal(b[name]) for name in a)


def read_curves(directory):
    """Each TensorBoard scalar's steps and values, by tag."""
    events = EventAccumulator(str(directory), {SCALARS: 0}, purge_orphaned_data=False).Reload()
    # Where a resumed run wrote a step again, the later value is used.
    points = {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()[SCALARS]}
    return {tag: sorted(values.items()) for tag, values in points.items()}


def require_download(repository):
    """Skip the test if the model hub is unreachable, and for no other reason."""
    try:
        hf_hub_download(repository, "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model hub is unreachable: {error}")

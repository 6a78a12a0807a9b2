"""Small generated frames, and tiny detectors for them."""

import json
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import dirl
from dirl.autoconfig.component_defaults import resolve_component_defaults
from dirl.data.decoding.preprocessing import Preprocessing
from dirl.detection.network import build_detector
from dirl.detection.run_files import DetectionMetrics, write_detection_metrics
from dirl.runs.directory import METADATA_FILE, RECIPE_FILE, RunDirectory, RunMetadata, serialise_recipe
from dirl.storage.files import write_json

COLOURS = {"disc": (220, 40, 40), "ring": (40, 200, 60), "square": (50, 80, 230)}
CLASSES = [*COLOURS]
FRAME_WIDTH, FRAME_HEIGHT = 96, 72
FAST_OVERRIDES = [
    "model={backbone: timm/test_vit, pretrained: false, normalise: fixed, features: 16}",
    "model.backbone_options={patch_size: 8, embed_dim: 32, depth: 1}",
    "data.image_size=24",
    "detection={frame_size: [48, 64], proposal_size: [48, 64], boxes: 6, width: 16, objects: 4, scenes: 4}",
    "train={steps: 6, device: cpu, precision: fp32, batch: {source: 16, labelled: 4, unlabelled: 4}}",
    "log={snapshots: 0, curve_points: 2, report: false}",
]


def draw_part(label, side):
    """An RGBA image [side, side, 4] that the part fills."""
    y, x = (np.mgrid[:side, :side] + 0.5) / side - 0.5
    radius = np.hypot(x, y)
    mask = {"disc": radius < 0.5, "ring": (radius < 0.5) & (radius > 0.25), "square": radius < 1}[label]
    return np.dstack([np.full((side, side, 3), COLOURS[label]), 255 * mask]).astype(np.uint8)


def save_renders(directory, count=2):
    for label in CLASSES:
        Path(directory, label).mkdir(parents=True)
        for index in range(count):
            render = np.pad(draw_part(label, 20 + index), ((2, 2), (2, 2), (0, 0)))
            Image.fromarray(render).save(Path(directory, label, f"{index}.png"))
    return Path(directory)


def make_frame(generator, part_count=2):
    """A frame [72, 96, 3] with up to one part in each half, and their (label, (x, y, w, h))."""
    frame = generator.normal(generator.uniform(90, 150), 6, (FRAME_HEIGHT, FRAME_WIDTH, 3)).clip(0, 255)
    objects = []
    for half in range(part_count):
        label, side = CLASSES[generator.integers(3)], int(generator.integers(20, 32))
        x, y = 48 * half + int(generator.integers(48 - side)), int(generator.integers(FRAME_HEIGHT - side))
        part = draw_part(label, side)
        frame[y : y + side, x : x + side][part[..., 3] > 0] = 0.9 * part[part[..., 3] > 0][:, :3]
        objects.append((label, (x, y, side, side)))
    return frame.astype(np.uint8), objects


def save_frames(directory, count=8, seed=0, part_count=2):
    """Write DIRECTORY/NNN.png, and their boxes beside it in the COCO file DIRECTORY.json. Return that file."""
    directory, generator = Path(directory), np.random.default_rng(seed)
    directory.mkdir(parents=True)
    coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for i, name in enumerate(CLASSES)]}
    for index in range(count):
        frame, objects = make_frame(generator, part_count)
        Image.fromarray(frame).save(directory / f"{index:03}.png")
        file_name = f"{directory.name}/{index:03}.png"
        coco["images"].append({"id": index, "file_name": file_name, "width": FRAME_WIDTH, "height": FRAME_HEIGHT})
        for label, box in objects:
            ids = {"id": len(coco["annotations"]) + 1, "image_id": index, "category_id": CLASSES.index(label)}
            coco["annotations"].append(ids | {"bbox": box, "area": box[2] * box[3], "iscrowd": 0})
    directory.with_suffix(".json").write_text(json.dumps(coco))
    return directory.with_suffix(".json")


def load_recipe(*overrides):
    return dirl.load_recipe("recipes/detection.yaml", [*FAST_OVERRIDES, *overrides])


def save_untrained_run(directory, *overrides):
    """Write a run with seeded random weights to DIRECTORY/run, beside its `renders`, `frames` and `frames.json`."""
    directory = Path(directory)
    data = f"data.source={save_renders(directory / 'renders')}", f"data.target={directory / 'frames'}"
    save_frames(directory / "frames")
    recipe = resolve_component_defaults(load_recipe(*data, "detection.threshold=0.3", *overrides))
    run = RunDirectory(directory / "run")
    run.path.mkdir()
    (run.path / RECIPE_FILE).write_text(serialise_recipe(recipe))
    preprocessing = Preprocessing(grey=False, source_range=None, target_range=None)
    metadata = RunMetadata(classes=CLASSES, preprocessing=preprocessing, versions={})
    write_json(run.path / METADATA_FILE, metadata.model_dump(mode="json"))
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        detector = build_detector(recipe, len(CLASSES))
        torch.nn.init.zeros_(detector.dense_head.class_output.bias)  # so that some scores pass the threshold
        torch.nn.init.normal_(detector.box_classifier.box_output[-1].weight, std=0.1)
    run.write_weights(detector)
    write_detection_metrics(run, DetectionMetrics(method="dirl", seconds=0))
    return run.path


TRAINING_OVERRIDES = [
    "train={steps: 90, lr: 0.015, average: 0.03}",
    "detection={cached_scenes: 120, scenes: 12, objects: 3, object_size: [0.2, 0.35]}",
    "render.up=z",
]


def get_trained_run(tmp_path_factory):
    """Return a trained run, which all tests share and none may change. Beside it are `renders`, `frames` and `test`."""
    directory = tmp_path_factory.getbasetemp() / "trained_detector"
    if not (directory / "run/metrics.json").exists():
        data = {
            "data.source": save_renders(directory / "renders"),
            "data.target": save_frames(directory / "frames", 12).with_suffix(""),
            "data.test": save_frames(directory / "test", 12, seed=1),
            "output": directory / "run",
        }
        logging = "baselines=source_only", "log={snapshots: 3, embedded: 20, curve_points: 6, report: true}"
        dirl.fit(load_recipe(*TRAINING_OVERRIDES, *logging, *(f"{key}={value}" for key, value in data.items())))
    return directory / "run"

"""The files of a detector's run directory that differ from a classifier's, and the loading of its network."""

from dataclasses import dataclass

import torch
from pydantic import BaseModel

from dirl.detection.network import Detector, build_detector
from dirl.metrics.verdict import Verdict
from dirl.models.weights import load_state_strictly
from dirl.runs.directory import METRICS_FILE, METRICS_FORMAT, WEIGHTS_FILE, RunDirectory
from dirl.storage.files import write_json


@dataclass(frozen=True)
class DetectionScore:
    """COCO's average precision, from 0 to 1."""

    ap: float  # the mean over IoU thresholds from 0.5 to 0.95
    ap50: float
    count: int  # of frames
    class_ap: dict[str, float | None]  # None for a class without boxes


class DetectionMetrics(BaseModel):
    """The contents of a detector's metrics.json."""

    format: int = METRICS_FORMAT
    task: str = "detection"
    method: str
    seconds: float
    test: DetectionScore | None = None
    test_before_adaptation: DetectionScore | None = None
    test_of_parent: DetectionScore | None = None  # of the run at `model.weights`, on the classes that both have
    verdict: Verdict | None = None
    test_in_target: int = 0
    object_size: tuple[float, float] | None = None  # the range that the scenes had after the pilot stage
    notes: list[str] = []


def read_detection_metrics(directory: RunDirectory) -> DetectionMetrics:
    return directory.read_json(METRICS_FILE, DetectionMetrics)


def write_detection_metrics(directory: RunDirectory, metrics: DetectionMetrics) -> None:
    write_json(directory.path / METRICS_FILE, metrics.model_dump(mode="json", exclude_none=True))


def load_detector(directory: RunDirectory) -> Detector:
    """Return the network of a finished run, on the CPU and in evaluation mode. This needs no network access."""
    metadata, recipe = directory.read_metadata(), directory.read_recipe()
    with torch.random.fork_rng([]):
        detector = build_detector(recipe, len(metadata.classes), metadata.preprocessing.grey, download=False)
    load_state_strictly(detector, directory.read_weights(), directory.path / WEIGHTS_FILE)
    return detector.eval().requires_grad_(False)

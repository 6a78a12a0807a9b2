"""A source image of each of a detector's classes, stored in its run directory for the labelling page."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel, ConfigDict

from dirl.data.sample_set import SampleSet
from dirl.metrics.thumbnails import encode_jpeg
from dirl.runs.directory import RESULTS_DIRECTORY, RunDirectory
from dirl.runs.summary import RENDER_SIDE
from dirl.storage.files import write_bytes

THUMBNAILS_FILE = f"{RESULTS_DIRECTORY}/class_thumbnails.json"
MAX_COMPARED_RENDERS = 32


class _ClassThumbnails(BaseModel):
    model_config = ConfigDict(ser_json_bytes="base64", val_json_bytes="base64")
    jpegs: dict[int, bytes]


def write_class_thumbnails(run_directory: Path, renders: SampleSet) -> dict[int, bytes]:
    """Store and return a JPEG by class index. Of transparent `renders`, it is the view with the largest area."""
    jpegs = {}
    for label in np.unique(renders.labels[renders.labels >= 0]).tolist():
        images = renders.images.take(np.flatnonzero(renders.labels == label)[:MAX_COMPARED_RENDERS])
        views = images.read(channels=images.channels)
        transparencies = views[..., 3:].sum(axis=(1, 2, 3))
        jpegs[label] = encode_jpeg(views[transparencies.argmin(), ..., :3], RENDER_SIDE)
    (run_directory / RESULTS_DIRECTORY).mkdir(exist_ok=True)
    write_bytes(run_directory / THUMBNAILS_FILE, _ClassThumbnails(jpegs=jpegs).model_dump_json().encode())
    return jpegs


def read_class_thumbnails(run_directory: Path) -> dict[int, bytes]:
    """Return a JPEG by class index, or none if the run has no report."""
    directory = RunDirectory(run_directory)
    return directory.read_json(THUMBNAILS_FILE, _ClassThumbnails).jpegs if directory.has_file(THUMBNAILS_FILE) else {}

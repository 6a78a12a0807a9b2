"""Inference on an exported model with onnxruntime. Requires the `export` extra."""

import time
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dirl.data.samples import Pixels
from dirl.ops.progress import track_progress

INPUT_NAME = "images"


class OnnxOutputs(NamedTuple):
    probabilities: NDArray[np.float32]  # [N, K]
    novelty: NDArray[np.float32]  # [N]
    milliseconds: float  # the median latency per image


def open_session(model_bytes: bytes) -> Any:
    """Return a CPU inference session for `model_bytes`, with torch's thread count."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(model_bytes, options, providers=["CPUExecutionProvider"])


def run_timed_inference(model_bytes: bytes, images: Pixels, progress_title: str) -> OnnxOutputs:
    """Run `model_bytes` on `images` [N, H, W, 3] at batch size 1, as on a live camera, and measure the latency."""
    session, outputs, latencies = open_session(model_bytes), [], []
    for image in track_progress(images, progress_title, len(images)):
        start_time = time.perf_counter()
        outputs.append(session.run(None, {INPUT_NAME: image[None]}))
        latencies.append(time.perf_counter() - start_time)
    probabilities, novelty = map(np.concatenate, zip(*outputs, strict=True))
    return OnnxOutputs(probabilities, novelty, 1000 * float(np.median(latencies)))

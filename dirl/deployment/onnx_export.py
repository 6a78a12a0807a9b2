"""Conversion of a run's model to a self-contained ONNX graph, with its preprocessing as metadata."""

import json
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from importlib.metadata import version
from io import StringIO
from typing import Any

import torch
from torch import Tensor

from dirl.classification.predictor import Run
from dirl.deployment.export_modules import ExportModule
from dirl.deployment.onnx_session import INPUT_NAME
from dirl.detection.predictor import DetectorRun
from dirl.recipe.fields import BACKGROUND_GREY

# onnxruntime 1.17 supports these versions. The exporter's defaults change with each torch release.
OPSET, IR_VERSION = 18, 8


def serialise_model(model: Any, run: Run | DetectorRun, precision: str) -> bytes:
    """Set the IR version and the metadata of `run` on the ONNX `model`, and return its bytes."""
    from onnx.helper import set_model_props

    model.ir_version = IR_VERSION
    metadata = _build_metadata(run) | {"precision": precision}
    set_model_props(model, {key: json.dumps(value) for key, value in metadata.items()})
    return model.SerializeToString()


def convert_to_onnx(module: ExportModule, example_images: Tensor) -> Any:
    """Return `module` as an `onnx.ModelProto`, traced on the first of `example_images`."""
    from dirl.deployment.portability import make_portable

    with suppress_warnings():
        program = torch.onnx.export(
            module,
            (example_images[: 1 + module.has_dynamic_batch],),
            input_names=[INPUT_NAME],
            output_names=module.output_names,
            opset_version=OPSET,
            dynamic_shapes=({0: torch.export.Dim("batch", min=1)},) if module.has_dynamic_batch else None,
            verbose=False,
        )
    assert program is not None
    model = make_portable(program.model_proto)
    # The exporter attaches a stack trace with local file paths to every node.
    graph = model.graph
    for proto in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        proto.ClearField("metadata_props")
    return model


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress warnings, log records up to WARNING, and stderr, which the ONNX tools all write to."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stderr(StringIO()):
            yield
    finally:
        logging.disable(previous_level)


def _build_metadata(run: Run | DetectorRun) -> dict[str, Any]:
    config, preprocessing = run.recipe.data, run.preprocessing
    metadata = {
        "task": run.recipe.task,
        "classes": run.classes,
        "resample": "bilinear",
        "value_range": preprocessing.target_scale.range,
        "depth": preprocessing.depth,
        "region": config.target_region,
        "backdrop": BACKGROUND_GREY,
        "dirl": version("dirl"),
    }
    if isinstance(run, DetectorRun):
        return metadata | {"image_size": run.model.frame_size, "fit": "pad", "threshold": run.threshold}
    return metadata | {
        "image_size": config.image_size,
        "fit": config.fit,
        "box_margin": config.boxes.margin,
        "temperature": run.temperature,
        "max_novelty": run.max_novelty,
    }

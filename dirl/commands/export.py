"""The `export` operation: write a finished run as one verified ONNX file."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from dirl.classification.predictor import Run
from dirl.commands.load import validate_thresholds
from dirl.deployment.export_modules import ClassifierModule, DetectorModule, ExportModule
from dirl.deployment.int8_evaluation import Int8AccuracyError, Int8Data, Int8Evaluation, load_int8_data
from dirl.deployment.onnx_export import convert_to_onnx, serialise_model, suppress_warnings
from dirl.deployment.onnx_session import run_timed_inference
from dirl.deployment.verification import build_verification_images, measure_difference
from dirl.detection.predictor import DetectorRun
from dirl.errors import DirlError, get_first_line
from dirl.storage.files import check_output_file, write_bytes

REQUIRED_PACKAGES = ("onnx", "onnxruntime", "onnxscript")
TOLERANCE = 1e-3
MAX_MODEL_BYTES = 2**31 - 2**24  # ONNX's limit for one file, less an allowance for the graph


@dataclass(frozen=True)
class ExportResult:
    difference: float  # the maximum between the fp32 model's outputs in onnxruntime and in torch
    int8: Int8Evaluation | None


def export(
    run: Run | DetectorRun,
    out: str | Path,
    overwrite: bool = False,
    int8: bool = False,
    images: Any = None,
    max_novelty: float | None = None,
) -> ExportResult:
    """Write `run` to `out` as an ONNX model of uint8 images [N, H, W, 3].

    A classifier outputs probabilities and novelty, and a detector outputs boxes, scores and labels. The file is written
    only if they match those of `run`. Its metadata has the run's threshold, or `max_novelty` if that is given.

    With `int8`, a classifier's backbone is quantised. It is calibrated on a subset of `images` (default: the run's
    `data.target`), and must keep its accuracy on the rest.

    >>> print(dirl.export(dirl.load_run("runs/photos"), "model.onnx", int8=True).int8)
    """
    validate_thresholds(run.folder, run.recipe, max_novelty, None)
    check_output_file(Path(out), overwrite)
    if images is not None and not int8:
        raise DirlError("--images is the calibration data for --int8. Add --int8, or remove --images.")
    for package in REQUIRED_PACKAGES:
        if not find_spec(package):
            raise DirlError(f"Export needs {package}. Run: pip install {' '.join(REQUIRED_PACKAGES)}")
    module: ExportModule
    if isinstance(run, DetectorRun):
        if int8:
            raise DirlError(f"--int8: {run.folder} is a detector, which is exported only in fp32. Remove --int8.")
        module, int8_data = DetectorModule(run).eval(), None
    else:
        run = replace(run, max_novelty=float(max_novelty or run.max_novelty))
        module, int8_data = ClassifierModule(run).eval(), load_int8_data(run, images) if int8 else None

    verification_images = build_verification_images(run)
    if sum(tensor.nbytes for tensor in module.state_dict().values()) > MAX_MODEL_BYTES:
        raise DirlError("The model exceeds ONNX's limit of 2 GB for one file. Train a smaller model.backbone.")
    with _translate_errors("The model cannot be exported", "Use it in Python, or change model.backbone"):
        model = convert_to_onnx(module, verification_images)
        model_bytes = serialise_model(model, run, "fp32")
        difference = measure_difference(model_bytes, module, verification_images)
    if not difference <= TOLERANCE:  # also true for NaN
        raise DirlError(f"The ONNX model's outputs differ from the run's by {difference:.3g}, so it is not written.")

    int8_evaluation = None
    if int8_data and isinstance(run, Run):
        model_bytes, int8_evaluation = _quantise_and_evaluate(model, model_bytes, run, int8_data)
        if not int8_evaluation.passed:
            raise Int8AccuracyError(int8_evaluation)
    write_bytes(Path(out), model_bytes)
    return ExportResult(difference, int8_evaluation)


def _quantise_and_evaluate(model: Any, fp32_bytes: bytes, run: Run, data: Int8Data) -> tuple[bytes, Int8Evaluation]:
    """Return the serialised int8 version of the ONNX `model`, and its evaluation against `fp32_bytes`."""
    from dirl.deployment.quantisation import quantise_model

    with _translate_errors("The model cannot be quantised", "Export it without --int8"):
        with suppress_warnings():
            int8_bytes = serialise_model(quantise_model(model, data.calibration), run, "int8")
        fp32_outputs = run_timed_inference(fp32_bytes, data.validation, "Evaluating fp32")
        int8_outputs = run_timed_inference(int8_bytes, data.validation, "Evaluating int8")
    return int8_bytes, Int8Evaluation.from_outputs(fp32_outputs, int8_outputs, data.labels, run.max_novelty)


@contextmanager
def _translate_errors(problem: str, remedy: str) -> Iterator[None]:
    """Re-raise any exception as a `DirlError` that states `problem`, the cause and `remedy`."""
    try:
        yield
    # onnxruntime's exceptions have no common base class.
    except Exception as error:
        reason = get_first_line(error.__cause__ if isinstance(error.__cause__, Exception) else error)
        raise DirlError(f"{problem} ({reason}). {remedy}.") from error

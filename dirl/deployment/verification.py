"""Comparison of an exported model's outputs in onnxruntime with those of the torch model."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from dirl.classification.predictor import Run
from dirl.deployment.export_modules import DetectorModule, ExportModule
from dirl.deployment.onnx_session import INPUT_NAME, open_session
from dirl.detection.predictor import DetectorRun
from dirl.transforms.views import to_float_images, to_uint8_images

NOISE_IMAGE_COUNT, THUMBNAIL_COUNT = 4, 6
# The sides of the noise in a detector's frames, before it is enlarged.
FRAME_NOISE_SIDES = (5, 11, 23)


def build_verification_images(run: Run | DetectorRun) -> Tensor:
    """Return low- and high-frequency noise, and source thumbnails if `run` has any, as uint8 [N, H, W, 3]."""
    generator = torch.Generator().manual_seed(0)
    if isinstance(run, DetectorRun):
        size = run.model.frame_size
        batches = [torch.rand(1, 3, side, side, generator=generator) for side in FRAME_NOISE_SIDES]
    else:
        size = run.recipe.data.image_size
        batches = [torch.rand(NOISE_IMAGE_COUNT // 2, 3, side, side, generator=generator) for side in (5, max(size))]
        if len(thumbnails := run.reference.source_thumbnails):
            batches.append(to_float_images(thumbnails[:: max(1, len(thumbnails) // THUMBNAIL_COUNT)]))
    return to_uint8_images(torch.cat([interpolate(batch, size, mode="bilinear") for batch in batches]))


def measure_difference(model_bytes: bytes, module: ExportModule, images: Tensor) -> float:
    """Return the maximum difference between the outputs of `model_bytes` and of `module` on `images`.

    For a detector it is the median over the frames, as rounding can tip a tie between two boxes in one of them.
    """
    session = open_session(model_bytes)

    def run_both(batch: Tensor) -> tuple[list[Tensor], Sequence[Tensor]]:
        return [*map(torch.from_numpy, session.run(None, {INPUT_NAME: batch.numpy()}))], module(batch)

    if isinstance(module, DetectorModule):
        side = max(module.image_size)
        return statistics.median(_compare_detections(*run_both(frame), side) for frame in images.split(1))
    # Two batch sizes, which the trace has not seen.
    return float(torch.stack([_compare_predictions(*run_both(batch)) for batch in (images[:1], images[1:])]).max())


def _compare_predictions(actual_outputs: Sequence[Tensor], expected_outputs: Sequence[Tensor]) -> Tensor:
    """Novelty is unbounded, so above 1 its difference is relative. A novelty of NaN in both counts as equal."""
    actual, expected = torch.column_stack([*actual_outputs]), torch.column_stack([*expected_outputs])
    differences = (actual - expected).abs() / expected.abs().clamp(min=1)
    differences[actual[:, -1].isnan() & expected[:, -1].isnan(), -1] = 0
    return differences.max()


def _compare_detections(actual_outputs: Sequence[Tensor], expected_outputs: Sequence[Tensor], side: int) -> float:
    """Return the Hausdorff distance between the unsuppressed boxes of one frame, in units of `side` pixels."""
    actual, expected = (
        torch.column_stack([boxes[0] / side, scores[0], labels[0]]) * (scores[0, :, None] > 0)
        for boxes, scores, labels in (actual_outputs, expected_outputs)
    )
    distances = (actual[:, None] - expected).abs().amax(dim=2).nan_to_num(torch.inf)
    return float(max(distances.amin(dim=0).max(), distances.amin(dim=1).max()))

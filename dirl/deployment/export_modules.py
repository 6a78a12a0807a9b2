"""A run as a module from uint8 images to the outputs of its ONNX file."""

import math
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import adaptive_avg_pool2d, gelu, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from dirl.classification.predictor import Run
from dirl.detection.predictor import DetectorRun
from dirl.inference.kernels import is_plain_attention
from dirl.inference.outputs import infer_views
from dirl.transforms.views import to_float_images


class ClassifierModule(nn.Module):
    """Maps uint8 images [N, H, W, 3] to probabilities [N, K] and novelty [N]."""

    output_names, has_dynamic_batch = ("probabilities", "novelty"), True

    def __init__(self, run: Run) -> None:
        super().__init__()
        self.model, self.temperature, self.novelty = _copy_for_export(run.model), run.temperature, run.reference.novelty
        self.image_size = run.recipe.data.image_size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _ExportDecompositions():
            outputs = infer_views(self.model, _convert_input(images))
        return (outputs.logits / self.temperature).softmax(dim=1), self.novelty(outputs)


class DetectorModule(nn.Module):
    """Maps one uint8 frame [1, H, W, 3] to boxes [1, M, 4], scores [1, M] and labels [1, M]."""

    output_names, has_dynamic_batch = ("boxes", "scores", "labels"), False

    def __init__(self, run: DetectorRun) -> None:
        super().__init__()
        self.model, self.image_size = _copy_for_export(run.model), run.model.frame_size

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        with _ExportDecompositions():
            detections = self.model(_convert_input(images))
        return detections.boxes, detections.scores, detections.labels


type ExportModule = ClassifierModule | DetectorModule


def _convert_input(images: Tensor) -> Tensor:
    # TensorRT accepts a uint8 input only if it feeds a Cast directly, so the cast precedes the transpose.
    return to_float_images(images.float())


def _copy_for_export[Model: nn.Module](model: Model) -> Model:
    return deepcopy(model).cpu().requires_grad_(False)


class _ExportDecompositions(TorchFunctionMode):
    """Replace the functions that the exporter converts badly with equivalent primitive operations."""

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # The exporter would write a loop or a gather.
        if func is adaptive_avg_pool2d and args[1:] in [(1,), ((1, 1),), ([1, 1],)]:
            return args[0].mean(dim=(-2, -1), keepdim=True)
        # It would transpose the keys three times.
        if func is scaled_dot_product_attention and is_plain_attention(args[3:], kwargs):
            query, key, value = args[:3]
            return (query @ key.mT * query.shape[-1] ** -0.5).softmax(dim=-1) @ value
        # In its order of operations, onnxruntime does not fuse GELU, and OpenCV crashes.
        if func is gelu and kwargs.get("approximate", "none") == "none":
            return args[0] * (torch.erf(args[0] / math.sqrt(2)) + 1) * 0.5
        return func(*args, **kwargs)

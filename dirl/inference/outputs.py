"""Batched inference over many images, in bounded memory."""

import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from dirl.data.image_store import ImageStore
from dirl.data.samples import Pixels
from dirl.models.classifier import Classifier
from dirl.models.dcnet import DecoupledConv2d
from dirl.ops.exact_fp32 import use_exact_fp32
from dirl.transforms.views import to_float_images

# The activations of eight photos exceed a CPU's cache, and malloc maps and unmaps each such buffer on every use.
# A GPU is underused on small batches.
CPU_BATCH_PIXELS, GPU_BATCH_PIXELS, MIN_BATCH_SIZE = 1 << 17, 1 << 21, 4
# Limits on the early convolutions whose inputs are part of the novelty features: their number and input channels.
MAX_EARLY_LAYERS, MAX_EARLY_CHANNELS = 5, 128


class Outputs(NamedTuple):
    features: Tensor  # [N, D]
    logits: Tensor  # [N, K]
    # [N, T]: the early layers' mean activations, then `features`. `features` alone discard what does not discriminate
    # between the classes, and outlier detection needs that information.
    novelty_features: Tensor
    pooled: Tensor  # [N, C]: the backbone's outputs

    @classmethod
    def concatenate_rows(cls, batches: Iterable[Outputs]) -> Outputs:
        return cls(*map(torch.cat, zip(*batches, strict=True)))

    def cpu(self) -> Outputs:
        return Outputs(*(tensor.cpu() for tensor in self))

    def select_rows(self, rows: Tensor) -> Outputs:
        return Outputs(*(tensor[rows] for tensor in self))


def compute_batch_size(image_size: tuple[int, int], device: torch.device) -> int:
    """Return the inference batch size for images of `image_size` on `device`."""
    batch_pixels = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    return max(MIN_BATCH_SIZE, batch_pixels // (image_size[0] * image_size[1]))


def compute_batch_slices(store: ImageStore, device: torch.device) -> list[slice]:
    batch_size = compute_batch_size(store.size, device)
    return [slice(start, start + batch_size) for start in range(0, len(store), batch_size)]


def infer_pixels(model: Classifier, images: Pixels, bf16: bool = False) -> Outputs:
    """Run `model`, which must be in evaluation mode, on uint8 `images` [N, H, W, 3]. The outputs are on the CPU."""
    return infer_views(model, to_float_images(torch.from_numpy(images).to(model.device)), bf16).cpu()


@torch.no_grad()
def infer_views(model: Classifier, views: Tensor, bf16: bool = False) -> Outputs:
    """Run `model` on float `views` [N, 3, H, W]. The inputs and the outputs are on the model's device."""
    means: list[Tensor] = []
    thread_id = threading.get_ident()

    def record_mean_activation(_: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        # Threads that share the model also trigger each other's hooks.
        if threading.get_ident() != thread_id or len(means) == MAX_EARLY_LAYERS:
            return
        if inputs[0].shape[0] == views.shape[0] and inputs[0].shape[1] <= MAX_EARLY_CHANNELS:
            means.append(nn.functional.adaptive_avg_pool2d(inputs[0], 1).flatten(1).to(views.dtype))

    convolutions = [layer for layer in model.backbone.modules() if isinstance(layer, nn.Conv2d | DecoupledConv2d)]
    with use_exact_fp32(views.device), ExitStack() as hooks:
        for convolution in convolutions[1:]:
            hooks.enter_context(convolution.register_forward_pre_hook(record_mean_activation))
        pooled = model.extract_pooled(views, bf16)
    return infer_pooled(model, pooled, [normalize(torch.cat(means, dim=1))] if means else [])


@torch.no_grad()
def infer_pooled(model: Classifier, pooled: Tensor, early_features: Sequence[Tensor] = ()) -> Outputs:
    """Run the bottleneck and the head on `pooled` [N, C]. `early_features` are prepended to the novelty features."""
    features = model.bottleneck(pooled)
    return Outputs(features, model.head(features), torch.cat([*early_features, normalize(features)], dim=1), pooled)


def infer_store(model: Classifier, store: ImageStore, bf16: bool = False) -> Outputs:
    """Run `model` on the images of `store`, one batch at a time."""
    return Outputs.concatenate_rows(
        infer_pixels(model, store.read(batch), bf16) for batch in compute_batch_slices(store, model.device)
    )

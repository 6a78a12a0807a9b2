"""Build a `Classifier` from a recipe's `model` section."""

from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn

from dirl.errors import DirlError, get_first_line
from dirl.models.backbones import BACKBONES
from dirl.models.backbones.libraries import LIBRARIES, Backbone, build_library_backbone, drop_last_linear
from dirl.models.classifier import Classifier
from dirl.models.dcnet import decouple
from dirl.models.heads import HEADS
from dirl.models.heads.head import Head, HeadAdapter
from dirl.models.mlp import AutocastSequential
from dirl.models.normalise import FixedNormalise, Standardise
from dirl.models.pooling import POOLS, PoolFunction, pool_output, skip_last_patches
from dirl.recipe.components import find_factory, is_import_path, validate_options
from dirl.recipe.training import ModelConfig

# The value of `model.backbone` for a backbone that was passed in Python as a module.
PYTHON_MODULE_BACKBONE = "python:module"


def is_from_library(config: ModelConfig) -> bool:
    """Return whether `config.backbone` has the form LIBRARY/NAME."""
    return config.backbone.partition("/")[0] in LIBRARIES and "/" in config.backbone


def has_patch_tokens(config: ModelConfig) -> bool:
    """Return whether the backbone is a pretrained vision transformer, which outputs a token for each patch."""
    return bool(config.pretrained) and config.backbone.startswith("timm/vit_")


def list_custom_components(config: ModelConfig) -> list[str]:
    """Return those of the keys `backbone` and `head` that name the user's code."""
    return [key for key in ("backbone", "head") if is_import_path(getattr(config, key))]


def resolve_model(config: ModelConfig) -> ModelConfig:
    """Fill in every default that depends on the backbone or the head, as the run directory stores them."""
    built_in = BACKBONES.get(config.backbone)
    pretrained = is_from_library(config) if config.pretrained is None else config.pretrained
    normalise = config.normalise
    if normalise == "auto":
        # Nearly all externally trained networks expect a fixed mean and standard deviation.
        has_external_weights = built_in is None and config.weights is not None and Path(config.weights).is_file()
        normalise = "fixed" if pretrained or has_external_weights else "channel"
    head_factory = find_factory("model.head", config.head, HEADS)
    resolved = {
        "width": config.width or (built_in and built_in.default_width),
        "decouple": config.decouple or bool(built_in and built_in.decoupled),
        "pretrained": pretrained,
        "normalise": normalise,
        "head_options": validate_options("model.head_options", head_factory, config.head_options, positional_count=2),
    }
    return config.model_copy(update=resolved)


def build_model(
    config: ModelConfig,
    class_count: int,
    image_size: tuple[int, int],
    grey: bool = False,
    backbone: nn.Module | None = None,
    download: bool = True,
) -> Classifier:
    """Build the model, with a copy of `backbone` if one is passed. Without `download`, the caller loads the weights."""
    config = resolve_model(config)
    download = download and config.weights is None
    module, library_normalisation = _build_backbone(config, class_count, image_size, backbone, download)
    if config.decouple:
        module = decouple(module, **dict(config.dcnet))
    pool = POOLS.get(config.pool, pool_output)
    if pool is pool_output and config.backbone.startswith("timm/"):
        skip_last_patches(module)
    pooled_dim = _infer_pooled_dim(config, module, pool, image_size)
    bottleneck = AutocastSequential(nn.Linear(pooled_dim, config.features, bias=False))
    if config.feature_norm:
        bottleneck.append(nn.BatchNorm1d(config.features))
    normalisation = _build_normalisation(config, library_normalisation)
    head = _build_head(config, class_count)
    return Classifier(normalisation, module, bottleneck, head, config.features, grey, pool).train()


def _build_normalisation(config: ModelConfig, library_normalisation: FixedNormalise | None) -> nn.Module:
    if config.normalise == "fixed":
        return library_normalisation or FixedNormalise()
    if config.normalise == "none":
        return nn.Identity()
    return Standardise((2, 3) if config.normalise == "channel" else (1, 2, 3))


def _build_backbone(
    config: ModelConfig, class_count: int, image_size: tuple[int, int], module: nn.Module | None, download: bool
) -> Backbone:
    if module is None:
        if is_from_library(config):
            return build_library_backbone(config, image_size, download and bool(config.pretrained))
        if config.backbone in BACKBONES:
            # Built-in backbones take no options.
            validate_options("model.backbone_options", lambda: None, config.backbone_options)
            return Backbone(BACKBONES[config.backbone].factory(config.width or 0))
        if config.backbone == PYTHON_MODULE_BACKBONE:
            raise DirlError(
                "model.backbone was a module passed in Python. Pass it again, or name it as package.module:factory."
            )
        names = [*BACKBONES, *(f"{library}/NAME" for library in LIBRARIES)]
        factory: Any = find_factory("model.backbone", config.backbone, {}, names)
        module = factory(**validate_options("model.backbone_options", factory, config.backbone_options))
    module = deepcopy(_require_module("model.backbone", config.backbone, module))
    drop_last_linear(module, class_count)
    return Backbone(module)


def _build_head(config: ModelConfig, class_count: int) -> Head:
    head = find_factory("model.head", config.head, HEADS)(config.features, class_count, **config.head_options)
    return head if isinstance(head, Head) else HeadAdapter(_require_module("model.head", config.head, head))


def _require_module(key: str, name: str, result: object) -> nn.Module:
    if not isinstance(result, nn.Module):
        raise DirlError(f"{key}: {name} returned a {type(result).__name__}. It must return a torch.nn.Module.")
    return result


@torch.no_grad()
def _infer_pooled_dim(config: ModelConfig, backbone: nn.Module, pool: PoolFunction, image_size: tuple[int, int]) -> int:
    """Return the dimension C of the pooled output of `backbone`, from a forward pass on blank images."""
    height, width = image_size
    try:
        output = pool(backbone.cpu().eval(), torch.zeros(2, 3, height, width))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise DirlError(
            f"model.backbone: {config.backbone} does not take 3×{height}×{width} images ({get_first_line(error)}). "
            "Change data.image_size, or the network."
        ) from error
    if not isinstance(output, torch.Tensor) or output.ndim != 2:
        raise DirlError(f"model.backbone: {config.backbone} must return one tensor, [N, C] or [N, C, h, w].")
    return output.shape[1]

"""The backbones `timm/NAME`, `torchvision/NAME` and `siglip/NAME`, with the normalisation of their pretraining."""

import re
from collections.abc import Callable
from pickle import UnpicklingError
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import nn

from dirl.errors import DirlError, format_choices, format_suggestion, get_first_line
from dirl.models.backbones.download_errors import translate_download_errors
from dirl.models.backbones.siglip import SiglipImageEncoder
from dirl.models.normalise import FixedNormalise
from dirl.recipe.training import ModelConfig

CORRUPT_FILE_ERRORS = (SafetensorError, UnpicklingError, EOFError)
OFFLINE_REMEDY = "give a weights file as model.weights, or set model.pretrained=false"


class Backbone(NamedTuple):
    module: nn.Module
    normalisation: FixedNormalise | None = None  # the input normalisation that its pretrained weights expect


def drop_last_linear(network: nn.Module, class_count: int) -> None:
    """Replace the last linear submodule of `network` with the identity, if it has `class_count` outputs."""
    linear_layers = [(name, module) for name, module in network.named_modules() if isinstance(module, nn.Linear)]
    if linear_layers:
        name, layer = linear_layers[-1]
        if name and layer.out_features == class_count:
            network.set_submodule(name, nn.Identity())


def _build_timm_backbone(name: str, config: ModelConfig, image_size: tuple[int, int], download: bool) -> Backbone:
    import timm

    if not timm.is_model(name) or ":" in name:
        hint = format_suggestion(name, timm.list_models())
        raise DirlError(f"model.backbone: timm has no model '{name}'. {hint}timm.list_models() lists the valid names.")
    architecture, _, tag = name.partition(".")
    pretrained_names = timm.list_pretrained(f"{architecture}.*")
    if tag and name not in pretrained_names:
        raise DirlError(f"model.backbone: timm has no weights '{name}'. {format_choices(name, pretrained_names)}")
    options: dict[str, Any] = {"num_classes": 0}
    if (pretrained_config := timm.get_pretrained_cfg(name)) and pretrained_config.fixed_input_size:
        options["img_size"] = image_size
    module: Any = timm.create_model(name, pretrained=download, **options | config.backbone_options)
    return Backbone(module, FixedNormalise(module.pretrained_cfg["mean"], module.pretrained_cfg["std"]))


def _build_torchvision_backbone(
    name: str, config: ModelConfig, image_size: tuple[int, int], download: bool
) -> Backbone:
    from torchvision import models

    if name not in (names := models.list_models(models)):
        raise DirlError(f"model.backbone: torchvision has no classifier '{name}'. {format_choices(name, names)}")
    options: dict[str, Any] = {}
    has_auxiliary_heads = name in ("googlenet", "inception_v3")
    if name.startswith("vit_") and not download:
        options = {"image_size": image_size[0]}
    elif has_auxiliary_heads:
        options = {"transform_input": config.pretrained, "init_weights": False, "aux_logits": True}
    options |= config.backbone_options
    weights = models.get_model_weights(name)[options.pop("weights", "DEFAULT")]
    module = models.get_model(name, weights=weights if download else None, **options)
    if has_auxiliary_heads:
        module.aux_logits = False
        module.aux1 = module.aux2 = module.AuxLogits = None
    if name.startswith("squeezenet"):
        # Its classifier is a convolution.
        module = module.features
    drop_last_linear(module, len(weights.meta["categories"]))
    preprocessing = weights.transforms()
    return Backbone(module, FixedNormalise(preprocessing.mean, preprocessing.std))


def _build_siglip_backbone(name: str, config: ModelConfig, image_size: tuple[int, int], download: bool) -> Backbone:
    module = SiglipImageEncoder(name, download, **config.backbone_options)
    return Backbone(module, FixedNormalise((0.5,) * 3, (0.5,) * 3))


LIBRARIES: dict[str, Callable[[str, ModelConfig, tuple[int, int], bool], Backbone]] = {
    "timm": _build_timm_backbone,
    "torchvision": _build_torchvision_backbone,
    "siglip": _build_siglip_backbone,
}


def find_timm_equivalent(name: str) -> str | None:
    """Return the shortest timm/NAME that has every word and number of `name`, such as a Hugging Face repository's."""
    import timm

    def split_tokens(text: str) -> set[str]:
        return set(re.findall(r"[a-z]+|\d+", text.lower()))

    tokens = split_tokens(name.rpartition("/")[2])
    architectures = {model_name.partition(".")[0] for model_name in timm.list_pretrained()}
    matches = sorted(architecture for architecture in architectures if tokens and tokens <= split_tokens(architecture))
    return f"timm/{min(matches, key=len)}" if matches else None


def build_library_backbone(config: ModelConfig, image_size: tuple[int, int], download: bool) -> Backbone:
    """Build the backbone that `config.backbone` names as LIBRARY/NAME, with pretrained weights if `download`."""
    library, _, name = config.backbone.partition("/")
    try:
        with translate_download_errors("model.backbone", config.backbone, OFFLINE_REMEDY):
            return LIBRARIES[library](name, config, image_size, download)
    except (OSError, RuntimeError, TypeError, ValueError, KeyError, AssertionError, *CORRUPT_FILE_ERRORS) as error:
        hint = "Check model.backbone_options and data.image_size"
        if download and (isinstance(error, CORRUPT_FILE_ERRORS) or "PytorchStreamReader" in str(error)):
            hint = "Its downloaded weights are damaged. Delete them from ~/.cache/huggingface or ~/.cache/torch"
        elif download:
            hint += f". Offline, {OFFLINE_REMEDY}"
        raise DirlError(f"model.backbone: cannot build {config.backbone} ({get_first_line(error)}). {hint}.") from error

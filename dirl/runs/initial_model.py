"""The model that a run starts from: new, pretrained, or trained by an earlier run."""

import logging
from pathlib import Path

import torch
from torch import Tensor, nn

from dirl.data.domains import Domains
from dirl.errors import DirlError
from dirl.models.backbones import BACKBONES
from dirl.models.build import build_model
from dirl.models.classifier import Classifier
from dirl.models.heads import Head, LinearHead
from dirl.models.weights import load_backbone, load_state_strictly, read_weights
from dirl.recipe.paths import require_path
from dirl.recipe.schema import Recipe
from dirl.runs.directory import WEIGHTS_FILE, RunDirectory
from dirl.runs.source_replay import find_parent_run

HEAD_PREFIX = "head."

log = logging.getLogger("dirl")


def build_initial_model(
    recipe: Recipe, domains: Domains, backbone: nn.Module | None
) -> tuple[Classifier, list[nn.Module]]:
    """Return the model, and those of its modules that start from trained weights."""
    config = recipe.model
    model = build_model(config, len(domains.classes), recipe.data.image_size, domains.preprocessing.grey, backbone)
    if config.weights is None:
        return model, [model.backbone] if config.pretrained else []
    require_path("model.weights", path := Path(config.weights))
    if parent_run := find_parent_run(recipe):
        return model, _load_parent_weights(model, parent_run, recipe, domains.classes)
    state = read_weights(path)
    if any(key.startswith("bottleneck.") for key in state) and any(key.startswith("backbone.") for key in state):
        load_state_strictly(model, state, path)
        return model, [model]
    load_backbone(model.backbone, state, path)
    return model, [model.backbone]


def load_classifier(
    directory: RunDirectory, recipe: Recipe, backbone: nn.Module | str | None = None, head: str | None = None
) -> Classifier:
    """Return the trained model in `directory`. `backbone` and `head` replace the custom code that `recipe` names."""
    import_paths = {name: value for name, value in (("backbone", backbone), ("head", head)) if isinstance(value, str)}
    config, metadata = recipe.model.model_copy(update=import_paths), directory.read_metadata()
    module = backbone if isinstance(backbone, nn.Module) else None
    with torch.random.fork_rng([]):
        image_size, grey = recipe.data.image_size, metadata.preprocessing.grey
        model = build_model(config, len(metadata.classes), image_size, grey, module, download=False)
    load_state_strictly(model, directory.read_weights(), directory.path / WEIGHTS_FILE)
    return model


def _load_parent_weights(model: Classifier, run: RunDirectory, recipe: Recipe, classes: list[str]) -> list[nn.Module]:
    """Load the weights of `run` into `model`, and return the modules that count as trained."""
    stored, config, state = run.read_recipe().model, recipe.model, run.read_weights()
    if len({BACKBONES[name].factory for name in (stored.backbone, config.backbone) if name in BACKBONES}) > 1:
        raise DirlError(f"model.weights: {run.path} was trained with model.backbone={stored.backbone}. Set that too.")
    for key in ("normalise", "pool"):
        if (value := getattr(stored, key)) != getattr(config, key):
            raise DirlError(f"model.weights: {run.path} was trained with model.{key}={value}. Set that too.")
    stored_classes, head_state = run.read_metadata().classes, None
    if stored.head == config.head and not {*stored_classes}.isdisjoint(classes):
        head_state = _transfer_head(model.head, state, classes, stored_classes)
    if head_state is None:
        log.warning("%s has other classes or another head, so the head is reinitialised.", run.path)
    encoder_state = {key: tensor for key, tensor in state.items() if not key.startswith(HEAD_PREFIX)}
    state = encoder_state | (model.head.state_dict(prefix=HEAD_PREFIX) if head_state is None else head_state)
    load_state_strictly(model, state, run.path / WEIGHTS_FILE)
    # A pretrained backbone's learning rate is far too low for a head to learn new labels at.
    if config.pretrained and head_state is not None:
        return [model.backbone]
    return [model] if head_state is not None and {*classes} <= {*stored_classes} else [model.backbone, model.bottleneck]


def _transfer_head(
    head: Head, state: dict[str, Tensor], classes: list[str], stored_classes: list[str]
) -> dict[str, Tensor] | None:
    """Return the head's part of `state`, rearranged for `classes`, or None if a tensor has no row for each class."""
    head_state = {key: tensor for key, tensor in state.items() if key.startswith(HEAD_PREFIX)}
    if classes == stored_classes:
        return head_state
    # A hidden layer may be as wide as there are classes.
    output_module = head.layers[-1] if isinstance(head, LinearHead) else head
    output_parameters = {*output_module.parameters()}
    for key, tensor in head.state_dict(prefix=HEAD_PREFIX, keep_vars=True).items():
        if (stored := head_state.get(key)) is None:
            return None
        if (*tensor.shape[:1], *stored.shape[:1]) == (len(classes), len(stored_classes)):
            if not isinstance(tensor, nn.Parameter):
                head_state[key] = tensor  # such as the class priors, which the recipe sets
            elif tensor in output_parameters and tensor.shape[1:] == stored.shape[1:]:
                head_state[key] = copy_class_rows(stored, classes, stored_classes)
        if head_state[key].shape != tensor.shape:
            return None
    return head_state


def copy_class_rows(stored: Tensor, classes: list[str], stored_classes: list[str]) -> Tensor:
    """Return the rows [len(classes), ...] of `stored` [len(stored_classes), ...] that have the names `classes`.

    A new class starts at the mean row, so that no image is predicted as it until it is trained.
    """
    rows_by_class = dict(zip(stored_classes, stored, strict=True))
    return torch.stack([rows_by_class.get(name, stored.mean(dim=0)) for name in classes])

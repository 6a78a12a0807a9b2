"""The detector that a run starts from: pretrained, loaded from a backbone's weights, or trained by an earlier run."""

from pathlib import Path

from torch import Tensor

from dirl.detection.network import Detector, build_detector
from dirl.detection.resolve import find_parent_detector
from dirl.models.heads import LinearHead
from dirl.models.weights import load_backbone, load_state_strictly, read_weights
from dirl.recipe.paths import require_path
from dirl.recipe.schema import Recipe
from dirl.runs.initial_model import copy_class_rows

# No class has this name, as names are never empty.
BACKGROUND_NAME = ""


def build_initial_detector(recipe: Recipe, classes: list[str], grey: bool) -> Detector:
    model = build_detector(recipe, len(classes), grey)
    if recipe.model.weights is None:
        return model
    require_path("model.weights", path := Path(recipe.model.weights))
    if run := find_parent_detector(recipe):
        load_state_strictly(
            model, _match_classes(model, run.read_weights(), classes, run.read_metadata().classes), path
        )
    elif "dense_head.class_output.weight" in (state := read_weights(path)):  # a detector's checkpoint
        load_state_strictly(model, state, path)
    else:
        for backbone in (model.encoder.backbone, model.box_classifier.classifier.backbone):
            load_backbone(backbone, state, path)
    return model


def _match_classes(
    model: Detector, state: dict[str, Tensor], classes: list[str], stored_classes: list[str]
) -> dict[str, Tensor]:
    """Return `state` with the class rows of both stages' outputs rearranged by name, from `stored_classes`."""
    head = model.box_classifier.classifier.head
    outputs = [
        (model.dense_head.class_output, []),
        (head.layers[-1] if isinstance(head, LinearHead) else head, [BACKGROUND_NAME]),
    ]
    extra_names = {parameter: names for module, names in outputs for parameter in module.parameters()}
    for key, parameter in model.named_parameters():
        names = extra_names.get(parameter)
        if names is not None and key in state and state[key].shape[:1] == (len(stored_classes + names),):
            state[key] = copy_class_rows(state[key], classes + names, stored_classes + names)
    return state

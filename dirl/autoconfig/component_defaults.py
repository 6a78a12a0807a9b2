"""The defaults that depend on the chosen components, but not on the device or the data."""

from dirl.adapt.objective import resolve_terms
from dirl.errors import DirlError
from dirl.models.build import PYTHON_MODULE_BACKBONE, is_from_library, resolve_model
from dirl.recipe.schema import Recipe

# Factors on `train.lr`. A large pretrained network forgets its pretraining at a learning rate that suits a small one.
LIBRARY_LR_FACTOR, OTHER_LR_FACTOR = 0.01, 0.1


def resolve_component_defaults(recipe: Recipe, has_module_backbone: bool = False) -> Recipe:
    """Return `recipe` with these defaults filled in. `has_module_backbone` says that Python supplies the backbone."""
    model = resolve_model(
        recipe.model.model_copy(update={"backbone": PYTHON_MODULE_BACKBONE} if has_module_backbone else {})
    )
    is_trained = bool(model.pretrained or model.weights)
    if model.frozen is True and not is_trained:
        raise DirlError("model.frozen: the backbone is not trained. Set model.pretrained=true or model.weights.")
    if recipe.pseudo_labels.names and not (model.backbone.startswith("siglip/") and recipe.pseudo_labels.neighbours):
        raise DirlError(
            "pseudo_labels.names needs a siglip/ backbone and pseudo_labels.neighbours. "
            "Start from recipes/named_objects.yaml."
        )
    pretrained_lr = recipe.train.pretrained_lr
    if pretrained_lr is None and is_trained:
        pretrained_lr = LIBRARY_LR_FACTOR if model.pretrained or is_from_library(model) else OTHER_LR_FACTOR
    return recipe.model_copy(
        update={
            "model": model if is_trained else model.model_copy(update={"frozen": False}),
            "train": recipe.train.model_copy(update={"pretrained_lr": pretrained_lr}),
            "auto_keys": [],
            "terms": resolve_terms(recipe.terms | recipe.get_method_terms()),
            # Neighbours in an untrained network's features say little about the class.
            "pseudo_labels": recipe.pseudo_labels.model_copy(update={} if is_trained else {"neighbours": 0}),
        }
    )

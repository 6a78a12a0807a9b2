"""Text embeddings of the class names, for a backbone that has a text encoder."""

import re
from functools import cache

import torch
from torch import Tensor

from dirl.errors import DirlError, format_choices
from dirl.models.backbones.siglip import encode_texts
from dirl.pseudo_labels.class_names import build_prompt
from dirl.recipe.schema import Recipe

WORDS_PATTERN = re.compile(r"[A-Za-z]{3,}([ _-][A-Za-z]+)*")


def encode_class_names(recipe: Recipe, classes: list[str]) -> Tensor | None:
    """Return the embeddings [K, C] of each class's description or name, if `pseudo_labels.names` is set."""
    if not recipe.pseudo_labels.names:
        return None
    prompts = tuple(build_prompt(name, recipe.data.descriptions.get(name)) for name in classes)
    return _encode_prompts(recipe.model.backbone.partition("/")[2], prompts)


def check_class_descriptions(recipe: Recipe, classes: list[str]) -> list[str]:
    """Validate `data.descriptions`. Return a note if names or descriptions could be used and are not."""
    if unknown_name := next((name for name in recipe.data.descriptions if name not in classes), None):
        raise DirlError(f"data.descriptions: '{unknown_name}' is no class. {format_choices(unknown_name, classes)}")
    if recipe.pseudo_labels.names:
        return []
    if recipe.data.descriptions:
        return ["data.descriptions is not used. recipes/named_objects.yaml reads it."]
    word_count = sum(bool(WORDS_PATTERN.fullmatch(name)) for name in classes)
    if recipe.model.pretrained and recipe.pseudo_labels.neighbours and 2 * word_count > len(classes):
        return ["If the class names describe the objects, recipes/named_objects.yaml is usually more accurate."]
    return []


@cache
def _encode_prompts(checkpoint: str, prompts: tuple[str, ...]) -> Tensor:
    with torch.random.fork_rng([]):
        return encode_texts(checkpoint, list(prompts))

"""The first stage of a run: resolve the recipe once, from the device and the data.

A key that the recipe sets is never changed. The stored recipe sets them all, so it repeats the run.
"""

import math

import torch
from torch import nn

from dirl.autoconfig.automatic_keys import find_automatic_keys
from dirl.autoconfig.component_defaults import resolve_component_defaults
from dirl.autoconfig.data_defaults import resolve_data_defaults
from dirl.data.domains import Domains
from dirl.recipe.schema import Recipe
from dirl.recipe.training import BatchSizeConfig
from dirl.runs.directory import RunDirectory
from dirl.runs.lock import copy_stored_values, find_run_to_resume
from dirl.runs.parent_labels import exclude_parent_labels


def resolve_recipe(
    recipe: Recipe,
    device: torch.device,
    backbone: nn.Module | None = None,
    world_size: int = 1,
    stored_recipe: Recipe | None = None,
) -> tuple[Recipe, Domains]:
    """Return `recipe` as it will run, and its images, whose `findings` list the problems and the automatic choices.

    `backbone` replaces `model.backbone`. A resumed run takes its automatic values from its `stored_recipe`.
    """
    automatic_keys = find_automatic_keys(recipe)
    recipe = resolve_component_defaults(recipe, backbone is not None)
    if stored_recipe:
        recipe, automatic_keys = copy_stored_values(recipe, stored_recipe, automatic_keys), set()
    recipe, domains = resolve_data_defaults(recipe, automatic_keys, device, backbone)
    return _round_batch_sizes(recipe, world_size), exclude_parent_labels(recipe, domains)


def find_stored_run(recipe: Recipe, has_module_backbone: bool = False, world_size: int = 1) -> RunDirectory | None:
    """Return the run that `recipe` resumes, if there is one. No images are read."""
    resolved = _round_batch_sizes(resolve_component_defaults(recipe, has_module_backbone), world_size)
    return find_run_to_resume(resolved, find_automatic_keys(recipe))


def _round_batch_sizes(recipe: Recipe, world_size: int) -> Recipe:
    """Every process takes an equal shard of each stream."""
    batch = BatchSizeConfig(**{name: math.ceil(size / world_size) * world_size for name, size in recipe.train.batch})
    return recipe.replace_values({"train.batch": batch})

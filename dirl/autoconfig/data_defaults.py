"""Read a recipe's data, and resolve the keys that depend on it."""

import logging
from collections.abc import Collection

import torch
from torch import nn

from dirl.autoconfig import scene_statistics
from dirl.autoconfig.augmentation_search import find_harmful_invariances
from dirl.autoconfig.backbone_choice import choose_fine_tuning
from dirl.autoconfig.frozen_views import count_source_views
from dirl.autoconfig.scene_defaults import limit_harmful_augmentation, match_photos, resolve_backdrop, resolve_scene
from dirl.data.domains import Domains, load_domains
from dirl.errors import DirlError
from dirl.models.build import has_patch_tokens
from dirl.recipe.overrides import format_overrides
from dirl.recipe.schema import Recipe
from dirl.rendering.source import (
    RenderedSource,
    has_duplicate_shapes,
    list_mesh_entries,
    render_negatives,
    render_source_samples,
)
from dirl.runs.lock import copy_stored_values
from dirl.runs.source_replay import find_parent_run, load_source_replay

# A run that starts from another's weights needs the same values of these.
INHERITED_KEYS = {"data.image_size", "model.normalise", "model.pool"}
DISTRACTOR_COUNT = 100
REPORTED_KEYS = ("data.image_size", "model.trained_blocks", "train.steps")

log = logging.getLogger("dirl")


def resolve_data_defaults(
    recipe: Recipe, automatic_keys: Collection[str], device: torch.device, backbone: nn.Module | None = None
) -> tuple[Recipe, Domains]:
    """Load the images of `recipe`, and choose the values of `automatic_keys` from them."""
    recipe, automatic_keys = _inherit_values(recipe, automatic_keys)
    try:
        recipe, renders = _render_meshes(recipe, automatic_keys)
    except DirlError as error:
        domains = _load_real_images(recipe)
        return recipe, _add_problem(domains, str(error) if str(error).startswith("data.") else f"data.source: {error}")
    domains = _load_images(recipe, renders)
    if domains.findings.problems:
        return recipe, domains
    try:
        planned_recipe, is_planned = _resolve_backbone(recipe, domains, automatic_keys, device, backbone, renders)
    except DirlError as error:
        return recipe, _add_problem(domains, str(error))
    if (planned_recipe.data, planned_recipe.render) != (recipe.data, recipe.render):
        domains = _load_images(planned_recipe, renders)
    return _resolve_augmentation(planned_recipe, domains, automatic_keys, renders, is_planned)


def _inherit_values(recipe: Recipe, automatic_keys: Collection[str]) -> tuple[Recipe, set[str]]:
    """Return `recipe` with the values that its initial weights require, and the keys that remain automatic."""
    automatic_keys = {*automatic_keys}
    if parent_run := find_parent_run(recipe):
        if inherited_keys := automatic_keys & INHERITED_KEYS:
            recipe = copy_stored_values(recipe, parent_run.read_recipe(), inherited_keys)
        automatic_keys -= INHERITED_KEYS
    if recipe.model.weights or recipe.model.pretrained:
        automatic_keys.discard("model.normalise")
    return recipe, automatic_keys


def _resolve_backbone(
    recipe: Recipe,
    domains: Domains,
    automatic_keys: set[str],
    device: torch.device,
    backbone: nn.Module | None,
    renders: RenderedSource | None,
) -> tuple[Recipe, bool]:
    """Return `recipe` with `model.pool` and `model.frozen` resolved, and whether it follows a fine-tuning plan."""
    frozen_recipe, frozen_notes, has_meshes = recipe, list[str](), renders is not None
    if recipe.model.pool == "auto":
        frozen_recipe = recipe = recipe.replace_values({"model.pool": _choose_pool(recipe, domains, has_meshes)})
        if recipe.model.frozen and has_patch_tokens(recipe.model):
            frozen_recipe, frozen_notes = _extend_pool(recipe, domains, has_meshes)
    is_planned = automatic_keys & {"model.frozen", "data.image_size", "train.steps"}
    if is_planned and recipe.model.frozen is not True and (recipe.model.pretrained or recipe.model.weights):
        if plan := choose_fine_tuning(frozen_recipe, domains, automatic_keys, device, backbone, has_meshes):
            if choices := {key: plan.values[key] for key in REPORTED_KEYS if plan.values.get(key)}:
                log.info("Chose %s for this device.", format_overrides(choices))
            if has_meshes and "render.distractors" in automatic_keys:
                recipe = recipe.replace_values({"render.distractors": DISTRACTOR_COUNT})
            return recipe.replace_values(plan.values | {"model.frozen": False}), True
        frozen_recipe = frozen_recipe.replace_values({"model.frozen": True})
    domains.findings.notes.extend(frozen_notes)
    return frozen_recipe, False


def _resolve_augmentation(
    recipe: Recipe, domains: Domains, automatic_keys: set[str], renders: RenderedSource | None, is_planned: bool
) -> tuple[Recipe, Domains]:
    if recipe.model.frozen and not count_source_views(recipe, len(domains.source)):
        return resolve_backdrop(recipe, domains, ())
    recipe, domains = resolve_backdrop(recipe, domains, automatic_keys)
    if is_planned:
        recipe = match_photos(recipe, domains, automatic_keys, renders)
    recipe, domains = resolve_scene(recipe, domains, automatic_keys)
    # The plan's augmentation preserves shape and colour, which is all that meshes at their own scale differ in.
    if is_planned and renders and recipe.render.scale == "each":
        return recipe, domains
    return limit_harmful_augmentation(recipe, domains, automatic_keys, renders is not None), domains


def _add_problem(domains: Domains, message: str) -> Domains:
    """Make `message` the only problem of `domains`: any other is a consequence of it."""
    domains.findings.problems[:] = [message]
    return domains


def _render_meshes(recipe: Recipe, automatic_keys: Collection[str]) -> tuple[Recipe, RenderedSource | None]:
    if not (entries := list_mesh_entries(recipe.data)):
        return recipe, None
    if "render.scale" in automatic_keys:
        real = _load_real_images(recipe)
        if (photos := real.target or real.labelled) and not scene_statistics.shows_object_size(photos):
            recipe = recipe.replace_values({"render.scale": "each"})
    renders = render_source_samples(recipe, entries)
    return recipe.model_copy(update={"render": renders.config}), renders


def _load_real_images(recipe: Recipe) -> Domains:
    return load_domains(recipe.replace_values({"data.source": [], "data.negatives": None}))


def _load_images(recipe: Recipe, renders: RenderedSource | None) -> Domains:
    try:
        negatives = render_negatives(recipe)
    except DirlError as error:
        return _add_problem(_load_real_images(recipe), f"data.negatives: {error}")
    replay = None if renders else load_source_replay(recipe)
    image_entries = {"data.negatives": negatives.image_entries} | (
        {"data.source": renders.image_entries} if renders else {}
    )
    domains = load_domains(
        recipe.replace_values(image_entries),
        replay.source if replay else None,
        rendered_samples=renders.samples if renders else (),
        rendered_negatives=negatives.samples,
    )
    domains.findings.notes[:0] = (renders.notes if renders else []) + negatives.notes
    return domains


def _choose_pool(recipe: Recipe, domains: Domains, has_meshes: bool) -> str:
    is_centred = has_meshes or scene_statistics.is_cropped(domains.target or domains.labelled or domains.test)
    return "centre" if is_centred and has_patch_tokens(recipe.model) else "own"


def _extend_pool(recipe: Recipe, domains: Domains, has_meshes: bool) -> tuple[Recipe, list[str]]:
    """Add layout or colour to the frozen features of `recipe` if its classes need them, with a note."""
    cues = find_harmful_invariances(recipe, domains)
    # A CAD file's colours are often not the real part's, so they count only where nothing else differs.
    if has_meshes and not has_duplicate_shapes(domains.source):
        cues.pop("colour", None)
    if not cues:
        return recipe, []
    pool = "_".join(cues)
    reasons = " and ".join(f"'{first}' and '{second}' differ in {cue}" for cue, (first, second) in cues.items())
    note = f"model.pool={pool}, as {reasons}, which a frozen backbone largely ignores."
    return recipe.replace_values({"model.pool": pool}), [note]

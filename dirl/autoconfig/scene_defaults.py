"""Resolve the `augment` keys that make composited renders resemble the real images. No test pixels are used."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from dirl.autoconfig import scene_statistics
from dirl.autoconfig.augmentation_search import limit_augmentation
from dirl.data.domains import Domains
from dirl.recipe.overrides import format_overrides, format_value
from dirl.recipe.schema import Recipe
from dirl.rendering.source import RenderedSource
from dirl.transforms.backdrop import has_source_only_backdrop, remove_backdrop_lazily


def resolve_backdrop(recipe: Recipe, domains: Domains, automatic_keys: Collection[str]) -> tuple[Recipe, Domains]:
    """Convert a plain backdrop to transparency, except in depth and high-bit-depth images, where it is data."""
    source, real = domains.source, domains.target or domains.labelled or domains.test
    is_measurement = domains.preprocessing.source_range or domains.preprocessing.depth
    if (
        "augment.backdrop" in automatic_keys
        and not is_measurement
        and has_source_only_backdrop(source.images, real.images)
    ):
        reason = (
            "as the source is on a plain backdrop that the real images do not share. "
            "If dirl check shows holes in the objects, render with transparency or set augment.backdrop=keep"
        )
        recipe = _apply_values(recipe, domains, {"augment.backdrop": "remove"}, automatic_keys, reason)
    if recipe.augment.backdrop == "remove":
        source, negatives = (
            replace(split, images=remove_backdrop_lazily(split.images, real.images)) if split else split
            for split in (source, domains.negatives)
        )
        domains = replace(domains, source=source, negatives=negatives)
    return recipe, domains


def match_photos(
    recipe: Recipe, domains: Domains, automatic_keys: Collection[str], renders: RenderedSource | None
) -> Recipe:
    """Choose the objects' rotation, colour and size, and the backgrounds, for a backbone that is fine-tuned."""
    values: dict[str, Any] = {}
    if renders:
        values["augment.recolour"] = [name for name in domains.classes if name in renders.uncoloured_classes]
        if not (recipe.render.up or recipe.render.resting or renders.image_entries):
            values["augment.object_rotation"] = 180.0
    recipe = recipe.replace_values({key: value for key, value in values.items() if key in automatic_keys})
    real = domains.target or domains.labelled
    if domains.source.images.channels == 3 or not real or scene_statistics.is_cropped(real):
        return recipe
    values = {"augment.real_backgrounds": scene_statistics.REAL_BACKGROUND_FRACTION}
    if renders and recipe.render.scale == "each" and (size_range := scene_statistics.estimate_size_range(real)):
        values["augment.object_size"] = size_range
    return _apply_values(recipe, domains, values, automatic_keys, "to make the renders resemble the real images")


def resolve_scene(recipe: Recipe, domains: Domains, automatic_keys: Collection[str]) -> tuple[Recipe, Domains]:
    """Frame transparent renders as the real images are framed, and extract those images' backgrounds."""
    real, values = domains.target or domains.labelled, {}
    if domains.source.images.channels == 3:
        return recipe, domains
    if has_boxes := scene_statistics.is_cropped(real):
        values = {f"augment.{name}": value for name, value in scene_statistics.estimate_scene_settings(real).items()}
        if "augment.object_size" not in automatic_keys:  # Box framing would override it.
            del values["augment.framing"]
    elif "augment.object_size" in automatic_keys:
        size_range = scene_statistics.adjust_object_size_range(domains.source.images, recipe.augment.object_size)
        values = {"augment.object_size": size_range}
    reason = (
        "to give the renders scenes like those of the real boxes" if has_boxes else "as the renders have a wide margin"
    )
    recipe = _apply_values(recipe, domains, values, automatic_keys, reason)
    if real and recipe.augment.real_backgrounds and not recipe.augment.background_folder:
        backgrounds = (
            scene_statistics.extract_backgrounds(real, domains.preprocessing.target_scale)
            if has_boxes
            else scene_statistics.extract_corner_backgrounds(real)
        )
        domains = replace(domains, backgrounds=backgrounds)
    return recipe, domains


def limit_harmful_augmentation(
    recipe: Recipe, domains: Domains, automatic_keys: Collection[str], has_meshes: bool
) -> Recipe:
    """Reduce each automatic operation that makes two source classes indistinguishable."""
    object_size = scene_statistics.estimate_matched_object_size(domains, has_arbitrary_scale=has_meshes)
    keys_by_name = {key.partition(".")[2]: key for key in automatic_keys if key.startswith(("augment.", "model."))}
    for limit in limit_augmentation(recipe, domains, keys_by_name, object_size):
        (first_class, second_class), values = limit.classes, {keys_by_name[limit.name]: limit.value}
        domains.findings.notes.append(
            f"{format_overrides(values)}, not {format_value(limit.original_value)}, "
            f"which makes {limit.confusion_increase:.0%} more views of '{first_class}' and '{second_class}' look alike."
        )
        recipe = recipe.replace_values(values)
    return recipe


def _apply_values(
    recipe: Recipe, domains: Domains, values: dict[str, Any], automatic_keys: Collection[str], reason: str
) -> Recipe:
    """Set those of `values` that are automatic and differ from the recipe's, and note them with `reason`."""
    changes = {key: value for key, value in values.items() if key in automatic_keys and value != recipe.get_value(key)}
    if changes:
        domains.findings.notes.append(f"{format_overrides(changes)}, {reason}.")
    return recipe.replace_values(changes)

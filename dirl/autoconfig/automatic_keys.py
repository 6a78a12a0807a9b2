"""Which keys a recipe leaves to the device or the data."""

from dirl.autoconfig.augmentation_search import OPERATIONS
from dirl.autoconfig.fine_tuning_plan import PLANNED_KEYS
from dirl.recipe.schema import Recipe

SCENE_NAMES = ("backdrop", "framing", "resolution", "clutter", "real_backgrounds", "object_rotation", "recolour")
AUGMENT_KEYS = {f"augment.{name}" for name in (*OPERATIONS, *SCENE_NAMES) if name != "normalise"}


def find_automatic_keys(recipe: Recipe) -> set[str]:
    """Return the keys that are `auto`, and those that are automatic unless they are set."""
    keys = {
        key
        for key in ("model.frozen", "model.normalise", "model.pool", "render.scale")
        if recipe.get_value(key) == "auto"
    }
    keys |= {key for key in ("render.views", "render.size") if recipe.get_value(key) is None}
    is_planned = recipe.auto_keys or recipe.model.frozen == "auto"
    for key in AUGMENT_KEYS | ({*PLANNED_KEYS, "render.distractors"} if is_planned else set()):
        section, name = key.split(".")
        if name not in getattr(recipe, section).model_fields_set:
            keys.add(key)
    return keys | {*recipe.auto_keys}

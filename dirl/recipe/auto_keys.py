"""Numeric keys that also accept `auto`, which leaves their value to `dirl.autoconfig`."""

from typing import Any

from dirl.errors import format_choices

# The value that each key has until it is resolved, and that it keeps if the backbone is frozen.
FROZEN_VALUES: dict[str, Any] = {
    "data.image_size": 224,
    "pseudo_labels.neighbours": 20,
    "train.steps": 500,
    "train.pretrained_lr": 0.005,
    "train.ramp": 0.2,
}


def validate_auto_key(key: str) -> str:
    if key not in FROZEN_VALUES:
        raise ValueError(f"'{key}' does not accept auto. {format_choices(key, FROZEN_VALUES)}")
    return key


def extract_auto_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` with each `auto` replaced by its value in `FROZEN_VALUES`, and listed under `auto_keys`."""
    settings, auto_keys = dict(settings), []
    for key, value in FROZEN_VALUES.items():
        section, name = key.split(".")
        if isinstance(values := settings.get(section), dict) and values.get(name) == "auto":
            settings[section] = values | {name: value}
            auto_keys.append(key)
    return settings | {"auto_keys": auto_keys} if auto_keys else settings

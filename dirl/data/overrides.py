"""Overrides of the `data` keys that control how real images are read, for commands on a finished run."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError

from dirl.data.decoding.preprocessing import Preprocessing
from dirl.errors import DirlError, format_choices
from dirl.recipe.data import DataConfig
from dirl.recipe.messages import format_validation_error
from dirl.recipe.overrides import Overrides, parse_overrides

SCALAR_FIELDS = ("target_include", "target_format", "target_range", "target_region", "max_frames", "alpha", "skip_bad")
MAPPING_FIELDS = ("columns", "class_names")
OVERRIDABLE_KEYS = [
    f"data.{name}" for name in (*SCALAR_FIELDS, *MAPPING_FIELDS, "boxes.min_size", "boxes.max_occlusion")
]
MAPPING_PREFIXES = tuple(f"data.{name}." for name in MAPPING_FIELDS)


def apply_data_overrides(
    config: DataConfig, preprocessing: Preprocessing, overrides: Overrides
) -> tuple[DataConfig, Preprocessing]:
    """Return `config` and `preprocessing` with `overrides`, such as `data.target_include=rgb_*.png`, applied.

    Messages give these keys as remedies, so every command accepts them. Any other key raises `DirlError`.
    """
    values: dict[str, Any] = {name: getattr(config, name) for name in (*SCALAR_FIELDS, *MAPPING_FIELDS, "boxes")}
    changed_fields = set()
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides:
        if isinstance(override, str) and "=" not in override:
            raise _make_override_error(override)
        # `data.columns={...}` replaces the run's mapping, while `data.columns.x=...` sets one item of it.
        keys = [override.partition("=")[0].strip()] if isinstance(override, str) else list(override)
        values |= {name: {} for name in MAPPING_FIELDS if f"data.{name}" in keys}
        for key, value in _flatten_settings(parse_overrides(override)):
            if key not in OVERRIDABLE_KEYS and not key.startswith(MAPPING_PREFIXES):
                raise _make_override_error(f"{key}={value}")
            # `item_key` may be a class name that contains dots.
            name, _, item_key = key.removeprefix("data.").partition(".")
            values[name] = {**dict(values[name] or {}), item_key: value} if item_key else value
            changed_fields.add(name)
    try:
        validated = DataConfig.model_validate({"source": "."} | values)
    except ValidationError as error:
        raise DirlError(format_validation_error(error, DataConfig, "data.")) from None
    if "target_range" in changed_fields and validated.target_range:
        preprocessing = preprocessing.with_range(validated.target_range)
    return config.model_copy(update={name: getattr(validated, name) for name in changed_fields}), preprocessing


def _flatten_settings(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each leaf of `settings`."""
    for name, value in settings.items():
        key = f"{prefix}{name}"
        if isinstance(value, dict) and value:
            yield from _flatten_settings(value, f"{key}.")
        else:
            yield key, value


def _make_override_error(override: str) -> DirlError:
    choices = format_choices(override.partition("=")[0].strip(), OVERRIDABLE_KEYS)
    return DirlError(f"'{override}' is not a KEY=VALUE override of how images are read. {choices}")

"""The parser of recipe overrides: `key=value` strings, and mappings with dotted or nested keys."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from os import PathLike, fspath
from typing import Any

from dirl.errors import DirlError
from dirl.recipe.in_memory import to_entries
from dirl.recipe.paths import DATA_KEYS, PATH_KEYS, PATTERN_KEYS
from dirl.recipe.yaml_text import parse_yaml

type Overrides = str | Mapping[str, Any] | Iterable[str | Mapping[str, Any]]

# The keys under these prefixes are class names, which may contain dots.
CLASS_KEYED_PREFIXES = ("data.class_prior.", "data.class_names.", "data.descriptions.")


def parse_override(text: str) -> dict[str, Any]:
    """Parse one override into a nested dict: `a.b=1` becomes `{"a": {"b": 1}}`."""
    key, separator, value_text = (part.strip() for part in text.partition("="))
    if not separator or not key:
        raise DirlError(f"'{text}' is not an override. Write key=value with no spaces, as in train.steps=100.")
    is_list = value_text.startswith("[") and value_text.endswith("]")
    # A path or pattern is taken verbatim: YAML would truncate `a #1` and parse `no` as false.
    is_verbatim = key in (*PATH_KEYS, *PATTERN_KEYS) and value_text not in ("", "null") and not is_list
    value = value_text if is_verbatim else parse_yaml(value_text, f"The override of {key}", key)
    return _nest_value(key.split("."), value)


def parse_overrides(overrides: Overrides) -> dict[str, Any]:
    """Parse `overrides` into one nested dict, in which later values take precedence. Paths are not resolved."""
    return reduce(merge_settings, iterate_overrides(overrides), {})


def iterate_overrides(overrides: Overrides) -> Iterator[dict[str, Any]]:
    """Yield each non-empty override in `overrides` as a nested dict."""
    for override in [overrides] if isinstance(overrides, str | Mapping) else overrides:
        if changes := _nest_mapping(override) if isinstance(override, Mapping) else parse_override(str(override)):
            yield changes


def merge_settings(settings: Any, changes: Any) -> Any:
    """Return `settings` with `changes` merged in recursively. Neither argument is modified.

    Any value in `changes` other than a non-empty dict replaces the old value, so `{}` clears a section.
    """
    if not (isinstance(settings, dict) and isinstance(changes, dict) and changes):
        return changes
    return settings | {key: merge_settings(settings.get(key), value) for key, value in changes.items()}


def _nest_mapping(overrides: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Expand the dotted keys of `overrides` into nested dicts, and convert its values to YAML's types."""
    settings: dict[str, Any] = {}
    for name, value in overrides.items():
        key = f"{prefix}{name}"
        if key in DATA_KEYS:
            value = to_entries(key, value)
        elif isinstance(value, Mapping):
            value = _nest_mapping(value, f"{key}.")
        else:
            value = _to_yaml_value(key, value)
        key_path = [name] if prefix in CLASS_KEYED_PREFIXES else str(name).split(".")
        settings = merge_settings(settings, _nest_value(key_path, value))
    return settings


def _to_yaml_value(key: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [_to_yaml_value(key, item) for item in value]
    if isinstance(value, Mapping):
        return {name: _to_yaml_value(key, item) for name, item in value.items()}
    if value is None or isinstance(value, str | int | float | PathLike):
        return fspath(value) if isinstance(value, PathLike) else value
    if key.startswith("data.") and key.count(".") == 1:
        return value  # validation reports whether the key or the value is invalid
    hint = "Pass a module as dirl.fit(recipe, backbone=...)" if key == "model.backbone" else "Pass a number or a string"
    raise DirlError(f"{key}: a recipe cannot hold a {type(value).__name__}. {hint}.")


def _nest_value(key_path: list[str], value: Any) -> dict[str, Any]:
    name, *rest = key_path
    return {name: _nest_value(rest, value) if rest else value}


def format_overrides(values: Mapping[str, Any]) -> str:
    """Return `values`, by dotted key, as the overrides that a user would type."""
    return " ".join(f"{key}={format_value(value)}" for key, value in values.items())


def format_value(value: Any) -> str:
    if isinstance(value, tuple):
        return f"[{','.join(map(format_value, value))}]"
    return f"{value:g}" if isinstance(value, float) else str(value)

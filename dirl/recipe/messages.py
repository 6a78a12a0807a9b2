"""Format a pydantic validation error as one line that names the key and the fix."""

import re
from collections.abc import Iterator

from pydantic import BaseModel, ValidationError

from dirl.errors import format_choices, format_suggestion


def format_validation_error(error: ValidationError, schema: type[BaseModel], prefix: str = "") -> str:
    """Return a message for the most informative failure in `error`. `prefix` is the key of `schema`, as in `model.`."""
    # A misspelt required key is reported as both unknown and missing, and the former is more informative.
    details = min(error.errors(), key=lambda details: details["type"] != "extra_forbidden")
    key = prefix + ".".join(str(part) for part in details["loc"] if _is_key(part))
    if details["type"] == "extra_forbidden":
        return f"Unknown key '{key}'. {_suggest_key(key, list(_iterate_keys(schema, prefix)))}"
    if details["type"] == "missing" and isinstance(details["loc"][-1], str):
        key = "data.source" if key == "data" else key
        return f"{key} is not set. Add it to the recipe, or pass {key}=..."
    if details["type"] == "value_error":
        return f"{key}: {details['msg'].removeprefix('Value error, ').rstrip('.')}."
    if details["type"] == "model_type":
        return f"{key} is a section. Set one of its keys, as in {key}.KEY=VALUE."
    return f"{key}: {details['msg'].replace('Input', 'the value')}, not {details['input']!r:.60}."


def _is_key(part: str | int) -> bool:
    """Return whether `part` of an error's location is a key, rather than a list index or a member of a union."""
    return isinstance(part, str) and not re.fullmatch(r"str|int|float|bool|constrained-.*|.*\[.*", part)


def _iterate_keys(schema: type[BaseModel], prefix: str) -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _iterate_keys(field.annotation, f"{prefix}{name}.")


def _suggest_key(unknown_key: str, valid_keys: list[str]) -> str:
    section, dot, name = unknown_key.rpartition(".")
    siblings = [key.rpartition(".")[2] for key in valid_keys if key.rpartition(".")[0] == section]
    if same_name_keys := [key for key in valid_keys if key.endswith(f".{name}")]:
        return f"Did you mean '{same_name_keys[0]}'?"
    if not siblings:
        return "This component takes no options: remove the key."
    if format_suggestion(name, siblings):
        return format_suggestion(unknown_key, [section + dot + sibling for sibling in siblings]).strip()
    return format_choices(name, siblings)

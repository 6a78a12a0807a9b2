"""Find a backbone, head or term by name, in a registry or as `package.module:name`, and validate its options.

dirl passes a factory's leading positional parameters. The other parameters are its options in the recipe.
"""

import inspect
import sys
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from pydantic import ConfigDict, ValidationError, create_model

from dirl.errors import DirlError, format_choices
from dirl.recipe.messages import format_validation_error


def is_import_path(name: str) -> bool:
    """Return whether `name` has the form `package.module:name`."""
    return ":" in name


def find_factory[Component](
    key: str, name: str, registry: Mapping[str, Callable[..., Component]], extra_names: Iterable[str] = ()
) -> Callable[..., Component]:
    """Return the factory for `name`, the value of the recipe's `key`. Error messages also list `extra_names`."""
    if name in registry:
        return registry[name]
    if not is_import_path(name):
        choices = [*registry, *extra_names, "package.module:name"]
        raise DirlError(f"{key}: unknown name '{name}'. {format_choices(name, choices)}")
    # A console script, unlike `python -m`, does not search the working directory.
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))
    try:
        return resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise DirlError(
            f"{key}: cannot import '{name}' ({error}). Install its package, or run from the directory that contains it."
        ) from error


def validate_options(
    key: str, factory: Callable[..., Any], options: Mapping[str, Any], positional_count: int = 0
) -> dict[str, Any]:
    """Validate `options` against the signature of `factory`, after its first `positional_count` parameters.

    Scalar and tuple defaults are filled in, so that a stored recipe keeps its meaning when a default changes.
    """
    parameters = _get_parameters(factory)[positional_count:]
    fields: dict[str, Any] = {
        parameter.name: (
            Any if parameter.annotation is parameter.empty else parameter.annotation,
            ... if parameter.default is parameter.empty else parameter.default,
        )
        for parameter in parameters
        if parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY)
    }
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
    config = ConfigDict(extra="allow" if has_kwargs else "forbid", arbitrary_types_allowed=True, allow_inf_nan=False)
    schema = create_model("Options", __config__=config, **fields)
    try:
        validated = dict(schema.model_validate(options))
    except ValidationError as error:
        raise DirlError(format_validation_error(error, schema, f"{key}.")) from None
    return {
        name: value
        for name, value in validated.items()
        if name in options or isinstance(value, int | float | str | tuple)
    }


def _get_parameters(factory: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        return [*inspect.signature(factory, eval_str=True).parameters.values()]
    except NameError:  # An annotation names a type that is imported only under TYPE_CHECKING.
        parameters = inspect.signature(factory, annotation_format=Format.STRING).parameters
        return [parameter.replace(annotation=parameter.empty) for parameter in parameters.values()]

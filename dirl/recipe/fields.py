"""The field types of recipe keys, and the base class of every recipe section."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, WrapValidator, model_validator

from dirl.errors import format_choices
from dirl.recipe.in_memory import InMemoryEntry
from dirl.recipe.methods import METHODS

MAX_IMAGE_SIDE = 2048
# The grey level behind a transparent image, wherever it gets no random background.
BACKGROUND_GREY = 128


def _reject_true(value: Any) -> Any:
    # `false` is coerced to 0, which disables an option; `true` would be coerced to 1 degree or 1 label.
    if value is True:
        raise ValueError("expected a number, not 'true'")
    return value


def _validate_method_name(name: str) -> str:
    if name not in METHODS:
        raise ValueError(f"unknown method '{name}'. {format_choices(name, METHODS)}")
    return name


def to_pair(value: Any) -> Any:
    """Return a scalar `value` as `(value, value)`, and a sequence unchanged."""
    return value if isinstance(value, list | tuple) else (value, value)


def to_list(value: Any) -> Any:
    """Split a comma-separated string into a list, and replace a null `value` with an empty one."""
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value or []


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _validate_value_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if bounds[0] >= bounds[1]:
        raise ValueError("expected the black level and then the white level, as in [0, 4095]")
    return bounds


def validate_class_prior(value: Any) -> Any:
    """Check that `value` is null, `uniform`, or a list or dict of finite non-negative weights that are not all 0."""
    if value in (None, "uniform"):
        return value
    weights = list(value.values()) if isinstance(value, dict) else value if isinstance(value, list | tuple) else []
    if not all(type(weight) in (int, float) and 0 <= weight < float("inf") for weight in weights) or not any(weights):
        raise ValueError(
            "expected 'uniform', or a count or fraction of 0 or more for each class, as in {good: 95, dent: 5}"
        )
    return {str(name): weight for name, weight in value.items()} if isinstance(value, dict) else value


def _convert_path_to_str(value: Any) -> Any:
    return str(value) if isinstance(value, Path) else value


def _preserve_in_memory_entry(value: Any, validate: Callable[[Any], str]) -> str:
    return value if isinstance(value, InMemoryEntry) else validate(value)


NonNegativeNumber = Annotated[float, Field(ge=0), BeforeValidator(_reject_true)]
UnitInterval = Annotated[NonNegativeNumber, Field(le=1)]
RelativeSize = Annotated[UnitInterval, Field(ge=0.05)]
NonNegativeInteger = Annotated[int, Field(ge=0), BeforeValidator(_reject_true)]
PositiveInteger = Annotated[NonNegativeInteger, Field(ge=1)]
ImageSide = Annotated[NonNegativeInteger, Field(ge=8, le=MAX_IMAGE_SIDE)]
MethodName = Annotated[str, AfterValidator(_validate_method_name)]
PathString = Annotated[str, Field(min_length=1), BeforeValidator(_convert_path_to_str)]
DataEntries = Annotated[
    list[Annotated[PathString, WrapValidator(_preserve_in_memory_entry)]],
    Field(min_length=1),
    BeforeValidator(_wrap_in_list),
]
ValueRange = Annotated[tuple[float, float], AfterValidator(_validate_value_range)]
Effect = str | dict[str, dict[str, Any] | None]
FitMode = Literal["pad", "stretch", "crop"]
ClassPrior = Literal["uniform"] | dict[str, float] | list[float]


class BaseConfig(BaseModel):
    """An immutable section of a recipe, which rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _replace_null_section(cls, value: Any) -> Any:
        """Replace null with `{}`: YAML parses a section whose keys are all commented out as null."""
        return {} if value is None else value

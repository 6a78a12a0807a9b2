"""The recipe sections that configure augmentation: `augment` and `camera`."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dirl.recipe.fields import (
    BaseConfig,
    Effect,
    NonNegativeNumber,
    PathString,
    PositiveInteger,
    RelativeSize,
    UnitInterval,
    to_list,
    to_pair,
)

ZoomFactor = Annotated[NonNegativeNumber, Field(ge=0.05, le=4)]


class AugmentConfig(BaseConfig):
    """The `augment` section. An unset key may be adjusted to the data: see `dirl.autoconfig.data_defaults`."""

    at_most: Annotated[dict[str, Any], Field(exclude=True)] = {}
    flip: bool = False
    flip_vertical: bool = False
    invert: bool = False
    backdrop: Literal["keep", "remove"] = "keep"
    backgrounds: bool = True
    background_folder: PathString | None = None
    real_backgrounds: UnitInterval = 0
    clutter: UnitInterval = 0
    framing: Literal["free", "box"] = "free"
    resolution: Annotated[tuple[RelativeSize, RelativeSize], BeforeValidator(to_pair)] = (1, 1)
    object_size: Annotated[tuple[ZoomFactor, ZoomFactor], BeforeValidator(to_pair)] = (0.55, 0.95)
    object_rotation: Annotated[NonNegativeNumber, Field(le=360)] = 0
    recolour: Annotated[list[str], BeforeValidator(to_list)] = []
    object_shade: UnitInterval = 0.85
    rotation: Annotated[NonNegativeNumber, Field(le=360)] = 17
    scale: Annotated[NonNegativeNumber, Field(le=4)] = 0.3
    stretch: Annotated[NonNegativeNumber, Field(le=4)] = 0.2
    shear: UnitInterval = 0.25
    shift: UnitInterval = 0.1
    edges: Literal["reflect", "repeat"] = "reflect"
    grey: UnitInterval = 0.2
    colour: UnitInterval = 0.4
    contrast: UnitInterval = 0.5
    brightness: UnitInterval = 0.4
    thickness: UnitInterval = 0
    blur: UnitInterval = 0.4
    sharpen: UnitInterval = 0.2
    noise: UnitInterval = 0.4
    cutout: UnitInterval = 0.35
    strong_share: UnitInterval = 0.75
    weak: UnitInterval = 0.25

    @model_validator(mode="after")
    def _apply_limits_as_defaults(self) -> Self:
        """Use the values in `at_most` as defaults. They do not count as set, so they may still be reduced."""
        if self.at_most:
            limits = AugmentConfig.model_validate(self.at_most)
            vars(self).update({key: getattr(limits, key) for key in self.at_most.keys() - self.model_fields_set})
        return self


class CameraConfig(BaseConfig):
    """The `camera` section."""

    effects: Annotated[list[Effect], BeforeValidator(to_list)] = []
    share: UnitInterval = 0.5
    pool: PositiveInteger = 2048

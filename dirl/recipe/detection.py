"""The `detection` section of a recipe, which applies if `task` is `detection`."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, WrapValidator

from dirl.recipe.fields import BaseConfig, ImageSide, NonNegativeInteger, PositiveInteger, UnitInterval, to_pair


def _validate_size_range(bounds: tuple[float, float]) -> tuple[float, float]:
    if not 0 < bounds[0] <= bounds[1]:
        raise ValueError("expected the smallest and then the largest size, both above 0, as in [0.05, 0.3]")
    return bounds


# `auto` and null are synonyms.
_ACCEPTS_AUTO = WrapValidator(lambda value, validate: None if value in ("auto", None) else validate(value))
ImageSize = Annotated[tuple[ImageSide, ImageSide], BeforeValidator(to_pair)]
SizeRange = Annotated[tuple[UnitInterval, UnitInterval], AfterValidator(_validate_size_range)]


class DetectionConfig(BaseConfig):
    """A key that is None is chosen from the device and the data. Sizes are (height, width)."""

    frame_size: Annotated[ImageSize | None, _ACCEPTS_AUTO] = None
    proposal_size: Annotated[ImageSize | None, _ACCEPTS_AUTO] = None
    # The range of a box's longer side, as a fraction of the frame's longer side.
    object_size: Annotated[SizeRange | None, _ACCEPTS_AUTO] = None
    boxes: Annotated[PositiveInteger, Field(le=1000)] = 24
    threshold: UnitInterval = 0.5
    width: Annotated[PositiveInteger, Field(multiple_of=8)] = 128
    objects: Annotated[PositiveInteger, Field(le=100)] = 14
    scenes: Annotated[PositiveInteger | None, _ACCEPTS_AUTO] = None
    cached_scenes: Annotated[NonNegativeInteger | None, _ACCEPTS_AUTO] = None
    frames: Annotated[PositiveInteger | None, _ACCEPTS_AUTO] = None

"""The `render` section of a recipe, which configures the rendering of meshes."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from dirl.recipe.fields import BaseConfig, ImageSide, NonNegativeInteger, NonNegativeNumber, PositiveInteger, to_pair

Elevation = Annotated[float, Field(ge=-90, le=90)]


class RenderConfig(BaseConfig):
    views: Annotated[PositiveInteger, Field(le=100_000)] | None = None
    size: ImageSide | None = None
    up: Literal["x", "y", "z", "-x", "-y", "-z"] | None = None
    resting: bool = False
    elevation: Annotated[tuple[Elevation, Elevation], BeforeValidator(to_pair)] | None = None
    roll: Annotated[NonNegativeNumber, Field(le=180)] = 15
    colours: Literal["auto", "own", "random"] = "auto"
    scale: Literal["auto", "shared", "each"] = "auto"
    distractors: Annotated[NonNegativeInteger, Field(le=2000)] = 0
    seed: Annotated[NonNegativeInteger, Field(lt=2**32)] = 0

    @model_validator(mode="after")
    def _validate_orientation(self) -> Self:
        if self.up and self.resting:
            raise ValueError("render.up and render.resting both define a mesh's orientation. Set only one of them")
        if self.elevation and not (self.up or self.resting):
            raise ValueError("render.elevation is measured from the ground plane. Also set render.up or render.resting")
        if self.elevation and self.elevation[0] > self.elevation[1]:
            raise ValueError("render.elevation must list the lowest elevation and then the highest")
        return self

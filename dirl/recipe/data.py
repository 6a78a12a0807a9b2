"""The `data` section of a recipe."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from dirl.errors import format_choices
from dirl.recipe.fields import (
    BaseConfig,
    ClassPrior,
    DataEntries,
    FitMode,
    ImageSide,
    NonNegativeInteger,
    PositiveInteger,
    UnitInterval,
    ValueRange,
    to_pair,
    validate_class_prior,
)

# The roles of a table's columns. `xywh` and `xyxy` are a whole box in one cell. `degrees` and `radians` rotate a box.
Column = Literal[
    "path", "label", "frame", "split", "x", "y", "w", "h", "x2", "y2", "cx", "cy", "xywh", "xyxy", "degrees", "radians"
]
# The modules of `dirl.data.formats` that read annotations. The first that matches an entry reads it.
ANNOTATION_FORMATS = [
    "replicator",
    "bop",
    "unity",
    "labelme",
    "label_studio",
    "createml",
    "paligemma",
    "datumaro",
    "coco",
    "cvat",
    "voc",
    "voc_masks",
    "yolo",
    "keras_yolo",
    "roboflow_csv",
    "imagefolder",
]


def _validate_format_name(name: str) -> str:
    if name not in (names := ["auto", "folder", "named_files", *sorted(ANNOTATION_FORMATS)]):
        raise ValueError(f"unknown format '{name}'. {format_choices(name, names)}")
    return name


# The value of `data.source_format` or `data.target_format`.
FormatName = Annotated[str, AfterValidator(_validate_format_name)]


class BoxConfig(BaseConfig):
    margin: UnitInterval = 0.1
    min_size: PositiveInteger = 8
    max_occlusion: UnitInterval = 0.8


class DataConfig(BaseConfig):
    source: DataEntries
    target: DataEntries | None = None
    labelled: DataEntries | None = None
    negatives: DataEntries | None = None
    shots: NonNegativeInteger = 0
    test: DataEntries | None = None
    class_prior: Annotated[ClassPrior | None, BeforeValidator(validate_class_prior)] = None
    image_size: Annotated[tuple[ImageSide, ImageSide], BeforeValidator(to_pair)] = (32, 32)
    fit: FitMode = "pad"
    grey: Literal["auto", True, False] = "auto"
    source_format: FormatName = "auto"
    target_format: FormatName = "auto"
    source_include: str | None = None
    target_include: str | None = None
    source_range: ValueRange | None = None
    target_range: ValueRange | None = None
    target_region: tuple[NonNegativeInteger, NonNegativeInteger, PositiveInteger, PositiveInteger] | None = None
    boxes: BoxConfig = BoxConfig()
    columns: dict[Column, str] = {}
    class_names: dict[str, str | None] = {}
    descriptions: dict[str, str] = {}
    max_frames: PositiveInteger = 1000
    depth: Literal["auto", True, False] = "auto"
    alpha: Literal["auto", "transparency", "ignore"] = "auto"
    skip_bad: bool = False

    def get_entries(self, key: str) -> list[str]:
        """Return the paths and data set names under `key`, such as `data.source`."""
        return getattr(self, key.removeprefix("data.")) or []

    @model_validator(mode="after")
    def _validate_label_source(self) -> Self:
        if self.shots and self.labelled:
            raise ValueError("data.shots and data.labelled both supply real labels. Set data.shots=0")
        if self.shots and not self.target:
            raise ValueError("data.shots draws labels from data.target. Set data.target, or data.shots=0")
        return self

"""The recipe sections that configure the model and its training."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from dirl.recipe.fields import (
    BaseConfig,
    NonNegativeInteger,
    NonNegativeNumber,
    PathString,
    PositiveInteger,
    UnitInterval,
    to_list,
)


class DcnetConfig(BaseConfig):
    """The options of a decoupled layer, under `model.dcnet`."""

    magnitude: Literal["sphere", "ball", "tanh", "linear", "segmented", "log", "mixed"] = "tanh"
    angular: Literal["linear", "cosine", "sigmoid", "square_cosine"] = "cosine"
    weighting: Literal["none", "linear", "joint", "separate"] = "none"
    alpha: Annotated[NonNegativeNumber, Field(gt=0)] = 1.0
    beta: NonNegativeNumber = 0.5
    k: Annotated[NonNegativeNumber, Field(gt=0)] = 0.3
    learn: Annotated[list[Literal["radius", "alpha", "beta", "k"]], BeforeValidator(to_list)] = ["radius"]
    project_every: NonNegativeInteger = 100
    weighted_gradients: bool = False
    orthonormality: NonNegativeNumber = 5e-6


class ModelConfig(BaseConfig):
    backbone: str = "convnet"
    backbone_options: dict[str, Any] = {}
    width: PositiveInteger | None = None
    pretrained: bool | None = None
    weights: PathString | None = None
    frozen: Literal["auto", True, False] = False
    trained_blocks: PositiveInteger | None = None
    decouple: bool = False
    dcnet: DcnetConfig = DcnetConfig()
    normalise: Literal["auto", "channel", "image", "fixed", "none"] = "auto"
    pool: Literal["auto", "own", "centre", "layout", "colour", "layout_colour"] = "own"
    features: PositiveInteger = 64
    feature_norm: bool = True
    head: str = "linear"
    head_options: dict[str, Any] = {}


class TermConfig(BaseConfig):
    """One entry of `terms`. Keys other than `weight` and `loss` are options of the loss."""

    model_config = ConfigDict(extra="allow")

    weight: NonNegativeNumber | None = None
    loss: str | None = None


class PseudoLabelConfig(BaseConfig):
    enabled: bool = True
    threshold: UnitInterval = 0.97
    starved: UnitInterval = 0.0
    neighbours: NonNegativeInteger = 0
    rounds: PositiveInteger | None = None
    names: bool = False
    balance: Annotated[NonNegativeNumber, Field(le=4)] = 0.5


class FrozenConfig(BaseConfig):
    views: NonNegativeInteger = 0
    images: PositiveInteger = 20_000


class BatchSizeConfig(BaseConfig):
    source: Annotated[NonNegativeInteger, Field(ge=2)] = 64
    labelled: PositiveInteger = 16
    unlabelled: PositiveInteger = 64


class TrainConfig(BaseConfig):
    steps: PositiveInteger = 5000
    seed: Annotated[NonNegativeInteger, Field(lt=2**32)] = 0
    device: str = "auto"
    precision: Literal["auto", "bf16", "fp32"] = "auto"
    cuda_graph: bool = True
    fuse: Literal["auto", True, False] = "auto"
    batch: BatchSizeConfig = BatchSizeConfig()
    lend: Annotated[UnitInterval, Field(lt=1)] = 0.0
    focus: UnitInterval = 0.0
    optimiser: Literal["adamw", "muon", "sgd"] = "adamw"
    lr: Annotated[NonNegativeNumber, Field(gt=0)] = 5e-3
    pretrained_lr: Annotated[NonNegativeNumber, Field(gt=0)] | None = None
    weight_decay: NonNegativeNumber = 0.05
    clip_norm: Annotated[NonNegativeNumber, Field(gt=0)] | None = None
    schedule: Literal["cosine", "trapezoid", "constant"] = "cosine"
    warmup: UnitInterval = 0.05
    delay: UnitInterval = 0.0
    early_stopping: bool = False
    ramp: UnitInterval = 0.5
    average: UnitInterval = 0.02
    checkpoint_seconds: NonNegativeNumber = 60


class LogConfig(BaseConfig):
    curve_points: PositiveInteger = 50
    snapshots: Annotated[NonNegativeInteger, Field(le=100)] = 5
    embedded: Annotated[NonNegativeInteger, Field(ge=10, le=5000)] = 500
    report: bool = True

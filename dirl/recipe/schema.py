"""The recipe: every key, with its type, range and default."""

from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from dirl.errors import format_choices
from dirl.recipe.augment import AugmentConfig, CameraConfig
from dirl.recipe.auto_keys import extract_auto_keys, validate_auto_key
from dirl.recipe.data import DataConfig
from dirl.recipe.detection import DetectionConfig
from dirl.recipe.fields import BaseConfig, MethodName, PathString, to_list
from dirl.recipe.methods import METHODS, TERMS, is_additional_term
from dirl.recipe.render import RenderConfig
from dirl.recipe.training import FrozenConfig, LogConfig, ModelConfig, PseudoLabelConfig, TermConfig, TrainConfig


class Recipe(BaseConfig):
    """All the settings of one run. `dirl.load_recipe` builds one from a YAML file."""

    name: Annotated[str, Field(pattern=r"^[^/\\]+$")] = "run"
    task: Annotated[Literal["classification", "detection"], Field(exclude_if=lambda task: task == "classification")] = (
        "classification"
    )
    data: DataConfig
    method: MethodName = "dirl"
    baselines: Annotated[list[MethodName], BeforeValidator(to_list)] = []
    terms: dict[str, TermConfig] = {}
    pseudo_labels: PseudoLabelConfig = PseudoLabelConfig()
    model: ModelConfig = ModelConfig()
    detection: Annotated[DetectionConfig, Field(exclude_if=lambda config: config == DetectionConfig())] = (
        DetectionConfig()
    )
    frozen: FrozenConfig = FrozenConfig()
    render: RenderConfig = RenderConfig()
    augment: AugmentConfig = AugmentConfig()
    camera: CameraConfig = CameraConfig()
    train: TrainConfig = TrainConfig()
    log: LogConfig = LogConfig()
    output: PathString | None = None
    # The numeric keys that were given as `auto`. A resolved recipe has none.
    auto_keys: Annotated[
        list[Annotated[str, AfterValidator(validate_auto_key)]], Field(exclude_if=lambda keys: not keys)
    ] = []

    @model_validator(mode="before")
    @classmethod
    def _extract_auto_keys(cls, settings: Any) -> Any:
        return extract_auto_keys(settings) if isinstance(settings, dict) else settings

    @field_validator("terms")
    @classmethod
    def _validate_term_names(cls, terms: dict[str, TermConfig]) -> dict[str, TermConfig]:
        for name, term in terms.items():
            if name not in TERMS and term.loss is None:
                raise ValueError(
                    f"unknown term '{name}'. {format_choices(name, TERMS)} A custom term needs terms.{name}.loss"
                )
        return terms

    @model_validator(mode="after")
    def _validate_task(self) -> Self:
        if self.task != "detection" and self.detection != DetectionConfig():
            raise ValueError("the detection keys apply only to a detector. Start from recipes/detection.yaml")
        return self

    def get_method_terms(self) -> dict[str, TermConfig]:
        """Return the method's terms and the recipe's additional ones, each with its weight and loss filled in."""
        names = [*METHODS[self.method].terms, *filter(is_additional_term, self.terms)]
        resolved = {}
        for name in names:
            term = self.terms.get(name, TermConfig())
            default_weight = TERMS[name].weight if name in TERMS else 1.0
            weight = default_weight if term.weight is None else term.weight
            resolved[name] = term.model_copy(update={"weight": weight, "loss": term.loss or name})
        return resolved

    def replace_values(self, values: Mapping[str, Any]) -> Recipe:
        """Return a copy of this recipe with `values`, whose keys have the form SECTION.NAME. They are not validated."""
        sections: dict[str, BaseConfig] = {}
        for key, value in values.items():
            section, name = key.split(".")
            sections[section] = sections.get(section, getattr(self, section)).model_copy(update={name: value})
        return self.model_copy(update=sections)

    def get_value(self, key: str) -> Any:
        """Return the value of `key`, which has the form SECTION.NAME."""
        return attrgetter(key)(self)

    def make_baseline(self, method: str) -> Recipe:
        """Return a copy of this recipe that trains with `method`, without additional terms or baselines."""
        terms = {name: term for name, term in self.terms.items() if not is_additional_term(name)}
        return self.model_copy(update={"method": method, "baselines": [], "terms": terms})

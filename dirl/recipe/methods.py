"""A method is a named set of weighted terms. The terms themselves are in `dirl.adapt`."""

from typing import NamedTuple


class BuiltInTerm(NamedTuple):
    path: str  # an import path, so that a recipe is validated without importing torch
    weight: float


class Method(NamedTuple):
    title: str
    terms: tuple[str, ...]


TERMS = {
    "source": BuiltInTerm("dirl.adapt.classification:SourceClassification", 1.0),
    "labelled": BuiltInTerm("dirl.adapt.classification:LabelledClassification", 0.5),
    "marginal": BuiltInTerm("dirl.adapt.marginal:MarginalTerm", 0.1),
    "conditional": BuiltInTerm("dirl.adapt.conditional:ConditionalTerm", 0.1),
    "triplet": BuiltInTerm("dirl.adapt.triplet:TripletTerm", 0.3),
    "consistency": BuiltInTerm("dirl.adapt.consistency:Consistency", 1.0),
    "dann": BuiltInTerm("dirl.adapt.dann:DannTerm", 0.1),
    "cdan": BuiltInTerm("dirl.adapt.cdan:CdanTerm", 0.1),
    "mcc": BuiltInTerm("dirl.adapt.mcc:MccTerm", 1.0),
    "mme": BuiltInTerm("dirl.adapt.mme:MmeTerm", 0.1),
}

METHODS = {
    "dirl": Method("DIRL", ("source", "labelled", "marginal", "conditional", "triplet", "consistency")),
    "source_only": Method("simulation only", ("source",)),
    "source_target": Method("simulation + real labels", ("source", "labelled")),
    "dann": Method("DANN", ("source", "labelled", "dann")),
    "cdan": Method("CDAN", ("source", "labelled", "cdan")),
    "mcc": Method("MCC", ("source", "labelled", "mcc")),
    "mme": Method("MME", ("source", "labelled", "mme")),
    "fixmatch": Method("FixMatch", ("source", "labelled", "consistency")),
}


def is_additional_term(term: str) -> bool:
    """Return whether listing `term` under `terms` enables it. For a term of any method, that only sets its options."""
    return not any(term in method.terms for method in METHODS.values())

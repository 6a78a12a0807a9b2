"""The role of a data input: source, target, labelled, test, or a command's argument."""

from typing import NamedTuple


class Role(NamedTuple):
    """The options that determine how an input is read, and its name in messages."""

    name: str  # a recipe key, or a command's argument
    real: bool = True
    split: str = "test"  # the default split of a named data set
    only_labelled: bool = False  # rows with an empty label are skipped
    requires_labels: bool = False  # an input without labels is an error
    in_recipe: bool = False  # a message may suggest a recipe key as the remedy
    every_frame: bool = False  # long videos are not subsampled

    @property
    def include_key(self) -> str:
        return "data.target_include" if self.real else "data.source_include"

    @property
    def format_key(self) -> str:
        return "data.target_format" if self.real else "data.source_format"

    @property
    def range_key(self) -> str:
        return "data.target_range" if self.real else "data.source_range"


SOURCE = Role("data.source", real=False, split="train", requires_labels=True, in_recipe=True)
TARGET = Role("data.target", split="train", in_recipe=True)
LABELLED = Role("data.labelled", split="train", only_labelled=True, requires_labels=True, in_recipe=True)
NEGATIVES = Role("data.negatives", split="train", in_recipe=True)
TEST = Role("data.test", requires_labels=True, in_recipe=True)

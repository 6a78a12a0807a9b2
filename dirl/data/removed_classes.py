"""Classes that `data.class_names` maps to unknown. Their source images are negatives, and not a class."""

from dataclasses import replace

import numpy as np

from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL, list_class_names, rename_classes
from dirl.data.formats.names import clean_label
from dirl.data.sample_set import SampleSet
from dirl.recipe.data import DataConfig


def list_removed_classes(config: DataConfig) -> list[str]:
    """Return the labels that `config.class_names` maps to unknown."""
    return [clean_label(old) or old for old, new in config.class_names.items() if new == UNKNOWN_LABEL]


def keep_removed_labels(config: DataConfig) -> DataConfig:
    """Return `config` without its mappings to unknown, to read the source for `split_removed_classes`."""
    class_names = {old: new for old, new in config.class_names.items() if new != UNKNOWN_LABEL}
    return config.model_copy(update={"class_names": class_names})


def split_removed_classes(source: SampleSet, config: DataConfig) -> tuple[SampleSet, SampleSet]:
    """Return `source` without the removed classes, and their images with the label `UNKNOWN`.

    If `source` has a class that is named unknown, the removed classes are merged into it instead.
    """
    samples = rename_classes(source.samples, dict.fromkeys(list_removed_classes(config), UNKNOWN_LABEL))
    is_removed = np.array([sample.label == UNKNOWN_LABEL for sample in samples], bool)
    is_removed &= UNKNOWN_LABEL not in list_class_names(source.samples)
    source = replace(source, samples=samples)
    removed = source.take(np.flatnonzero(is_removed))
    return source.take(np.flatnonzero(~is_removed)), replace(removed, labels=np.full(len(removed), UNKNOWN))

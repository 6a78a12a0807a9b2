"""Pseudo-labels for unlabelled real images, from their neighbour graph. A step reads only a `Labeller`'s buffers."""

from collections.abc import Sequence

from dirl.pseudo_labels.labeller import Labeller
from dirl.pseudo_labels.neighbours import NeighbourLabeller
from dirl.pseudo_labels.open_set import OpenSetLabeller
from dirl.pseudo_labels.self_training import SelfTrainingLabeller
from dirl.recipe.training import PseudoLabelConfig


def build_labeller(
    config: PseudoLabelConfig,
    class_count: int,
    prior: Sequence[float] | None,
    image_count: int,
    is_needed: bool,
    is_open_set: bool = False,
) -> Labeller:
    """Return the labeller for `image_count` target images. Unless it `is_needed` by a term, it labels nothing."""
    labeller_class = (
        NeighbourLabeller if config.neighbours else OpenSetLabeller if is_open_set else SelfTrainingLabeller
    )
    return (labeller_class if is_needed and config.enabled else Labeller)(config, class_count, prior, image_count)

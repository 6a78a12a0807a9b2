"""The interface of a labeller: a table of pseudo-labels that a step reads, and that `update` rewrites."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor, nn

from dirl.recipe.training import PseudoLabelConfig


class LabelledFeatures(NamedTuple):
    features: Tensor  # [N, C]
    labels: Tensor  # [N]: −1 for no label, and `UNKNOWN` for none of the classes


class DomainFeatures(NamedTuple):
    """A backbone's features for all the training images, on the CPU."""

    source: LabelledFeatures
    real: LabelledFeatures  # each distinct real image once
    target_rows: Tensor  # [T]: the row of each target image in `real`
    names: Tensor | None = None  # [K, C]: the text embedding of each class's name, in the backbone's space


class RealOutputs(NamedTuple):
    """A model's outputs for a sample of the real images."""

    logits: Tensor  # [N, K], on the model's device
    real: LabelledFeatures  # the backbone's features, on the model's device
    target_rows: Tensor  # [T], on the CPU: the row of each target image in `real`, or −1 if it was not sampled


class GraphLabels(NamedTuple):
    probabilities: Tensor  # [N, K]
    novelty: Tensor  # [N]: above 1 for an image of none of the classes


class LabellerInputs(Protocol):
    """What a labeller may read at the start of a round. Each method runs the current model, so it is slow."""

    @property
    def progress(self) -> float:
        """The fraction of the run's steps that are done."""

    @property
    def source_proportions(self) -> Tensor:
        """[K], on the CPU: the class proportions of the source rows in this round."""

    def extract_domain_features(self) -> DomainFeatures: ...

    def infer_real_images(self) -> RealOutputs: ...


def compute_class_proportions(prior: Sequence[float] | None, class_count: int) -> Tensor:
    """Return `prior` as proportions [K], or uniform ones if it is None."""
    return nn.functional.normalize(torch.tensor(prior or [1] * class_count).float(), p=1, dim=0)


class Labeller(nn.Module):
    """The pseudo-labels of `image_count` target images. This base class accepts none."""

    is_active = False
    # Whether it relabels in every round. Only then may the sampler draw classes and images unevenly.
    is_iterative = False
    expected: Tensor  # [K]: the class prior
    labels: Tensor  # [T]: −1 where none is accepted
    class_proportions: Tensor  # [K]: of the target, as a step samples it
    readiness: Tensor  # 0 until `class_proportions` is estimated or given, then 1
    offsets: Tensor  # [K]: added to the logits that the pseudo-labels train
    sampling_weights: Tensor  # [T]
    graph_labels: GraphLabels | None = None  # of the distinct real images, if the last `update` computed them

    def __init__(
        self, config: PseudoLabelConfig, class_count: int, prior: Sequence[float] | None, image_count: int
    ) -> None:
        super().__init__()
        self.config, self.class_count, self.prior = config, class_count, prior
        expected = compute_class_proportions(prior, class_count)
        self.register_buffer("expected", expected, persistent=False)
        self.register_buffer("labels", torch.full((image_count,), -1))
        self.register_buffer("class_proportions", expected.clone())
        self.register_buffer("readiness", torch.tensor(float(not self.is_active or prior is not None)))
        self.register_buffer("offsets", torch.zeros(class_count))
        self.register_buffer("sampling_weights", torch.ones(image_count))

    def is_due(self, step: int, first_step: int) -> bool:
        """Return whether to call `update` in the round that starts at `step`. Labelling starts at `first_step`."""
        return False

    def update(self, inputs: LabellerInputs) -> None:
        """Recompute the buffers from `inputs`, in place, as a CUDA graph continues to read the same tensors."""

    def set_labels(self, labels: Tensor, class_counts: Tensor) -> None:
        """Store `labels` [T], and the proportions of `class_counts` [K]."""
        self.labels.copy_(labels)
        self.class_proportions.copy_(nn.functional.normalize(class_counts + 1e-3, p=1, dim=0))
        self.readiness.fill_(1)

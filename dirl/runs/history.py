"""The training history of one method: its scalar curves, and its first and last embeddings."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dirl.metrics.embedding_sample import Embedding
from dirl.runs.serialised_names import CURVES_PREFIX, FEATURES_PREFIX, PREDICTIONS_PREFIX

Curves = dict[str, list[tuple[int, float]]]


@dataclass
class History:
    curves: Curves = field(default_factory=dict)  # each scalar's steps and values, by TensorBoard tag
    embeddings: dict[str, Embedding] = field(default_factory=dict)  # of the embedding sample: `first` and `last`

    def add_scalars(self, values: Mapping[str, Tensor], step: int) -> None:
        """Append `values` at `step` to the curves. Vectors and NaN values are skipped."""
        for tag, value in values.items():
            if not value.ndim and not value.isnan():
                self.curves.setdefault(tag, []).append((step, float(value)))

    def state_dict(self) -> dict[str, Tensor]:
        state = {
            f"{CURVES_PREFIX}/{tag}": torch.tensor(points, dtype=torch.float64) for tag, points in self.curves.items()
        }
        for name, embedding in self.embeddings.items():
            state[f"{FEATURES_PREFIX}/{name}"] = torch.from_numpy(embedding.features)
            state[f"{PREDICTIONS_PREFIX}/{name}"] = torch.from_numpy(embedding.predictions)
        return state

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> History:
        history = cls()
        for key, tensor in state.items():
            prefix, _, name = key.partition("/")
            if prefix == CURVES_PREFIX:
                history.curves[name] = [(int(step), value) for step, value in tensor.tolist()]
            elif prefix == FEATURES_PREFIX:
                history.embeddings[name] = Embedding(tensor.numpy(), state[f"{PREDICTIONS_PREFIX}/{name}"].numpy())
        return history

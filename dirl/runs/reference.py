"""The statistics and samples of the training data that a run stores, for novelty, shift and later adaptation."""

from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dirl.data.domains import Domains
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import sample_balanced_rows
from dirl.data.samples import Indices
from dirl.inference.novelty import NoveltyScorer, is_unknown
from dirl.metrics.domain_outputs import DomainOutputs
from dirl.metrics.thumbnails import create_thumbnails
from dirl.runs.serialised_names import NOVELTY_KEYS, REFERENCE_KEYS

SOURCE_IMAGE_COUNT, MIN_IMAGES_PER_CLASS = 500, 2


@dataclass(frozen=True)
class Reference:
    """The contents of reference.safetensors."""

    novelty: NoveltyScorer
    source_features: Tensor  # [S, D]
    source_labels: Tensor  # [S]
    source_predictions: Tensor  # [S]
    source_thumbnails: Tensor  # [S, side, side, 3]
    labelled_digests: Tensor  # of the real images whose labels were trained on
    # [S, 2, C]: the backbone features of each source image, then of a real image that is predicted as its class.
    kept_pooled: Tensor = field(default_factory=lambda: torch.empty(0, 2, 0))

    @classmethod
    def from_outputs(cls, outputs: DomainOutputs, domains: Domains) -> Reference:
        source = outputs.source
        rows = sample_balanced_rows(
            source.split.labels, max(SOURCE_IMAGE_COUNT, MIN_IMAGES_PER_CLASS * len(domains.classes))
        )
        pooled = source.outputs.pooled[rows]
        return cls(
            outputs.novelty,
            source.outputs.features[rows],
            torch.from_numpy(source.split.labels[rows]),
            source.outputs.logits[rows].argmax(dim=1),
            torch.from_numpy(create_thumbnails(source.split.images.take(rows))),
            torch.from_numpy(domains.real_labels.images.records["digest"].astype(np.int64)),
            torch.stack([pooled, _substitute_real_features(pooled, source.split.labels[rows], outputs)], dim=1),
        )

    @classmethod
    def create_empty(cls) -> Reference:
        """Return a reference with no images, for which novelty is NaN and no shift is measured."""
        features, indices = torch.empty(0, 0), torch.empty(0, dtype=torch.int64)
        return cls(NoveltyScorer(), features, indices, indices, torch.empty(0, 1, 1, 3, dtype=torch.uint8), indices)

    @classmethod
    def from_state_dict(cls, state: dict[str, Tensor]) -> Reference:
        """Invert `state_dict`. An unknown key raises `KeyError`, and a missing required key raises `TypeError`."""
        if unknown_keys := state.keys() - {*NOVELTY_KEYS.values(), *REFERENCE_KEYS.values()}:
            raise KeyError(min(unknown_keys))
        novelty = NoveltyScorer(**{name: state[key] for name, key in NOVELTY_KEYS.items() if key in state})
        return cls(novelty, **{name: state[key] for name, key in REFERENCE_KEYS.items() if key in state})

    def state_dict(self) -> dict[str, Tensor]:
        state = {NOVELTY_KEYS[name]: tensor for name, tensor in vars(self.novelty).items()}
        return state | {REFERENCE_KEYS[name]: tensor for name, tensor in vars(self).items() if name != "novelty"}

    def compute_held_out_mask(self, images: ImageStore) -> NDArray[np.bool_]:
        """Return a mask [N] of the `images` whose labels the run did not train on."""
        return ~np.isin(images.records["digest"].astype(np.int64), self.labelled_digests.numpy())


def _substitute_real_features(pooled: Tensor, labels: Indices, outputs: DomainOutputs) -> Tensor:
    """Return `pooled` [S, C] with each row replaced by the features of a real image of its class, if there is one."""
    pooled = pooled.clone()
    if real := outputs.real:
        predictions = np.where(is_unknown(outputs.novelty(real.outputs).numpy()), -1, real.predictions)
        for label in np.intersect1d(labels, predictions):
            source_rows, rows = np.flatnonzero(labels == label), np.flatnonzero(predictions == label)
            evenly_spaced_rows = rows[np.arange(len(source_rows)) * len(rows) // len(source_rows)]
            pooled[source_rows.tolist()] = real.outputs.pooled[evenly_spaced_rows.tolist()]
    return pooled

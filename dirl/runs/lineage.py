"""The images that a run and its ancestors trained on, and their overlap with the images that are to be scored."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.decoding.sample_decoder import Framing, decode_samples, get_decoding_order
from dirl.data.decoding.value_range import ValueScale
from dirl.data.image_store import compute_pixel_digest
from dirl.data.sample_set import SampleSet
from dirl.data.samples import Box, Sample
from dirl.recipe.data import DataConfig
from dirl.recipe.fields import FitMode
from dirl.runs.serialised_names import LINEAGE_KEYS, build_model_config

DIGEST_DTYPE = np.dtype("<u8")


class TrainingOverlap(NamedTuple):
    """Masks [N] of the images that were in each training split of any run in a lineage."""

    labelled: NDArray[np.bool_]
    target: NDArray[np.bool_]
    source: NDArray[np.bool_]


class TrainingImages(BaseModel):
    """The pixel digests of one run's training splits, and the decoding settings that those digests depend on."""

    model_config = build_model_config(LINEAGE_KEYS)
    image_size: tuple[int, int]
    fit: FitMode
    box_margin: float
    region: tuple[float, float, float, float] | None
    alpha: str
    preprocessing: Preprocessing
    # Arrays of DIGEST_DTYPE.
    labelled: bytes = b""
    target: bytes = b""
    source: bytes = b""

    @classmethod
    def from_digests(
        cls, config: DataConfig, preprocessing: Preprocessing, **digests_by_split: NDArray[np.uint64]
    ) -> TrainingImages:
        return cls(
            image_size=config.image_size,
            fit=config.fit,
            box_margin=config.boxes.margin,
            region=config.target_region,
            alpha=config.alpha,
            preprocessing=preprocessing,
            **{name: np.unique(digests).astype(DIGEST_DTYPE).tobytes() for name, digests in digests_by_split.items()},
        )

    @property
    def decoding(self) -> tuple[Framing, ValueScale]:
        region = Box(*self.region) if self.region else None
        framing = Framing(self.image_size, self.fit, self.box_margin, min_size=1, region=region, alpha=self.alpha)
        return framing, self.preprocessing.target_scale


class Lineage(BaseModel):
    """The contents of lineage.json. It includes every ancestor, so it remains valid if they are moved or deleted."""

    model_config = build_model_config(LINEAGE_KEYS)
    runs: list[TrainingImages] = []  # oldest first

    def find_overlap(self, split: SampleSet, config: DataConfig, preprocessing: Preprocessing) -> TrainingOverlap:
        """Return which images of `split`, which was decoded with `config` and `preprocessing`, the runs trained on.

        For a run with other decoding settings, `split` is decoded again with those, so that the digests are comparable.
        """
        overlap = TrainingOverlap(*np.zeros((len(TrainingOverlap._fields), len(split)), bool))
        digests_by_decoding = {
            TrainingImages.from_digests(config, preprocessing).decoding: split.images.records["digest"]
        }
        for run in self.runs:
            if (decoding := run.decoding) not in digests_by_decoding:
                digests_by_decoding[decoding] = _compute_digests(split.samples, *decoding)
            for mask, stored_digests in zip(overlap, (run.labelled, run.target, run.source), strict=True):
                mask |= np.isin(digests_by_decoding[decoding], np.frombuffer(stored_digests, DIGEST_DTYPE))
        return overlap


def _compute_digests(samples: list[Sample], framing: Framing, scale: ValueScale) -> NDArray[np.uint64]:
    """Return the pixel digests [N] of `samples`, with 0 for a sample that cannot be decoded with these settings."""
    digests, order = np.zeros(len(samples), DIGEST_DTYPE), get_decoding_order(samples)
    for row, result in zip(order, decode_samples([samples[row] for row in order], framing, scale), strict=True):
        if result.pixels is not None:
            digests[row] = compute_pixel_digest(result.pixels)
    return digests

"""The page that shows how two sets of images differ."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from dirl.data.sample_set import SampleSet
from dirl.metrics.accuracy import Z_95
from dirl.metrics.appearance import AppearanceDifference
from dirl.metrics.embedding_sample import Embedding, EmbeddingSample
from dirl.metrics.shift import Shift, normalise_features
from dirl.report.charts import HEIGHT, WIDTH
from dirl.report.feature_map import build_feature_map
from dirl.report.html import write_page
from dirl.runs.summary import CaptionedImage, StoredEmbeddingSample

PAIR_COUNT, IMAGE_SIDE, BIN_COUNT = 12, 160, 24
# The conventional threshold for a medium Cliff's delta, and the smallest visible difference in 8-bit levels.
MIN_EFFECT_SIZE, MIN_VISIBLE_DIFFERENCE = 0.33, 1.0
# For each property: the descriptions of a lower and a higher value, and the simulator settings that control it.
PROPERTY_DESCRIPTIONS = {
    "brightness": ("darker", "brighter", "the lights, the exposure or the background"),
    "contrast": ("lower in contrast", "higher in contrast", "the ambient light, the shadows or the background"),
    "saturation": ("duller in colour", "stronger in colour", "the materials or the background"),
    "warmth": ("bluer", "redder", "the colour of the light, or the white balance"),
    "tint": ("more magenta", "greener", "the colour of the light, or the white balance"),
    "sharpness": ("more blurred", "sharper", "the focus, the motion blur or the resolution"),
    "noise": ("smoother", "noisier", "the sensor noise, the fine texture or the samples per pixel"),
}
MEASURE_DESCRIPTIONS = {
    "energy_distance": "The domain gap: 0 for equal distributions. It does not saturate once the sets are separable",
    "energy_distance_error": "Its standard error",
    "proxy_a_distance": "The separability of the sets by a linear classifier: 0 is indistinguishable, 2 is separable",
    "silhouette_by_domain": "Near 0 where the sets overlap, and 1 where each is a tight cluster",
    "silhouette_by_class": "Near 1 where each class is a tight cluster, across both sets",
    "class_distance": "The distance between a class's means in the two sets, averaged over the classes",
    "knn_accuracy": "The accuracy on B of a nearest-neighbour classifier fitted on A",
}


class Histogram(NamedTuple):
    difference: AppearanceDifference
    low: float
    high: float
    lines: list[str]  # the points of A's outline, and of B's
    median_images: list[CaptionedImage]  # the image of each set that is closest to its median


def describe_gap(measures: dict[str, float]) -> str:
    gap, margin = measures["energy_distance"], Z_95 * measures["energy_distance_error"]
    return f"The gap is {gap:z.3f} ± {margin:.3f}{', which may be chance' * (gap <= margin)}."


def describe_difference(difference: AppearanceDifference) -> str | None:
    """Return a sentence on how B differs from A, or None if the difference is small or not significant."""
    (a, b), effect = difference.medians, difference.effect_size
    lower, higher, remedy = PROPERTY_DESCRIPTIONS[difference.name]
    standard_error = ((1 / len(difference.a) + 1 / len(difference.b)) / 3) ** 0.5
    if abs(effect) < max(MIN_EFFECT_SIZE, 3 * standard_error) or (b - a) * np.sign(effect) < MIN_VISIBLE_DIFFERENCE:
        return None
    return f"B is {higher if effect > 0 else lower}: its {difference.name} is {b:.1f}, and A's {a:.1f}. Check {remedy}."


@dataclass(frozen=True)
class ShiftPage:
    names: list[str]  # of A and B
    sets: list[SampleSet]
    network: str
    classes: list[str]
    sample: EmbeddingSample
    embedding: Embedding
    shift: Shift
    differences: list[AppearanceDifference]
    notes: list[str]

    def write(self, file: Path) -> None:
        """Write the page to `file`."""
        features, a_count = normalise_features(self.embedding.features), len(self.sets[0])
        distances = torch.cdist(features[:a_count], features[a_count:])
        write_page(
            file,
            "shift.html",
            title=" and ".join(Path(name).name for name in self.names),
            page=self,
            headline=describe_gap(self.shift.measures),
            findings=[*filter(None, map(describe_difference, self.differences))],
            descriptions=MEASURE_DESCRIPTIONS,
            histograms=[*map(self._build_histogram, self.differences)],
            unlike_a=_find_farthest_pairs(self.sets[1], self.sets[0], distances.T),
            unlike_b=_find_farthest_pairs(self.sets[0], self.sets[1], distances),
            by_class=sorted(self.shift.class_distances.items(), key=lambda item: -item[1]),
            points=build_feature_map(
                StoredEmbeddingSample.from_sample(self.sample), {"A and B": self.embedding}, self.classes, ["A", "B"]
            ),
        )

    def _build_histogram(self, difference: AppearanceDifference) -> Histogram:
        value_sets = difference.a, difference.b
        low, high = np.quantile(np.concatenate(value_sets), [0.005, 0.995])
        high = max(high, low + MIN_VISIBLE_DIFFERENCE)
        counts = np.array([np.histogram(values.clip(low, high), BIN_COUNT, (low, high))[0] for values in value_sets])
        fractions = counts / counts.sum(axis=1, keepdims=True)
        x_coordinates = np.linspace(0, WIDTH, BIN_COUNT + 1).repeat(2)
        heights = HEIGHT * (1 - np.pad(fractions.repeat(2, axis=1) / fractions.max(), [(0, 0), (1, 1)]))
        lines = [
            " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(x_coordinates, outline, strict=True)) for outline in heights
        ]
        median_images = [
            CaptionedImage.from_row(images, int(np.abs(values - median).argmin()), f"{name}: {median:.1f}", IMAGE_SIDE)
            for name, images, values, median in zip("AB", self.sets, value_sets, difference.medians, strict=True)
        ]
        return Histogram(difference, low, high, lines, median_images)


def _find_farthest_pairs(queries: SampleSet, gallery: SampleSet, distances: torch.Tensor) -> list[list[CaptionedImage]]:
    """Return the `queries` that are farthest from `gallery`, each with its nearest neighbour in `gallery`."""
    nearest = distances.min(dim=1)
    return [
        [
            CaptionedImage.from_row(queries, row, side=IMAGE_SIDE),
            CaptionedImage.from_row(
                gallery, int(nearest.indices[row]), f"nearest, at {nearest.values[row]:.2f}", IMAGE_SIDE
            ),
        ]
        for row in nearest.values.argsort(descending=True)[:PAIR_COUNT].tolist()
    ]

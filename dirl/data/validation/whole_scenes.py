"""Detects real images that are whole scenes, where a classifier expects one object that fills most of the image."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial.distance import cdist

from dirl.data.decoding.sample_decoder import Framing, decode_samples, get_decoding_order
from dirl.data.decoding.value_range import ValueScale
from dirl.data.domains import Domains
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.data.samples import Pixels
from dirl.recipe.data import DataConfig


@dataclass(frozen=True)
class SceneTest:
    """A split is whole scenes if `min_scene_fraction` of its images have no central object of `min_extent`."""

    min_extent: float = 0.6  # of the image's side
    min_scene_fraction: float = 0.4
    min_original_side: int = 200  # in pixels; a smaller image is taken to be a crop
    min_image_count: int = 8
    max_image_count: int = 100
    side: int = 48  # the images are measured at this size
    border_width: int = 2
    # A pixel is background if its colour is near that of this fraction of the border.
    border_fraction: float = 0.05
    relative_contrast: float = 0.3  # "near", as a fraction of the image's largest colour distance

    def measure_extent(self, pixels: Pixels) -> float:
        """Return the longer side, from 0 to 1, of the main central region that differs from the border's colours."""
        is_border = np.pad(
            np.zeros((self.side - 2 * self.border_width,) * 2, bool), self.border_width, constant_values=1
        )
        distances = cdist(pixels.reshape(-1, 3), pixels[is_border][::4])
        rank = int(self.border_fraction * distances.shape[1])
        contrast = np.partition(distances, rank, axis=1)[:, rank].reshape(is_border.shape)
        # The quantile ignores a few specular pixels.
        regions, count = ndimage.label(
            contrast > self.relative_contrast * np.quantile(contrast, 0.998), np.ones((3, 3))
        )
        if not count:
            return 1.0
        window = np.hanning(self.side)
        masses = ndimage.sum_labels(contrast * np.outer(window, window), regions, range(1, count + 1))
        return float(max(span.stop - span.start for span in ndimage.find_objects(regions)[masses.argmax()]) / self.side)

    def measure_scene_fraction(self, split: SampleSet, framing: Framing, scale: ValueScale) -> float:
        """Return the fraction of `split` with no large central object. A box, a cut-out or a small image has one."""
        if len(split) < self.min_image_count or split.images.channels > 3:
            return 0.0
        subset = split.take(sample_rows(len(split), self.max_image_count))
        is_large = subset.images.records["shrink"] * max(subset.images.size) >= self.min_original_side
        samples = [sample for sample, large in zip(subset.samples, is_large, strict=True) if large and not sample.box]
        samples = [samples[row] for row in get_decoding_order(samples)]
        results = decode_samples(samples, framing._replace(size=(self.side, self.side), fit="stretch"), scale)
        extents = [self.measure_extent(result.pixels[..., :3]) for result in results if result.pixels is not None]
        return sum(extent < self.min_extent for extent in extents) / len(subset)


def describe_whole_scenes(domains: Domains, config: DataConfig) -> str | None:
    """Return a warning if the target looks like whole scenes and the source does not."""
    test, preprocessing = SceneTest(), domains.preprocessing
    fraction = test.measure_scene_fraction(
        domains.target, Framing.from_config(config, True), preprocessing.target_scale
    )
    if fraction < test.min_scene_fraction:
        return None
    source_framing = Framing.from_config(config, False)
    if (
        test.measure_scene_fraction(domains.source, source_framing, preprocessing.source_scale)
        >= test.min_scene_fraction
    ):
        return None
    return (
        f"data.target looks like whole scenes: in {fraction:.0%} of the images, no central object spans most of the "
        "image. A classifier needs one object that fills each image. To find the parts in whole frames, use "
        "recipes/detection.yaml. Otherwise give boxes, or crop with data.target_region=[X,Y,W,H]."
    )

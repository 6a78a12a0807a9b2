"""Decode whole frames at a detector's input size, and map boxes between that and the original frames."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from dirl.data.decoding.sample_decoder import Framing, decode_samples, get_decoding_order
from dirl.data.decoding.value_range import ValueScale
from dirl.data.formats.annotated_image import AnnotatedImage, Annotation
from dirl.data.samples import Box, Pixels
from dirl.data.validation.decode_report import DecodeReporter
from dirl.ops.progress import track_progress
from dirl.recipe.data import DataConfig

Coordinates = NDArray[np.float64]


class Letterbox(NamedTuple):
    """The `region` of an original frame is resized to the box `content` of the input. The rest repeats its edges."""

    region: Box
    content: Box

    @classmethod
    def from_region(cls, region: Box, size: tuple[int, int], pixel_aspect_ratio: float = 1.0) -> Letterbox:
        """Return the geometry of `resize_image` with `fit="pad"`, to `size` (height, width)."""
        display_width = region.w * pixel_aspect_ratio
        scale = min(size[1] / display_width, size[0] / region.h)
        width, height = max(1, round(display_width * scale)), max(1, round(region.h * scale))
        return cls(region, Box((size[1] - width) // 2, (size[0] - height) // 2, width, height))

    def to_input_corners(self, boxes: Sequence[Box]) -> Coordinates:
        """Return the original frame's `boxes` as (x1, y1, x2, y2) [N, 4] in the input, clipped to `content`."""
        corners = np.array(boxes, float).reshape(-1, 2, 2).cumsum(axis=1)
        return _map_points(corners, self.region, self.content).reshape(-1, 4)

    def to_frame_boxes(self, corners: NDArray[np.floating]) -> Coordinates:
        """Return the input's `corners` [N, 4] as (x, y, w, h) [N, 4] in the original frame, clipped to `region`."""
        points = _map_points(corners.astype(float).reshape(-1, 2, 2), self.content, self.region)
        return np.concatenate([points[:, 0], points[:, 1] - points[:, 0]], axis=1)


class Frame(NamedTuple):
    image: AnnotatedImage
    pixels: Pixels  # [height, width, 3]
    letterbox: Letterbox


def decode_frames(
    images: Sequence[AnnotatedImage],
    config: DataConfig,
    size: tuple[int, int],
    scale: ValueScale,
    reporter: DecodeReporter,
    real: bool = True,
) -> Iterator[Frame]:
    """Yield each of `images` that decodes, at `size`, in decoding order and bounded memory.

    `reporter` receives every outcome. `data.target_region` applies to `real` frames.
    """
    framing = Framing.from_config(config, real)._replace(size=size, fit="pad", may_reduce=False)
    samples = [image.make_sample(Annotation(None)) for image in images]
    order = get_decoding_order(samples)
    results = decode_samples([samples[row] for row in order], framing, scale)
    for row, result in zip(order, track_progress(results, "Frames", len(samples)), strict=True):
        reporter.add_outcome(samples[row], result.pixels is not None, result.error, result.statistics, result.warnings)
        if result.pixels is not None and result.region:
            letterbox = Letterbox.from_region(result.region, size, result.pixel_aspect_ratio)
            yield Frame(images[row], result.pixels[..., :3], letterbox)


def _map_points(points: Coordinates, source: Box, destination: Box) -> Coordinates:
    return ((points - source[:2]) / source[2:]).clip(0, 1) * destination[2:] + destination[:2]

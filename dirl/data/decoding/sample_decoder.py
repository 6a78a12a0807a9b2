"""Decoding of samples to pixels of the run's image size, for both training and inference."""

import math
import os
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
from PIL import Image

from dirl.data.decoding.alpha import resolve_alpha
from dirl.data.decoding.bayer import is_bayer_mosaic
from dirl.data.decoding.decode_warnings import DecodeWarning
from dirl.data.decoding.frames import FramePastEndError, read_frames
from dirl.data.decoding.images import BadImageError, DecodedImage, convert_array, decode_image
from dirl.data.decoding.resize import resize_image
from dirl.data.decoding.value_range import ValueScale
from dirl.data.decoding.value_statistics import ValueStatistics, add_depth_statistics, measure_values
from dirl.data.samples import Box, Pixels, Sample
from dirl.recipe.data import DataConfig
from dirl.recipe.fields import FitMode

SAMPLES_PER_TASK = 32
MAX_THREADS = 16
MIN_BYTES_FOR_THREADS = 4096  # per image file or array row
BLANK_TOLERANCE = 2  # 8-bit levels

Corners = tuple[int, int, int, int]


class Framing(NamedTuple):
    """The crop and resize settings: all that determines a sample's pixels, except the value range.

    Its `repr`, with the names of the class and its fields, is part of the pixel cache's key.
    """

    size: tuple[int, int]
    fit: FitMode
    margin: float
    min_size: int
    region: Box | None
    alpha: str = "auto"
    may_reduce: bool = True  # whether a large JPEG file may be decoded at a reduced size, which rounds its dimensions

    @classmethod
    def from_config(cls, config: DataConfig, real: bool) -> Framing:
        """Return the framing of the source, or of the `real` images, to which `data.target_region` applies."""
        region = Box(*config.target_region) if real and config.target_region else None
        return cls(config.image_size, config.fit, config.boxes.margin, config.boxes.min_size, region, config.alpha)


class DecodedSample(NamedTuple):
    """The result for one sample. `pixels` is None for a bad image, a box below `min_size`, or incompatible values."""

    pixels: Pixels | None = None
    statistics: ValueStatistics | None = None  # if the image has over 8 bits, or is expected to
    downscale_factor: float = 0.0  # the original size divided by the output size
    error: str | None = None
    warnings: DecodeWarning = DecodeWarning.NONE
    region: Box | None = None  # the part of the image, in the file's pixels, that `pixels` shows
    pixel_aspect_ratio: float = 1.0


def get_decoding_order(samples: Sequence[Sample]) -> list[int]:
    """Return the rows of `samples` in an order that opens each file, and decodes each frame, once."""
    first_rows: dict[object, int] = {}
    keys = []
    for row, sample in enumerate(samples):
        first_row = first_rows.setdefault(sample.identity[:2] if sample.row else sample.source, row)
        keys.append((first_row, -1 if sample.frame is None else sample.frame))
    return sorted(range(len(samples)), key=keys.__getitem__)


def decode_samples(samples: Sequence[Sample], framing: Framing, scale: ValueScale | None) -> Iterator[DecodedSample]:
    """Yield the results for `samples` in order, decoded in parallel and in bounded memory.

    Consecutive boxes of one frame share its decoding. Without `scale`, images of over 8 bits are only measured.
    """

    def run_task(task: deque[tuple[_Frame, Sample]]) -> list[DecodedSample]:
        # Popping releases each frame as soon as its last sample is cropped.
        return [_Frame.crop_sample(*task.popleft()) for _ in range(len(task))]

    tasks = _split_into_tasks(samples, framing, scale)
    # Pillow releases the GIL to decode and resize, but with small images the threads only contend for it.
    if len(samples) <= SAMPLES_PER_TASK or _get_byte_size(samples[0]) < MIN_BYTES_FOR_THREADS:
        yield from (result for task in tasks for result in run_task(task))
        return
    thread_count = min(os.cpu_count() or 1, MAX_THREADS)
    with ThreadPoolExecutor(thread_count) as pool:
        pending: deque[Future[list[DecodedSample]]] = deque()
        for task in tasks:
            pending.append(pool.submit(run_task, task))
            if len(pending) > 2 * thread_count:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _get_byte_size(sample: Sample) -> int:
    if sample.row:
        with suppress(BadImageError):  # reported when the sample is decoded
            return sample.row.pixels.nbytes
    return os.path.getsize(sample.source) if os.path.isfile(sample.source) else 0


def _split_into_tasks(
    samples: Sequence[Sample], framing: Framing, scale: ValueScale | None
) -> Iterator[deque[tuple[_Frame, Sample]]]:
    task: deque[tuple[_Frame, Sample]] = deque()
    for group, decoded in _group_by_frame(samples):
        frame = _Frame(group, decoded, framing, scale)
        for sample in group:
            task.append((frame, sample))
            # An already decoded frame occupies memory, so its task is submitted at once.
            if len(task) == SAMPLES_PER_TASK or (decoded and sample is group[-1]):
                yield task
                task = deque()
    yield task


def _group_by_frame(samples: Sequence[Sample]) -> Iterator[tuple[list[Sample], DecodedImage | BadImageError | None]]:
    """Yield the samples of each frame, and the decoded frame if its file has several and must be read sequentially."""

    def get_multi_frame_path(group: list[Sample]) -> str | None:
        return None if group[0].row or group[0].frame is None else group[0].source

    groups = (list(group) for _, group in groupby(samples, key=lambda sample: sample.identity[:2]))
    for path, file_groups in groupby(groups, key=get_multi_frame_path):
        if path is None:
            yield from ((group, None) for group in file_groups)
        else:
            frames = list(file_groups)
            yield from zip(frames, read_frames(path, [group[0].frame or 0 for group in frames]), strict=True)


class _Frame:
    """One image, decoded once for all its samples by the first thread that needs it."""

    def __init__(
        self,
        samples: list[Sample],
        decoded: DecodedImage | BadImageError | None,
        framing: Framing,
        scale: ValueScale | None,
    ) -> None:
        self._first_sample, self._decoded, self._framing, self._scale = samples[0], decoded, framing, scale
        self._is_uncropped = framing.region is None and not any(sample.box or sample.frame_size for sample in samples)
        self._lock = threading.Lock()
        self._loaded: tuple[DecodedImage, ValueStatistics | None] | BadImageError | None = None

    def crop_sample(self, sample: Sample) -> DecodedSample:
        with self._lock:
            try:
                self._loaded = self._loaded or self._load_image()
            except BadImageError as error:
                self._loaded = error
        if isinstance(self._loaded, FramePastEndError):
            return DecodedSample(warnings=DecodeWarning.FRAME_PAST_END)
        if isinstance(self._loaded, BadImageError):
            return _make_error_result(sample, str(self._loaded))
        return _crop_and_resize(*self._loaded, sample, self._framing, self._scale)

    def _load_image(self) -> tuple[DecodedImage, ValueStatistics | None]:
        sample, scale, decoded = self._first_sample, self._scale, self._decoded
        statistics = None
        if isinstance(decoded, BadImageError):
            raise decoded
        if decoded is None:
            min_side = 2 * max(self._framing.size) if self._is_uncropped and self._framing.may_reduce else None
            decoded = convert_array(sample.row.pixels) if sample.row else decode_image(sample.source, min_side)
        pixels, warnings = decoded.pixels, decoded.warnings
        if is_bayer_mosaic(pixels):
            warnings |= DecodeWarning.BAYER_MOSAIC
        if not isinstance(pixels, Image.Image):
            if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels)).all():
                if not finite.any():
                    raise BadImageError("holds only NaN or infinite values")
                warnings |= DecodeWarning.NONE if scale and scale.depth else DecodeWarning.NOT_FINITE
            statistics = measure_values(pixels)
            # A depth map is scaled crop by crop.
            if pixels.shape[2] > 1 and scale and scale.get_conversion_factor(statistics):
                pixels = convert_array(scale.convert_to_uint8(pixels, statistics)).pixels
        elif scale and scale.levels and scale.levels.eight_bit == "none":
            statistics = ValueStatistics(math.nan, measure_values(np.asarray(pixels)).high)
        if isinstance(pixels, Image.Image):
            pixels, alpha_warnings = resolve_alpha(pixels, self._framing.alpha)
            warnings |= alpha_warnings
        return decoded._replace(pixels=pixels, warnings=warnings), statistics


def _make_error_result(sample: Sample, reason: str) -> DecodedSample:
    return DecodedSample(error=f"{sample.display_name} {reason}")


def _crop_and_resize(
    decoded: DecodedImage,
    statistics: ValueStatistics | None,
    sample: Sample,
    framing: Framing,
    scale: ValueScale | None,
) -> DecodedSample:
    image, warnings = decoded.pixels, decoded.warnings
    width, height = decoded.size
    corners = (0, 0, width, height)
    if sample.frame_size not in (None, decoded.size):
        return _make_error_result(sample, f"is {decoded.size} pixels, but its boxes were drawn at {sample.frame_size}")
    if box := sample.box:
        left, top, right, bottom = _compute_corners(box, 0, decoded.size)
        if max(0, right - left + 1) * max(0, bottom - top + 1) < box.w * box.h / 2:
            warnings |= DecodeWarning.BOX_OUT_OF_BOUNDS
        if min(right - left, bottom - top) < framing.min_size:
            return DecodedSample(warnings=warnings & DecodeWarning.BOX_OUT_OF_BOUNDS)
        corners = _compute_corners(box, framing.margin, decoded.size)
    elif region := framing.region:
        if region.x + region.w > width or region.y + region.h > height:
            return _make_error_result(sample, f"is {decoded.size} pixels, and data.target_region reaches outside it")
        corners = _compute_corners(region, 0, decoded.size)
    if isinstance(image, Image.Image):
        image = image if corners == (0, 0, width, height) else image.crop(corners)
    elif statistics:
        left, top, right, bottom = corners
        image = image[top:bottom, left:right]
        statistics = add_depth_statistics(statistics, image)
    if statistics and not (scale and scale.get_conversion_factor(statistics)):
        return DecodedSample(statistics=statistics)
    if not isinstance(image, Image.Image):
        assert scale
        assert statistics
        image = Image.fromarray(scale.convert_to_uint8(image, statistics)[..., 0]).convert("RGB")
    pixels = resize_image(image, framing.size, framing.fit, decoded.pixel_aspect_ratio)
    downscale_factor = decoded.reduction * max(image.height / framing.size[0], image.width / framing.size[1])
    if _is_blank(pixels):
        warnings |= DecodeWarning.BLANK
    left, top, right, bottom = (round(corner * decoded.reduction) for corner in corners)
    shown_region = Box(left, top, right - left, bottom - top)
    return DecodedSample(pixels, statistics, downscale_factor, None, warnings, shown_region, decoded.pixel_aspect_ratio)


def _is_blank(pixels: Pixels) -> bool:
    """Return whether `pixels` has one colour. The middle row is tested first, as it rules out nearly every image."""
    first_pixel = pixels[0, 0].astype(np.int16)
    return all(np.abs(part - first_pixel).max() <= BLANK_TOLERANCE for part in (pixels[len(pixels) // 2], pixels))


def _compute_corners(box: Box, margin: float, size: tuple[int, int]) -> Corners:
    """Return (left, top, right, bottom) of `box`, padded by the fraction `margin` and clipped to the image's `size`."""
    return (
        max(0, round(box.x - margin * box.w)),
        max(0, round(box.y - margin * box.h)),
        min(size[0], round(box.x + box.w + margin * box.w)),
        min(size[1], round(box.y + box.h + margin * box.h)),
    )

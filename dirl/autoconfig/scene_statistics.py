"""Scene statistics of the real images that need no labels: framing, resolution, clutter and backgrounds."""

from collections import defaultdict
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from dirl.data.decoding.pixel_cache import load_cached_images
from dirl.data.decoding.sample_decoder import Framing
from dirl.data.decoding.value_range import ValueScale
from dirl.data.domains import Domains
from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet, sample_rows
from dirl.data.samples import Box
from dirl.transforms.backdrop import MIN_IMAGE_FRACTION, estimate_object_mask, read_image_sample
from dirl.transforms.framing import compute_mask_boxes

MAX_BACKGROUNDS, CANDIDATES_PER_BACKGROUND = 192, 12
# A background patch's side relative to the nearby box's, and the fraction of the patch that boxes may cover.
BACKGROUND_SIZE_RATIO, MAX_COVERED_FRACTION = 2, 0.05
MAX_CLUTTER, REAL_BACKGROUND_FRACTION = 0.5, 0.75
MAX_OVERLAP_QUERIES, OVERLAP_CHUNK_ROWS = 512, 16
CORNER_FRACTION = 0.2
# An object's size can be measured only on a plain background, which a minority of the photos may have.
MIN_SEGMENTED_FRACTION = 0.15
# Photos count as cropped to the object if three quarters of the objects span this fraction of the image.
MIN_CROPPED_SIZE = 0.7
# The measured range of sizes is widened by these factors. A shadow makes an object measure too large.
SIZE_RANGE_FACTORS = (0.9, 1.03)
# Object sizes whose ratio is below this are assumed to come from the same camera.
SIZE_TOLERANCE_RATIO = 1.1
# Objects that fill less than MIN_FILL_FRACTION of the image are enlarged, to an `object_size` of at most
# MAX_OBJECT_SIZES.
MIN_FILL_FRACTION, MAX_OBJECT_SIZES = 0.8, (0.8, 1.3)


def estimate_scene_settings(real: SampleSet) -> dict[str, Any]:
    """Return the `augment` values that make composited scenes resemble the `real` box crops."""
    downscale_factors = real.images.records["shrink"].astype(float)
    low, high = np.quantile(downscale_factors, [0.1, 0.9]).clip(0.05, 1).round(2).tolist()
    return {
        "framing": "box",
        "resolution": (low, high),
        "clutter": round(min(MAX_CLUTTER, compute_overlap_fraction(real)), 2),
        "real_backgrounds": REAL_BACKGROUND_FRACTION,
    }


def is_cropped(real: SampleSet) -> bool:
    """Return whether more than half of the `real` samples are box crops."""
    return 2 * sum(sample.box is not None for sample in real.samples) > len(real)


def compute_overlap_fraction(real: SampleSet) -> float:
    """Return the fraction of the `real` boxes that intersect another box.

    A frame's fraction is estimated from at most `MAX_OVERLAP_QUERIES` of its boxes, so the cost is linear.
    """
    rng, overlap_count, box_count = np.random.default_rng(0), 0.0, 0
    for boxes in _group_boxes_by_frame(real).values():
        queries = rng.permutation(boxes)[:MAX_OVERLAP_QUERIES]
        has_overlap = [
            (_compute_intersection_areas(queries[start : start + OVERLAP_CHUNK_ROWS], boxes) > 0).sum(axis=1) > 1
            for start in range(0, len(queries), OVERLAP_CHUNK_ROWS)
        ]
        overlap_count += np.concatenate(has_overlap).sum() * len(boxes) / len(queries)
        box_count += len(boxes)
    return float(overlap_count / box_count)


def extract_backgrounds(real: SampleSet, scale: ValueScale) -> ImageStore:
    """Crop up to `MAX_BACKGROUNDS` background patches from the `real` frames, between their boxes."""
    rng, boxes_by_frame, patches = np.random.default_rng(0), _group_boxes_by_frame(real), []
    box_samples = [sample for sample in real.samples if sample.box]
    for index in rng.integers(len(box_samples), size=MAX_BACKGROUNDS):
        sample = box_samples[index]
        assert sample.box
        side = round(BACKGROUND_SIZE_RATIO * max(sample.box.w, sample.box.h))
        offsets = side * rng.uniform(-2, 1.5, (CANDIDATES_PER_BACKGROUND, 2))
        corners = (np.array(sample.box[:2]) + offsets).clip(0).round()
        candidates = np.pad(corners, [(0, 0), (0, 2)], constant_values=side)
        covered_areas = _compute_intersection_areas(candidates, boxes_by_frame[sample.identity[:2]]).sum(axis=1)
        valid_boxes = candidates[covered_areas <= MAX_COVERED_FRACTION * side**2]
        patches += [sample._replace(label=None, box=Box(*box)) for box in valid_boxes[:1].tolist()]
    if not patches:
        return real.images.take(slice(0))
    patches.sort(key=lambda sample: (sample.source, sample.frame or 0))
    framing = Framing(real.images.size, "crop", 0, 16, None)
    store, _ = load_cached_images((patches[0].source, "backgrounds"), patches, framing, scale)
    return store.take(np.flatnonzero(store.records["channels"]))


def extract_corner_backgrounds(real: SampleSet) -> ImageStore:
    """Enlarge the corner of up to `MAX_BACKGROUNDS` `real` images whose colour is closest to that image's border."""
    height, width = real.images.size
    rows, columns = max(2, round(CORNER_FRACTION * height)), max(2, round(CORNER_FRACTION * width))
    patches = []
    for image in real.images.read(sample_rows(len(real), MAX_BACKGROUNDS)):
        border_colour = np.median(np.concatenate([image[0], image[-1], image[:, 0], image[:, -1]]), axis=0)
        corners = [image[::down, ::across][:rows, :columns] for down in (1, -1) for across in (1, -1)]
        corner = corners[np.abs(np.stack(corners) - border_colour).mean(axis=(1, 2, 3)).argmin()]
        patches.append(np.asarray(Image.fromarray(corner).resize((width, height), Image.Resampling.BILINEAR)))
    return ImageStore.from_arrays(patches)


def shows_object_size(real: SampleSet) -> bool:
    """Return whether the `real` images can show an object's true size: they are not cropped to the object."""
    if is_cropped(real) or (sizes := measure_object_sizes(real.images, MIN_SEGMENTED_FRACTION)) is None:
        return False
    return bool(np.quantile(sizes, 0.25) < MIN_CROPPED_SIZE)


def estimate_size_range(real: SampleSet) -> tuple[float, float] | None:
    """Return the range of the objects' sizes in `real`, as fractions of the image, if enough can be segmented."""
    if (sizes := measure_object_sizes(real.images, MIN_SEGMENTED_FRACTION)) is None:
        return None
    low, high = (np.quantile(sizes, [0.1, 0.9]) * SIZE_RANGE_FACTORS).clip(0.05).round(2).tolist()
    return low, high


def measure_object_sizes(images: ImageStore, min_fraction: float = MIN_IMAGE_FRACTION) -> NDArray[np.float64] | None:
    """Return the longer side of each object in a sample of `images`, as a fraction of the image's side.

    Return None if fewer than `min_fraction` of the objects can be segmented.
    """
    masks = [
        image[..., 3] < 128 if image[..., 3].any() else estimate_object_mask(image[..., :3])
        for image in read_image_sample(images, 4)
    ]
    valid_masks = [mask for mask in masks if mask is not None]
    if not valid_masks or len(valid_masks) < min_fraction * len(masks):
        return None
    _, half_extents = compute_mask_boxes(torch.from_numpy(np.stack(valid_masks)).float())
    return half_extents.amax(dim=1).double().numpy()


def adjust_object_size_range(source: ImageStore, size_range: tuple[float, float]) -> tuple[float, float]:
    """Return the `object_size` at which the larger `source` objects fill `size_range` of the image.

    Without this, renders with a wide margin would only ever be scaled down. The range still includes their
    original size.
    """
    if (sizes := measure_object_sizes(source)) is None:
        return size_range
    if (fill_fraction := float(np.quantile(sizes, 0.9))) > MIN_FILL_FRACTION:
        return size_range
    low, high = (
        max(size, min(size / fill_fraction, max_size))
        for size, max_size in zip(size_range, MAX_OBJECT_SIZES, strict=True)
    )
    return round(low, 2), round(high, 2)


def estimate_matched_object_size(domains: Domains, has_arbitrary_scale: bool) -> float:
    """Return the `object_size` at which renders are as large as the real objects, or 1 if either cannot be measured.

    Unless `has_arbitrary_scale`, also return 1 if the renders' sizes span the real sizes: a class may be absent from
    the real images.
    """
    source, real = domains.source.images, (domains.target or domains.labelled).images
    if source.channels == 3 or (real_sizes := measure_object_sizes(real)) is None:
        return 1.0
    if (source_sizes := measure_object_sizes(source)) is None:
        return 1.0
    low, high = np.quantile(real_sizes, [0.1, 0.9]) / np.quantile(source_sizes, [0.1, 0.9])
    if not has_arbitrary_scale and low > 1 / SIZE_TOLERANCE_RATIO and high < SIZE_TOLERANCE_RATIO:
        return 1.0
    return round(float(np.clip((low * high) ** 0.5, 0.05, 4)), 2)


def _group_boxes_by_frame(real: SampleSet) -> dict[Any, NDArray[np.float64]]:
    """Return the distinct boxes [B, 4] of each frame in `real`."""
    boxes_by_frame: dict[Any, list[Box]] = defaultdict(list)
    for sample in real.samples:
        if sample.box:
            boxes_by_frame[sample.identity[:2]].append(sample.box)
    return {frame: np.array([*dict.fromkeys(boxes)], float) for frame, boxes in boxes_by_frame.items()}


def _compute_intersection_areas(first: NDArray[np.float64], second: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the intersection areas [A, B] of the xywh boxes `first` [A, 4] and `second` [B, 4]."""
    low = np.maximum(first[:, None, :2], second[:, :2])
    high = np.minimum(first[:, None, :2] + first[:, None, 2:], second[:, :2] + second[:, 2:])
    return (high - low).clip(0).prod(axis=2)

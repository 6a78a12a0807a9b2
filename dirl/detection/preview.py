"""Sample scenes of a detector's recipe, for `dirl check`. They need no backbone."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from dirl.data.samples import Indices, Pixels
from dirl.detection.data import DetectionData
from dirl.detection.resolve import resolve_detection_recipe
from dirl.detection.scenes import SceneSettings
from dirl.detection.source_stages import SourceFactory
from dirl.ops.random_state import fork_random_state
from dirl.recipe.schema import Recipe
from dirl.transforms.views import to_uint8_images


class SampleScenes(NamedTuple):
    images: Pixels  # [count, H, W, 3]
    boxes: list[NDArray[np.float32]]  # for each scene, (x1, y1, x2, y2) [n, 4] of its parts
    labels: list[Indices]
    recipe: Recipe  # resolved
    data: DetectionData


def draw_sample_scenes(recipe: Recipe, device: torch.device, count: int) -> SampleScenes:
    """Return `count` scenes like those of the pilot stage, or none if the data has problems.

    `device` selects the budget, and is not used. Finding the real parts in the frames needs the backbone,
    so these backgrounds still show them.
    """
    recipe, data = resolve_detection_recipe(recipe, device)
    assert recipe.detection.frame_size
    size, device = recipe.detection.frame_size, torch.device("cpu")
    if data.findings.problems:
        return SampleScenes(np.empty((0, *size, 3), np.uint8), [], [], recipe, data)
    sampler = SourceFactory(recipe, data, SceneSettings(), device).build_sampler(data.frames.pixels, None, None)
    with fork_random_state(device):
        torch.manual_seed(recipe.train.seed)
        images, annotations = sampler.sample_scenes(count, size)
    masks = annotations.is_part(len(data.classes))
    boxes, labels = ([row[mask].numpy() for row, mask in zip(tensor, masks, strict=True)] for tensor in annotations)
    return SampleScenes(to_uint8_images(images).numpy(), boxes, labels, recipe, data)

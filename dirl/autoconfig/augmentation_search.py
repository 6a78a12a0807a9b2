"""Limit the augmentation operations that make source classes indistinguishable.

An operation is harmful if a probe separates two classes without it, and confuses them with it.
"""

from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from dirl.autoconfig.confusion_probe import compute_pairwise_confusion, extract_probe_features
from dirl.data.domains import Domains
from dirl.models.normalise import FixedNormalise, Greyscale, Standardise
from dirl.ops.random_state import fork_random_state
from dirl.recipe.schema import Recipe
from dirl.transforms.backdrop import estimate_object_mask
from dirl.transforms.compositing import composite_scene
from dirl.transforms.views import apply_photometric, to_float_images
from dirl.transforms.warp import apply_random_affine

# Each group is tested separately: the probe is weaker than a network, and all operations together would confuse it on
# any data.
OPERATION_GROUPS = (
    (
        "normalise",
        "shift",
        "brightness",
        "object_shade",
        "colour",
        "contrast",
        "grey",
        "object_size",
        "scale",
        "stretch",
    ),
    ("rotation", "shear"),
    ("thickness", "blur", "sharpen", "noise", "cutout", "clutter"),
)
OPERATIONS = tuple(name for group in OPERATION_GROUPS for name in group)
SCENE_OPERATIONS = ("object_shade", "object_size", "clutter")
NORMALISERS: dict[str, nn.Module] = {
    "channel": Standardise((2, 3)),
    "image": Standardise((1, 2, 3)),
    "fixed": FixedNormalise((0,) * 3, (0.25,) * 3),
    "none": FixedNormalise((0,) * 3, (0.25,) * 3),
}
STRENGTH_LEVELS = (0.25, 0.5, 1)
# Two classes are separable if the probe's error rate on them is below this.
MAX_SEPARABLE_CONFUSION = 0.06
# A group that raises that rate by over MAX_GROUP_INCREASE is limited, until none of its operations raises it by over
# MAX_OPERATION_INCREASE.
MAX_GROUP_INCREASE, MAX_OPERATION_INCREASE = 0.1, 0.015
MAX_IMAGE_SIDE = 48
MAX_SCREENED_CLASSES, MAX_AFFECTED_CLASSES = 48, 4
MAX_ROUNDS = 3
# Views per class, when screening all classes and when confirming the result on a few.
# Augmenting takes about 10 ms a class, so more classes than this are first narrowed down by their thumbnails.
MAX_AUGMENTED_CLASSES, THUMBNAIL_SIDE = 250, 12
SCREENING_VIEW_COUNT, CONFIRMATION_VIEW_COUNT = 32, 192
# A class with fewer images than this is tested on new views of the probe's training images.
MIN_IMAGES_FOR_HOLDOUT = 8

OperationValues = dict[str, Any]

# The invariances that a backbone learns in pretraining: the cue that each removes, and operations that simulate it.
INVARIANCES: tuple[tuple[str, OperationValues], ...] = (
    ("layout", {"flip": True, "flip_vertical": True}),
    ("layout", {"scale": 1}),
    ("colour", {"grey": 1, "normalise": "channel", "object_shade": 0.8}),
)
# A pair whose error rate exceeds the threshold in screening is measured again. The invariance is harmful if it raises
# that pair's rate by over MAX_INVARIANCE_INCREASE.
INVARIANCE_SCREENING_THRESHOLD, MAX_INVARIANCE_INCREASE = 0.2, 0.28


class AugmentationLimit(NamedTuple):
    """A reduced `value` for operation `name`, whose `original_value` raised the error rate between two `classes`."""

    name: str
    original_value: Any
    value: Any
    classes: tuple[str, str]
    confusion_increase: float


def limit_augmentation(
    recipe: Recipe, domains: Domains, automatic_names: Collection[str], matched_object_size: float = 1.0
) -> list[AugmentationLimit]:
    """Return a limit for each harmful operation in `automatic_names`.

    `matched_object_size` is the `object_size` at which renders are as large as the real objects.
    """
    with fork_random_state(torch.device("cpu")), torch.no_grad():
        evaluator = _ConfusionEvaluator(recipe, domains)
        is_transparent = domains.source.images.channels == 4
        values = {
            name: evaluator.configured_values[name]
            for name in OPERATIONS
            if name in automatic_names and (is_transparent or name not in SCENE_OPERATIONS)
        }
        neutral_values = _get_neutral_values(values, matched_object_size)
        if values == neutral_values or not (classes := evaluator.select_classes(neutral_values)):
            return []
        limits: dict[str, AugmentationLimit] = {}
        for group in OPERATION_GROUPS:
            for _ in range(MAX_ROUNDS):
                group_values = {name: values[name] for name in group if name in values}
                new_limits = _find_group_limits(evaluator, classes, group_values, neutral_values)
                # If many operations each add a little confusion, none of them has removed a cue.
                is_significant = any(limit.confusion_increase > MAX_SEPARABLE_CONFUSION for limit in new_limits)
                is_group_limited = any(name in limits for name in group)
                if not (new_limits and (is_significant or is_group_limited)):
                    break
                for limit in new_limits:
                    values[limit.name] = limit.value
                    limits[limit.name] = limit._replace(original_value=evaluator.configured_values[limit.name])
        return [*limits.values()]


def find_harmful_invariances(recipe: Recipe, domains: Domains) -> dict[str, tuple[str, str]]:
    """Return the cues in `INVARIANCES` that the source classes depend on, each with a class pair that needs it."""
    with fork_random_state(torch.device("cpu")), torch.no_grad():
        evaluator = _ConfusionEvaluator(recipe, domains)
        neutral_values = _get_neutral_values(OPERATIONS, 1) | {"flip": False, "flip_vertical": False}
        classes = evaluator.select_classes(neutral_values)
        if len(classes) < 2:
            return {}
        baseline = evaluator.measure_confusion(classes, neutral_values, SCREENING_VIEW_COUNT)
        is_separable = baseline < MAX_SEPARABLE_CONFUSION
        if not is_separable.triu(1).any():
            return {}
        pairs_by_cue = {}
        for cue, invariance_values in INVARIANCES:
            values = neutral_values | invariance_values
            confusion = evaluator.measure_confusion(classes, values, SCREENING_VIEW_COUNT) * is_separable
            if confusion.max() > INVARIANCE_SCREENING_THRESHOLD:
                # The maximum over many pairs with few views is mostly noise, so confirm it with more views.
                pair = [classes[index] for index in divmod(int(confusion.argmax()), len(classes))]
                before = evaluator.measure_confusion(pair, neutral_values, CONFIRMATION_VIEW_COUNT).max()
                after = evaluator.measure_confusion(pair, values, CONFIRMATION_VIEW_COUNT).max()
                if after - before > MAX_INVARIANCE_INCREASE:
                    pairs_by_cue[cue] = evaluator.find_max_confusion_pair(classes, confusion)
        return pairs_by_cue


def _get_neutral_values(names: Collection[str], matched_object_size: float) -> OperationValues:
    """Return the value that disables each operation in `names`."""
    return {name: {"normalise": "fixed", "object_size": (matched_object_size,) * 2}.get(name, 0) for name in names}


def _find_group_limits(
    evaluator: _ConfusionEvaluator, classes: list[int], group_values: OperationValues, neutral_values: OperationValues
) -> list[AugmentationLimit]:
    """Screen `classes` under `group_values`, confirm the affected ones with more views, and search for limits."""
    for view_count in (SCREENING_VIEW_COUNT, CONFIRMATION_VIEW_COUNT):
        if not (classes := _find_affected_classes(evaluator, classes, group_values, neutral_values, view_count)):
            return []
    return _search_limits(evaluator, classes, group_values, neutral_values)


def _find_affected_classes(
    evaluator: _ConfusionEvaluator,
    classes: list[int],
    group_values: OperationValues,
    neutral_values: OperationValues,
    view_count: int,
) -> list[int]:
    """Return up to `MAX_AFFECTED_CLASSES` of `classes`, from the pairs whose error rate `group_values` raise most."""
    baseline = evaluator.measure_confusion(classes, neutral_values, view_count)
    augmented = evaluator.measure_confusion(classes, neutral_values | group_values, view_count)
    increase = ((augmented - baseline) * (baseline < MAX_SEPARABLE_CONFUSION)).triu()
    is_affected = increase > MAX_GROUP_INCREASE
    pairs = torch.nonzero(is_affected)[increase[is_affected].argsort(descending=True, stable=True)]
    affected_classes: set[int] = set()
    for first, second in pairs.tolist():
        if len(union := affected_classes | {classes[first], classes[second]}) <= MAX_AFFECTED_CLASSES:
            affected_classes = union
    return sorted(affected_classes)


def _search_limits(
    evaluator: _ConfusionEvaluator, classes: list[int], group_values: OperationValues, neutral_values: OperationValues
) -> list[AugmentationLimit]:
    """Raise each operation from its neutral value towards `group_values`, for as long as `classes` stay separable.

    The operations rise round-robin, one level at a time, so that none uses up the whole margin between two classes.
    """

    def measure_confusion(values: OperationValues) -> Tensor:
        return evaluator.measure_confusion(classes, values, CONFIRMATION_VIEW_COUNT)

    accepted_values = dict(neutral_values)
    rejections: dict[str, tuple[tuple[str, str], float]] = {}
    is_separable = measure_confusion(neutral_values) < MAX_SEPARABLE_CONFUSION
    for level in range(len(STRENGTH_LEVELS)):
        for name, full_value in group_values.items():
            candidate = _list_candidate_values(neutral_values[name], full_value)[level]
            if name in rejections or accepted_values[name] in (full_value, candidate):
                continue
            baseline = measure_confusion(accepted_values)
            increase = (measure_confusion(accepted_values | {name: candidate}) - baseline) * is_separable
            if increase.max() <= MAX_OPERATION_INCREASE:
                accepted_values[name] = candidate
                continue
            full_increase = (measure_confusion(accepted_values | {name: full_value}) - baseline) * is_separable
            rejections[name] = evaluator.find_max_confusion_pair(classes, full_increase), float(full_increase.max())
            if full_increase.max() <= MAX_OPERATION_INCREASE:
                accepted_values[name] = full_value
    return [
        AugmentationLimit(name, group_values[name], accepted_values[name], *rejection)
        for name, rejection in rejections.items()
        if accepted_values[name] != group_values[name]
    ]


def _list_candidate_values(neutral_value: Any, full_value: Any) -> list[Any]:
    """Interpolate from `neutral_value` to `full_value` at each of the `STRENGTH_LEVELS`."""
    if isinstance(full_value, str):
        return ["image" if full_value == "channel" else full_value] * (len(STRENGTH_LEVELS) - 1) + [full_value]
    difference = np.subtract(full_value, neutral_value)
    values = [np.round(np.add(neutral_value, difference * level), 3).tolist() for level in STRENGTH_LEVELS[:-1]]
    return [*(tuple(value) if isinstance(value, list) else value for value in values), full_value]


def _select_nearest_classes(classes: list[int], vectors: Tensor, count: int) -> list[int]:
    """Return the `count` `classes` whose `vectors` [K, D] are nearest to another class's, in pairs."""
    nearest = torch.cdist(vectors, vectors).fill_diagonal_(torch.inf).min(dim=1)
    pairs = [(classes[row], classes[nearest.indices[row]]) for row in nearest.values.argsort().tolist()]
    return sorted([*dict.fromkeys(label for pair in pairs for label in pair)][:count])


class _ConfusionEvaluator:
    """Augments downscaled source images as a training step would, and measures the probe's error rates on them."""

    def __init__(self, recipe: Recipe, domains: Domains) -> None:
        self.recipe, self.source, self.class_names = recipe, domains.source, domains.classes
        self.configured_values = dict(recipe.augment) | {"normalise": recipe.model.normalise}
        self.colour_transform = Greyscale() if domains.preprocessing.grey else nn.Identity()
        self._image_cache: dict[int, Tensor] = {}
        self._confusion_cache: dict[str, Tensor] = {}

    def select_classes(self, neutral_values: OperationValues) -> list[int]:
        """Return all classes, or the `MAX_SCREENED_CLASSES` whose mean patch is nearest to another class's."""
        classes = np.unique(self.source.labels).tolist()
        if len(classes) <= MAX_SCREENED_CLASSES:
            return classes
        if len(classes) > MAX_AUGMENTED_CLASSES:
            thumbnails = torch.stack([self._compute_mean_thumbnail(label) for label in classes])
            classes = _select_nearest_classes(classes, thumbnails, MAX_AUGMENTED_CLASSES)
        class_views = (self._make_views(self._sample_images(label, 4), neutral_values) for label in classes)
        patches = torch.stack([extract_probe_features(images, masks).patch.mean(0) for images, masks in class_views])
        return _select_nearest_classes(classes, patches, MAX_SCREENED_CLASSES)

    def find_max_confusion_pair(self, classes: list[int], confusion: Tensor) -> tuple[str, str]:
        """Return the names of the two `classes` at the maximum of `confusion` [K, K]."""
        first, second = divmod(int(confusion.argmax()), len(classes))
        return self.class_names[classes[first]], self.class_names[classes[second]]

    def measure_confusion(self, classes: list[int], values: OperationValues, view_count: int) -> Tensor:
        """Return the pairwise error rates [K, K] of `classes`, on `view_count` views of each under `values`."""
        if (key := repr((classes, values, view_count))) not in self._confusion_cache:
            images = torch.cat([self._sample_images(label, view_count) for label in classes])
            features = extract_probe_features(*self._make_views(images, values))
            self._confusion_cache[key] = compute_pairwise_confusion(features, len(classes))
        return self._confusion_cache[key]

    def _compute_mean_thumbnail(self, label: int) -> Tensor:
        """Return the flattened, downscaled mean of a few unaugmented images of class `label`."""
        images = torch.from_numpy(self.source.images.read(np.flatnonzero(self.source.labels == label)[:4]))
        return interpolate(to_float_images(images).mean(0, keepdim=True), THUMBNAIL_SIDE, mode="area").flatten()

    def _sample_images(self, label: int, count: int) -> Tensor:
        """Return images [count, 5, h, w] of class `label`. The halves are disjoint if the class has enough images."""
        class_rows = np.random.default_rng(0).permutation(np.flatnonzero(self.source.labels == label))
        if len(class_rows) >= MIN_IMAGES_FOR_HOLDOUT:
            rows = np.concatenate([np.resize(half, count // 2) for half in np.array_split(class_rows, 2)])
        else:
            rows = np.resize(class_rows, count)
        return torch.stack([self._load_image(row) for row in rows.tolist()])

    def _load_image(self, row: int) -> Tensor:
        """Return [5, h, w]: the stored channels of source `row`, then an opaque image's object mask, or else ones."""
        if row not in self._image_cache:
            batch = to_float_images(torch.from_numpy(self.source.images.read(np.array([row]), 4)))
            if (longer_side := max(batch.shape[2:])) > MAX_IMAGE_SIDE:
                size = [max(8, round(side * MAX_IMAGE_SIDE / longer_side)) for side in batch.shape[2:]]
                batch = interpolate(batch, size, mode="area")
            image = batch[0]
            estimate = (
                None if image[3].any() else estimate_object_mask((image[:3].permute(1, 2, 0) * 255).byte().numpy())
            )
            mask = torch.ones_like(image[3]) if estimate is None else torch.from_numpy(estimate).float()
            self._image_cache[row] = torch.cat([image, mask[None]])
        return self._image_cache[row]

    def _make_views(self, images: Tensor, values: OperationValues) -> tuple[Tensor, Tensor]:
        """Return normalised strong views [N, 3, h, w] of `images` [N, 5, h, w], and their object masks [N, 1, h, w]."""
        normalise = NORMALISERS[values.get("normalise", self.configured_values["normalise"])]
        overrides = {name: value for name, value in values.items() if name != "normalise"}
        # `resolution` is relative to the run's image size, and reflection padding would show the probe a second object.
        config = self.recipe.augment.model_copy(update=overrides | {"resolution": (1, 1), "edges": "repeat"})
        scenes, enabled = images[:, [0, 1, 2, 4]], torch.ones(len(images), 1, 1, 1)
        # Each stage has a fixed seed, so that two measurements differ only in `values`.
        if images[:, 3].any():
            torch.default_generator.manual_seed(0)
            scenes = composite_scene(images[:, :4], config, None, self.recipe.data)
            scenes[:, 3] *= images[:, 4]
        torch.default_generator.manual_seed(1)
        scenes = apply_random_affine(scenes, enabled.flatten(), config)
        torch.default_generator.manual_seed(2)
        views = apply_photometric(scenes[:, :3].contiguous(), enabled, config)
        torch.default_generator.manual_seed(3)  # for the caller's `extract_probe_features`
        return normalise(self.colour_transform(views)), scenes[:, 3:]

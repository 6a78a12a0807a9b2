"""The settings for fine-tuning a pretrained backbone within the device's compute budget.

The device changes only the budget: the resolution, the batch size, the number of steps and how many blocks train.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch

from dirl.recipe.schema import Recipe
from dirl.recipe.training import BatchSizeConfig


@dataclass(frozen=True)
class Budget:
    image_side: int
    trained_block_fraction: float
    batch_size: int
    backbone_lr: float
    teraflops: float  # of all the training steps, for a task of `REFERENCE_CLASS_COUNT` classes
    round_count: int
    source_round_count: int
    embedded_image_count: int  # of each domain, at each TensorBoard snapshot


CPU_BUDGET = Budget(112, 0.5, 32, 1e-4, 45, 10, 6, 100)
GPU_BUDGET = Budget(168, 1.0, 128, 4e-5, 2000, 15, 9, 500)
# The budget grows with the square root of the number of classes, within these factors.
REFERENCE_CLASS_COUNT, BUDGET_FACTOR_RANGE = 15, (1, 3)
# `model.frozen=auto` does not fine-tune where the recipe's own settings would leave fewer steps than this, or would
# exceed the budget by more than this factor.
MIN_STEPS, MAX_BUDGET_FACTOR = 100, 4

# The values that do not depend on the budget.
FIXED_VALUES: dict[str, Any] = {
    "pseudo_labels.neighbours": 0,
    "train.lend": 0.99,
    "train.average": 0.04,
    "train.clip_norm": 3.0,
    "train.ramp": 0.02,
    "train.early_stopping": True,
    "log.snapshots": 3,
    # A part's shape and colour are exact in its renders, so the augmentation preserves them.
    "augment.rotation": 10.0,
    "augment.scale": 0.1,
    "augment.stretch": 0.0,
    "augment.shear": 0.0,
    "augment.shift": 0.04,
    "augment.edges": "repeat",
    "augment.object_shade": 0.4,
    "augment.grey": 0.05,
    "augment.contrast": 0.3,
    "augment.cutout": 0.0,
}
PLANNED_KEYS = {
    *FIXED_VALUES,
    "data.image_size",
    "model.trained_blocks",
    "pseudo_labels.rounds",
    "train.steps",
    "train.batch",
    "train.pretrained_lr",
    "train.delay",
    "log.embedded",
}


@dataclass(frozen=True)
class BackboneCost:
    flops_per_pixel: float  # of a forward pass
    block_count: int  # 0 if the backbone cannot be partly frozen


@dataclass(frozen=True)
class FineTuningPlan:
    values: dict[str, Any]  # by dotted key
    is_affordable: bool
    forward_pass_count: float  # the cost of the training steps, in forward passes of one image


def plan_fine_tuning(
    recipe: Recipe, automatic_keys: Collection[str], cost: BackboneCost, class_count: int, device: torch.device
) -> FineTuningPlan:
    """Choose the values of the `automatic_keys` among `PLANNED_KEYS`. The recipe's other values stand."""
    budget = GPU_BUDGET if device.type == "cuda" else CPU_BUDGET
    values = {key: value for key, value in FIXED_VALUES.items() if key in automatic_keys}

    if recipe.pseudo_labels.names:  # They need the neighbour graph.
        values.pop("pseudo_labels.neighbours", None)

    def choose_value(key: str, value: Any) -> Any:
        if key not in automatic_keys:
            return recipe.get_value(key)
        values[key] = value
        return value

    height, width = choose_value("data.image_size", (budget.image_side, budget.image_side))
    is_partial = cost.block_count and budget.trained_block_fraction < 1
    block_count = round(budget.trained_block_fraction * cost.block_count) if is_partial else None
    block_count = choose_value("model.trained_blocks", block_count)
    half_batch = budget.batch_size // 2
    batch = BatchSizeConfig(source=half_batch, labelled=half_batch // 2, unlabelled=half_batch)
    batch = choose_value("train.batch", batch)
    choose_value("train.pretrained_lr", budget.backbone_lr / recipe.train.lr)
    choose_value("log.embedded", budget.embedded_image_count)
    round_count = choose_value("pseudo_labels.rounds", budget.round_count) or budget.round_count
    choose_value("train.delay", budget.source_round_count / budget.round_count)

    # A backward pass costs twice the forward pass of the blocks that train.
    trained_fraction = min(1, block_count / cost.block_count) if block_count and cost.block_count else 1
    passes_per_step = (batch.source + batch.unlabelled) * (1 + 2 * trained_fraction)
    budget_factor = min(
        max((class_count / REFERENCE_CLASS_COUNT) ** 0.5, BUDGET_FACTOR_RANGE[0]), BUDGET_FACTOR_RANGE[1]
    )
    affordable_steps = (
        budget_factor * budget.teraflops * 1e12 / (passes_per_step * cost.flops_per_pixel * height * width)
    )
    step_count = choose_value("train.steps", round_count * round(max(affordable_steps, MIN_STEPS) / round_count))
    is_affordable = affordable_steps >= MIN_STEPS <= step_count <= MAX_BUDGET_FACTOR * affordable_steps
    return FineTuningPlan(values, is_affordable, step_count * passes_per_step)

"""Schedules as tensor functions of the step, so that a replayed CUDA graph advances along them."""

import torch
from torch import Tensor

from dirl.recipe.training import TrainConfig

# The fraction of the run in which the trapezoid schedule decays to 0.
COOLDOWN_FRACTION = 0.35


def compute_learning_rate_factor(step: Tensor, config: TrainConfig) -> Tensor:
    """Return a linear warm-up times a half cosine, a late linear decay or a constant. `step` counts from 0."""
    warmup = ((step + 1) / max(1.0, config.warmup * config.steps)).clamp(max=1)
    match config.schedule:
        case "cosine":
            return warmup * (1 + torch.cos(torch.pi * step / config.steps)) / 2
        case "trapezoid":
            return warmup * ((1 - step / config.steps) / COOLDOWN_FRACTION).clamp(max=1)
        case "constant":
            return warmup


def count_delay_steps(config: TrainConfig) -> int:
    """Count the steps in which the adversarial and pseudo-label weights are 0."""
    return round(config.delay * config.steps)


def compute_ramp(step: Tensor, config: TrainConfig) -> Tensor:
    """Return the factor on the adversarial and pseudo-label weights at `step`."""
    return ((step + 1 - count_delay_steps(config)) / max(1.0, config.ramp * config.steps)).clamp(0, 1)


def compute_ema_decay(config: TrainConfig) -> float:
    """Return the decay whose time constant is `config.average` of the run, so that it suits a run of any length."""
    return 1 - 1 / max(1.0, config.average * config.steps)


def space_steps_evenly(step_count: int, max_count: int) -> set[int]:
    """Return up to `max_count` evenly spaced steps, of which the last is `step_count`."""
    count = min(max_count, step_count)
    return {step_count * index // count for index in range(1, count + 1)}

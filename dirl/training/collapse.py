"""Detect a model whose training accuracy has collapsed, although every value is still finite."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from dirl.training.metric_accumulator import DivergedError

# Accuracy is averaged over this many source images, which makes its noise about two points.
WINDOW_IMAGE_COUNT = 400
# A drop must exceed the selection bias of the best window, and the sampling noise at this false alarm rate.
ACCURACY_MARGIN, FALSE_ALARM_RATE = 0.1, 1e-6
# Adversarial training can recover from a drop. A drop is a collapse after this fraction of the run and this many steps.
MAX_DROP_FRACTION, MIN_DROP_STEPS = 0.1, 200


class AccuracyDrop(NamedTuple):
    best_accuracy: float
    current_accuracy: float
    last_normal_step: int


class CollapseDetector:
    """Stores each step's accuracy. Only `has_dropped` and `state_dict` wait for the device."""

    def __init__(self, step_count: int, batch_size: int, class_count: int) -> None:
        self.step_count, self.batch_size, self.class_count = step_count, batch_size, class_count
        self.accuracies = torch.empty(0)
        self._device_accuracies: list[Tensor] = []

    def add_accuracy(self, accuracy: Tensor) -> None:
        """Store a copy of one step's `accuracy`, as a CUDA graph's replay overwrites the tensor."""
        self._device_accuracies.append(accuracy.clone())

    def has_dropped(self, step: int) -> bool:
        """Return whether the accuracy is in a drop at `step`. Raise `DivergedError` if the drop is a collapse."""
        drop = find_accuracy_drop(self.state_dict(), self.batch_size, self.class_count)
        if drop is None:
            return False
        # The stored accuracies end at `step`, and need not start at step 0.
        duration = len(self.accuracies) - drop.last_normal_step
        if step == self.step_count or duration >= max(MAX_DROP_FRACTION * self.step_count, MIN_DROP_STEPS):
            raise DivergedError(
                f"The model collapsed after step {step - duration}: its accuracy on the source fell from "
                f"{drop.best_accuracy:.0%} to {drop.current_accuracy:.0%}. "
                "Set train.clip_norm=5, or lower train.lr or the adaptation terms' weights."
            )
        return True

    def state_dict(self) -> Tensor:
        if self._device_accuracies:
            self.accuracies = torch.cat([self.accuracies, torch.stack(self._device_accuracies).cpu()])
            self._device_accuracies = []
        return self.accuracies

    def load_state_dict(self, accuracies: Tensor) -> None:
        self.accuracies = accuracies


def find_accuracy_drop(accuracies: Tensor, batch_size: int, class_count: int) -> AccuracyDrop | None:
    """Return the drop at the end of `accuracies` [steps], if they lost half of the best window's margin over chance.

    Every tail up to one window long is tested, with Hoeffding's bound for its number of images. A total collapse
    therefore shows within a few steps, and a partial one within the window.
    """
    window_length = math.ceil(WINDOW_IMAGE_COUNT / batch_size)
    if len(accuracies) <= window_length:
        return None
    window_means = accuracies.unfold(0, window_length, 1).mean(dim=1)
    best_accuracy, tail_lengths = float(window_means.max()), torch.arange(1, window_length + 1)
    noise_bounds = (-math.log(FALSE_ALARM_RATE) / (2 * batch_size * tail_lengths)).sqrt()
    thresholds = min(best_accuracy - ACCURACY_MARGIN, (best_accuracy + 1 / class_count) / 2) - noise_bounds
    tail_means = accuracies[-window_length:].flip(0).cumsum(0) / tail_lengths
    if not (is_below := tail_means < thresholds).any():
        return None
    last_normal_step = int((window_means >= thresholds[-1]).nonzero()[-1]) + window_length
    return AccuracyDrop(best_accuracy, float(tail_means[is_below][-1]), last_normal_step)

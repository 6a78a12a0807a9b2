"""Means of the logged values between two points of a curve, summed on the device."""

from typing import Any

import torch
from torch import Tensor

from dirl.errors import DirlError


class DivergedError(DirlError):
    """Training produced non-finite values, or a model that has collapsed."""


class MetricAccumulator:
    def __init__(self) -> None:
        self.shapes: dict[str, list[int]] = {}
        self.totals: Tensor | None = None  # [2, V]: the sum and the count of each value's finite entries
        self.step_count = 0

    def add_step(self, logged: dict[str, Tensor]) -> None:
        """Add one step's `logged` values, except those that are not finite. Other tags than before restart the sums."""
        values = torch.cat([value.reshape(-1) for value in logged.values()])
        is_finite = values.isfinite()
        step_totals = torch.stack([torch.where(is_finite, values, 0), is_finite])
        if self.totals is None or self.shapes.keys() != logged.keys():
            self.shapes = {tag: list(value.shape) for tag, value in logged.items()}
            self.totals, self.step_count = step_totals, 0
        else:
            self.totals += step_totals
        self.step_count += 1

    def require_finite(self, step: int) -> None:
        """Raise `DivergedError` if a loss was not finite. One soon spreads to the rest, so name the most frequent."""
        finite_counts = {
            tag: int(counts.min()) for tag, (_, counts) in self._split_by_tag().items() if tag.startswith("loss/")
        }
        if finite_counts and finite_counts[tag := min(finite_counts, key=finite_counts.__getitem__)] < self.step_count:
            raise DivergedError(f"{tag} was not finite by step {step}. Lower train.lr, or that term's weight.")

    def pop_means(self, step: int) -> dict[str, Tensor]:
        """Return the means since the last call, and reset the sums. A non-finite loss raises `DivergedError`."""
        self.require_finite(step)
        means = {tag: (sums / counts).view(self.shapes[tag]) for tag, (sums, counts) in self._split_by_tag().items()}
        self.totals, self.step_count = None, 0
        return means

    def state_dict(self) -> dict[str, Any]:
        return {"shapes": self.shapes, "totals": self.totals, "steps": self.step_count}

    def load_state_dict(self, state: dict[str, Any], device: torch.device) -> None:
        self.shapes, self.step_count = state["shapes"], state["steps"]
        self.totals = None if state["totals"] is None else state["totals"].to(device)

    def _split_by_tag(self) -> dict[str, Tensor]:
        if self.totals is None:
            return {}
        sizes = [torch.Size(shape).numel() for shape in self.shapes.values()]
        return dict(zip(self.shapes, self.totals.cpu().split(sizes, dim=1), strict=True))

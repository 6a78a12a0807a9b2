"""The results of a detector's labelling rounds, which a checkpoint stores."""

from typing import Any

import torch
from torch import Tensor, nn

from dirl.detection.annotations import Annotations
from dirl.detection.random_values import Range

ANNOTATION_KEYS = ("pilot_boxes", "first_boxes", "current_boxes")
OTHER_KEYS = ("object_size", "source_weights", "statistics")


class RoundState(nn.Module):
    """The attributes' names are the checkpoint's keys. Only the host reads them, between steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        # The pseudo-labels of the real frames: after the pilot stage, before adaptation, and of this round.
        self.pilot_boxes: Annotations | None = None
        self.first_boxes: Annotations | None = None
        self.current_boxes: Annotations | None = None
        self.object_size: Range | None = None  # as found in the frames
        self.source_weights: dict[str, Tensor] = {}  # those that train, before adaptation
        self.statistics: dict[str, float] = {}  # of `current_boxes`, by TensorBoard tag

    def get_extra_state(self) -> dict[str, Any]:
        boxes = {key: tuple(getattr(self, key) or ()) for key in ANNOTATION_KEYS}
        return boxes | {key: getattr(self, key) for key in OTHER_KEYS}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        for key in ANNOTATION_KEYS:
            setattr(self, key, Annotations(*state[key]).to_device(self.device) if state[key] else None)
        for key in OTHER_KEYS:
            setattr(self, key, state[key])

"""The boxes of a batch of images, padded to a fixed count."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dirl.detection.boxes import clip_boxes, compute_areas

# An ignored box may be a part, so nothing is learnt from it. An empty slot is padding.
IGNORED, EMPTY = -1, -2
# A part is ignored if less of it than this is visible, and absent below the second fraction.
MIN_VISIBLE_FRACTION, MIN_PRESENT_FRACTION = 0.2, 0.03


class Annotations(NamedTuple):
    boxes: Tensor  # [B, M, 4]
    labels: Tensor  # [B, M]: one of K classes, K for an object of none of them, `IGNORED` or `EMPTY`

    @classmethod
    def from_lists(cls, boxes: Sequence[Tensor], labels: Sequence[Tensor]) -> Annotations:
        """Pad the `boxes` [m, 4] and `labels` [m] of each image. M is at least 1."""
        return cls(
            pad_sequence([torch.zeros(1, 4), *(tensor.float() for tensor in boxes)], batch_first=True)[1:],
            pad_sequence([torch.tensor([EMPTY]), *labels], batch_first=True, padding_value=EMPTY)[1:],
        )

    def to_device(self, device: torch.device) -> Annotations:
        return Annotations(self.boxes.to(device), self.labels.to(device))

    def take_rows(self, rows: Tensor | slice) -> Annotations:
        return Annotations(self.boxes[rows], self.labels[rows])

    def add_boxes(self, other: Annotations) -> Annotations:
        """Return the boxes of `self` and of `other`, which describe the same images."""
        return Annotations(torch.cat([self.boxes, other.boxes], dim=1), torch.cat([self.labels, other.labels], dim=1))

    def is_part(self, class_count: int) -> Tensor:
        """Return the mask [B, M] of the boxes that have one of the classes."""
        return (self.labels >= 0) & (self.labels < class_count)

    def apply_visibility(self, visible_fractions: Tensor) -> Annotations:
        """Ignore or remove the boxes of which too little is visible."""
        labels = self.labels.where(visible_fractions >= MIN_VISIBLE_FRACTION, self.labels.clamp(max=IGNORED))
        return self._replace(labels=labels.where(visible_fractions >= MIN_PRESENT_FRACTION, EMPTY))

    def clip_to_image(self, size: tuple[int, int]) -> Annotations:
        boxes = clip_boxes(self.boxes, size)
        visible_fractions = compute_areas(boxes) / compute_areas(self.boxes).clamp(min=1)
        return self._replace(boxes=boxes).apply_visibility(visible_fractions)


def concatenate_annotations(batches: Sequence[Annotations]) -> Annotations:
    """Return the images of all `batches` in order, padded to the largest box count."""
    count = max(batch.labels.shape[1] for batch in batches)
    pad = torch.nn.functional.pad
    return Annotations(
        torch.cat([pad(batch.boxes, (0, 0, 0, count - batch.labels.shape[1])) for batch in batches]),
        torch.cat([pad(batch.labels, (0, count - batch.labels.shape[1]), value=EMPTY) for batch in batches]),
    )

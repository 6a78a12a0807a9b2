"""The real frames on the training device, with their frozen features and a detector's boxes in them."""

from collections.abc import Iterator
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from dirl.detection.batches import choose_inference_batch_size
from dirl.detection.data import FrameSet
from dirl.detection.network import Detections, Detector
from dirl.detection.proposals import Proposals
from dirl.ops.progress import track_progress
from dirl.transforms.views import to_float_images

# The second stage, which costs the most, is skipped for the proposals below this score.
MIN_PROPOSAL_SCORE = 0.08


class RealFrames:
    def __init__(self, frames: FrameSet, model: Detector, bf16: bool, is_cached: bool) -> None:
        """`model` is the moving average, which labels the frames. If `is_cached`, each frame is encoded only once."""
        self.model, self.bf16, self.is_cached = model, bf16, is_cached
        self.pixels, self.labels = frames.pixels.to(model.device), frames.annotations.to_device(model.device)
        self._batch_size = choose_inference_batch_size(model.device)

    def __len__(self) -> int:
        return len(self.pixels)

    @cached_property
    def cached_features(self) -> Tensor | None:
        """The frozen features [N, C, h, w] in half precision, or None if they are not cached."""
        if not self.is_cached:
            return None
        batches = self.pixels.split(self._batch_size)
        return torch.cat(
            [self._encode_frames(batch).half() for batch in track_progress(batches, "Encoding", len(batches))]
        )

    def iterate_features(self) -> Iterator[Tensor]:
        """Yield the frozen features of the frames in order, in batches."""
        if self.cached_features is None:
            return map(self._encode_frames, self.pixels.split(self._batch_size))
        return map(Tensor.float, self.cached_features.split(self._batch_size))

    @torch.no_grad()
    def detect_parts(self) -> Detections:
        """Return the model's boxes in every frame. A box that the second stage skipped has the score 0."""
        # Some timm networks clear what they derive from their weights only on entering training mode.
        model, batches, results = self.model.train().eval(), self.pixels.split(self._batch_size), []
        for pixels, features in zip(
            track_progress(batches, "Labelling", len(batches)), self.iterate_features(), strict=True
        ):
            proposals = model.propose_boxes(features, self.bf16)
            is_likely = (proposals.class_scores.amax(dim=2) > MIN_PROPOSAL_SCORE).float()
            count = max(1, int(is_likely.cumprod(dim=1).sum(dim=1).max()))
            proposals = Proposals(*(tensor[:, :count] for tensor in proposals))
            detections = model.score_proposals(to_float_images(pixels), proposals, self.bf16)
            results.append(
                [pad(tensor, (0, 0) * (tensor.ndim - 2) + (0, model.box_count - count)) for tensor in detections]
            )
        return Detections(*map(torch.cat, zip(*results, strict=True)))

    @torch.no_grad()
    def _encode_frames(self, pixels: Tensor) -> Tensor:
        return self.model.encoder(self.model.resize_frames(to_float_images(pixels)), self.bf16)

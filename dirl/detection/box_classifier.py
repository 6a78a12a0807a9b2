"""The second stage of a detector: the crop classifier, with a background class and a box output."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dirl.detection.boxes import make_cell_centres
from dirl.models.classifier import Classifier

# The side of a crop, as a multiple of its box's longer side.
CONTEXT_FACTOR = 1.5
BOX_HIDDEN_DIM = 128
# As fractions of the crop's side: the unit of a vote's offset, and the sigma of the prior around a proposal's edge.
OFFSET_UNIT, EDGE_SIGMA = 0.2, 0.15


class CropOutputs(NamedTuple):
    features: Tensor  # [M, D]
    logits: Tensor  # [M, K + 1]; the last class is the background
    boxes: Tensor  # [M, 4]: the object's box, in coordinates in which the crop spans from 0 to 1


class BoxClassifier(nn.Module):
    """Wraps a `classifier` of K + 1 classes, whose backbone is a timm network with `channel_count` output channels.

    Every cell of the backbone's last feature map votes for each of the four edges, with a position and a weight.
    The votes move the proposal's edges, so an output that has learnt little leaves the proposal as it is.
    """

    def __init__(self, classifier: Classifier, channel_count: int) -> None:
        super().__init__()
        self.classifier = classifier
        output = nn.Linear(BOX_HIDDEN_DIM, 8)
        nn.init.zeros_(output.weight)
        nn.init.zeros_(output.bias)
        self.box_output = nn.Sequential(nn.Linear(channel_count, BOX_HIDDEN_DIM), nn.GELU(), output)

    def encode_crops(self, crops: Tensor, proposals: Tensor, bf16: bool = False) -> tuple[Tensor, Tensor]:
        """Return the pooled backbone output [M, C] of `crops` [M, 3, H, W], and their corrected `proposals` [M, 4]."""
        classifier = self.classifier
        backbone: Any = classifier.backbone
        crops = classifier.normalise(classifier.colour(crops))
        with torch.autocast(crops.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            (maps,) = backbone.forward_intermediates(crops, indices=1, norm=True, intermediates_only=True)
        maps = maps.to(crops.dtype)
        offsets, weights = self.box_output(maps.flatten(2).mT).chunk(2, dim=2)
        centres = make_cell_centres((maps.shape[2], maps.shape[3]), maps.device).flatten(0, 1).repeat(1, 2)
        priors = -0.5 * ((centres - proposals[:, None]) / EDGE_SIGMA).square()
        votes = (centres + OFFSET_UNIT * offsets) * (priors + weights).softmax(dim=1)
        boxes = proposals + (votes - centres * priors.softmax(dim=1)).sum(dim=1)
        feature_maps: Any = lambda _: maps  # noqa: E731
        return classifier.pool(feature_maps, crops), boxes

    def forward(self, crops: Tensor, proposals: Tensor, bf16: bool = False) -> CropOutputs:
        pooled, boxes = self.encode_crops(crops, proposals, bf16)
        features = self.classifier.bottleneck(pooled)
        return CropOutputs(features, self.classifier.head(features), boxes)

"""The first stage of a detector: a dense head on frozen features proposes boxes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, softplus

from dirl.detection.boxes import compute_pairwise_iou, make_cell_centres, scale_boxes, select_rows, suppress_duplicates

# The head reads this many feature maps, and predicts at this multiple of their resolution.
LEVEL_COUNT, UPSAMPLING = 3, 2
DILATIONS = (1, 2, 1)
FEATURE_DROPOUT = 0.15
INITIAL_LOGIT = -4.0
# The unit of the predicted distances to a box's edges, as a fraction of the image's longer side.
DISTANCE_UNIT = 0.06
# `select_proposals` reads this many cells for each proposal.
CELLS_PER_PROPOSAL = 24
SUPPRESSION_IOU, VOTING_IOU = 0.5, 0.6


class DenseOutputs(NamedTuple):
    """The predictions of L cells. Coordinates are in pixels of the first stage's input."""

    logits: Tensor  # [B, L, K], one sigmoid for each class
    boxes: Tensor  # [B, L, 4]
    centres: Tensor  # [L, 2]


class Proposals(NamedTuple):
    boxes: Tensor  # [B, N, 4]
    class_scores: Tensor  # [B, N, K], between 0 and 1


class FrozenEncoder(nn.Module):
    """Maps images [B, 3, H, W] in [0, 1] to the concatenated maps [B, C, h, w] of several depths of a timm network."""

    def __init__(self, preprocess: nn.Module, backbone: Any) -> None:
        super().__init__()
        self.preprocess, self.backbone = preprocess, backbone
        levels = [*backbone.feature_info]
        if len({level["reduction"] for level in levels}) == 1:  # a transformer: equally spaced blocks
            self.indices = sorted({-(-len(levels) * (index + 1) // LEVEL_COUNT) - 1 for index in range(LEVEL_COUNT)})
        else:
            self.indices = [*range(len(levels))][-LEVEL_COUNT:]
        self.channel_count = sum(levels[index]["num_chs"] for index in self.indices)
        self.last_channel_count = levels[-1]["num_chs"]
        self.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> FrozenEncoder:
        return super().train(False)

    def forward(self, images: Tensor, bf16: bool = False) -> Tensor:
        with torch.autocast(images.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            maps = self.backbone.forward_intermediates(
                self.preprocess(images), indices=self.indices, norm=True, intermediates_only=True
            )
        size = maps[len(maps) // 2].shape[2:]
        maps = [level if level.shape[2:] == size else interpolate(level, size, mode="bilinear") for level in maps]
        return torch.cat(maps, dim=1).to(images.dtype)


class DenseHead(nn.Module):
    """Maps the features [B, C, h, w] of images of `image_size` to class logits and a box for each cell."""

    def __init__(self, channel_count: int, width: int, class_count: int, image_size: tuple[int, int]) -> None:
        super().__init__()
        self.image_size = image_size
        self.projection = nn.Sequential(nn.Dropout2d(FEATURE_DROPOUT), nn.Conv2d(channel_count, width, 1))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=rate, dilation=rate), nn.GroupNorm(8, width), nn.GELU())
            for rate in DILATIONS
        )
        self.upsample = nn.Sequential(nn.Conv2d(width, width * UPSAMPLING**2, 1), nn.PixelShuffle(UPSAMPLING))
        self.class_output, self.distance_output = nn.Linear(width, class_count), nn.Linear(width, 4)
        nn.init.constant_(self.class_output.bias, INITIAL_LOGIT)

    def forward(self, features: Tensor, bf16: bool = False) -> DenseOutputs:
        with torch.autocast(features.device.type, torch.bfloat16, enabled=bf16, cache_enabled=False):
            maps = self.projection(features)
            for block in self.blocks:
                maps = maps + block(maps)
            maps = nn.functional.gelu(self.upsample(maps))
        cells, (height, width) = maps.float().flatten(2).mT, self.image_size
        centres = make_cell_centres((maps.shape[2], maps.shape[3]), maps.device).flatten(0, 1)
        corners = scale_boxes(centres.repeat(1, 2), width, height)
        distances = DISTANCE_UNIT * max(height, width) * softplus(self.distance_output(cells) + 0.5)
        boxes = corners + torch.cat([-distances[..., :2], distances[..., 2:]], dim=-1)
        return DenseOutputs(self.class_output(cells), boxes, corners[:, :2])


def select_proposals(outputs: DenseOutputs, count: int) -> Proposals:
    """Return the `count` best distinct boxes of any class. Each is the weighted mean of those that agree with it."""
    class_scores = outputs.logits.sigmoid()
    scores, cells = class_scores.amax(dim=2).topk(min(CELLS_PER_PROPOSAL * count, class_scores.shape[1]), dim=1)
    boxes = select_rows(outputs.boxes, cells)
    ious = compute_pairwise_iou(boxes, boxes)
    # If too few boxes are kept, the best suppressed ones follow them.
    rows = (scores + suppress_duplicates(ious > SUPPRESSION_IOU)).topk(min(count, scores.shape[1]), dim=1).indices
    votes = (select_rows(ious, rows) > VOTING_IOU) * scores[:, None].square() + 1e-20
    return Proposals(votes @ boxes / votes.sum(dim=2, keepdim=True), select_rows(class_scores, cells.gather(1, rows)))

"""The whole detector, from frames to a fixed number of boxes. It has no data-dependent shape or branch."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from dirl.detection.box_classifier import CONTEXT_FACTOR, BoxClassifier, CropOutputs
from dirl.detection.boxes import (
    clip_boxes,
    compute_coverage,
    compute_pairwise_iou,
    crop_windows,
    denormalise_boxes,
    make_squares,
    normalise_boxes,
    scale_boxes,
    select_rows,
    suppress_duplicates,
)
from dirl.detection.proposals import DenseHead, FrozenEncoder, Proposals, select_proposals
from dirl.errors import DirlError
from dirl.models.backbones.libraries import build_library_backbone
from dirl.models.build import build_model, resolve_model
from dirl.recipe.schema import Recipe

# A box is a duplicate of a better one above this IoU, or if their class is the same and this much of it is inside.
DUPLICATE_IOU, DUPLICATE_SAME_CLASS_IOU, DUPLICATE_COVERAGE = 0.7, 0.5, 0.85


class Detections(NamedTuple):
    """N boxes for each of B frames, by descending score. A suppressed duplicate has the score 0."""

    boxes: Tensor  # [B, N, 4]: (x1, y1, x2, y2) in pixels of the input frames, clipped to them
    scores: Tensor  # [B, N], between 0 and 1
    labels: Tensor  # [B, N]: int64 class indices
    probabilities: Tensor  # [B, N, K + 1]: the second stage's; the last is that of the background or an unknown object
    features: Tensor  # [B, N, D]: the second stage's, in which the domains are aligned


class Detector(nn.Module):
    """Maps frames [B, 3, *frame_size], RGB in [0, 1], to `Detections`.

    The first stage reads the frames at its own, lower resolution. The second reads a crop for each proposal, and
    then another for each box of the better half, as corrected by the first crop.
    """

    def __init__(
        self,
        encoder: FrozenEncoder,
        dense_head: DenseHead,
        box_classifier: BoxClassifier,
        frame_size: tuple[int, int],
        crop_size: tuple[int, int],
        box_count: int,
    ) -> None:
        super().__init__()
        self.encoder, self.dense_head, self.box_classifier = encoder, dense_head, box_classifier
        self.frame_size, self.crop_size, self.box_count = frame_size, crop_size, box_count

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(self, frames: Tensor, bf16: bool = False) -> Detections:
        features = self.encoder(self.resize_frames(frames), bf16)
        return self.score_proposals(frames, self.propose_boxes(features, bf16), bf16)

    def resize_frames(self, frames: Tensor) -> Tensor:
        """Return `frames` at the input size of the first stage."""
        return interpolate(frames, self.dense_head.image_size, mode="bilinear")

    def score_proposals(self, frames: Tensor, proposals: Proposals, bf16: bool = False) -> Detections:
        """Classify the `proposals` in `frames`, correct their edges, and suppress the duplicates."""
        boxes, class_scores = proposals
        outputs = self.classify_boxes(frames, boxes, bf16)
        order = _rank_boxes(outputs, class_scores, self.frame_size)[0].argsort(dim=1, descending=True)
        class_scores, outputs = select_rows(class_scores, order), CropOutputs(*(select_rows(t, order) for t in outputs))

        count = (order.shape[1] + 1) // 2
        refined = self.classify_boxes(frames, outputs.boxes[:, :count], bf16)
        refined = refined._replace(logits=(refined.logits + outputs.logits[:, :count]) / 2)
        outputs = CropOutputs(*(torch.cat([new, old[:, count:]], 1) for new, old in zip(refined, outputs, strict=True)))
        scores, labels = _rank_boxes(outputs, class_scores, self.frame_size)
        scores, order = scores.sort(dim=1, descending=True)
        box_features, logits, boxes = (select_rows(tensor, order) for tensor in outputs)
        boxes = clip_boxes(boxes, self.frame_size)
        return Detections(boxes, scores, labels.gather(1, order), logits.softmax(dim=2), box_features)

    def propose_boxes(self, features: Tensor, bf16: bool = False) -> Proposals:
        """Run the first stage's head on `features`. The boxes are in pixels of the frames."""
        proposals = select_proposals(self.dense_head(features, bf16), self.box_count)
        (height, width), (frame_height, frame_width) = self.dense_head.image_size, self.frame_size
        return proposals._replace(boxes=scale_boxes(proposals.boxes, frame_width / width, frame_height / height))

    def classify_boxes(self, frames: Tensor, boxes: Tensor, bf16: bool = False) -> CropOutputs:
        """Run the second stage on `boxes` [B, N, 4]. The outputs are [B, N, ...], with boxes in pixels of `frames`."""
        windows = make_squares(boxes, CONTEXT_FACTOR)
        crops, proposals = crop_windows(frames, windows, self.crop_size), normalise_boxes(boxes, windows).flatten(0, 1)
        outputs = self.box_classifier(crops, proposals, bf16)
        features, logits, corrected = (tensor.unflatten(0, (-1, boxes.shape[1])) for tensor in outputs)
        return CropOutputs(features, logits, denormalise_boxes(corrected, windows))


def _rank_boxes(outputs: CropOutputs, class_scores: Tensor, frame_size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return each box's score and label [B, N]. The score is the geometric mean of the two stages', or 0 if suppressed.

    The first stage separates objects from background better than it separates classes, so its score for a class is
    averaged with its best score.
    """
    proposal_scores = (class_scores + class_scores.amax(dim=2, keepdim=True)) / 2
    scores, labels = (proposal_scores * outputs.logits.softmax(dim=2)[..., :-1]).sqrt().max(dim=2)
    order = scores.argsort(dim=1, descending=True)
    boxes, sorted_labels = select_rows(clip_boxes(outputs.boxes, frame_size), order), labels.gather(1, order)
    ious, coverage = compute_pairwise_iou(boxes, boxes), compute_coverage(boxes[:, :, None], boxes[:, None])
    is_same_class = sorted_labels[:, :, None] == sorted_labels[:, None]
    is_same_object = (ious > DUPLICATE_SAME_CLASS_IOU) | (coverage > DUPLICATE_COVERAGE)
    is_kept = suppress_duplicates((ious > DUPLICATE_IOU) | (is_same_class & is_same_object))
    return scores * torch.zeros_like(scores).scatter(1, order, is_kept), labels


def build_detector(recipe: Recipe, class_count: int, grey: bool = False, download: bool = True) -> Detector:
    """Build the detector of a resolved `recipe`. Without `download`, the caller loads the weights."""
    config, model_config = recipe.detection, resolve_model(recipe.model)
    assert config.frame_size
    assert config.proposal_size
    classifier = build_model(model_config, class_count + 1, recipe.data.image_size, grey, download=download)
    is_downloaded = bool(download and model_config.pretrained and not model_config.weights)
    backbone: Any = build_library_backbone(model_config, config.proposal_size, is_downloaded).module
    if not hasattr(backbone, "forward_intermediates"):
        raise DirlError(f"model.backbone: {model_config.backbone} has no feature maps to detect in. Choose another.")
    encoder = FrozenEncoder(nn.Sequential(classifier.colour, classifier.normalise), backbone)
    dense_head = DenseHead(encoder.channel_count, config.width, class_count, config.proposal_size)
    box_classifier = BoxClassifier(classifier, encoder.last_channel_count)
    return Detector(encoder, dense_head, box_classifier, config.frame_size, recipe.data.image_size, config.boxes)

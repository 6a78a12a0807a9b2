"""The forward pass of a detector's step: a batch to the total loss, with fixed shapes and no host read-back."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits

from dirl.adapt.objective import Objective
from dirl.adapt.term import Batch, Stream
from dirl.detection.annotations import IGNORED, Annotations
from dirl.detection.boxes import compute_areas, compute_centres, compute_sizes, intersect_boxes, select_rows
from dirl.detection.network import Detector
from dirl.detection.proposals import DenseOutputs
from dirl.ops.distributed import Distributed
from dirl.ops.masks import make_class_mask, masked_mean
from dirl.recipe.schema import Recipe


@dataclass(frozen=True)
class LossSettings:
    proposal_box_weight: float = 1.5
    crop_box_weight: float = 4.0
    label_smoothing: float = 0.05
    # A cell's affinity to a box is a Gaussian around its centre, whose sigma is this fraction of the box's size.
    affinity_sigma: float = 0.2
    positive_affinity: float = 0.4
    ignored_affinity: float = 0.03


class DetectionBatch(NamedTuple):
    features: Tensor  # [S, C, h, w]: the frozen encoder's, of the simulated scenes and the real frames
    scene_boxes: Tensor  # [S, M, 4]
    scene_labels: Tensor  # [S, M]
    is_simulated: Tensor  # [S]
    source_crops: Tensor
    labelled_crops: Tensor
    unlabelled_crops: Tensor
    crop_labels: Tensor  # of the three streams, in that order
    crop_boxes: Tensor
    crop_proposals: Tensor


class DetectionLoss(nn.Module):
    """The first stage's loss, plus the second stage's box loss and the method's terms on its per-box features.

    The terms treat the background as class K. Pseudo-labels train no box output, as that would reinforce its bias.
    """

    def __init__(
        self,
        recipe: Recipe,
        model: Detector,
        bf16: bool,
        distributed: Distributed,
        settings: LossSettings,
    ) -> None:
        super().__init__()
        self.model, self.bf16, self.distributed, self.settings = model, bf16, distributed, settings
        self.class_count = model.dense_head.class_output.out_features
        feature_dim = model.box_classifier.classifier.feature_dim
        self.objective = Objective(recipe.get_method_terms(), feature_dim, self.class_count + 1)
        self.uses_pseudo_labels = Stream.PSEUDO_LABELLED in self.objective.streams and recipe.pseudo_labels.enabled

    def forward(self, batch: DetectionBatch, ramp: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        annotations = Annotations(batch.scene_boxes, batch.scene_labels)
        dense_outputs = self.model.dense_head(batch.features, self.bf16)
        class_loss, box_loss = compute_proposal_losses(dense_outputs, annotations, batch.is_simulated, self.settings)
        crop_loss, logged = self._compute_crop_loss(batch, ramp)
        total = class_loss + self.settings.proposal_box_weight * box_loss + crop_loss
        logged |= {"loss/proposal_classification": class_loss, "loss/proposal_box": box_loss, "loss/total": total}
        return total, {tag: value.detach() for tag, value in logged.items()}

    def _compute_crop_loss(self, batch: DetectionBatch, ramp: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Each process runs the backbone on its shard of the crops, and everything after it on all of them."""
        settings, distributed, classifier = self.settings, self.distributed, self.model.box_classifier.classifier
        streams = batch.source_crops, batch.labelled_crops, batch.unlabelled_crops
        shard_sizes = [len(stream) for stream in streams]
        pooled, boxes = self.model.box_classifier.encode_crops(torch.cat(streams), batch.crop_proposals, self.bf16)
        box_errors = (boxes - batch.crop_boxes).abs().sum(dim=1)
        pooled, box_errors, labels = (
            distributed.gather_rows(rows, shard_sizes) for rows in (pooled, box_errors, batch.crop_labels)
        )
        features = classifier.bottleneck(pooled)
        logits = classifier.head(features)

        source_end, labelled_end = (sum(shard_sizes[:count]) * distributed.world_size for count in (1, 2))
        rows = torch.arange(len(logits), device=logits.device)
        is_source, is_unlabelled = rows < source_end, rows >= labelled_end
        labels = labels if self.uses_pseudo_labels else labels.masked_fill(is_unlabelled, IGNORED)
        head_loss = classifier.head.loss(features, logits, labels.clamp(min=0))
        head_loss = head_loss.lerp(-logits.log_softmax(dim=1).mean(dim=1), settings.label_smoothing) * (labels >= 0)
        is_labelled = ~is_source & ~is_unlabelled
        outputs = Batch(features, logits, labels, head_loss, is_source, is_labelled, is_unlabelled, classifier.head)
        total, logged = self.objective(outputs, ramp)

        is_part = (labels >= 0) & (labels < self.class_count)
        box_loss = masked_mean(box_errors, is_part & ~is_unlabelled)
        accuracy = masked_mean((logits.argmax(dim=1) == labels).float(), is_source & (labels >= 0))
        logged |= {"loss/crop_box": box_loss, "accuracy/source_views": accuracy}
        return total + settings.crop_box_weight * box_loss, logged


def compute_proposal_losses(
    outputs: DenseOutputs, annotations: Annotations, has_exact_boxes: Tensor, settings: LossSettings
) -> tuple[Tensor, Tensor]:
    """Return the quality focal loss (Li et al., 2020) and the GIoU loss (Rezatofighi et al., 2019) of the first stage.

    A cell belongs to the part that it has the highest affinity to. Its target score is that affinity, lowered for a
    poor box. Cells near an ignored box have no loss, and only the images where `has_exact_boxes` [B] have a GIoU loss.
    """
    class_count, centres = outputs.logits.shape[2], outputs.centres
    sizes, cell_side = compute_sizes(annotations.boxes), 2 * centres[0, 0]
    sigmas = (settings.affinity_sigma * sizes).maximum(0.6 * cell_side)
    offsets = (centres - compute_centres(annotations.boxes)[:, :, None]) / sigmas[:, :, None]
    affinities = (-0.5 * offsets.square().sum(dim=3).clamp(max=50)).exp()  # [B, M, L]
    is_ignored = ((affinities > settings.ignored_affinity) & (annotations.labels == IGNORED)[..., None]).any(dim=1)
    is_positive = (affinities > settings.positive_affinity) & annotations.is_part(class_count)[..., None]
    weights, columns = (affinities / affinities.amax(dim=2, keepdim=True) * is_positive).max(dim=1)
    boxes, labels = select_rows(annotations.boxes, columns), annotations.labels.gather(1, columns)

    intersections = compute_areas(intersect_boxes(outputs.boxes, boxes))
    unions = (compute_areas(outputs.boxes) + compute_areas(boxes) - intersections).clamp(min=1)
    hulls = outputs.boxes[..., 2:].maximum(boxes[..., 2:]) - outputs.boxes[..., :2].minimum(boxes[..., :2])
    hulls, ious = (hulls[..., 0] * hulls[..., 1]).clamp(min=1), intersections / unions
    # A part's cell count grows with its area. Equal total weights keep the boxes from being biased to large sizes.
    cell_weights = (cell_side.square() / (sigmas[..., 0] * sigmas[..., 1])).gather(1, columns) * has_exact_boxes[
        :, None
    ]
    box_loss = masked_mean((2 - ious - unions / hulls).flatten(), (weights * cell_weights).flatten())

    targets = make_class_mask(labels.flatten(), class_count).view_as(outputs.logits)
    targets = targets * (weights * (0.3 + 0.7 * ious.detach()))[..., None]
    losses = binary_cross_entropy_with_logits(outputs.logits, targets, reduction="none")
    losses = (losses * (outputs.logits.sigmoid() - targets).square()).sum(dim=2) * (~is_ignored | (weights > 0))
    return losses.sum() / weights.sum().clamp(min=1), box_loss

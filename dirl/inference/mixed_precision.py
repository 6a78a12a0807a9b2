"""Prediction in bf16 with the decisions of fp32: rows near a decision boundary are recomputed in fp32."""

import torch
from torch import Tensor

from dirl.data.image_store import ImageStore
from dirl.inference.kernels import use_fast_kernels
from dirl.inference.novelty import MAX_NOVELTY, NoveltyScorer
from dirl.inference.outputs import Outputs, infer_store
from dirl.models.classifier import Classifier

# Twice the largest observed bf16 error in the top-two logit difference and in novelty. Whitening amplifies the error.
LOGIT_MARGIN, NOVELTY_MARGIN, WHITENED_NOVELTY_MARGIN = 0.3, 0.02, 0.04
# A smaller backbone is not limited by matrix multiplication, so bf16 gains little.
MIN_BF16_PARAMETERS = 5_000_000


def has_large_backbone(model: Classifier) -> bool:
    """Return whether `model`'s backbone is large enough to benefit from bf16."""
    return sum(parameter.numel() for parameter in model.backbone.parameters()) >= MIN_BF16_PARAMETERS


def predict_store(
    model: Classifier, images: ImageStore, novelty: NoveltyScorer, bf16: bool, max_novelty: float = MAX_NOVELTY
) -> Outputs:
    """Run `model` on `images`. With `bf16`, the labels and the unknown decisions still equal those of fp32."""
    if not bf16:
        return infer_store(model, images)
    with use_fast_kernels(model.device):
        outputs = infer_store(model, images, bf16=True)
    return recompute_low_margin_rows(model, images, outputs, novelty, max_novelty)


def find_low_margin_rows(
    logits: Tensor, novelty: Tensor, whitened: bool = True, max_novelty: float = MAX_NOVELTY
) -> Tensor:
    """Return a mask [N] of the rows whose label or unknown decision could differ in fp32."""
    best, second = logits.topk(2, dim=1).values.unbind(dim=1)
    novelty_margin = WHITENED_NOVELTY_MARGIN if whitened else NOVELTY_MARGIN
    # The negated comparison also selects NaN logits.
    return ~(best - second >= LOGIT_MARGIN) | ((novelty - max_novelty).abs() < novelty_margin * novelty.clamp(min=1))


def recompute_low_margin_rows(
    model: Classifier, images: ImageStore, outputs: Outputs, novelty: NoveltyScorer, max_novelty: float = MAX_NOVELTY
) -> Outputs:
    """Return `outputs`, the bf16 outputs of `images` on the CPU, with the low-margin rows recomputed in fp32."""
    is_low_margin = find_low_margin_rows(outputs.logits, novelty(outputs), bool(len(novelty.centres)), max_novelty)
    if not len(rows := is_low_margin.nonzero()[:, 0]):
        return outputs
    with use_fast_kernels(model.device):
        fp32_outputs = infer_store(model, images.take(rows.numpy()))
    return Outputs(*(torch.index_copy(old, 0, rows, new) for old, new in zip(outputs, fp32_outputs, strict=True)))

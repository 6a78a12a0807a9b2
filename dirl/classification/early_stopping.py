"""End the source stage once the loss on held-out source views stops improving."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from dirl.data.image_store import ImageStore
from dirl.data.sample_set import SampleSet, sample_balanced_rows
from dirl.ops.random_state import fork_random_state
from dirl.transforms.source_pipeline import SourcePipeline
from dirl.transforms.views import to_uint8_images

HELD_OUT_FRACTION, MAX_HELD_OUT_IMAGES = 0.1, 128
# An evaluation is an improvement if it lowers the best cross-entropy by this much.
MIN_LOSS_DECREASE = 0.02
MAX_STALE_EVALUATIONS = 3


class ValidationViews(NamedTuple):
    images: ImageStore  # composited once
    labels: Tensor


def split_source(source: SampleSet) -> tuple[SampleSet, SampleSet]:
    """Return the training part of `source`, and the held-out part. That is empty if a class has too few images."""
    class_sizes = np.bincount(source.labels)
    if class_sizes.min() * HELD_OUT_FRACTION < 1:
        return source, source.sample_subset(0)
    count = min(MAX_HELD_OUT_IMAGES, int(HELD_OUT_FRACTION * class_sizes.min()) * len(class_sizes))
    held_out_rows = sample_balanced_rows(source.labels, count)
    return source.take(np.setdiff1d(np.arange(len(source)), held_out_rows)), source.take(held_out_rows)


def make_validation_views(held_out: SampleSet, pipeline: SourcePipeline, device: torch.device) -> ValidationViews:
    """Composite the `held_out` source images with a fixed seed."""
    labels = torch.from_numpy(held_out.labels)
    pixels = torch.from_numpy(held_out.images.read(channels=held_out.images.channels))
    with fork_random_state(device):
        torch.manual_seed(0)
        views = pipeline.composite_images(pixels.to(device), labels.to(device))
    pixels = to_uint8_images(views).cpu()
    return ValidationViews(ImageStore.from_arrays(list(pixels.numpy())), labels)


class EarlyStopping(nn.Module):
    best_loss: Tensor
    stale_count: Tensor  # of the evaluations since the last improvement

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("best_loss", torch.tensor(torch.inf))
        self.register_buffer("stale_count", torch.tensor(0))

    def add_evaluation(self, logits: Tensor, labels: Tensor) -> bool:
        """Record the held-out `logits` [N, K] and `labels` [N]. Return whether the loss has stopped improving."""
        loss = float(cross_entropy(logits, labels))
        if loss <= float(self.best_loss) - MIN_LOSS_DECREASE:
            self.best_loss.fill_(loss)
            self.stale_count.zero_()
        else:
            self.stale_count += 1
        return loss < MIN_LOSS_DECREASE or int(self.stale_count) >= MAX_STALE_EVALUATIONS

"""The classifier's outputs that a labeller may read at the start of a round."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from dirl.classification.feature_provider import FeatureProvider
from dirl.models.classifier import Classifier
from dirl.pseudo_labels.labeller import DomainFeatures, LabelledFeatures, RealOutputs

# A round labels as many real images as its steps will draw, within these bounds. So a large target costs no more.
MIN_ROUND_IMAGES, MAX_ROUND_IMAGES = 12_000, 20_000


@dataclass(frozen=True)
class RoundInputs:
    """Implements `LabellerInputs`."""

    provider: FeatureProvider
    model: Classifier
    progress: float
    source_proportions: Tensor
    draw_count: int  # of unlabelled rows, over the round's steps
    seed: tuple[int, int]  # the run's seed and the round's first step

    def extract_domain_features(self) -> DomainFeatures:
        return self.provider.extract_domain_features(self.model)

    def infer_real_images(self) -> RealOutputs:
        """Run the model on a random sample of the target, and on one of the labelled real images."""
        provider, (real, target_rows) = self.provider, self.provider.distinct_real
        max_count = np.clip(self.draw_count, MIN_ROUND_IMAGES, MAX_ROUND_IMAGES)
        generator = np.random.default_rng([*self.seed, 2])
        pools = np.unique(target_rows), np.flatnonzero(real.labels != -1)
        rows = np.union1d(*(generator.permutation(pool)[:max_count] for pool in pools))
        outputs = provider.infer_images(self.model, real.images.take(rows), provider.bf16)
        sampled_rows = np.full(len(real), -1)
        sampled_rows[rows] = np.arange(len(rows))
        labels = torch.from_numpy(real.labels[rows]).to(provider.device)
        features = LabelledFeatures(outputs.pooled.to(provider.device), labels)
        return RealOutputs(outputs.logits.to(provider.device), features, torch.from_numpy(sampled_rows[target_rows]))

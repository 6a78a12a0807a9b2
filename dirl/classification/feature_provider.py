"""The backbone's features for batches and for whole splits. A run's method and its baselines share one provider."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from dirl.classification.class_names import encode_class_names
from dirl.classification.early_stopping import make_validation_views, split_source
from dirl.data.classes import UNKNOWN
from dirl.data.domains import Domains
from dirl.data.image_store import ImageStore
from dirl.data.loader import InputBatch, load_batches
from dirl.data.sample_set import SampleSet
from dirl.data.sampler import Sampler
from dirl.data.samples import Indices
from dirl.inference.feature_cache import BackboneFeatureCache
from dirl.inference.outputs import Outputs, infer_store
from dirl.models.blocks import freeze_early_blocks
from dirl.models.classifier import Classifier
from dirl.ops.devices import uses_bf16
from dirl.pseudo_labels.labeller import DomainFeatures, LabelledFeatures
from dirl.recipe.schema import Recipe
from dirl.transforms.object_variation import rotate_by_right_angles
from dirl.transforms.source_pipeline import SourcePipeline
from dirl.transforms.views import make_views, to_float_images


class FeatureProvider:
    """For a backbone that trains: batches hold images, which each step augments on the device and encodes."""

    is_frozen = False

    def __init__(self, recipe: Recipe, domains: Domains, device: torch.device) -> None:
        held_out = None
        if recipe.train.early_stopping and not self.is_frozen:
            source, held_out = split_source(domains.source)
            domains = replace(domains, source=source)
        self.recipe, self.domains, self.device = recipe, domains, device
        self.bf16 = uses_bf16(recipe.train.precision, device)
        self.source_pipeline = SourcePipeline(recipe, domains, device)
        self.validation_views = make_validation_views(held_out, self.source_pipeline, device) if held_out else None

    @property
    def is_open_set(self) -> bool:
        """Whether the model's logits reveal unknown samples. Those of a network from scratch do not."""
        return bool(self.recipe.model.pretrained) and self.recipe.model.head == "linear"

    @cached_property
    def negatives(self) -> SampleSet:
        """The images that the model is trained to reject. Only a linear head can lower all its logits at once."""
        negatives = self.domains.negatives.concatenate(self.domains.unknown)
        return negatives.sample_subset(0) if self.is_frozen or self.recipe.model.head != "linear" else negatives

    @cached_property
    def distinct_real(self) -> tuple[SampleSet, Indices]:
        """Each real image once, with its label if it has one, and the row of each target image among them.

        A target image that is also in `data.negatives` has the label `UNKNOWN`.
        """
        target, identities = self.domains.target, {sample.identity for sample in self.domains.negatives.samples}
        labels = np.array([UNKNOWN if sample.identity in identities else -1 for sample in target.samples], np.int64)
        real = self.domains.real_labels.concatenate(replace(target, labels=labels))
        _, first_rows, inverse = np.unique(real.images.records["digest"], return_index=True, return_inverse=True)
        return real.take(first_rows), inverse[len(self.domains.real_labels) :]

    def freeze_modules(self, model: Classifier) -> list[nn.Module]:
        """Turn off the gradients of the submodules of `model` that do not train, and return those submodules."""
        block_count = self.recipe.model.trained_blocks
        return freeze_early_blocks(model.backbone, block_count) if block_count else []

    def prepare_for_alignment(self, model: Classifier) -> None:
        """Adjust how `model` trains under adversarial terms. A backbone that trains needs no adjustment."""

    def load_batches(self, model: Classifier, sampler: Sampler, steps: range) -> Iterator[InputBatch]:
        return self.source_pipeline.add_camera_effects(load_batches(self.domains, sampler, steps, self.device), steps)

    def make_views(self, batch: InputBatch) -> Tensor | None:
        """Return the augmented images [M, 3, H, W] of `batch`, or None if it holds no images."""
        source = self.source_pipeline.composite_images(batch.source, batch.source_labels)
        real = to_float_images(torch.cat([batch.labelled, batch.unlabelled]))
        if self.recipe.augment.object_rotation >= 180:  # The class is then independent of the orientation.
            real = rotate_by_right_angles(real)
        return make_views(torch.cat([source, real]), self.recipe.augment)

    def extract_batch_features(self, model: Classifier, batch: InputBatch) -> Tensor:
        """Return the backbone features [M, C] of the source, labelled and unlabelled rows of `batch`."""
        views = self.make_views(batch)
        assert views is not None
        return model.extract_pooled(views, self.bf16)

    def infer_images(self, model: Classifier, images: ImageStore, bf16: bool = False) -> Outputs:
        """Run `model` on `images`, without augmentation. The outputs are on the CPU."""
        return infer_store(model, images, bf16)

    def open_feature_cache(self, model: Classifier) -> BackboneFeatureCache:
        """Return the cache of `model`'s backbone features, which is valid until its weights change."""
        return BackboneFeatureCache(model, self.recipe.model, self.recipe.data.image_size, self.bf16)

    def extract_source_features(self, cache: BackboneFeatureCache) -> LabelledFeatures:
        """Return the backbone features and the labels of the source, on the CPU."""
        return LabelledFeatures(cache(self.domains.source.images).cpu(), torch.from_numpy(self.domains.source.labels))

    def extract_domain_features(self, model: Classifier) -> DomainFeatures:
        cache, (real, target_rows) = self.open_feature_cache(model), self.distinct_real
        return DomainFeatures(
            self.extract_source_features(cache),
            LabelledFeatures(cache(real.images).cpu(), torch.from_numpy(real.labels)),
            torch.from_numpy(target_rows),
            encode_class_names(self.recipe, self.domains.classes),
        )

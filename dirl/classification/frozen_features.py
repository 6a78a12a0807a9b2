"""The feature provider for a frozen backbone, which encodes a few views of each image once."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from dirl.autoconfig.frozen_views import count_source_views
from dirl.classification.feature_provider import FeatureProvider
from dirl.data.domains import Domains
from dirl.data.image_store import ImageStore
from dirl.data.loader import InputBatch, get_stream_labels, iterate_resident_batches
from dirl.data.sample_set import SampleSet
from dirl.data.sampler import Sampler
from dirl.inference.feature_cache import BackboneFeatureCache
from dirl.inference.outputs import Outputs, infer_pooled
from dirl.models.classifier import Classifier
from dirl.models.whitened_linear import WhitenedLinear, Whitening
from dirl.ops.random_state import fork_random_state
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.recipe.schema import Recipe
from dirl.runs.source_replay import find_source_run, load_source_replay
from dirl.transforms.random_parameters import sample_bernoulli
from dirl.transforms.views import make_strong_views, to_float_images, to_uint8_images

SOURCE_STREAM = 0
VIEW_BATCH_SIZE = 64


def build_feature_provider(recipe: Recipe, domains: Domains, device: torch.device) -> FeatureProvider:
    """Return the provider for `recipe.model.frozen`. No other part of training reads that key."""
    return (FrozenFeatureProvider if recipe.model.frozen else FeatureProvider)(recipe, domains, device)


class FrozenFeatureProvider(FeatureProvider):
    """A batch's streams are features [N, V, C]: those of each image without augmentation, then of its strong views."""

    is_frozen = True

    def __init__(self, recipe: Recipe, domains: Domains, device: torch.device) -> None:
        super().__init__(recipe, _limit_image_count(recipe, domains), device)
        replay = load_source_replay(recipe)
        self._replayed_features = replay.pooled if replay else None
        self._cache: BackboneFeatureCache | None = None
        self._needs_whitening = False
        self._whitening: Whitening | None = None  # of the source and the target, so only steps that adapt use it
        self._features_by_stream: dict[int, Tensor] = {}
        if self._replayed_features is not None:
            self._features_by_stream[SOURCE_STREAM] = self._replayed_features.to(device)

    def freeze_modules(self, model: Classifier) -> list[nn.Module]:
        return [model.backbone.requires_grad_(False)]

    def prepare_for_alignment(self, model: Classifier) -> None:
        """Make the bottleneck's linear layer a `WhitenedLinear`, so that adversarial terms do not overshoot."""
        layer = model.bottleneck.get_submodule("0")
        assert isinstance(layer, nn.Linear)
        model.bottleneck.set_submodule("0", WhitenedLinear.from_linear(layer))
        self._needs_whitening = True

    def load_batches(self, model: Classifier, sampler: Sampler, steps: range) -> Iterator[InputBatch]:
        cache, streams = self.open_feature_cache(model), []
        for stream, (labels, size) in enumerate(zip(get_stream_labels(self.domains), sampler.sizes, strict=True)):
            features = self._encode_stream(cache, stream) if size else self._encode_stream(cache, SOURCE_STREAM)[:0]
            streams.append([features, torch.from_numpy(labels).to(self.device)])
        if self._needs_whitening and sampler.sizes.unlabelled and self._whitening is None:
            source_features, _, target_features = (features[:, 0] for features, _ in streams)
            self._whitening = Whitening.from_domains([source_features, target_features])
        return iterate_resident_batches(streams, sampler, steps, self.device)

    def make_views(self, batch: InputBatch) -> None:
        return None

    def extract_batch_features(self, model: Classifier, batch: InputBatch) -> Tensor:
        layer = model.bottleneck.get_submodule("0")
        if isinstance(layer, WhitenedLinear):
            layer.whitening = self._whitening if len(batch.unlabelled) else None
        streams = batch.source, batch.labelled, batch.unlabelled
        return torch.cat([_sample_view(features, self.recipe.augment.strong_share) for features in streams])

    def infer_images(self, model: Classifier, images: ImageStore, bf16: bool = False) -> Outputs:
        return infer_pooled(model, self.open_feature_cache(model)(images)).cpu()

    def open_feature_cache(self, model: Classifier) -> BackboneFeatureCache:
        if self._cache is None:
            self._cache = super().open_feature_cache(model)
            if self._replayed_features is not None:
                self._cache.add_features(self.domains.source.images, self._replayed_features[:, 0])
        return self._cache

    def extract_source_features(self, cache: BackboneFeatureCache) -> LabelledFeatures:
        features, labels = self._encode_stream(cache, SOURCE_STREAM), torch.from_numpy(self.domains.source.labels)
        return LabelledFeatures(features.flatten(0, 1).cpu(), labels.repeat_interleave(features.shape[1]))

    def _encode_stream(self, cache: BackboneFeatureCache, stream: int) -> Tensor:
        """Return the features [N, V, C] of the source, labelled or unlabelled images, for `stream` 0, 1 or 2."""
        if stream not in self._features_by_stream:
            split = (self.domains.source, self.domains.labelled, self.domains.target)[stream]
            is_source = stream == SOURCE_STREAM
            view_count = count_source_views(self.recipe, len(split)) if is_source else self.recipe.frozen.views
            with fork_random_state(self.device):
                torch.manual_seed(3 * self.recipe.train.seed + stream)
                views = [self._encode_strong_views(cache, split, is_source) for _ in range(view_count)]
            self._features_by_stream[stream] = torch.stack([cache(split.images), *views], dim=1)
        return self._features_by_stream[stream]

    def _encode_strong_views(self, cache: BackboneFeatureCache, split: SampleSet, is_source: bool) -> Tensor:
        """Return the features [N, C] of one strong view of each image. A view is cached by its pixels."""
        features, pipeline = [], self.source_pipeline
        for start in range(0, len(split), VIEW_BATCH_SIZE):
            rows = np.arange(start, min(start + VIEW_BATCH_SIZE, len(split)))
            if is_source:
                labels = torch.from_numpy(split.labels[rows]).to(self.device)
                images = pipeline.composite_images(pipeline.read_images(rows).to(self.device), labels)
            else:
                images = to_float_images(torch.from_numpy(split.images.read(rows)).to(self.device))
            views = make_strong_views(images, self.recipe.augment)
            pixels = to_uint8_images(views)
            features.append(cache(ImageStore.from_arrays(list(pixels.cpu().numpy()))))
        return torch.cat(features)


def _limit_image_count(recipe: Recipe, domains: Domains) -> Domains:
    """Subsample the source and the target to `frozen.images` each."""
    max_count, seed = recipe.frozen.images, recipe.train.seed
    source = domains.source if find_source_run(recipe) else domains.source.sample_balanced_subset(max_count, seed)
    target = domains.target.sample_balanced_subset(max_count, seed)
    if (len(source), len(target)) != (len(domains.source), len(domains.target)):
        domains.findings.notes.append(
            f"With the backbone frozen, {len(source):,} source and {len(target):,} target images are used. "
            "Raise frozen.images to use more."
        )
    return replace(domains, source=source, target=target)


def _sample_view(features: Tensor, strong_probability: float) -> Tensor:
    """Reduce `features` [N, V, C] to [N, C]: a random strong view with `strong_probability`, or else view 0."""
    row_count, view_count, device = len(features), features.shape[1], features.device
    if view_count == 1:
        return features[:, 0]
    strong_views = torch.randint(1, view_count, (row_count,), device=device)
    views = strong_views * sample_bernoulli(features, strong_probability).long()
    return features[torch.arange(row_count, device=device), views]

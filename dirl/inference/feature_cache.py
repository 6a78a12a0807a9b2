"""A disk cache of backbone features, so that each image is processed once across runs.

Each network has one append-only file of records: an image's digest, then its features. Damaged records are
computed again.
"""

from importlib.metadata import version
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock
from numpy.typing import NDArray
from torch import Tensor

from dirl.data.image_store import ImageStore
from dirl.inference.kernels import use_fast_kernels
from dirl.inference.outputs import compute_batch_slices
from dirl.models.build import list_custom_components
from dirl.models.classifier import Classifier
from dirl.models.weights import compute_checksum
from dirl.ops.exact_fp32 import use_exact_fp32
from dirl.ops.progress import track_progress
from dirl.recipe.training import ModelConfig
from dirl.storage.cache import CacheEntry
from dirl.storage.record_files import append_records, read_records
from dirl.transforms.views import to_float_images

# Part of the cache key. Increment it whenever the layout of the records changes.
CACHE_VERSION = 2
IMAGES_PER_SAVE = 256


class BackboneFeatureCache:
    """Backbone features by image digest. `model`'s backbone must not change while the cache is in use.

    A custom backbone's features are cached in memory only, because the cache key cannot detect a change to its code.
    """

    def __init__(self, model: Classifier, config: ModelConfig, image_size: tuple[int, int], bf16: bool) -> None:
        self.model, self.bf16, self.device = model, bf16, model.device
        self.record_dtype = np.dtype([("digest", "<u8"), ("outputs", "<f4", model.pooled_dim)])
        self._features_by_digest: dict[int, NDArray[np.float32]] = {}
        self.file = None if "backbone" in list_custom_components(config) else self._open_cache_file(config, image_size)

    def __call__(self, images: ImageStore) -> Tensor:
        """Return the backbone features [N, C] of `images`, on the model's device."""
        digests, cached = images.records["digest"].tolist(), self._features_by_digest
        if any(digest not in cached for digest in digests):
            self._load_records(images.records["digest"])
            missing_rows = {digest: row for row, digest in enumerate(digests) if digest not in cached}
            self._compute_features(images.take(np.array([*missing_rows.values()], np.int64)))
        features = np.array([cached[digest] for digest in digests], np.float32)
        return torch.from_numpy(features.reshape(-1, self.model.pooled_dim)).to(self.device)

    def add_features(self, images: ImageStore, features: Tensor) -> None:
        """Cache `features` [N, C] for `images`, in memory only."""
        self._features_by_digest |= dict(zip(images.records["digest"].tolist(), features.numpy(), strict=True))

    def _open_cache_file(self, config: ModelConfig, image_size: tuple[int, int]) -> Path:
        layers = torch.nn.Sequential(self.model.colour, self.model.normalise, self.model.backbone)
        network = config.backbone, config.backbone_options, config.normalise, config.dcnet, repr(layers)
        libraries = [version(name) for name in ("dirl", "timm", "torchvision")]
        pool = [] if config.pool == "own" else [config.pool]
        key = CACHE_VERSION, network, compute_checksum(layers.state_dict()), image_size, self.bf16, libraries, *pool
        self._entry = CacheEntry("features", key)
        return self._entry.directory / "records"

    def _load_records(self, digests: NDArray[np.uint64]) -> None:
        if self.file:
            matches = read_records(self.file, self.record_dtype, digests)
            self._features_by_digest |= dict(zip(matches["digest"].tolist(), matches["outputs"], strict=True))

    @torch.no_grad()
    def _compute_features(self, images: ImageStore) -> None:
        records, saved_count, batches = (
            np.zeros(len(images), self.record_dtype),
            0,
            compute_batch_slices(images, self.device),
        )
        records["digest"] = images.records["digest"]
        for batch in track_progress(batches, "Features", len(batches)):
            views = to_float_images(torch.from_numpy(images.read(batch)).to(self.device))
            with use_fast_kernels(self.device), use_exact_fp32(self.device):
                records["outputs"][batch] = self.model.extract_pooled(views, self.bf16).cpu().numpy()
            if batch.stop - saved_count >= IMAGES_PER_SAVE or batch is batches[-1]:
                self._append_records(records[saved_count : batch.stop])
                saved_count = batch.stop
        self._features_by_digest |= dict(zip(records["digest"].tolist(), records["outputs"], strict=True))

    def _append_records(self, records: NDArray[np.void]) -> None:
        if self.file:
            with FileLock(self.file.with_name("lock")):
                append_records(self.file, records)

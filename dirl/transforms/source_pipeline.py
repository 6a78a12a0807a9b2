"""Processing of source images before augmentation: background compositing and camera effects."""

import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from dirl.data.domains import Domains
from dirl.data.loader import InputBatch
from dirl.data.sampler import BLOCK_LENGTH, ClassIndex
from dirl.data.samples import Indices, Pixels
from dirl.errors import DirlError, format_choices
from dirl.ops.random_state import fork_random_state
from dirl.recipe.schema import Recipe
from dirl.transforms.camera import CameraPipeline
from dirl.transforms.compositing import composite_source
from dirl.transforms.views import to_uint8_images

IMAGES_PER_TASK = 64
CPU = torch.device("cpu")


class SourcePipeline:
    """Composites `domains.source` onto backgrounds, and applies `recipe.camera` to a fraction of its images."""

    def __init__(self, recipe: Recipe, domains: Domains, device: torch.device = CPU) -> None:
        self.recipe, self.domains = recipe, domains
        self.background_photos = torch.from_numpy(domains.backgrounds.read()) if domains.backgrounds else None
        self._device_background_photos = None if self.background_photos is None else self.background_photos.to(device)
        if unknown_name := next((name for name in recipe.augment.recolour if name not in domains.classes), None):
            choices = format_choices(unknown_name, domains.classes)
            raise DirlError(f"augment.recolour: '{unknown_name}' is no class. {choices}")
        self._is_class_recoloured = torch.tensor(
            # The last two are at the labels of negatives: `UNKNOWN` for the user's, and −1 for a distractor.
            [*(name in recipe.augment.recolour for name in domains.classes), False, True]
        )
        self._is_class_recoloured_on_device = self._is_class_recoloured.to(device)
        effects = recipe.camera.effects
        self.camera = CameraPipeline(effects, recipe.data.image_size) if effects and recipe.camera.share else None
        self.references = domains.target or domains.labelled
        if self.camera and self.camera.reference_keys and not self.references:
            raise DirlError("camera.effects: FDA and histogram matching need real photos. Set data.target.")

    def composite_images(self, source: Tensor, labels: Tensor) -> Tensor:
        """Convert uint8 `source` [N, H, W, C] of the classes `labels` [N], on the device, to scenes [N, 3, H, W]."""
        config = self.recipe.augment
        is_recoloured = self._is_class_recoloured_on_device[labels] if config.recolour else None
        return composite_source(source, config, self._device_background_photos, self.recipe.data, is_recoloured)

    def read_images(self, rows: Indices) -> Tensor:
        """Return the source images [N, H, W, C] at `rows`, with camera effects on `camera.share` of them."""
        store = self.domains.source.images
        images = torch.from_numpy(store.read(rows, store.channels))
        if self.camera is None:
            return images
        seed = int(torch.randint(2**32, ()))
        return self._mix_camera_images(images, self._apply_camera(self._composite_rows(rows, seed), seed))

    def add_camera_effects(self, batches: Iterator[InputBatch], steps: range) -> Iterator[InputBatch]:
        """Yield `batches`, with `camera.share` of the source images replaced by camera images of the same classes.

        The CPU cannot apply the effects as fast as a GPU trains. Each block of `steps` therefore samples from a pool
        of camera images, while worker threads prepare the next block's pool.
        """
        if self.camera is None or not steps:
            yield from batches
            return
        class_count = len(self.domains.classes)
        class_index = ClassIndex(self.domains.source.labels, class_count)
        images_per_block = min(BLOCK_LENGTH, steps.stop) * self.recipe.train.batch.source * self.recipe.camera.share
        images_per_class = math.ceil(min(self.recipe.camera.pool, images_per_block) / class_count)

        def submit_pool(block: int) -> list[Future[Tensor]]:
            rng = np.random.default_rng([self.recipe.train.seed, block, 1])
            rows = class_index.sample_members(np.arange(class_count).repeat(images_per_class), rng)
            chunks = np.array_split(rows, math.ceil(len(rows) / IMAGES_PER_TASK))
            seeds = rng.integers(2**32, size=len(chunks)).tolist()
            # Compositing uses torch's global generator, so it must run on this thread.
            return [
                executor.submit(self._apply_camera, self._composite_rows(chunk, seed), seed)
                for chunk, seed in zip(chunks, seeds, strict=True)
            ]

        with ThreadPoolExecutor(max(1, min(8, (os.cpu_count() or 1) // 2))) as executor:
            futures = submit_pool(steps.start // BLOCK_LENGTH)
            for step, batch in zip(steps, batches, strict=True):
                device, labels = batch.source.device, batch.source_labels
                if step == steps.start or step % BLOCK_LENGTH == 0:
                    pool = torch.cat([future.result() for future in futures]).to(device)
                    next_block = step // BLOCK_LENGTH + 1
                    futures = submit_pool(next_block) if next_block * BLOCK_LENGTH < steps.stop else []
                indices = labels * images_per_class + torch.randint(images_per_class, labels.shape, device=device)
                yield batch._replace(source=self._mix_camera_images(batch.source, pool[indices]))

    def _mix_camera_images(self, images: Tensor, camera_images: Tensor) -> Tensor:
        is_replaced = torch.rand(len(images), 1, 1, 1, device=images.device) < self.recipe.camera.share
        return torch.where(is_replaced, camera_images, images)

    def _composite_rows(self, rows: Indices, seed: int) -> Pixels:
        store = self.domains.source.images
        with fork_random_state(CPU):
            torch.default_generator.manual_seed(seed)
            source = torch.from_numpy(store.read(rows, store.channels))
            config = self.recipe.augment
            is_recoloured = self._is_class_recoloured[self.domains.source.labels[rows]] if config.recolour else None
            images = composite_source(source, config, self.background_photos, self.recipe.data, is_recoloured)
        return to_uint8_images(images).numpy()

    def _apply_camera(self, images: Pixels, seed: int) -> Tensor:
        if self.camera:
            reference_count = len(images) if self.camera.reference_keys else 0
            rows = np.random.default_rng(seed).integers(max(1, len(self.references)), size=reference_count)
            images = self.camera.apply_effects(images, self.references.images.read(rows), seed)
        # Zero transparency marks an image as opaque, so that the training step does not composite it again.
        return torch.nn.functional.pad(torch.from_numpy(images), (0, self.domains.source.images.channels - 3))

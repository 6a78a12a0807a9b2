"""Images whose pixels are distributed like a pretrained backbone's features, and fast frozen runs on them."""

import numpy as np
from torch import nn

import dirl

CLASSES = list("abcdefgh")
IMAGE_SHAPE = 8, 8, 3


class PatternDataset:
    """Gaussian classes. A photo's mean mixes its source mean, a camera-specific mean and a bias towards one class."""

    def __init__(self, seed=0):
        rng = np.random.default_rng(seed)
        self.source_means, *self.camera_means = rng.normal(size=(3, 2 * len(CLASSES), *IMAGE_SHAPE))

    def sample_renders(self):
        return _sample_images(self.source_means[: len(CLASSES)], seed=0, images_per_class=64)

    def sample_photos(self, seed=1, unknown_class_count=0, camera=0):
        means = 0.5 * self.source_means + 0.6 * self.camera_means[camera] + 0.45 * self.source_means[camera]
        return _sample_images(means[: len(CLASSES) + unknown_class_count], seed)


def _sample_images(means, seed, images_per_class=30):
    labels = np.arange(images_per_class * len(means)) % len(means)
    images = means[labels] + 0.7 * np.random.default_rng([seed, 1]).normal(size=(len(labels), *IMAGE_SHAPE))
    class_names = [CLASSES[label] if label < len(CLASSES) else "unknown" for label in labels]
    return (115 + 30 * images).clip(0, 255).astype(np.uint8), class_names


def fit_frozen(source, target, test, **overrides):
    """Run photos.yaml with the pixels as features."""
    fast_overrides = {
        "data": {"source": source, "target": target, "test": test, "image_size": IMAGE_SHAPE[0]},
        "model": {"pretrained": True, "frozen": True, "features": 16, "pool": "own"},
        "train": {"steps": 80, "lr": 0.01, "device": "cpu", "precision": "fp32"},
        "log": {"snapshots": 0, "report": False},
    }
    return dirl.fit(dirl.load_recipe("recipes/photos.yaml", [fast_overrides, overrides]), nn.Flatten())

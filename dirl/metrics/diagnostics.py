"""Label-free diagnostics of a trained model, from which the verdict is built."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dirl.data.sample_set import sample_rows
from dirl.inference.novelty import MAX_NOVELTY
from dirl.inference.outputs import Outputs, compute_batch_slices, infer_views
from dirl.metrics.domain_outputs import DomainOutputs, SplitOutputs
from dirl.models.classifier import Classifier
from dirl.recipe.augment import AugmentConfig
from dirl.recipe.schema import Recipe
from dirl.transforms.views import make_strong_views, to_float_images

# Fixed for all runs, independent of the training augmentation. It changes colour only slightly.
CONSISTENCY_AUGMENTATION = AugmentConfig(stretch=0.35, blur=0.25, noise=0.2, cutout=0.2, grey=0, colour=0.1)
# Consistency was validated only on small images, and on large ones it would dominate the time of the report.
MAX_CONSISTENCY_PIXELS = 64 * 64
MAX_CONSISTENCY_IMAGES = 2000


@dataclass(frozen=True)
class Diagnostics:
    predicted_counts: list[int]  # of all real images, by predicted class
    confident_counts: list[int]  # the same, for confident predictions only
    unknown: int  # the number of real images rejected as unknown
    prior: list[float] | None  # `data.class_prior`
    source_accuracy: float
    consistency: float | None = None  # the fraction of real images whose prediction is unchanged in a strong view
    source_consistency: float | None = None
    polarity: float = 0.0  # the fraction of real images that, when inverted, change class and are not rejected
    # Label propagation leaves an absent class empty, whereas self-training assigns images to every class.
    uses_propagation: bool = False

    @property
    def image_count(self) -> int:
        return sum(self.predicted_counts)


def compute_diagnostics(
    model: Classifier, outputs: DomainOutputs, recipe: Recipe, prior: list[float] | None
) -> Diagnostics:
    """Return the diagnostics of `model`. `outputs` must include real images."""
    source, real, (height, width) = outputs.source, outputs.real, recipe.data.image_size
    assert real is not None
    assert outputs.counts is not None
    basic_fields = *outputs.counts, prior, float((source.predictions == source.split.labels).mean())
    uses_propagation = recipe.pseudo_labels.neighbours > 0
    if height * width > MAX_CONSISTENCY_PIXELS or recipe.model.pretrained or recipe.model.frozen:
        return Diagnostics(*basic_fields, uses_propagation=uses_propagation)
    real = real.select_rows(sample_rows(len(real.split), MAX_CONSISTENCY_IMAGES))
    predictions = real.outputs.logits.argmax(dim=1)

    def augment_images(images: Tensor) -> Tensor:
        return make_strong_views(to_float_images(images), CONSISTENCY_AUGMENTATION)

    def measure_consistency(domain: SplitOutputs) -> float:
        augmented = _infer_transformed(model, domain, augment_images)
        return _compute_true_fraction(augmented.logits.argmax(dim=1) == domain.outputs.logits.argmax(dim=1))

    polarity = 0.0
    if not recipe.augment.invert:
        inverted = _infer_transformed(model, real, lambda images: 1 - to_float_images(images))
        is_inlier = outputs.novelty(inverted) <= MAX_NOVELTY
        polarity = _compute_true_fraction(is_inlier & (inverted.logits.argmax(dim=1) != predictions))
    consistencies = measure_consistency(real), measure_consistency(source)
    return Diagnostics(*basic_fields, *consistencies, polarity, uses_propagation)


def _infer_transformed(model: Classifier, domain: SplitOutputs, transform: Callable[[Tensor], Tensor]) -> Outputs:
    """Run `model` on `transform` of `domain`'s images. Random draws are on the CPU, to match on every device."""
    images, device = domain.split.images, model.device
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        views = (
            transform(torch.from_numpy(images.read(batch)))
            for batch in compute_batch_slices(images, torch.device("cpu"))
        )
        return Outputs.concatenate_rows(infer_views(model, batch.to(device)).cpu() for batch in views)


def _compute_true_fraction(mask: Tensor) -> float:
    return float(mask.float().mean())

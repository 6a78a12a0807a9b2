"""Ridge regression on a frozen backbone's features: the fitter for the methods that use only labels.

Gradient descent fits weak directions of the source that real images do not share, and can lose half of the accuracy.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from dirl.classification.task import ClassificationTask
from dirl.models.classifier import Classifier
from dirl.models.heads.linear import LinearHead
from dirl.pseudo_labels.labeller import LabelledFeatures
from dirl.pseudo_labels.ridge import fit_ridge, subtract_mean

# The weights are scaled to this median margin between a source image's two highest logits.
SOURCE_MARGIN = 8.0


def is_linear_probe(task: ClassificationTask) -> bool:
    """Return whether the model of `task` is linear in fixed features, and learns only from labels."""
    losses = {term.loss for term in task.recipe.get_method_terms().values() if term.weight}
    is_linear = isinstance(task.model.head, LinearHead) and len(task.model.head.layers) == 1
    return task.provider.is_frozen and is_linear and losses in ({"source"}, {"source", "labelled"})


def fit_linear_probe(task: ClassificationTask) -> None:
    """Set the layers after the backbone of `task.ema_model` to the ridge solution."""
    provider, model = task.provider, task.get_evaluation_model()
    cache = provider.open_feature_cache(model)
    labelled = task.domains.labelled if task.stream_sizes.labelled else task.domains.labelled.sample_subset(0)
    source = provider.extract_source_features(cache)
    real = LabelledFeatures(cache(labelled.images).cpu(), torch.from_numpy(labelled.labels))
    _load_ridge_weights(model, fit_ridge(source, real, task.class_count), source.features)


@torch.no_grad()
def _load_ridge_weights(model: Classifier, weights: Tensor, source_features: Tensor) -> None:
    """Make the logits of `model` proportional to its backbone features times `weights` [C, K].

    The bottleneck spans `weights`, then the source's principal directions, so that embeddings show both domains.
    """
    best, second = (source_features @ weights).topk(2, dim=1).values.unbind(dim=1)
    weights = weights * SOURCE_MARGIN / (best - second).median().clamp(min=1e-6)
    centred = subtract_mean(normalize(source_features))
    directions = torch.linalg.svd(weights, full_matrices=False).U, torch.linalg.eigh(centred.T @ centred)[1].flip(1)
    basis = torch.linalg.qr(torch.cat(directions, dim=1)).Q[:, : model.feature_dim]
    basis = pad(basis, (0, model.feature_dim - basis.shape[1]))
    layers = [*model.bottleneck.modules(), *model.head.modules()]
    bottleneck, head = (layer for layer in layers if isinstance(layer, nn.Linear))
    for layer in layers:
        if isinstance(layer, nn.BatchNorm1d):
            layer.reset_parameters()
    bottleneck.weight.copy_(basis.T)
    head.weight.copy_(weights.T @ basis)
    head.bias.zero_()

"""The forward pass of a classification step: a batch to the total loss, with fixed shapes and no host read-back."""

import torch
from torch import Tensor, nn

from dirl.adapt.objective import Objective
from dirl.adapt.term import Batch, Stream
from dirl.classification.early_stopping import EarlyStopping
from dirl.classification.feature_provider import FeatureProvider
from dirl.classification.hard_classes import HardClassWeights
from dirl.classification.negatives import compute_outlier_losses
from dirl.data.classes import UNKNOWN
from dirl.data.loader import InputBatch
from dirl.models.classifier import Classifier
from dirl.ops.distributed import Distributed
from dirl.ops.masks import make_class_mask, masked_mean
from dirl.pseudo_labels import build_labeller
from dirl.recipe.schema import Recipe


class ClassificationLoss(nn.Module):
    """Each process runs the backbone on its shard of the batch, and everything after it on the whole batch.

    So the class errors, and the positives of the conditional and triplet terms, equal those of a single process.
    """

    def __init__(self, recipe: Recipe, model: Classifier, provider: FeatureProvider, distributed: Distributed) -> None:
        super().__init__()
        domains, class_count = provider.domains, len(provider.domains.classes)
        self.model, self.provider, self.distributed = model, provider, distributed
        self.objective = Objective(recipe.get_method_terms(), model.feature_dim, class_count)
        needs_pseudo_labels = Stream.PSEUDO_LABELLED in self.objective.streams and len(domains.target) > 0
        self.labeller = build_labeller(
            recipe.pseudo_labels,
            class_count,
            domains.class_prior,
            len(domains.target),
            needs_pseudo_labels,
            provider.is_open_set,
        )
        # Uneven sampling biases the model towards the frequent classes, and only relabelling in rounds corrects that.
        self.hard_class_weights = HardClassWeights(class_count, recipe.train.focus * self.labeller.is_iterative)
        self.early_stopping = EarlyStopping() if provider.validation_views else None

    def forward(self, batch: InputBatch, ramp: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the total loss and the values to log. The rows are source, then labelled, then unlabelled."""
        model, labeller, distributed = self.model, self.labeller, self.distributed
        shard_sizes = [len(batch.source), len(batch.labelled), len(batch.unlabelled)]
        pooled = distributed.gather_rows(self.provider.extract_batch_features(model, batch), shard_sizes)
        features = model.bottleneck(pooled)
        logits = model.head(features)

        source_end, labelled_end = (sum(shard_sizes[:count]) * distributed.world_size for count in (1, 2))
        row_indices = torch.arange(len(logits), device=logits.device)
        is_source, is_unlabelled = row_indices < source_end, row_indices >= labelled_end
        is_labelled = ~is_source & ~is_unlabelled
        labels_and_rows = torch.cat([batch.source_labels, batch.labelled_labels, batch.unlabelled_rows])
        labels_and_rows = distributed.gather_rows(labels_and_rows, shard_sizes)
        pseudo_labels = labeller.labels[labels_and_rows[labelled_end:]]
        labels = torch.cat([labels_and_rows[:labelled_end], pseudo_labels])
        # To the terms, a negative is a row without a label.
        outlier_labels, labels = labels.masked_fill(is_source & (labels < 0), UNKNOWN), labels.clamp(min=-1)

        adjusted_logits = logits + is_unlabelled[:, None] * labeller.offsets
        proportion_ratios = labeller.class_proportions / (self.hard_class_weights.class_proportions * logits.shape[1])
        outputs = Batch(
            features,
            logits,
            labels,
            head_loss=model.head.loss(features, adjusted_logits, labels.clamp(min=0)) * (labels >= 0),
            source=is_source,
            labelled=is_labelled,
            strong=is_unlabelled,
            head=model.head,
            proportions=proportion_ratios if labeller.is_active or labeller.prior else None,
            readiness=labeller.readiness,
        )
        total, logged = self.objective(outputs, ramp)
        if self.provider.negatives:
            outlier_losses = compute_outlier_losses(logits, outlier_labels)
            logged["loss/unknown"] = masked_mean(outlier_losses, is_source) + masked_mean(outlier_losses, ~is_source)
            logged["loss/total"] = total = total + logged["loss/unknown"]
        self.hard_class_weights.add_errors(logits[:source_end], labels[:source_end])

        is_correct = (logits.argmax(dim=1) == labels).float()
        logged["accuracy/source_views"] = masked_mean(is_correct, is_source & (labels >= 0))
        if labelled_end > source_end:
            logged["accuracy/labelled_views"] = masked_mean(is_correct, is_labelled)
        if labeller.is_active:
            accepted_by_class = make_class_mask(pseudo_labels, logits.shape[1]).float().mean(dim=0)
            logged |= {"pseudo_labels/accepted": accepted_by_class.sum(), "pseudo_labels_by_class": accepted_by_class}
        return total, {tag: value.detach() for tag, value in logged.items()}

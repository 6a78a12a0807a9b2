"""The keys of the files in a run directory, by Python field name.

A field can be renamed, on the left. A key, on the right, must not change without a migration. A field that is missing
from its table raises `KeyError`, so a rename cannot change a stored format unnoticed.
"""

from collections.abc import Mapping

from pydantic import ConfigDict

# run.json
METADATA_KEYS = {
    "format": "format",
    "classes": "classes",
    "preprocessing": "preprocessing",
    "versions": "versions",
    "data": "data",
}

# lineage.json
LINEAGE_KEYS = {
    "runs": "runs",
    # TrainingImages
    "image_size": "image_size",
    "fit": "fit",
    "box_margin": "box_margin",
    "region": "region",
    "alpha": "alpha",
    "preprocessing": "preprocessing",
    "labelled": "labelled",
    "target": "target",
    "source": "source",
}

_SCORE_KEYS = {
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced_accuracy",
    "count": "count",
    "open_set": "open_set",
    # OpenSetScore
    "known_accuracy": "known_accuracy",
    "unknown_accuracy": "unknown_accuracy",
    "harmonic_mean": "harmonic_mean",
    "auroc": "auroc",
    "unknown_count": "unknown_count",
}

# metrics.json
METRICS_KEYS = _SCORE_KEYS | {
    "format": "format",
    "method": "method",
    "seconds": "seconds",
    "test": "test",
    "baselines": "baselines",
    "verdict": "verdict",
    "test_in_target": "test_in_target",
    "notes": "notes",
    # Verdict
    "headline": "headline",
    "flags": "flags",
    "estimate": "estimate",
    "range": "range",
    "unchecked": "unchecked",
    # Flag
    "name": "name",
    "finding": "finding",
    "remedy": "remedy",
    "classes": "classes",
    "gap": "gap",
    # DomainGap
    "before": "before",
    "after": "after",
    "discriminator_accuracy": "discriminator_accuracy",
    # GapMeasurement
    "distance": "distance",
    "margin": "margin",
    "class_matched_distance": "class_matched_distance",
    "comparison": "comparison",
    # ParentComparison
    "parent": "parent",
    "accuracy_before": "accuracy_before",
    "accuracy_after": "accuracy_after",
    "in_target_count": "in_target",
    # ClassChange
    "correct_before": "correct_before",
    "correct_after": "correct_after",
    "is_worse": "worse",
}

# results/summary.json
SUMMARY_KEYS = _SCORE_KEYS | {
    "diagnostics": "diagnostics",
    "test": "test",
    "spot_check": "spot_check",
    "classes": "classes",
    "unknown": "unknown",
    "confused": "confused",
    "novel": "novel",
    "embedding_sample": "probe",
    # Diagnostics
    "predicted_counts": "given",
    "confident_counts": "sure",
    "prior": "prior",
    "source_accuracy": "source_accuracy",
    "consistency": "steadiness",
    "source_consistency": "source_steadiness",
    "polarity": "polarity",
    "uses_propagation": "by_neighbours",
    # ClassSummary
    "render": "render",
    "confidence": "confidence",
    "high_confidence": "surest",
    "low_confidence": "least_sure",
    "error_count": "error_count",
    "rejected_count": "rejected_count",
    "errors": "mistakes",
    # CaptionedImage
    "jpeg": "jpeg",
    "path": "path",
    "caption": "caption",
    # StoredEmbeddingSample
    "sprite": "sprite",
    "paths": "paths",
    "labels": "labels",
    "source_count": "source_count",
}

# results/set_aside.json
HOLDOUT_KEYS = {"skipped": "skipped", "spot_check": "spot_check"}

# reference.safetensors has the fields of `NoveltyScorer` and of `Reference` in one namespace.
NOVELTY_KEYS = {
    "whitening": "whitening",
    "centres": "centres",
    "prototypes": "prototypes",
    "radius": "radius",
    "outlier_scale": "outlier_scale",
    "exemplars": "exemplars",
    "exemplar_novelty": "exemplar_novelty",
}
REFERENCE_KEYS = {
    "source_features": "source_features",
    "source_labels": "source_labels",
    "source_predictions": "source_predictions",
    "source_thumbnails": "source_thumbnails",
    "labelled_digests": "labelled_digests",
    "kept_pooled": "kept_pooled",
}

# results/METHOD.safetensors, whose keys are PREFIX/NAME
CURVES_PREFIX, FEATURES_PREFIX, PREDICTIONS_PREFIX = "curves", "features", "predictions"


def build_model_config(keys: Mapping[str, str]) -> ConfigDict:
    """Return a pydantic configuration that serialises a model, and the dataclasses nested in it, under `keys`."""
    return ConfigDict(
        alias_generator=keys.__getitem__,
        serialize_by_alias=True,
        validate_by_name=True,
        ser_json_bytes="base64",
        val_json_bytes="base64",
    )

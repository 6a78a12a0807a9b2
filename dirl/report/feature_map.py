"""The data of a page's t-SNE panels, which `map.js` draws."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL
from dirl.data.sample_set import sample_rows
from dirl.metrics.embedding_sample import Embedding
from dirl.metrics.shift import normalise_features
from dirl.metrics.thumbnails import count_sprite_columns
from dirl.metrics.tsne import compute_tsne
from dirl.report.html import encode_data_url
from dirl.runs.summary import StoredEmbeddingSample
from dirl.storage.plain_text import escape_control_characters

# t-SNE dominates the time to build a page, so its input is limited.
MAX_POINTS_PER_DOMAIN = 350


def build_feature_map(
    sample: StoredEmbeddingSample, panels: Mapping[str, Embedding], classes: list[str], domains: Sequence[str]
) -> dict[str, Any]:
    """Return the JSON data of a t-SNE plot for each of `panels`, by title. `domains` names the two sets in `sample`."""
    source_count, total = sample.source_count, len(sample.labels)
    source_rows = sample_rows(source_count, MAX_POINTS_PER_DOMAIN)
    rows = np.concatenate([source_rows, source_count + sample_rows(total - source_count, MAX_POINTS_PER_DOMAIN)])
    labels = np.array(sample.labels)[rows]
    return {
        "domains": domains,
        "classes": [*map(escape_control_characters, classes)] + [UNKNOWN_LABEL] * (UNKNOWN in labels),
        "real": (rows >= source_count).tolist(),
        "labels": np.where(labels == UNKNOWN, len(classes), labels).tolist(),
        "paths": [sample.paths[row] for row in rows],
        "panels": [
            {
                "title": title,
                "coordinates": compute_tsne(normalise_features(embedding.features[rows]))
                .double()
                .round(decimals=3)
                .tolist(),
                "predictions": embedding.predictions[rows].tolist(),
            }
            for title, embedding in panels.items()
        ],
        "sprite": encode_data_url(sample.sprite),
        "spriteColumns": count_sprite_columns(total),
        "cells": rows.tolist(),
    }

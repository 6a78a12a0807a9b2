"""The domain gap of a stored run, from its histories."""

import numpy as np

from dirl.metrics.domain_gap import DomainGap, LabelledSample, compute_final_discriminator_accuracy, measure_gap
from dirl.metrics.embedding_sample import Embedding
from dirl.runs.directory import RunDirectory
from dirl.runs.summary import Summary


def read_unadapted_embedding(run: RunDirectory) -> Embedding | None:
    """Return the embedding of the `source_only` baseline, or else the method's last one before it began to adapt."""
    metrics = run.read_metrics()
    baseline = run.read_history("source_only").embeddings if "source_only" in metrics.baselines else {}
    return baseline.get("last") or run.read_history(metrics.method).embeddings.get("unadapted")


def read_domain_gap(run: RunDirectory, summary: Summary) -> DomainGap | None:
    """Return the gap of the run's method, or None if the run embedded no real images."""
    history, stored_sample = run.read_history(run.read_metrics().method), summary.embedding_sample
    if stored_sample is None or "last" not in history.embeddings:
        return None
    sample = LabelledSample(np.array(stored_sample.labels), stored_sample.source_count)
    if (after := measure_gap(history.embeddings["last"], sample)) is None:
        return None
    unadapted = read_unadapted_embedding(run)
    before = measure_gap(unadapted, sample) if unadapted else None
    return DomainGap(after, before, compute_final_discriminator_accuracy(history.curves))

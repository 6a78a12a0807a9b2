import numpy as np
import pytest
import torch

import toy
from dirl.data import loader
from dirl.data.sampler import BLOCK_LENGTH, Sampler, SamplingWeights, StreamSizes


def test_labelled_streams_are_balanced_for_imbalanced_source(data):
    images, _ = toy.make_shapes(60)
    toy.save_npz("source.npz", images, np.array([0] * 55 + [1] * 4 + [2]))
    domains = toy.load_valid_domains(*data)
    source, labelled, unlabelled = Sampler(domains, StreamSizes(12, 6, 8), 0).sample_block(0)
    assert all(np.bincount(row).tolist() == [4, 4, 4] for row in domains.source.labels[source])
    assert all(np.bincount(row).tolist() == [2, 2, 2] for row in domains.labelled.labels[labelled])
    assert (len(np.unique(source)), len(np.unique(unlabelled))) == (60, 45)


def test_domains_share_classes_when_classes_exceed_batch_size():
    np.savez("a.npz", images=toy.make_shapes(100)[0], labels=np.arange(100) % 50)
    domains = toy.load_valid_domains("data.source=a.npz", "data.target=a.npz", "data.shots=1")
    source, labelled, _ = Sampler(domains, StreamSizes(12, 4, 0), 0).sample_block(3)
    for source_labels, real_labels in zip(
        domains.source.labels[source], domains.labelled.labels[labelled], strict=True
    ):
        assert set(real_labels) <= set(source_labels)
        assert set(np.unique(source_labels, return_counts=True)[1]) == {2}
    assert len(np.unique(domains.source.labels[source])) == 50


def test_source_rows_are_independent_of_other_streams(data):
    domains = toy.load_valid_domains(*data)
    with_real, source_only = (
        Sampler(domains, sizes, 0).sample_block(1)[0] for sizes in (StreamSizes(12, 6, 8), StreamSizes(12, 0, 0))
    )
    assert np.array_equal(with_real, source_only)


def test_streamed_batches_equal_resident_batches_from_any_step(data, monkeypatch):
    domains, cpu = toy.load_valid_domains(*data), torch.device("cpu")
    sampler = Sampler(domains, StreamSizes(12, 6, 8), 0)
    resident = list(loader.load_batches(domains, sampler, range(BLOCK_LENGTH + 9), cpu))[BLOCK_LENGTH - 9 :]
    monkeypatch.setattr(loader, "HOST_MEMORY_BUDGET", 0)
    monkeypatch.setattr(loader, "iterate_resident_batches", None)
    streamed = list(loader.load_batches(domains, sampler, range(BLOCK_LENGTH - 9, BLOCK_LENGTH + 9), cpu))
    torch.testing.assert_close(streamed, resident)
    images, labels = toy.make_shapes(60)
    for image, label in zip(streamed[0].source.numpy(), streamed[0].source_labels, strict=True):
        assert labels[(images == image).all((1, 2, 3))].tolist() == [label]


@pytest.mark.parametrize("class_count", [3, 50])
def test_sampling_weights_set_class_and_target_frequencies(class_count):
    np.savez("a.npz", images=toy.make_shapes(100)[0], labels=np.arange(100) % class_count)
    domains = toy.load_valid_domains("data.source=a.npz", "data.target=a.npz", "data.shots=1")
    class_weights, target_weights = np.resize([6.0, 1, 1], class_count), np.arange(100.0) % 2
    sampler = Sampler(
        domains,
        StreamSizes(32, 2, 8),
        0,
        block_length=2000,
        get_sampling_weights=lambda: SamplingWeights(class_weights, target_weights),
    )
    source, labelled, unlabelled = sampler.sample_block(1)
    counts = np.stack([np.bincount(row, minlength=class_count) for row in domains.source.labels[source]])
    assert np.abs(counts / 2 - 16 * class_weights / class_weights.sum()).max() < 1.01
    np.testing.assert_allclose(counts.mean(axis=0), 32 * class_weights / class_weights.sum(), rtol=0.2)
    assert np.take_along_axis(counts, domains.labelled.labels[labelled], axis=1).min() >= 2
    assert set(unlabelled.flat) == set(range(1, 100, 2))

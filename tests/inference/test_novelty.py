import numpy as np
import pytest
import torch

from dirl.inference.novelty import NoveltyScorer, fit_gaussians, fit_prototypes, is_unknown, select_exemplars
from dirl.inference.outputs import Outputs


def build_outputs(points, labels=None):
    return Outputs(None, None if labels is None else torch.eye(3)[labels], points, points)


def sample_outputs(means, count, mixing):
    labels = torch.arange(count) % 3
    return build_outputs(means[labels] + torch.randn(count, len(mixing)) @ mixing, labels)


def test_is_unknown_accepts_tensors_arrays_and_floats():
    values, expected = [0.5, 1.0, 1.001, np.inf, np.nan], [False, False, True, True, False]
    assert is_unknown(torch.tensor(values)).tolist() == expected
    assert is_unknown(np.array(values)).tolist() == expected
    assert [is_unknown(value) for value in values] == expected


def test_gaussian_novelty_is_proportional_to_mahalanobis_distance():
    means, mixing = 6 * torch.eye(3, 4), torch.diag(torch.tensor([1.0, 2, 0.7, 1.5]))
    novelty = NoveltyScorer(**fit_gaussians(sample_outputs(means, 900, mixing), sample_outputs(means, 3000, mixing)))
    points = 5 * torch.randn(2000, 4)
    distances = ((points[:, None] - means) @ mixing.inverse()).norm(dim=2).amin(dim=1)
    assert np.corrcoef(novelty(build_outputs(points)), distances)[0, 1] > 0.995
    assert (novelty(sample_outputs(means, 3000, mixing)) <= 1).float().mean() == pytest.approx(0.95, abs=0.025)


@pytest.mark.parametrize("real_count", [30, 900])
def test_prototypes_accept_new_real_images_despite_a_distant_source(real_count):
    renders, real, unknown = torch.randn(3, 3, 64)
    noise = 0.5 * torch.eye(64)
    source, acceptance_rates = sample_outputs(renders, 600, noise / 5), []
    # The radius is an extreme quantile of few distances, so the acceptance rate is averaged over several fits.
    for _ in range(20):
        novelty = NoveltyScorer(**fit_prototypes(source, sample_outputs(real, real_count, noise)))
        acceptance_rates.append((novelty(sample_outputs(real, 900, noise)) <= 1).float().mean())
        assert is_unknown(novelty(sample_outputs(unknown, 900, noise))).all()
    assert np.mean(acceptance_rates) > 0.92


def test_exemplars_reproduce_their_novelty_and_generalise_to_similar_images():
    means, noise = torch.randn(3, 64), 0.5 * torch.eye(64)
    exemplars, scores = (
        sample_outputs(means, 90, noise),
        torch.tensor([0.5, 0.6, 3]).repeat(30) * (1 + 0.2 * torch.rand(90)),
    )
    novelty = NoveltyScorer(**select_exemplars(exemplars.pooled, scores, torch.zeros(90, dtype=torch.bool)))
    torch.testing.assert_close(novelty(exemplars), scores, atol=0, rtol=0.01)
    assert (novelty(sample_outputs(means, 90, noise)) > 1).equal(scores > 1)

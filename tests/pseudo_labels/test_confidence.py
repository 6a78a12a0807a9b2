import pytest
import torch

from dirl.adapt import PseudoLabeller


@pytest.mark.parametrize("balance", [0, 0.5, 1])
def test_labels_match_literal_formula(balance):
    labeller = PseudoLabeller(4, threshold=0.9, balance=balance, starved=0.8, prior=[1] * 4)
    mean_prediction, all_labels = torch.full((4,), 0.25), set()
    for _ in range(60):
        target_logits, source_logits = 3 * torch.randn(20, 4) + torch.tensor([2, 0, 0, -5]), 3 * torch.randn(11, 4)
        mean_prediction = 0.99 * mean_prediction + 0.01 * target_logits.softmax(1).mean(0)
        threshold = 0.9 * sorted(max(row) for row in source_logits.softmax(1))[5]
        factors = (0.25 / mean_prediction) ** balance * (0.8 * 0.25 / mean_prediction).clamp(min=1) ** 3
        rescaled = target_logits.softmax(1) * factors
        expected = [int(row.argmax()) if row.max() / row.sum() >= threshold else -1 for row in rescaled]
        assert labeller(target_logits, source_logits).tolist() == expected
        all_labels.update(expected)
    # The input must exercise the rare-class factor, acceptance and rejection.
    assert mean_prediction.min() < 0.8 * 0.25
    assert all_labels >= {-1, 0}


def test_class_with_zero_prior_is_never_a_label():
    labeller = PseudoLabeller(3, threshold=0, starved=0.2, prior=[3, 0, 1])
    assert set(labeller(torch.randn(200, 3) + torch.tensor([0, 9, 0]), torch.zeros(1, 3)).tolist()) == {0, 2}

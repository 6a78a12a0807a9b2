import pytest
import torch
from pytorch_metric_learning import losses, miners, reducers

from dirl.adapt import TripletDistributionLoss


def compute_reference_loss(z, labels, widths, margin, divide_by_batch=False):
    u = [row / row.norm() for row in z]
    q = []
    for a in u:
        kernel = torch.stack([sum(torch.exp(-((i - a) ** 2).sum() / width) for width in widths) for i in u])
        q.append(kernel / kernel.sum())
    anchor_losses = []
    for a in range(len(u)):
        kl = [(q[a] * (q[a] / q[b]).log()).sum() for b in range(len(u))]
        positives = [kl[p] for p in range(len(u)) if p != a and labels[p] == labels[a]]
        negatives = [kl[n] for n in range(len(u)) if labels[n] != labels[a]]
        if positives and negatives:
            positive_kl, negative_kl = (
                sum(values) / len(u if divide_by_batch else values) for values in (positives, negatives)
            )
            anchor_losses.append((positive_kl - negative_kl + margin).clamp(min=0))
    return torch.stack(anchor_losses).mean()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("options", [((0.5,), 1.0, False), ((0.1,), 0.0, False), ((0.02, 0.2, 1.0, 2.2), 0.6, True)])
def test_value_and_gradient_equal_the_literal_formula_on_the_labelled_rows(seed, options):
    torch.manual_seed(seed)
    z = torch.randn(14, 5, dtype=torch.float64, requires_grad=True)
    labels = torch.cat([torch.randint(-1, 3, (13,)), torch.tensor([7])])
    actual = TripletDistributionLoss(*options)(z, labels)
    expected = compute_reference_loss(z[labels >= 0], labels[labels >= 0], *options)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(torch.autograd.grad(actual, z), torch.autograd.grad(expected, z))


@pytest.mark.parametrize("labels", [[0, 0, 0], [0, 1, 2], [-1, -1, -1]])
def test_a_batch_without_triplets_has_zero_loss(labels):
    z = torch.randn(3, 4, requires_grad=True)
    loss = TripletDistributionLoss()(z, torch.tensor(labels))
    loss.backward()
    assert loss == 0
    assert (z.grad == 0).all()


def test_the_loss_works_with_the_librarys_reducers_miners_and_wrappers():
    z, labels = torch.randn(12, 4), torch.arange(12) % 3
    mean = TripletDistributionLoss()(z, labels)
    torch.testing.assert_close(TripletDistributionLoss(reducer=reducers.SumReducer())(z, labels), 12 * mean)
    doubled = losses.MultipleLosses({"triplet": TripletDistributionLoss()}, weights={"triplet": 2})
    torch.testing.assert_close(doubled(z, labels), 2 * mean)
    assert 0 < TripletDistributionLoss()(z, labels, miners.BatchHardMiner()(z, labels)) < mean

import torch
from torch import nn

from dirl.models.whitened_linear import WhitenedLinear, Whitening


def test_whitening_equals_its_formula():
    source, target = torch.randn(40, 6), torch.randn(10, 6) + 5
    rows = torch.cat([source, target.repeat(4, 1)])
    eigenvalues, vectors = torch.linalg.eigh(rows.T.cov())
    expected = vectors * (1 + eigenvalues / (0.1 * eigenvalues.mean())).rsqrt() @ vectors.T
    torch.testing.assert_close(Whitening.from_domains([source, target]).multiply_rows(torch.eye(6)), expected)


def test_training_equals_that_of_the_reparametrised_layer():
    rows, targets = torch.randn(20, 6) * torch.arange(1, 7), torch.randn(20, 3)
    layer = WhitenedLinear.from_linear(nn.Linear(6, 3, bias=False))
    layer.whitening = Whitening.from_domains([rows])
    initial_weight, matrix = layer.weight.detach().clone(), layer.whitening.multiply_rows(torch.eye(6))
    offset = torch.zeros(3, 6, requires_grad=True)
    optimiser = torch.optim.Adam([layer.weight, offset], 0.1)
    for _ in range(5):
        optimiser.zero_grad()
        outputs = torch.stack([layer(rows), rows @ (initial_weight + offset @ matrix).T])
        (outputs - targets).square().sum().backward()
        optimiser.step()
    torch.testing.assert_close(layer.weight, initial_weight + offset @ matrix)
    assert layer.state_dict().keys() == {"weight"}

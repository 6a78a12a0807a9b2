"""CDAN, MCC and MME against literal implementations of their papers' formulas."""

import pytest
import torch

from dirl.adapt import Batch
from dirl.adapt.cdan import CdanTerm
from dirl.adapt.mcc import MccTerm
from dirl.adapt.mme import MmeTerm

SOURCE = torch.arange(10) < 4


def make_batch(feature_dim=5, class_count=3):
    z, head = torch.randn(10, feature_dim, requires_grad=True), torch.nn.Linear(feature_dim, class_count)
    no_rows = torch.zeros(10, dtype=torch.bool)
    return Batch(z, head(z), -torch.ones(10).long(), torch.zeros(10), SOURCE, no_rows, ~SOURCE, head)


def compute_entropy(p):
    return -(p * p.log()).sum(1)


def test_mcc_equals_its_formula():
    batch = make_batch()
    p = (batch.logits[4:] / 2.5).softmax(1)
    weights = 1 + (-compute_entropy(p)).exp()
    confusion = p.T @ torch.diag(6 * weights / weights.sum()) @ p
    confusion = confusion / confusion.sum(1, keepdim=True)
    expected = sum(confusion[i, j] for i in range(3) for j in range(3) if i != j) / 3
    torch.testing.assert_close(MccTerm(5, 3)(batch).model["confusion"], expected)


def test_mme_gradients_have_opposite_signs_for_the_head_and_the_encoder():
    batch = make_batch()
    inputs = [batch.features, batch.head.weight]
    encoder_gradient, head_gradient = torch.autograd.grad(compute_entropy(batch.logits[4:].softmax(1)).mean(), inputs)
    gradients = torch.autograd.grad(MmeTerm(5, 3)(batch).model["negative_entropy"], inputs)
    torch.testing.assert_close(gradients, (encoder_gradient, -head_gradient))


@pytest.mark.parametrize(("feature_dim", "class_count"), [(5, 3), (256, 20)])
def test_cdan_equals_its_formula(feature_dim, class_count):
    batch, term = make_batch(feature_dim, class_count), CdanTerm(feature_dim, class_count)
    p, z = batch.logits.softmax(1).detach(), batch.features
    if feature_dim * class_count <= 4096:
        joint = torch.stack([torch.outer(*pair).flatten() for pair in zip(p, z, strict=True)])
    else:
        joint = (p @ term.projection[:class_count]) * (z @ term.projection[class_count:]) / 1024**0.5
    d = term.alignment.discriminator(joint)[:, 0].sigmoid()
    expected = -d[:4].log().mean() - (1 - d[4:]).log().mean()
    losses = term(batch)
    torch.testing.assert_close(losses.own["discriminator"], expected)
    (gradient,) = torch.autograd.grad(0.5 * losses.model["encoder"] + losses.own["discriminator"], z)
    torch.testing.assert_close(gradient, -0.5 * torch.autograd.grad(expected, z)[0])

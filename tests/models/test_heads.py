import math

import pytest
import torch
from torch.nn.functional import cross_entropy

from dirl.models.heads import HEADS, LgmHead, RbfHead

PRIORS = [1.0, 2.0, 1.0, 4.0]
LABELS = torch.tensor([0, 3, 1, 1, 2, 3])


@pytest.fixture
def z():
    return torch.randn(6, 5, dtype=torch.float64, requires_grad=True)


def randomise_parameters(head):
    for parameter in head.double().parameters():
        parameter.data.normal_()
    return head


@pytest.mark.parametrize("learn_variances", [False, True])
def test_lgm_equals_its_literal_formula(z, learn_variances):
    head = randomise_parameters(LgmHead(5, 4, 0.3, 0.2, PRIORS, learn_variances))
    logits, v = head(z), head.variances
    for row, y in enumerate(LABELS):
        d = torch.stack([sum((z[row, j] - head.means[k, j]) ** 2 / v[k, j] for j in range(5)) / 2 for k in range(4)])
        peak_logits = torch.stack([math.log(PRIORS[k] / 8) - v[k].log().sum() / 2 for k in range(4)])
        margin_logits = peak_logits - d * (1 + 0.3 * (torch.arange(4) == y).double())
        torch.testing.assert_close(logits[row], peak_logits - d)
        expected = cross_entropy(margin_logits, y) + 0.2 * (d[y] + v[y].log().sum() / 2)
        torch.testing.assert_close(head.loss(z, logits, LABELS)[row], expected)
        k = logits[row].argmax()
        density = torch.distributions.Normal(head.means[k], v[k].sqrt()).log_prob(z[row]).sum()
        torch.testing.assert_close(head.log_likelihood(z)[row], density)


def test_lgm_with_unit_variance_equals_the_centre_loss(z):
    head = randomise_parameters(LgmHead(5, 4, margin=0, likelihood_weight=1))
    regulariser = head.loss(z, head(z), LABELS) - cross_entropy(head(z), LABELS, reduction="none")
    torch.testing.assert_close(regulariser, (z - head.means[LABELS]).square().sum(1) / 2)


def test_learnt_variances_start_at_one_and_stay_above_the_floor():
    head = LgmHead(5, 4, learn_variances=True, variance_floor=0.2)
    assert (head.variances == 1).all()
    head.spread.data.fill_(-100)
    torch.testing.assert_close(head.variances, torch.full((4, 5), 0.2))


def test_rbf_equals_its_literal_formula(z):
    head = randomise_parameters(RbfHead(5, 4, gamma=3, scale=7))
    expected = [[7 * math.exp(-((row - centre) ** 2).sum().item() / 3) for centre in head.centres] for row in z]
    torch.testing.assert_close(head(z), torch.tensor(expected, dtype=torch.float64))


@pytest.mark.parametrize(
    ("name", "options"), [("linear", {"hidden": (3,)}), ("lgm", {}), ("lgm", {"learn_variances": True}), ("rbf", {})]
)
def test_head_loss_passes_gradcheck(z, name, options):
    head = randomise_parameters(HEADS[name](5, 4, **options)).eval()
    assert torch.autograd.gradcheck(lambda z, *_: head.loss(z, head(z), LABELS), (z, *head.parameters()))


@pytest.mark.parametrize(
    ("feature_dim", "class_count", "feature_scale"),
    [(2, 2, 1), (8, 10, 30), (64, 10, 0.05), (2048, 2, 1), (512, 43, 5), (64, 1000, 1)],
)
def test_rbf_defaults_train_at_any_feature_dim_class_count_and_feature_scale(feature_dim, class_count, feature_scale):
    head, means = RbfHead(feature_dim, class_count), torch.randn(class_count, feature_dim)
    means = (means - means.mean(0)) / means.std(0).mean()
    optimiser = torch.optim.Adam(head.parameters(), 0.03 * max(feature_scale, 0.2))
    for _ in range(150):
        labels = torch.randint(class_count, (256,))
        z = (means[labels] + 0.1 * torch.randn(256, feature_dim)) * feature_scale
        logits = head(z)
        optimiser.zero_grad()
        head.loss(z, logits, labels).mean().backward()
        optimiser.step()
    assert (logits.argmax(1) == labels).float().mean() > 0.97
    assert logits.softmax(1).amax(1).mean() > 0.9


@pytest.mark.parametrize("name", HEADS)
def test_compute_loss_ignores_rows_labelled_minus_one(z, name):
    head = HEADS[name](5, 4).double().eval()
    expected = head.loss(z, head(z), LABELS)[:4].mean()
    torch.testing.assert_close(head.compute_loss(z, LABELS.where(torch.arange(6) < 4, -1)), expected)


def test_lgm_warns_if_it_trains_on_its_logits_alone(z, recwarn):
    LgmHead(5, 4).double().compute_loss(z, LABELS).backward()
    for head in (LgmHead(5, 4, margin=0, likelihood_weight=0), LgmHead(5, 4).eval()):
        cross_entropy(head.double()(z), LABELS).backward()
    assert not recwarn
    with pytest.warns(UserWarning, match="compute_loss"):
        cross_entropy(LgmHead(5, 4).double()(z), LABELS).backward()


@pytest.mark.parametrize(("head_class", "name", "value"), [(LgmHead, "margin", -1), (RbfHead, "gamma", 0)])
def test_an_invalid_option_is_rejected_by_name(head_class, name, value):
    with pytest.raises(ValueError, match=name):
        head_class(5, 4, **{name: value})

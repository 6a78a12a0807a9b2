import pytest
import torch
from pytorch_metric_learning.losses import SupConLoss
from torch.nn.functional import cross_entropy

import toy
from dirl import DirlError
from dirl.adapt import Batch
from dirl.adapt.metric import METRIC_LOSSES
from dirl.adapt.objective import Objective

LABELS = torch.tensor([0, 1, 2, 0, 1, 2, 2, -1, 0, 2, -1, 0])


def build_objective(*overrides):
    return Objective(toy.load_recipe("data.source=fonts", *overrides).get_method_terms(), 5, 3)


@pytest.fixture
def batch():
    row_index, logits = torch.arange(12), torch.randn(12, 3)
    masks = row_index < 4, (row_index >= 4) & (row_index < 6), (row_index >= 6) & (row_index < 9)
    head_loss = cross_entropy(logits, LABELS, reduction="none", ignore_index=-1)
    return Batch(torch.randn(12, 5, requires_grad=True), logits, LABELS, head_loss, *masks, torch.nn.Linear(5, 3))


def test_the_total_is_the_weighted_sum_of_dirls_terms(batch):
    weights = {"labelled": 0.5, "marginal": 0.2, "conditional": 0.1, "consistency": 3}
    objective = build_objective(*(f"terms.{name}.weight={weight}" for name, weight in weights.items()))
    total, scalars = objective(batch, torch.tensor(0.25))
    loss = {tag.removeprefix("loss/"): value for tag, value in scalars.items()}
    logits = batch.logits
    source, labelled = cross_entropy(logits[:4], LABELS[:4]), cross_entropy(logits[4:6], LABELS[4:6])
    consistency = cross_entropy(logits[[6, 8]], LABELS[[6, 8]], reduction="sum") / 3
    ramped = 3 * consistency + 0.2 * loss["marginal_encoder"] + 0.1 * loss["conditional_encoder"]
    discriminator_loss = loss["marginal_discriminator"] + loss["conditional_discriminator"]
    torch.testing.assert_close(
        total, source + 0.5 * labelled + 0.3 * loss["triplet_metric"] + 0.25 * ramped + discriminator_loss
    )


def test_a_library_loss_replaces_the_triplet_loss_on_the_labelled_rows(batch):
    _, scalars = build_objective("terms.triplet={loss: SupConLoss, temperature: 0.3}")(batch, torch.ones(()))
    expected = SupConLoss(0.3)(batch.features[LABELS >= 0], LABELS[LABELS >= 0])
    torch.testing.assert_close(scalars["loss/triplet_metric"], expected)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", METRIC_LOSSES)
def test_every_library_loss_has_finite_gradients_or_is_rejected_by_name(name, batch):
    required_options = {
        "RankedListLoss": ", margin: 0.4, neg_temperature: 10",
        "DynamicArcFaceLoss": ", class_counts: [1, 2, 3]",
    }.get(name, "")
    override = f"terms.triplet={{loss: {name}{required_options}}}"
    if name in ("MultiSupConLoss", "RankNContrastLoss"):  # these take sets of labels, or regression targets
        with pytest.raises(DirlError, match=name):
            build_objective(override)
        return
    loss = build_objective(override)(batch, torch.ones(()))[1]["loss/triplet_metric"]
    assert torch.autograd.grad(loss, batch.features)[0].isfinite().all()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("terms.triplet.loss=SupCon", "Did you mean 'SupConLoss'.*ArcFaceLoss"),
        ("terms.triplet.margn=1", "Did you mean 'terms.triplet.margin'"),
        ("terms.triplet.sigma_squared=0", "terms.triplet.sigma_squared: the value should be greater than 0"),
        ("terms.triplet={loss: SupConLoss, heat: 1}", "heat"),
        ("terms.custom.loss=nowhere:Term", "cannot import 'nowhere:Term'"),
        ("terms.custom.loss=torch.nn:Linear", "subclass of dirl.adapt.Term"),
    ],
)
def test_an_invalid_term_raises_an_error_that_names_it(override, message):
    with pytest.raises(DirlError, match=message):
        build_objective(override)


@pytest.mark.parametrize(
    ("stored", "current"),
    [
        ("CircleLoss, m: 0.1", "CircleLoss, margin: 0.1"),
        ("HistogramLoss, n_bins: 8", "HistogramLoss, num_bins: 8"),
        ("HistogramLoss, delta: 0.25", "HistogramLoss, num_bins: 8"),
        (
            "RankedListLoss, margin: 1, Tn: 3, Tp: 2",
            "RankedListLoss, margin: 1, neg_temperature: 3, pos_temperature: 2",
        ),
    ],
)
def test_option_names_of_library_version_2_are_migrated(batch, stored, current):
    stored_term, current_term = (
        build_objective(f"terms.triplet={{loss: {loss}}}").terms["triplet"] for loss in (stored, current)
    )
    assert stored_term(batch).model == current_term(batch).model


def test_margin_loss_has_a_single_beta_that_is_fixed_or_learnt():
    fixed, learnt = (
        build_objective(f"terms.triplet={{loss: MarginLoss, learn_beta: {flag}}}") for flag in ("false", "true")
    )
    assert fixed.terms["triplet"].loss.beta.tolist() == [pytest.approx(1.2)]
    assert any(parameter is learnt.terms["triplet"].loss.beta for parameter in learnt.parameters())

import pytest
import torch

from dirl.adapt import ConditionalAlignment, DomainAdversarial, MarginalAlignment

SOURCE = torch.arange(12) < 7
# Class 2 is only in the source, class 3 only in the target, and class 4 in neither.
LABELS = torch.tensor([0, 0, 1, 1, 1, 2, 2, 0, 1, 1, 3, -1])


@pytest.fixture
def z():
    return torch.randn(12, 6, dtype=torch.float64, requires_grad=True)


def compute_reference_losses(d_source, d_target):
    """Return the encoder loss, discriminator loss and accuracy, from D(z) on the source and the target rows."""
    accuracy = ((d_source > 0.5).double().mean() + (d_target <= 0.5).double().mean()) / 2
    return torch.stack([-d_target.log().mean(), -d_source.log().mean() - (1 - d_target).log().mean(), accuracy])


def test_marginal_alignment_equals_its_formula(z):
    alignment = MarginalAlignment(6).double()
    d = alignment.discriminator(z)[:, 0].sigmoid()
    torch.testing.assert_close(torch.stack(alignment(z, SOURCE)), compute_reference_losses(d[SOURCE], d[~SOURCE]))


def test_conditional_alignment_is_the_mean_over_classes_that_both_domains_have(z):
    alignment = ConditionalAlignment(6, 5).double()
    d = alignment.discriminators(z).sigmoid()
    class_losses = [
        compute_reference_losses(d[SOURCE & (k == LABELS), k], d[~SOURCE & (k == LABELS), k]) for k in (0, 1)
    ]
    torch.testing.assert_close(torch.stack(alignment(z, SOURCE, LABELS)), torch.stack(class_losses).mean(0))


def test_conditional_alignment_without_target_labels_has_zero_loss(z):
    result = ConditionalAlignment(6, 5).double()(z, SOURCE, LABELS.where(SOURCE, -1))
    assert result.encoder == result.discriminator == 0
    assert result.accuracy.isnan()


@pytest.mark.parametrize(
    ("alignment", "labels", "expected_gradient_rows"),
    [
        (MarginalAlignment(6), (), ~SOURCE),
        (ConditionalAlignment(6, 5), (LABELS,), ~SOURCE & (LABELS >= 0) & (LABELS < 2)),
    ],
)
def test_each_loss_has_gradients_only_for_its_network(z, alignment, labels, expected_gradient_rows):
    result = alignment.double()(z, SOURCE, *labels)
    inputs = [z, *alignment.parameters()]
    feature_gradient, *discriminator_gradients = torch.autograd.grad(result.encoder, inputs, allow_unused=True)
    assert feature_gradient.any(dim=1).equal(expected_gradient_rows)
    assert all(gradient is None for gradient in discriminator_gradients)
    feature_gradient, *discriminator_gradients = torch.autograd.grad(result.discriminator, inputs, allow_unused=True)
    assert feature_gradient is None
    assert all(gradient.any() for gradient in discriminator_gradients)


def test_dann_is_gradient_reversal(z):
    dann = DomainAdversarial(6).double()
    inputs = [z, *dann.parameters()]
    d = dann.discriminator(z)[:, 0].sigmoid()
    feature_gradient, *discriminator_gradients = torch.autograd.grad(
        compute_reference_losses(d[SOURCE], d[~SOURCE])[1], inputs
    )
    result = dann(z, SOURCE)
    gradients = torch.autograd.grad(0.3 * result.encoder + result.discriminator, inputs)
    torch.testing.assert_close(gradients, (-0.3 * feature_gradient, *discriminator_gradients))


def test_weights_count_as_repeated_source_rows(z):
    alignment, repeats = MarginalAlignment(6).double(), torch.tensor([3, 0, 1, 2, 1, 1, 1, 1, 1, 1, 1, 1])
    repeated = alignment(z.repeat_interleave(repeats, dim=0), SOURCE.repeat_interleave(repeats))
    torch.testing.assert_close(torch.stack(alignment(z, SOURCE, repeats.double())), torch.stack(repeated))


def test_proportions_weight_the_classes_in_the_encoder_loss(z):
    alignment, proportions = ConditionalAlignment(6, 5).double(), torch.tensor([0.3, 0.1, 0.2, 0.2, 0.2]).double()
    d = alignment.discriminators(z).sigmoid()
    loss_0, loss_1 = (-d[~SOURCE & (k == LABELS), k].log().mean() for k in (0, 1))
    torch.testing.assert_close(alignment(z, SOURCE, LABELS, proportions).encoder, 0.75 * loss_0 + 0.25 * loss_1)


@pytest.mark.parametrize("alignment_class", [MarginalAlignment, DomainAdversarial, ConditionalAlignment])
def test_the_gradient_penalty_equals_its_formula_and_trains_only_the_discriminator(z, alignment_class):
    is_conditional = alignment_class is ConditionalAlignment
    sizes, inputs = ((6, 5), (z, SOURCE, LABELS)) if is_conditional else ((6,), (z, SOURCE))
    plain, penalised = alignment_class(*sizes).double(), alignment_class(*sizes, gradient_penalty=3).double()
    penalised.load_state_dict(plain.state_dict())
    (network,) = plain.children()
    outputs = [(row, k) for row, k in enumerate(LABELS * is_conditional) if k in (0, 1)]
    squared_norms = [torch.autograd.grad(network(z)[row, k], z)[0].square().sum() for row, k in outputs]
    expected = 3 * z.var(0, correction=0).mean() * torch.stack(squared_norms).mean()

    plain_losses, losses = plain(*inputs), penalised(*inputs)
    torch.testing.assert_close(losses.discriminator - plain_losses.discriminator, expected)
    gradients = (torch.autograd.grad(result.compute_total(0.3), z) for result in (plain_losses, losses))
    torch.testing.assert_close(*gradients)
    with torch.no_grad():
        assert penalised(*inputs).discriminator == plain_losses.discriminator


def test_noise_is_relative_to_the_features_and_only_in_training():
    alignment, features, inputs = MarginalAlignment(500, noise=0.5), 10 * torch.randn(12, 500), []
    alignment.discriminator.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    alignment(features, SOURCE)
    assert (inputs[-1] - features).std() == pytest.approx(5, rel=0.1)
    alignment.eval()(features, SOURCE)
    assert inputs[-1].equal(features)


@pytest.mark.parametrize(
    ("source", "labels", "name"),
    [(SOURCE.long(), LABELS, "source"), (SOURCE[:, None], LABELS, "source"), (SOURCE, LABELS[:7], "labels")],
)
def test_a_mask_or_labels_of_the_wrong_dtype_or_shape_are_rejected_by_name(z, source, labels, name):
    with pytest.raises(ValueError, match=f"{name} must be"):
        ConditionalAlignment(6, 5).double()(z, source, labels)


@pytest.mark.parametrize(("is_optimised", "has_loss"), [(True, True), (False, True), (True, False)])
def test_a_discriminator_that_never_trains_gives_a_warning(z, recwarn, monkeypatch, is_optimised, has_loss):
    monkeypatch.setattr("dirl.adapt.discriminator.MAX_CALLS_BEFORE_FIRST_STEP", 3)
    alignment = MarginalAlignment(6).double()
    optimiser = torch.optim.SGD([z, *alignment.parameters()] if is_optimised else [z], 0.1)
    for _ in range(5):
        losses = alignment(z, SOURCE)
        (losses.compute_total(1) if has_loss else losses.encoder).backward()
        optimiser.step()
    assert sum("No optimiser" in str(warning.message) for warning in recwarn) == (not (is_optimised and has_loss))

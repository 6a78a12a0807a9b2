import itertools
import math

import pytest
import torch
from torch import nn
from torch.nn import functional

import toy
from dirl.models.backbones.resnet32 import build_resnet32
from dirl.models.dcnet import DecoupledConv2d, DecoupledLinear, decouple
from dirl.models.dcnet.functions import ANGULAR_FUNCTIONS, MAGNITUDE_FUNCTIONS
from dirl.models.dcnet.fuse import fuse_decoupled_layers

PAIRS = [{"magnitude": h, "angular": g} for h, g in itertools.product(MAGNITUDE_FUNCTIONS, ANGULAR_FUNCTIONS)]
OPERATORS = PAIRS + [{"weighting": name} for name in ("linear", "joint", "separate")]
GEOMETRIES = [
    {"kernel_size": 3, "stride": 2, "padding": 1},
    {"kernel_size": (2, 3), "stride": (1, 2), "padding": (2, 0), "dilation": (2, 1), "groups": 2},
    {"kernel_size": (2, 3), "padding": "same", "dilation": (1, 2)},
    {"kernel_size": 3, "padding": 2, "padding_mode": "reflect", "groups": 2, "bias": True},
    {"kernel_size": 1, "padding": "valid"},
]


def format_test_id(options):
    return "-".join(map(str, options.values()))


def compute_reference_output(w, x, rho, config):
    """Return h(r) · g(θ) for one filter `w` and one patch `x`."""
    alpha, beta, k = config.alpha, config.beta, config.k
    r, w_norm = math.sqrt(x @ x + 1e-4), math.sqrt(w @ w)
    theta = math.acos(w @ x / (w_norm * r))
    h = {
        "sphere": alpha,
        "ball": alpha * min(r, rho) / rho,
        "tanh": alpha * math.tanh(r / rho),
        "linear": alpha * r,
        "segmented": alpha * r if r <= rho else beta * r + (alpha - beta) * rho,
        "log": alpha * math.log(1 + r),
        "mixed": alpha * r + beta * math.log(1 + r),
    }[config.magnitude]
    h = {
        "none": h,
        "linear": w_norm * h,
        "joint": alpha * math.tanh(w_norm * r / rho),
        "separate": alpha * math.tanh(w_norm / rho) * math.tanh(r / rho),
    }[config.weighting]
    g = {
        "linear": 1 - 2 * theta / math.pi,
        "cosine": math.cos(theta),
        "sigmoid": math.tanh((math.pi / 2 - theta) / (2 * k)) / math.tanh(math.pi / (4 * k)),
        "square_cosine": math.cos(theta) * abs(math.cos(theta)),
    }[config.angular]
    return h * g


@torch.no_grad()
def compute_reference_layer(layer, patches):
    """Return the outputs [P, filters] of `layer` for `patches` [P, groups, size]."""
    mean_r = (patches.square().sum(2) + 1e-4).sqrt().mean()
    filters, filters_per_group = layer.weight.flatten(1), len(layer.weight) // layer.groups
    radii = (layer.t**2 + 1e-4) * mean_r
    rows = [
        [
            compute_reference_output(w, patch[c // filters_per_group], float(radii[c]), layer.config)
            for c, w in enumerate(filters)
        ]
        for patch in patches
    ]
    return torch.tensor(rows, dtype=torch.float64)


def randomise_parameters(layer):
    layer.double().weight.data.normal_()
    layer.t.data.uniform_(0.7, 1.3)
    return layer


@pytest.mark.parametrize("options", OPERATORS, ids=format_test_id)
def test_each_operator_equals_its_literal_formula_and_passes_gradcheck(options):
    options = options | {"alpha": 1.5, "beta": 0.25, "k": 0.375, "learn": ["radius", "alpha", "beta", "k"]}
    images = torch.randn(1, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    convolution = randomise_parameters(DecoupledConv2d(4, 4, 2, stride=2, padding=1, groups=2, **options))
    patches = functional.unfold(images, 2, stride=2, padding=1)[0].T.unflatten(1, (2, -1))
    torch.testing.assert_close(convolution(images)[0].flatten(1).T, compute_reference_layer(convolution, patches))
    rows = torch.randn(5, 6, dtype=torch.float64, requires_grad=True)
    linear = randomise_parameters(DecoupledLinear(6, 3, **options))
    torch.testing.assert_close(linear(rows), compute_reference_layer(linear, rows[:, None]))
    for layer, inputs in ((convolution, images), (linear, rows)):
        assert torch.autograd.gradcheck(lambda x, *_, f=layer: f(x), (inputs, *layer.parameters()), fast_mode=True)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("geometry", GEOMETRIES, ids=format_test_id)
def test_every_geometry_matches_an_ordinary_convolution_with_unit_filters(geometry):
    plain, images = nn.Conv2d(4, 6, **{"bias": False} | geometry).double(), torch.randn(2, 4, 7, 8, dtype=torch.float64)
    linear, sphere = (decouple(plain, magnitude=name, angular="cosine") for name in ("linear", "sphere"))
    plain.weight.data = functional.normalize(plain.weight.flatten(1)).view_as(plain.weight)
    torch.testing.assert_close(linear(images), plain(images))

    bias = 0 if plain.bias is None else plain.bias[:, None, None]
    products = plain(images) - bias
    plain.weight.data.fill_(1)
    torch.testing.assert_close(sphere(images), products / (plain(images**2) - bias + 1e-4).sqrt() + bias)


@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize("options", OPERATORS, ids=format_test_id)
def test_gradients_are_finite_on_blank_patches_and_at_angles_zero_and_pi(options, bf16):
    layer = DecoupledConv2d(2, 3, 3, **options, learn=["radius", "alpha", "beta", "k"])
    w = layer.weight.detach()[0]
    for batch in ([0 * w, 0 * w], [0 * w, w, -w, 1000 * w, -1000 * w]):
        images = torch.stack(batch).requires_grad_()
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            outputs = layer(images.bfloat16() if bf16 else images)
        gradients = torch.autograd.grad(outputs.float().sum(), [images, *layer.parameters()], allow_unused=True)
        assert all(tensor.isfinite().all() for tensor in (outputs, *gradients) if tensor is not None)


@pytest.mark.parametrize("options", PAIRS, ids=format_test_id)
def test_every_pair_learns_to_classify_bars_and_rings(options):
    images, labels = (torch.from_numpy(array) for array in toy.make_shapes(60, side=10))
    images = images.permute(0, 3, 1, 2) / 64 - 1
    conv = DecoupledConv2d(3, 8, 3, **options)
    fixed_layers = nn.Sequential(nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.BatchNorm1d(8))
    # Only the decoupled layers are training_outputs.
    classifier = DecoupledLinear(8, 3, **options)
    optimiser = torch.optim.Adam([*conv.parameters(), *classifier.parameters()], 0.05)
    for _ in range(30):
        logits = 5 * classifier(fixed_layers(conv(images[:30])))
        optimiser.zero_grad()
        functional.cross_entropy(logits, labels[:30]).backward()
        optimiser.step()
    assert (classifier(fixed_layers(conv(images[30:]))).argmax(1) == labels[30:]).float().mean() > 0.9


def test_evaluation_uses_the_running_mean_of_r():
    layer, rows = DecoupledLinear(4, 3), torch.randn(50, 4) * 7
    training_outputs = layer(rows)
    torch.testing.assert_close(layer.eval()(rows[:1]), training_outputs[:1])
    layer.updates.fill_(10**6)
    before = float(layer.mean_r)
    layer.train()(rows * 2)
    assert float(layer.mean_r) == pytest.approx(0.999 * before + 0.001 * 2 * before)


def test_filters_are_projected_every_100_steps_unless_their_norm_is_used():
    layer, weighted = (
        randomise_parameters(DecoupledLinear(9, 3)),
        randomise_parameters(DecoupledLinear(9, 3, weighting="linear")),
    )
    before, weighted_before = layer.weight.detach().clone(), weighted.weight.detach().clone()
    layer.apply_constraints(torch.tensor(199))
    assert layer.weight.equal(before)
    for module in (layer, weighted):
        module.apply_constraints(torch.tensor(200))
    torch.testing.assert_close(layer.weight, functional.normalize(before))
    assert weighted.weight.equal(weighted_before)


def test_weighted_gradients_are_scaled_by_each_filters_norm():
    plain, weighted = (
        randomise_parameters(DecoupledLinear(5, 3)),
        DecoupledLinear(5, 3, weighted_gradients=True).double(),
    )
    weighted.load_state_dict(plain.state_dict())
    rows = torch.randn(4, 5, dtype=torch.float64)
    for layer in (plain, weighted):
        layer(rows).sum().backward()
    torch.testing.assert_close(weighted.weight.grad, plain.weight.grad * plain.weight.norm(dim=1, keepdim=True))


def test_the_orthonormality_penalty_equals_its_formula():
    layer = randomise_parameters(DecoupledConv2d(2, 3, 2))
    filters = layer.weight.flatten(1)
    expected = sum((a @ b - int(i == j)) ** 2 for i, a in enumerate(filters) for j, b in enumerate(filters))
    torch.testing.assert_close(layer.compute_penalty(), 5e-6 * expected)


def test_the_papers_resnet_has_31_decoupled_convolutions_and_ordinary_shortcuts():
    plain = build_resnet32(4)
    network = decouple(plain)
    assert sum(isinstance(module, DecoupledConv2d) for module in network.modules()) == 31
    assert [module.kernel_size for module in network.modules() if isinstance(module, nn.Conv2d)] == [(1, 1)] * 2
    assert network(torch.randn(2, 3, 16, 16)).shape == (2, 16, 4, 4)
    assert not any(isinstance(module, DecoupledConv2d) for module in plain.modules())


def test_fused_layers_equal_eager_ones(monkeypatch):
    # Scalar kernels skip the probe of each SIMD instruction set and the vector headers, which slow a cold compile.
    monkeypatch.setattr("torch._inductor.config.cpp.vec_isa_ok", False)
    monkeypatch.setattr("torch._inductor.config.compile_threads", 1)
    plain, images = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 3)), torch.randn(5, 3, 9, 9)
    eager, fused = decouple(plain), decouple(plain)
    fuse_decoupled_layers(fused)
    results = []
    for network in (eager, fused):
        outputs = network(images)
        results.append([outputs, *torch.autograd.grad(outputs.square().sum(), list(network.parameters()))])
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)

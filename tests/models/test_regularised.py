"""The optimiser hooks, against a loop that adds the penalty to its loss."""

from copy import deepcopy

import pytest
import torch

from dirl.models import DecoupledLinear, LgmHead, build_parameter_groups
from dirl.models.regularised import SKIP_HOOKS_KEY


def run_plain_step(layer, optimiser, rows):
    layer(rows).sum().backward()
    optimiser.step()


def run_accumulated_step(layer, optimiser, rows):
    for _ in range(2):
        (layer(rows).sum() / 2).backward()
    optimiser.step()


def run_closure_step(layer, optimiser, rows):
    optimiser.step(lambda: layer(rows).sum().backward())


def run_keyword_closure_step(layer, optimiser, rows):
    optimiser.step(closure=lambda: layer(rows).sum().backward())


def run_scaled_step(layer, optimiser, rows):
    scaler = torch.amp.GradScaler("cpu", init_scale=256)
    scaler.scale(layer(rows).sum()).backward()
    scaler.step(optimiser)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize(
    "run_step", [run_plain_step, run_accumulated_step, run_closure_step, run_keyword_closure_step, run_scaled_step]
)
def test_each_step_applies_the_penalty_and_the_constraints_once(run_step, fused):
    expected, rows = DecoupledLinear(5, 3, orthonormality=0.5, project_every=2), torch.randn(4, 5)
    layer = deepcopy(expected)
    optimiser = torch.optim.SGD(layer.parameters(), 0.1, fused=fused)
    reference_optimiser = torch.optim.SGD([{"params": expected.parameters(), SKIP_HOOKS_KEY: True}], 0.1)
    for step in range(1, 4):
        optimiser.zero_grad()
        run_step(layer, optimiser, rows)
        reference_optimiser.zero_grad()
        (expected(rows).sum() + expected.compute_penalty()).backward()
        reference_optimiser.step()
        expected.apply_constraints(torch.tensor(step))
    torch.testing.assert_close(layer.weight, expected.weight)


def test_another_networks_optimiser_leaves_a_layer_unchanged():
    layer, other = DecoupledLinear(5, 3, orthonormality=0.5, project_every=1), torch.nn.Linear(3, 1)
    layer.weight.data *= 2
    other(layer(torch.randn(4, 5))).sum().backward()
    before = layer.weight.detach().clone(), layer.weight.grad.clone()
    torch.optim.SGD(other.parameters(), 0.1).step()
    torch.testing.assert_close((layer.weight.detach(), layer.weight.grad), before)


def test_parameter_groups_have_the_papers_exceptions():
    linear, head = torch.nn.Linear(4, 4, bias=False), LgmHead(4, 3, learn_variances=True)
    groups = build_parameter_groups(torch.nn.Sequential(linear, head), lr=1.0, weight_decay=0.5)
    settings = {parameter: (group["lr"], group["weight_decay"]) for group in groups for parameter in group["params"]}
    assert settings == {linear.weight: (1, 0.5), head.means: (1, 0), head.spread: (0.1, 0)}

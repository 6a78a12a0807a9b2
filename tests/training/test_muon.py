import pytest
import torch

import toy
from dirl.training.muon import Muon, orthogonalise_matrix


@pytest.mark.parametrize("shape", [(8, 27), (27, 8)])
def test_an_update_keeps_the_gradients_singular_vectors_and_evens_their_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    projected = left.T @ orthogonalise_matrix(left * torch.logspace(0, -2, 8) @ right) @ right.T
    torch.testing.assert_close(projected, projected.diag().diag(), atol=1e-3, rtol=0)
    assert 0.65 < projected.diag().min() < projected.diag().max() < 1.25


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps_are_those_of_torchs_muon_on_the_flattened_filters(layout):
    filters = torch.randn(6, 4, 3, 3).contiguous(memory_format=layout).requires_grad_()
    flat, start = filters.detach().flatten(1).clone().requires_grad_(), filters.detach().flatten(1).clone()
    muon = Muon([{"params": [filters], "lr": torch.tensor(0.1), "weight_decay": 0.2}], bf16=False)
    reference = torch.optim.Muon([flat], 0.1, 0.2, momentum=0.9, adjust_lr_fn="match_rms_adamw")
    for gradient in torch.randn(4, *filters.shape):
        filters.grad, flat.grad = gradient.contiguous(memory_format=layout), gradient.flatten(1)
        muon.step()
        reference.step()
    # torch's is in bf16.
    assert (filters.flatten(1) - flat).norm() < 0.02 * (flat - start).norm()


@pytest.mark.parametrize(("model", "expected_count"), [("{}", 6), ("{backbone: dcnet}", 6), ("{pretrained: true}", 0)])
def test_muon_takes_only_the_filters_that_start_untrained(data, model, expected_count):
    trainer, _ = toy.start_training(*data, "train.optimiser=muon", f"model={model}")
    groups = [
        group
        for optimiser in trainer.optimiser.optimisers
        if isinstance(optimiser, Muon)
        for group in optimiser.param_groups
    ]
    assert sum(len(group["params"]) for group in groups) == expected_count

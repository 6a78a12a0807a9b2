"""Every operation on a device that is not the CPU. `test_devices.py` runs this file in a process of its own."""

import sys

import numpy as np
import pytest
import torch

import every_command
import second_device
import toy

DEVICE = second_device.NAME

# dirl itself offers only CUDA, MPS and the CPU. Modules that are imported later get the new function anyway.
for name, module in sys.modules.items():
    if name.startswith("dirl.") and "select_device" in vars(module):
        module.select_device = lambda name, key=None: torch.device(name)


@pytest.fixture(autouse=True)
def _clear_recorded_operations():
    second_device.executed_operations.clear()


def test_the_fake_device_refuses_what_cuda_or_mps_refuses():
    on_device, on_cpu = torch.ones(2, device=DEVICE), torch.ones(2)
    for operation in (
        lambda: on_device + on_cpu,
        lambda: on_cpu[on_device.long()],
        on_device.numpy,
        lambda: np.asarray(on_device),
    ):
        with pytest.raises((RuntimeError, TypeError), match=DEVICE):
            operation()
    with pytest.raises(TypeError, match="float64"):
        on_device.double()
    assert (on_device[on_cpu.long()] * on_cpu.sum()).tolist() == [2, 2]


@pytest.mark.parametrize("kind", every_command.OVERRIDES_BY_KIND)
def test_every_command(data, kind):
    every_command.run_every_command(DEVICE, 4, *data, *every_command.OVERRIDES_BY_KIND[kind])
    assert {"convolution", "_fused_adamw_"} <= second_device.executed_operations


@pytest.mark.parametrize(
    "overrides",
    [
        ["model={backbone: dcnet, head: lgm}", "method=cdan", "train.optimiser=sgd", "data.class_prior=[1, 2, 1]"],
        ["model={pretrained: true, head: rbf}", "pseudo_labels.neighbours=3", "terms={a: {loss: mcc}, b: {loss: mme}}"],
        ["model.pretrained=true", "pseudo_labels.neighbours=0", "data.negatives=test.npz"],
        ["terms.triplet.loss=MarginLoss", "terms.proxies.loss=ProxyAnchorLoss"],
    ],
    ids=["decoupled", "fine-tuned", "open set", "metric losses"],
)
def test_other_components_train_on_it(data, overrides):
    assert toy.fit(*data, *overrides, f"train.device={DEVICE}", "train.steps=2").outcome.test.count == 30
    assert "convolution_backward" in second_device.executed_operations

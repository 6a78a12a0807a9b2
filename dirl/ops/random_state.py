"""The state of torch's random number generators, on any device."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor


@contextmanager
def fork_random_state(device: torch.device) -> Iterator[None]:
    """Restore the state of the generators of the CPU and `device` on exit."""
    devices, device_type = ([], "cuda") if device.type == "cpu" else ([device], device.type)
    with torch.random.fork_rng(devices, device_type=device_type):
        yield


def derive_seed(*entropy: int) -> int:
    """Hash the integers in `entropy` to a 32-bit seed. torch's CPU generator ignores any higher bits."""
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


def get_random_state(device: torch.device) -> list[Tensor]:
    """Return the state of the CPU's generator, followed by that of `device` if it is an accelerator."""
    device_state = [] if device.type == "cpu" else [torch.get_device_module(device).get_rng_state(device)]
    return [torch.get_rng_state(), *device_state]


def set_random_state(state: list[Tensor], device: torch.device) -> None:
    """Restore a `state` from `get_random_state`."""
    torch.set_rng_state(state[0])
    if device.type != "cpu":
        torch.get_device_module(device).set_rng_state(state[1], device)

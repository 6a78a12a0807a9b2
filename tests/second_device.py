"""A fake GPU: a torch device that computes on the CPU, and refuses what CUDA or MPS refuses.

Importing this registers the device for the whole process, through private calls. Import it only in a subprocess.
"""

from functools import partial

import torch
from torch.utils import backend_registration
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

NAME = "fakegpu"
aten = torch.ops.aten
# CUDA takes these operations' indices, their second argument, from the host.
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
TRANSFERS = (aten.copy_, aten._to_copy)
executed_operations = set()


class Backend(backend_registration._DummyBackendModule):
    """The device shares the CPU's random generator, so a run on it draws what a run on the CPU draws."""

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def get_amp_supported_dtype(self):
        return [torch.bfloat16, torch.float16]


class OnDevice(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host):
        if host.dtype == torch.float64:
            raise TypeError(f"{NAME} does not support float64")
        layout = {"strides": host.stride(), "storage_offset": host.storage_offset(), "dtype": host.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, host.shape, device=DEVICE, **layout)
        tensor.host = host
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments=(), options=None):
        return run_on_host(operation, *arguments, **options or {})

    def __tensor_flatten__(self):
        """With its inverse, this makes `Module.to` swap whole tensors, and not only their `data`."""
        return ["host"], None

    @staticmethod
    def __tensor_unflatten__(inner, *_):
        return OnDevice(inner["host"])

    def __repr__(self):
        return f"OnDevice({self.host})"

    def __deepcopy__(self, memo):
        copy = self.detach().clone()
        return torch.nn.Parameter(copy, self.requires_grad) if isinstance(self, torch.nn.Parameter) else copy

    def data_ptr(self):
        return self.host.data_ptr()

    def tolist(self):
        return self.host.tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {NAME} device type tensor to numpy. Use Tensor.cpu() first.")
        return self.host.numpy(force=True)

    def __reduce_ex__(self, protocol):
        """A checkpoint is read onto the CPU in any case."""
        return self.host.__reduce_ex__(protocol)


def run_on_host(operation, *arguments, **options):
    kind = operation.overloadpacket
    executed_operations.add(kind.__name__)
    checked = (arguments[0], arguments[2:]) if kind in INDEXING else (arguments, options)
    if kind not in TRANSFERS and any(_is_on_host(value) for value in tree_leaves(checked)):
        raise RuntimeError(f"{operation}: expected all tensors to be on the same device, but found {NAME} and cpu")
    if options.get("generator") is not None:
        raise RuntimeError(f"{operation}: expected a '{NAME}' generator, but found a 'cpu' one")
    host_arguments, host_options = tree_map(_to_host, (arguments, options))
    result = operation(*host_arguments, **host_options)
    if (options.get("device") or DEVICE).type == "cpu":
        return result
    if kind is aten.copy_ or (result is not None and operation._schema.is_mutable and kind.__name__.endswith("_")):
        return arguments[0]
    result = tree_map_only(torch.Tensor, OnDevice, result)
    return return_and_correct_aliasing(operation, arguments, options, result) if operation.is_view else result


def _is_on_host(value):
    """CUDA accepts a scalar from the host."""
    return torch.is_tensor(value) and not isinstance(value, OnDevice) and value.ndim > 0


def _to_host(value):
    if isinstance(value, torch.device):
        return torch.device("cpu")
    return value.host if isinstance(value, OnDevice) else value


backend_registration._setup_privateuseone_for_python_backend(NAME, Backend())
DEVICE = torch.device(NAME, 0)
# Factories, such as torch.zeros, have no tensor to dispatch on.
library = torch.library.Library("_", "IMPL")
library.fallback(run_on_host, "PrivateUse1")
# These would make an empty tensor and resize it, which a wrapper cannot follow.
resizing = torch.library.Library("aten", "IMPL")
for factory in (aten.arange, aten.eye, aten.linspace, aten.randperm):
    for overload in (getattr(factory, name) for name in factory.overloads() if "out" not in name):
        resizing.impl(overload, partial(run_on_host, overload), "PrivateUse1")
# Otherwise torch.tensor builds on the device with Python dispatch switched off.
torch._C._set_only_lift_cpu_tensors(True)
torch.autograd.set_multithreading_enabled(False)

"""A fake of CUDA graphs on the CPU: capture records torch's operations, and replay runs only those again.

As on a GPU, whatever Python decided during capture is frozen, and a wait for the device fails it.
"""

import warnings
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from dirl.training.cuda_graph import GraphedStep
from dirl.training.trainer import Trainer

aten = torch.ops.aten


def waits_for_device(operation, arguments):
    """Return whether CUDA would copy between host and device, or need a value to know a shape."""
    if operation is aten.index.Tensor:
        return any(tensor is not None and tensor.dtype == torch.bool for tensor in arguments[1])
    reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operation.tags)
    return bool(reads) or operation is aten.lift_fresh.default


class SyncWarningMode(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if waits_for_device(operation, arguments):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return operation(*arguments, **options or {})


class Graph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.initial_storages, self.replay_count = [], {}, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if waits_for_device(operation, arguments):
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing\nSearch for ...")
        # Aliases, which keep the memory and the shape that each tensor has now.
        aliases = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, options or {}))
        for storage in (tensor.untyped_storage() for tensor in filter(torch.is_tensor, tree_leaves(aliases))):
            if storage.data_ptr() not in self.initial_storages:
                self.initial_storages[storage.data_ptr()] = storage, storage.clone()
        result = operation(*arguments, **options or {})
        if operation.namespace == "aten" and not operation.is_view and torch.Tag.inplace_view not in operation.tags:
            self.calls.append((operation, aliases, tree_map_only(torch.Tensor, torch.Tensor.detach, result)))
        return result

    @contextmanager
    def capture_operations(self, **_):
        """Real capture computes nothing, so memory and the random state are restored."""
        with torch.random.fork_rng([]), self:
            yield
        for storage, contents in self.initial_storages.values():
            storage.copy_(contents)

    def replay(self):  # the name that `torch.cuda.CUDAGraph` has
        self.replay_count += 1
        for operation, (arguments, options), recorded in self.calls:
            for static_output, output in zip(
                tree_leaves(recorded), tree_leaves(operation(*arguments, **options)), strict=True
            ):
                if torch.is_tensor(static_output):
                    static_output.copy_(output)


def install_fake_graphs(monkeypatch):
    """Send training on the CPU through the real `GraphedStep`. Return the list that its graphs are added to."""
    graphs, debug_modes = [], ["default"]
    fakes = {
        "CUDAGraph": lambda: graphs.append(Graph()) or graphs[-1],
        "graph": Graph.capture_operations,
        "Stream": Mock,
        "current_stream": Mock,
        "stream": lambda _: SyncWarningMode() if debug_modes[-1] == "warn" else nullcontext(),
        "get_sync_debug_mode": lambda: debug_modes[-1],
        "set_sync_debug_mode": debug_modes.append,
    }
    for name, fake in fakes.items():
        monkeypatch.setattr(torch.cuda, name, fake)
    monkeypatch.setattr(Trainer, "wrap_in_cuda_graph", lambda trainer: GraphedStep(trainer.train_step))
    return graphs

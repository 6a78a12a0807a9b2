"""Data-parallel training under `torchrun`. In a single process, every collective is a no-op."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed, nn
from torch.nn.parallel import DistributedDataParallel

from dirl.errors import DirlError
from dirl.ops.devices import select_device

# The other ranks block while rank 0 evaluates the test set and writes the report.
PROCESS_GROUP_TIMEOUT = timedelta(hours=2)


@dataclass(frozen=True)
class Distributed:
    """This process's rank in the process group, and the collective operations on that group."""

    rank: int = 0
    world_size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, the only process that writes files."""
        return self.rank == 0

    def wrap_in_ddp(self, module: nn.Module) -> nn.Module:
        """Wrap `module` so that its gradients are averaged over the ranks."""
        if self.world_size == 1:
            return module
        # `static_graph` allows the unused parameters that some library networks have.
        return DistributedDataParallel(module, static_graph=True)

    def gather_rows(self, rows: Tensor, stream_sizes: Sequence[int]) -> Tensor:
        """All-gather `rows` [M, ...] into [world_size · M, ...], ordered by stream and then by rank.

        `rows` holds consecutive streams of the lengths in `stream_sizes`. Gradients flow to the local rows only.
        """
        if self.world_size == 1:
            return rows
        rows_by_rank = list(rows.new_empty(self.world_size, *rows.shape).unbind())
        distributed.all_gather(rows_by_rank, rows.detach().contiguous())
        if rows.requires_grad:
            # Each rank differentiates the global loss for its local rows only. The scale cancels DDP's averaging.
            rows_by_rank[self.rank] = rows.detach() + self.world_size * (rows - rows.detach())
        streams = torch.stack(rows_by_rank).split(list(stream_sizes), dim=1)
        return torch.cat([stream.flatten(0, 1) for stream in streams])

    @torch.no_grad()
    def all_reduce_mean(self, tensors: list[Tensor]) -> None:
        """Set each of `tensors`, in place, to its mean over the ranks."""
        if self.world_size == 1 or not tensors:
            return
        flat = torch.cat([tensor.flatten() for tensor in tensors]) / self.world_size
        distributed.all_reduce(flat)
        for tensor, mean in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
            tensor.copy_(mean.view_as(tensor))

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each of `values` over the ranks. It uses a CPU tensor, so no device synchronises."""
        if self.world_size == 1:
            return list(values)
        maxima = torch.tensor(values)
        distributed.all_reduce(maxima, distributed.ReduceOp.MAX)
        return maxima.tolist()

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return the `value` of every rank, in rank order."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            distributed.all_gather_object(values, value)
        return values

    def broadcast_object[T](self, value: T) -> T:
        """Return the `value` of rank 0 on every rank."""
        values = [value]
        if self.world_size > 1:
            distributed.broadcast_object_list(values, 0)
        return values[0]


SINGLE_PROCESS = Distributed()


@contextmanager
def join_process_group(device_name: str) -> Iterator[tuple[Distributed, torch.device]]:
    """Join the process group, and yield it with this rank's device. Ranks other than 0 log only errors."""
    device = select_device(device_name)
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield SINGLE_PROCESS, device
        return
    if device.type == "mps" or device.index is not None:
        raise DirlError(f"train.device: under torchrun, processes cannot share {device}. Set train.device=cuda or cpu.")
    with ExitStack() as stack:
        if device.type == "cuda":
            device = select_device(f"cuda:{os.environ['LOCAL_RANK']}", "torchrun --nproc-per-node")
            stack.enter_context(torch.cuda.device(device))
        if not distributed.is_initialized():
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            distributed.init_process_group(backend, timeout=PROCESS_GROUP_TIMEOUT)
            stack.callback(distributed.destroy_process_group)
        group = Distributed(distributed.get_rank(), distributed.get_world_size())
        if not group.is_main:
            log = logging.getLogger("dirl")
            stack.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        yield group, device

"""The uint8 batches of the training step: from device memory if the data fits there, else streamed from disk."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dirl.data.domains import Domains
from dirl.data.sample_set import SampleSet
from dirl.data.sampler import Sampler
from dirl.data.samples import Indices

HOST_MEMORY_BUDGET = 1 << 30  # bytes
CUDA_MEMORY_FRACTION = 0.4  # of the free memory
PREFETCH_BATCHES = 4
UPLOAD_CHUNK_BYTES = 1 << 26


class InputBatch(NamedTuple):
    """One step's images [B, H, W, 3] and labels [B] from each stream. B is 0 for an unused stream.

    If the source has transparency, its images have a fourth channel (see `dirl.data.decoding.resize`).
    """

    source: Tensor
    source_labels: Tensor
    labelled: Tensor
    labelled_labels: Tensor
    unlabelled: Tensor
    unlabelled_rows: Tensor  # indices into the target, by which a labeller looks up pseudo-labels


def load_batches(domains: Domains, sampler: Sampler, steps: range, device: torch.device) -> Iterator[InputBatch]:
    """Return an iterator over the batches of `steps`, on `device`. Resident and streamed batches are identical."""
    streams = [
        _Stream(split, labels, channel_count, is_used=batch_size > 0)
        for split, labels, channel_count, batch_size in zip(
            (domains.source, domains.labelled, domains.target),
            get_stream_labels(domains),
            (domains.source.images.channels, 3, 3),
            sampler.sizes,
            strict=True,
        )
    ]
    budget = CUDA_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else HOST_MEMORY_BUDGET
    if sum(stream.image_count * stream.image_bytes for stream in streams) <= budget:
        return iterate_resident_batches([stream.upload_to(device) for stream in streams], sampler, steps, device)
    return _iterate_streamed_batches(streams, sampler, steps, device)


def get_stream_labels(domains: Domains) -> list[Indices]:
    """Return the class indices of the source and labelled streams, and the row indices of the unlabelled one."""
    return [domains.source.labels, domains.labelled.labels, np.arange(len(domains.target))]


class _Stream:
    """The images and labels of one split, as tensors."""

    def __init__(self, split: SampleSet, labels: Indices, channel_count: int, is_used: bool) -> None:
        self.images, self.labels, self.channel_count = split.images, labels, channel_count
        self.image_count = len(split) if is_used else 0
        self.image_bytes = self.images.size[0] * self.images.size[1] * channel_count

    def read_rows(self, rows: Indices) -> list[Tensor]:
        """Return the images and the labels of `rows`, on the host."""
        return [torch.from_numpy(self.images.read(rows, self.channel_count)), torch.from_numpy(self.labels[rows])]

    def upload_to(self, device: torch.device) -> list[Tensor]:
        """Return all the images and labels on `device`. They are copied in chunks, as the host may have less memory."""
        shape = (self.image_count, *self.images.size, self.channel_count)
        images = torch.empty(shape, dtype=torch.uint8, device=device)
        chunk_size = max(1, UPLOAD_CHUNK_BYTES // self.image_bytes)
        for start in range(0, self.image_count, chunk_size):
            stop = min(start + chunk_size, self.image_count)
            images[start:stop] = self.read_rows(np.arange(start, stop))[0]
        return [images, torch.from_numpy(self.labels[: self.image_count]).to(device)]


def iterate_resident_batches(
    streams: list[list[Tensor]], sampler: Sampler, steps: range, device: torch.device
) -> Iterator[InputBatch]:
    """Yield the batches of `steps` from `streams`: for each stream, its inputs and its labels on `device`."""
    for step in steps:
        block_index, offset = divmod(step, sampler.block_length)
        if step == steps.start or offset == 0:
            block = [torch.from_numpy(rows).to(device) for rows in sampler.sample_block(block_index)]
        tensors = [
            tensor.index_select(0, rows[offset])
            for stream, rows in zip(streams, block, strict=True)
            for tensor in stream
        ]
        yield InputBatch(*tensors)


def _iterate_streamed_batches(
    streams: list[_Stream], sampler: Sampler, steps: range, device: torch.device
) -> Iterator[InputBatch]:
    """Yield the batches of `steps`, which two threads prefetch from disk."""

    def read_batch(batch_rows: list[Indices]) -> list[Tensor]:
        tensors = [
            tensor for stream, rows in zip(streams, batch_rows, strict=True) for tensor in stream.read_rows(rows)
        ]
        return tensors if copy_stream is None else [tensor.pin_memory() for tensor in tensors]

    def pop_batch() -> InputBatch:
        tensors = pending.popleft().result()
        if copy_stream is None:
            return InputBatch(*(tensor.to(device) for tensor in tensors))
        # On its own CUDA stream, the copy overlaps the steps that are still running.
        with torch.cuda.stream(copy_stream):
            batch = InputBatch(*(tensor.to(device, non_blocking=True) for tensor in tensors))
        compute_stream = torch.cuda.current_stream(device)
        compute_stream.wait_stream(copy_stream)
        for tensor in batch:
            tensor.record_stream(compute_stream)
        return batch

    copy_stream = torch.cuda.Stream(device) if device.type == "cuda" else None
    pending: deque[Future[list[Tensor]]] = deque()
    # Otherwise a new thread would create a context on GPU 0 to pin memory, in every process.
    initializer = None if copy_stream is None else partial(torch.cuda.set_device, copy_stream.device)
    with ThreadPoolExecutor(2, initializer=initializer) as pool:
        for step in steps:
            block_index, offset = divmod(step, sampler.block_length)
            if step == steps.start or offset == 0:
                # A block's sampling weights depend on all the earlier steps, so those must run first.
                while pending:
                    yield pop_batch()
                block = sampler.sample_block(block_index)
            pending.append(pool.submit(read_batch, [rows[offset] for rows in block]))
            if len(pending) > PREFETCH_BATCHES:
                yield pop_batch()
        while pending:
            yield pop_batch()

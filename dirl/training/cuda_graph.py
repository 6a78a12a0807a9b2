"""The step as one CUDA graph, which removes the cost of launching its hundreds of small kernels."""

import logging
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from dirl.errors import DirlError, get_first_line

# cuDNN's algorithm search and the optimiser's first allocations must happen before capture.
EAGER_STEPS = 3

log = logging.getLogger("dirl")


class GraphedStep[Batch: tuple[Tensor, ...]]:
    """Wraps `train_step`. Every call makes one update: the first `EAGER_STEPS` run eagerly, and the rest replay.

    A change of the batch's shapes starts a new graph.
    """

    def __init__(self, train_step: Callable[[Batch], dict[str, Tensor]]) -> None:
        self.train_step = train_step
        self.call_count, self.synchronises = 0, False
        self.stream = torch.cuda.Stream()
        self.shapes: list[torch.Size] = []

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Return the logged values of the update. The next call overwrites these tensors."""
        if (shapes := [tensor.shape for tensor in batch]) != self.shapes:
            self.shapes, self.call_count = shapes, 0
            self.graph = torch.cuda.CUDAGraph()
        self.call_count += 1
        if self.call_count < EAGER_STEPS:
            return self._run_on_side_stream(batch)
        if self.call_count == EAGER_STEPS:
            return self._run_with_sync_detection(batch)
        if self.synchronises:
            return self.train_step(batch)
        if self.call_count == EAGER_STEPS + 1:
            self.static_inputs: Batch = tree_map(torch.clone, batch)
            self._capture_graph()
        for static_tensor, tensor in zip(self.static_inputs, batch, strict=True):
            static_tensor.copy_(tensor)
        self.graph.replay()
        return self.static_outputs

    def _capture_graph(self) -> None:
        try:
            # thread_local lets the prefetching thread continue to use CUDA during capture.
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.static_outputs = self.train_step(self.static_inputs)
        # A failed capture can leave the device unusable, so the run cannot continue eagerly.
        except RuntimeError as error:
            raise DirlError(
                f"The step cannot be captured as a CUDA graph ({get_first_line(error)}). "
                "Run the same command with train.cuda_graph=false --resume."
            ) from error

    def _run_with_sync_detection(self, batch: Batch) -> dict[str, Tensor]:
        """A few library networks synchronise with the device in their forward pass, and cannot be captured."""
        previous_mode = torch.cuda.get_sync_debug_mode()
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                logged = self._run_on_side_stream(batch)
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        self.synchronises = any("called a synchronizing" in str(warning.message) for warning in caught or ())
        if self.synchronises:
            log.warning("Running without a CUDA graph, as the step waits for the device.")
        return logged

    def _run_on_side_stream(self, batch: Batch) -> dict[str, Tensor]:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            logged = self.train_step(batch)
        torch.cuda.current_stream().wait_stream(self.stream)
        return logged

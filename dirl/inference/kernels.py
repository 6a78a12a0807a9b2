"""Faster linear and attention kernels, for inference on CPUs with AVX-512 bf16 and no AMX.

On those CPUs, fused attention is no faster in bf16 than in fp32, and MKL's fp32 matrix multiplication takes twice as
long as oneDNN's.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear, scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

# Unfused attention materialises the whole score matrix.
MAX_TOKENS = 1100
# Below this size, conversion to oneDNN's layout costs more time than it saves.
MIN_MULTIPLICATIONS = 10_000_000


def use_fast_kernels(device: torch.device) -> AbstractContextManager[object]:
    """Return a context that enables the kernels in this thread, if `device` benefits from them.

    They apply only while gradients are disabled. Results differ only by rounding.
    """
    capabilities = torch.cpu.get_capabilities()
    is_supported = device.type == "cpu" and capabilities.get("avx512_bf16") and not capabilities.get("amx_bf16")
    return FastKernels() if is_supported else nullcontext()


class FastKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (linear, scaled_dot_product_attention) and args and not torch.is_grad_enabled():
            kernel = _run_onednn_linear if func is linear else _run_unfused_attention
            if (result := kernel(*args, **kwargs or {})) is not None:
                return result
        return func(*args, **kwargs or {})


def is_plain_attention(extra_args: Sequence[Any], options: dict[str, Any]) -> bool:
    """Return whether the attention arguments after query, key and value enable no option, such as a mask or dropout."""
    return not any(torch.is_tensor(value) or value for value in (*extra_args, *options.values()))


def _run_onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    is_fp32 = inputs.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not is_fp32 or weight.ndim != 2 or inputs.numel() * len(weight) < MIN_MULTIPLICATIONS:
        return None
    rows = inputs.reshape(-1, inputs.shape[-1]).contiguous().to_mkldnn()
    return linear(rows, weight, bias).to_dense().unflatten(0, inputs.shape[:-1])


def _run_unfused_attention(
    query: Tensor, key: Tensor, value: Tensor, *extra_args: Any, scale: float | None = None, **options: Any
) -> Tensor | None:
    if not is_plain_attention(extra_args, options) or value.dtype != torch.bfloat16 or key.shape[-2] > MAX_TOKENS:
        return None
    # Softmax is invariant to the mean key. Subtracting it keeps the scores small, which reduces bf16 rounding error.
    key = (key - key.mean(dim=-2, keepdim=True)).contiguous()
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    return scores.softmax(dim=-1) @ value.contiguous()

"""Select the device and the precision, and configure torch for training."""

import logging
import os
import shutil
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from dirl.errors import DirlError
from dirl.ops.allocator import retain_freed_memory
from dirl.ops.random_state import fork_random_state

# Exists wherever NVIDIA's Linux driver has detected a GPU.
NVIDIA_DEVICE_FILE = "/dev/nvidiactl"
# WSL has no such device file, and mounts this library from NVIDIA's Windows driver.
WSL_DRIVER_LIBRARY = "/usr/lib/wsl/lib/libcuda.so.1"
INSTALL_TORCH_HINT = "install the build of torch that https://pytorch.org/get-started lists for your GPU and driver"

log = logging.getLogger("dirl")


def select_device(name: str, key: str = "train.device") -> torch.device:
    """Return the device called `name`, the value of `key`. `auto` prefers CUDA, then MPS, then the CPU."""
    cuda_devices = ["cuda", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    available = cuda_devices if torch.cuda.is_available() else []
    available += ["mps", "cpu"] if torch.backends.mps.is_available() else ["cpu"]
    prefers_cuda = name.startswith("cuda") or name == "auto"
    diagnosis = _diagnose_undetected_gpu() if prefers_cuda and "cuda" not in available else None
    if name != "auto" and name not in available:
        hint = diagnosis or f"Choose from: auto, {', '.join(available)}."
        raise DirlError(f"{key}: this machine has no device '{name}'. {hint}")
    if diagnosis:
        log.warning("Running on the CPU. %s", diagnosis)
    device = torch.device(available[0] if name == "auto" else name)
    if device.type == "cuda":
        _require_kernels(device, key)
    return device


def _diagnose_undetected_gpu() -> str | None:
    """Return why torch does not detect an installed NVIDIA GPU, or None if there is none or the user masked it."""
    if not _has_nvidia_driver() or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    cause = f"needs a driver for CUDA {torch.version.cuda}" if torch.version.cuda else "was built without CUDA"
    return f"Torch {torch.__version__} does not detect the NVIDIA GPU, and {cause}: {INSTALL_TORCH_HINT}."


def _has_nvidia_driver() -> bool:
    if sys.platform == "win32":
        driver_library = os.path.join(os.environ.get("SYSTEMROOT", r"C:\Windows"), "System32", "nvcuda.dll")
        return os.path.exists(driver_library) or shutil.which("nvidia-smi") is not None
    return os.path.exists(NVIDIA_DEVICE_FILE) or os.path.exists(WSL_DRIVER_LIBRARY)


def _require_kernels(device: torch.device, key: str) -> None:
    try:
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        if "no kernel image" not in str(error):
            raise
        raise DirlError(
            f"{key}: torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(device)}. "
            f"Either {INSTALL_TORCH_HINT}, or choose the device cpu."
        ) from None


def uses_bf16(precision: str, device: torch.device) -> bool:
    """Return whether `precision` means bf16 on `device`. `auto` needs native support: emulation is slower than fp32."""
    if precision != "auto":
        return precision == "bf16"
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    capabilities = torch.cpu.get_capabilities()
    return device.type == "cpu" and bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


@contextmanager
def configure_torch_for_training(device: torch.device) -> Iterator[None]:
    """Configure torch for fixed-shape steps on `device`, and restore its settings and random state on exit."""
    with ExitStack() as stack:
        stack.enter_context(fork_random_state(device))
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
            torch.backends.cudnn.benchmark = True
            # The warm-up steps before CUDA graph capture are intentionally eager.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
        elif device.type == "cpu":
            retain_freed_memory()
        yield

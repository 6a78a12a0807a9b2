"""Device selection, and running on a device other than the CPU."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import toy
from dirl import DirlError
from dirl.ops import devices


def test_every_command_works_on_a_second_device():
    file = Path(__file__).parents[1] / "training/on_second_device.py"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "--basetemp=inner", str(file)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def _undetected_gpu(monkeypatch):
    Path("nvidiactl").touch()
    monkeypatch.setattr(devices, "NVIDIA_DEVICE_FILE", "nvidiactl")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)


@pytest.mark.usefixtures("_undetected_gpu")
@pytest.mark.parametrize(
    ("cuda_version", "cause"), [(None, "was built without CUDA"), ("13.0", "a driver for CUDA 13.0")]
)
def test_an_undetected_gpu_is_reported_with_the_cause_and_the_fix(data, monkeypatch, caplog, cuda_version, cause):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    with pytest.raises(DirlError, match=rf"^train\.device: .* no device 'cuda'.*{cause}: install the build of torch"):
        toy.fit(*data, "train.device=cuda")
    assert devices.select_device("auto").type == "cpu"
    (line,) = caplog.messages
    assert line.startswith("Running on the CPU.")
    assert cause in line


@pytest.mark.usefixtures("_undetected_gpu")
def test_a_masked_or_unrequested_gpu_is_not_reported(monkeypatch, caplog):
    devices.select_device("cpu")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    devices.select_device("auto")
    assert not caplog.messages
    with pytest.raises(DirlError, match="Choose from: auto, cpu"):
        devices.select_device("cuda")


@pytest.mark.parametrize(
    ("cuda_error", "error_type", "message"),
    [
        ("no kernel image is available for execution on the device", DirlError, "no kernels for the GTX 1080. Either"),
        ("unknown error", RuntimeError, "unknown error"),
    ],
)
def test_missing_kernels_are_reported_and_other_errors_propagate(monkeypatch, cuda_error, error_type, message):
    def raise_cuda_error(*_, **__):
        raise RuntimeError(f"CUDA error: {cuda_error}\nCUDA kernel errors might be asynchronously reported")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "GTX 1080")
    monkeypatch.setattr(torch, "ones", raise_cuda_error)
    with pytest.raises(error_type, match=message):
        devices.select_device("auto")


@pytest.mark.usefixtures("_undetected_gpu")
@pytest.mark.parametrize("evidence", ["library", "nvidia-smi", None])
def test_an_undetected_gpu_is_reported_on_windows(monkeypatch, caplog, evidence):
    monkeypatch.setattr(devices, "sys", SimpleNamespace(platform="win32"))
    monkeypatch.setattr(devices, "shutil", SimpleNamespace(which=lambda name: name if name == evidence else None))
    monkeypatch.setenv("SYSTEMROOT", ".")
    if evidence == "library":
        Path("System32").mkdir()
        Path("System32/nvcuda.dll").touch()
    assert devices.select_device("auto").type == "cpu"
    assert ("does not detect the NVIDIA GPU" in caplog.text) == bool(evidence)

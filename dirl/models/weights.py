"""Read weights files and load them into a model, with an error that names any mismatched layers."""

import hashlib
import pickle
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from dirl.errors import DirlError, format_examples

StateDict = dict[str, Tensor]
# The keys under which training scripts store the state dict in a checkpoint.
CHECKPOINT_KEYS = ("state_dict", "model", "model_state_dict")
CHECKSUM_KEY = "dirl_sha256"
# The prefixes that wrappers such as DDP and torch.compile add to every key.
WRAPPER_PREFIXES = ("module.", "_orig_mod.", "model.")


def read_weights(file: Path) -> StateDict:
    """Read a safetensors file or a state dict from `torch.save`. Pickled code is never executed."""
    try:
        if file.suffix == ".safetensors":
            return _read_verified_safetensors(file)
        saved = torch.load(file, map_location="cpu", weights_only=True)
    except safetensors.SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError:
        saved = None
    if isinstance(saved, Mapping):
        saved = next((saved[key] for key in CHECKPOINT_KEYS if isinstance(saved.get(key), Mapping)), saved)
        if saved and all(isinstance(value, Tensor) for value in saved.values()):
            return dict(saved)
    raise DirlError(f"{file} is damaged, or holds more than weights. Copy it again, or save model.state_dict().")


def serialise_with_checksum(state: StateDict) -> bytes:
    """Serialise the contiguous CPU tensors in `state` as safetensors, with a checksum that `read_weights` verifies."""
    return safetensors.torch.save(state, {CHECKSUM_KEY: compute_checksum(state)})


def _read_verified_safetensors(file: Path) -> StateDict:
    with safetensors.safe_open(file, "pt") as reader:
        expected_checksum = (reader.metadata() or {}).get(CHECKSUM_KEY)
    state = safetensors.torch.load_file(file)
    if expected_checksum:
        is_corrupt = compute_checksum(state) != expected_checksum
    else:  # External files, and those of run format 1, have no checksum.
        is_corrupt = any(tensor.isnan().any() for tensor in state.values())
    if is_corrupt:
        raise DirlError(f"{file} is damaged: its values differ from the ones that were saved. Copy it again.")
    return state


def compute_checksum(state: StateDict) -> str:
    """Return the SHA-256 digest of the names, shapes and values of the tensors in `state`."""
    digest = hashlib.sha256()
    for name in sorted(state):
        digest.update(safetensors.torch.save({name: state[name].cpu().contiguous()}))
    return digest.hexdigest()


def load_state_strictly(module: nn.Module, state: StateDict, source_path: Path) -> None:
    """Load `state`, read from `source_path`, into `module`, or raise a `DirlError` that names the mismatched keys."""
    expected = module.state_dict()
    mismatches = {
        "of another shape": [
            f"{name} is {list(state[name].shape)} where the model has {list(expected[name].shape)}"
            for name in expected
            if name in state and state[name].shape != expected[name].shape
        ],
        "missing": [name for name in expected if name not in state and not name.endswith("num_batches_tracked")],
        "not in the model": [name for name in state if name not in expected],
    }
    if descriptions := [f"{kind}: {format_examples(names, 5)}" for kind, names in mismatches.items() if names]:
        raise DirlError(
            f"{source_path} does not fit the model. Layers {'; '.join(descriptions)}. "
            "Use the model settings that it was trained with."
        )
    module.load_state_dict(state, strict=False)


def load_backbone(backbone: nn.Module, state: StateDict, source_path: Path) -> None:
    """Load `state` into `backbone`, ignoring wrapper prefixes and one extra linear layer, which is a classifier's."""
    expected = backbone.state_dict()
    while not expected.keys() & state.keys() and (prefix := _find_wrapper_prefix(state)):
        state = {name.removeprefix(prefix): tensor for name, tensor in state.items()}
    extra_layers = {name.rpartition(".")[0] for name in state if name not in expected}
    if len(extra_layers) == 1:
        (layer,) = extra_layers
        if state.get(f"{layer}.weight", torch.empty(0)).ndim == 2:
            state = {name: tensor for name, tensor in state.items() if name.rpartition(".")[0] != layer}
    load_state_strictly(backbone, _resample_position_embedding(backbone, state), source_path)


def _find_wrapper_prefix(state: StateDict) -> str | None:
    return next((prefix for prefix in WRAPPER_PREFIXES if all(name.startswith(prefix) for name in state)), None)


def _resample_position_embedding(backbone: nn.Module, state: StateDict) -> StateDict:
    """Resample a timm transformer's position embedding to the run's image size, as timm does for its downloads."""
    expected = getattr(backbone, "pos_embed", None)
    grid_size = getattr(getattr(backbone, "patch_embed", None), "grid_size", None)
    saved = state.get("pos_embed")
    if expected is None or grid_size is None or saved is None:
        return state
    if expected.ndim != 3 or saved.shape[2:] != expected.shape[2:] or saved.shape == expected.shape:
        return state
    from timm.layers import resample_abs_pos_embed

    prefix_token_count = expected.shape[1] - grid_size[0] * grid_size[1]
    return state | {"pos_embed": resample_abs_pos_embed(saved, list(grid_size), num_prefix_tokens=prefix_token_count)}

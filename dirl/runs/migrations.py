"""Convert what earlier releases stored to today's form, as it is read. The files themselves are not changed."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dirl.data.decoding.preprocessing import Preprocessing
from dirl.data.reader import SplitReader
from dirl.data.role import LABELLED, TARGET
from dirl.data.validation.report import ValidationReport
from dirl.recipe.data import DataConfig
from dirl.runs.reference import Reference

CHECKPOINT_FORMAT = 3
# The keys of the loss's state that format 3 renamed.
RENAMED_LOSS_KEYS = {
    "labeller.shares": "labeller.class_proportions",
    "labeller.chances": "labeller.sampling_weights",
    "focus.errors": "hard_class_weights.error_sums",
    "focus.rows": "hard_class_weights.row_counts",
    "focus.shares": "hard_class_weights.class_proportions",
}
# Each round recomputes the state of these modules. Before format 3, releases stored different parts of it.
ROUND_STATE_PREFIXES = ("labeller.", "hard_class_weights.")

log = logging.getLogger("dirl")


def build_missing_reference(file: Path) -> Reference:
    """Return a substitute for `file`, which 0.1.0 did not write."""
    log.warning("Novelty is left empty and no shift is measured, as there is no %s. Training again writes one.", file)
    return Reference.create_empty()


def compute_labelled_digests(table: Path, config: DataConfig, preprocessing: Preprocessing) -> NDArray[np.uint64]:
    """Return the pixel digests of the images in `table`, the labelled.csv of a run that stored no digests."""
    report = ValidationReport()
    target = SplitReader(TARGET, config.target or [], config, ValidationReport()).samples
    labelled = SplitReader(LABELLED, [str(table)], config, report, target).read_with_preprocessing(preprocessing)
    if report.problems or report.bad_images:
        log.warning("Some images in %s cannot be read, so copies of them are not excluded from scores.", table)
    return labelled.images.records["digest"]


def requires_fp32_prediction(run_format: int) -> bool:
    """Return whether a run of `run_format` has always predicted in fp32, and so continues to by default."""
    return run_format == 1


def migrate_checkpoint(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """Return `checkpoint` with today's top-level keys. Its `format` remains the one that it was written in."""
    if "format" in checkpoint:
        return checkpoint
    stored_format = 2 if "accuracies" in checkpoint else 1
    migrated: dict[str, Any] = {"format": stored_format, "history": {}, "accuracies": torch.empty(0)}
    migrated |= checkpoint
    migrated["step"], migrated["metrics"] = migrated.pop("count"), migrated.pop("tally")
    return migrated


def migrate_loss_state(
    checkpoint: dict[str, Any], loss: nn.Module, indexed_parameters: list[nn.Parameter]
) -> dict[str, Tensor]:
    """Return `checkpoint["loss"]` as the state of today's `loss`.

    `indexed_parameters` are the parameters in the order of the checkpoint's optimiser moments.
    """
    if checkpoint["format"] >= 3:
        # Those of dirl 0.7.0 lack the novelty of the earlier rounds.
        initial_state = {
            key: tensor for key, tensor in loss.state_dict().items() if key.startswith("labeller.novelty_")
        }
        return {**initial_state, **checkpoint["loss"]}
    _migrate_class_weights(checkpoint, loss, indexed_parameters)
    stored = {RENAMED_LOSS_KEYS.get(key, key): tensor for key, tensor in checkpoint["loss"].items()}
    round_state = {
        key: stored.get(key, initial_tensor)
        for key, initial_tensor in loss.state_dict().items()
        if key.startswith(ROUND_STATE_PREFIXES)
    }
    return {key: tensor for key, tensor in stored.items() if not key.startswith(ROUND_STATE_PREFIXES)} | round_state


def _migrate_class_weights(checkpoint: dict[str, Any], loss: nn.Module, indexed_parameters: list[nn.Parameter]) -> None:
    """Rename and transpose, in place, the class weights that pytorch-metric-learning 2 stored, mostly as columns."""
    state, indices = checkpoint["loss"], {parameter: index for index, parameter in enumerate(indexed_parameters)}
    for key, weight in loss.named_parameters():
        module_name, _, parameter_name = key.rpartition(".")
        old_keys = (f"{module_name}.{name}" for name in ("W", "fc", "proxies", "weight"))
        old_key = next((candidate for candidate in old_keys if candidate in state), None)
        if old_key is None or parameter_name != "weight" or not module_name.startswith("objective."):
            continue
        state[key] = state.pop(old_key)
        # P2SGradLoss kept its key, so only the format shows that a square matrix holds columns.
        is_old_p2s = checkpoint["format"] == 1 and type(loss.get_submodule(module_name)).__name__ == "P2SGradLoss"
        if is_old_p2s or old_key.endswith((".W", ".fc")) or state[key].shape != weight.shape:
            moments = checkpoint["optimiser"].get(indices[weight], {})
            moments |= {name: moment.t().contiguous() for name, moment in moments.items()}
            state[key] = state[key].t()

"""Decide whether a pretrained backbone is frozen or fine-tuned, and plan the fine-tuning."""

import logging
import time
from collections.abc import Collection

import numpy as np
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from dirl.autoconfig.fine_tuning_plan import BackboneCost, FineTuningPlan, plan_fine_tuning
from dirl.autoconfig.frozen_probe import MIN_IMAGES_PER_CLASS, measure_probe_accuracy
from dirl.data.domains import Domains
from dirl.inference.feature_cache import BackboneFeatureCache
from dirl.models.blocks import count_blocks
from dirl.models.classifier import Classifier
from dirl.ops.devices import configure_torch_for_training, uses_bf16
from dirl.recipe.schema import Recipe
from dirl.runs.initial_model import build_initial_model

# The backbone stays frozen if the probe's accuracy is this fraction of the way from chance to 1. Renders of meshes show
# the very objects of the photos, so any error on them is avoidable. Other sources may show a different object in each
# image, and the probe has too few images to cover them.
MIN_SCORE_ON_MESHES, MIN_SCORE_ON_IMAGES = 0.98, 0.5
TIMED_BATCH_SIZE = 4

log = logging.getLogger("dirl")


def choose_fine_tuning(
    recipe: Recipe,
    domains: Domains,
    automatic_keys: Collection[str],
    device: torch.device,
    backbone: nn.Module | None,
    has_meshes: bool,
) -> FineTuningPlan | None:
    """Return the plan for fine-tuning, or None if `model.frozen=auto` finds the frozen backbone sufficient.

    The choice and its reason are logged. If the budget prevents fine-tuning, that is a note in `domains.findings`.
    """
    # `dirl check` may plan for a GPU that this machine lacks.
    local_device = torch.device("cpu") if device.type == "cuda" and not torch.cuda.is_available() else device
    with configure_torch_for_training(local_device):  # which also restores the random state
        model = build_initial_model(recipe, domains, backbone)[0].to(local_device).eval()
    bf16, class_count, notes = (
        uses_bf16(recipe.train.precision, local_device),
        len(domains.classes),
        domains.findings.notes,
    )
    cost = _measure_cost(model, recipe.data.image_size)
    plan = plan_fine_tuning(recipe, automatic_keys, cost, class_count, device)
    if recipe.model.frozen == "auto":
        if np.bincount(domains.source.labels).min() < MIN_IMAGES_PER_CLASS:
            return None
        cache = BackboneFeatureCache(model, recipe.model, recipe.data.image_size, bf16)
        accuracy = measure_probe_accuracy(domains.source, class_count, cache)
        evidence = f"a linear probe on its features classifies {accuracy:.0%} of held-out source images"
        chance = 1 / class_count
        if (accuracy - chance) / (1 - chance) >= (MIN_SCORE_ON_MESHES if has_meshes else MIN_SCORE_ON_IMAGES):
            log.info("The backbone is frozen, as %s.", evidence)
            return None
        if not plan.is_affordable:
            notes.append(
                f"The backbone is frozen, although {evidence}: the recipe's image size and steps do not suit "
                "fine-tuning on this device. Set data.image_size=auto train.steps=auto, or model.frozen=false."
            )
            return None
        log.info("The backbone is fine-tuned, as %s.", evidence)
    if device.type != "cuda":
        _log_duration(model, recipe, plan, bf16)
    return plan


@torch.no_grad()
def _measure_cost(model: Classifier, size: tuple[int, int]) -> BackboneCost:
    """Count the operations of the linear layers and convolutions, which are proportional to the number of pixels."""
    with FlopCounterMode(display=False) as counter:
        model.extract_pooled(torch.zeros(1, 3, *size, device=model.device))
    flops = sum(
        count for name, count in counter.get_flop_counts().get("Global", {}).items() if "attention" not in str(name)
    )
    return BackboneCost(max(1, flops) / (size[0] * size[1]), count_blocks(model.backbone))


@torch.no_grad()
def _log_duration(model: Classifier, recipe: Recipe, plan: FineTuningPlan, bf16: bool) -> None:
    """Estimate the time of the training steps from one forward pass. A GPU's is dominated by launch overhead."""
    (height, width), start_time = recipe.data.image_size, time.monotonic()
    model.extract_pooled(torch.zeros(TIMED_BATCH_SIZE, 3, height, width, device=model.device), bf16).cpu()
    planned_height, planned_width = plan.values.get("data.image_size", (height, width))
    seconds_per_pass = (
        (time.monotonic() - start_time) / TIMED_BATCH_SIZE * planned_height * planned_width / (height * width)
    )
    log.info("Training will take about %d min.", max(1, round(plan.forward_pass_count * seconds_per_pass / 60)))

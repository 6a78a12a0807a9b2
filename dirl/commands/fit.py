"""Train a recipe into a run directory: resolve it, train each method, calibrate novelty, and write the results."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

from dirl.autoconfig.resolve import find_stored_run, resolve_recipe
from dirl.classification.class_names import check_class_descriptions
from dirl.classification.feature_provider import FeatureProvider
from dirl.classification.frozen_features import build_feature_provider
from dirl.classification.linear_probe import fit_linear_probe, is_linear_probe
from dirl.classification.monitor import ClassificationMonitor
from dirl.classification.run_writer import RunProgress, RunWriter
from dirl.classification.task import ClassificationTask
from dirl.data.domains import Domains
from dirl.data.validation.whole_scenes import describe_whole_scenes
from dirl.detection.resolve import find_stored_detector
from dirl.detection.training import DetectionResult, fit_detector
from dirl.errors import DirlError
from dirl.metrics.verdict import Verdict
from dirl.models.classifier import Classifier
from dirl.ops.devices import configure_torch_for_training
from dirl.ops.distributed import Distributed, join_process_group
from dirl.ops.resource_errors import translate_resource_errors
from dirl.recipe.methods import METHODS
from dirl.recipe.schema import Recipe
from dirl.report.inline import build_report_iframe
from dirl.runs.directory import MethodResult, RunDirectory
from dirl.runs.lock import lock_run, require_empty_output
from dirl.training.checkpoint import Checkpoint
from dirl.training.trainer import Trainer

DISK_REMEDY = (
    "Nothing saved is damaged. Free some space for the run directory and the image cache (DIRL_CACHE moves it), "
    "then run the same command with --resume."
)
MEMORY_REMEDY = (
    "Nothing saved is damaged. Lower the sizes under train.batch, or data.image_size, or choose a smaller "
    "model.backbone. If other programs took the memory, stop them and run the same command with --resume."
)

log = logging.getLogger("dirl")


@dataclass(frozen=True)
class Result:
    folder: Path
    model: Classifier  # the moving average at the last step, in evaluation mode
    classes: list[str]
    outcome: MethodResult
    baselines: list[MethodResult]
    notes: list[str]
    verdict: Verdict | None  # None without real images, or with `log.report` off

    def _repr_html_(self) -> str | None:
        return build_report_iframe(self.folder)


def fit(recipe: Recipe, backbone: nn.Module | None = None, resume: bool = False) -> Result | DetectionResult:
    """Train the recipe's method, then its baselines, and write the run directory.

    A recipe with `task: detection` trains a detector.
    A `backbone` replaces `model.backbone`. It is copied, and is not modified.
    With `resume`, an earlier run of the same settings continues from its checkpoint, if there is such a run.

    >>> result = dirl.fit(dirl.load_recipe("recipes/photos.yaml", ["data.source=renders", "data.target=photos"]))
    >>> run = dirl.load_run(result.folder)
    >>> dirl.fit(dirl.load_recipe("recipes/photos.yaml", {"data.source": (images, labels), "data.target": dataset}))
    """
    if not resume:
        require_empty_output(recipe.output)
    with (
        translate_resource_errors(DISK_REMEDY, MEMORY_REMEDY),
        join_process_group(recipe.train.device) as (distributed, device),
    ):
        is_detection = recipe.task == "detection"
        if is_detection and backbone is not None:
            raise DirlError("backbone: a detector takes no module. Name a timm network as model.backbone.")
        stored_run, stored_recipe = None, None
        if resume and distributed.is_main:
            if is_detection:
                stored_run = find_stored_detector(recipe, distributed.world_size)
            else:
                stored_run = find_stored_run(recipe, backbone is not None, distributed.world_size)
            if stored_run:
                stored_recipe = stored_run.read_recipe()
            else:
                log.info("There is no run to resume, so one is started.")
        # Each process keeps its own `recipe`, which may hold images.
        stored_recipe = distributed.broadcast_object(stored_recipe)
        if is_detection:
            return fit_detector(recipe, device, distributed, stored_run, stored_recipe)
        recipe, domains = resolve_recipe(recipe, device, backbone, distributed.world_size, stored_recipe)
        domains.findings.require_sound()
        provider = build_feature_provider(recipe, domains, device)
        _require_real_images(recipe, domains)
        methods = [recipe.method, *_select_baselines(recipe, domains)]
        domains.findings.notes.extend(check_class_descriptions(recipe, domains.classes))
        if warning := describe_whole_scenes(domains, recipe.data):
            domains.findings.notes.append(warning)
        for note in domains.findings.notes:
            log.warning("%s", note)
        with configure_torch_for_training(device):
            return _train_methods(provider, methods, backbone, distributed, stored_run)


def _train_methods(
    provider: FeatureProvider,
    methods: list[str],
    backbone: nn.Module | None,
    distributed: Distributed,
    stored_run: RunDirectory | None,
) -> Result:
    recipe = provider.recipe
    # Built first, so that an error in the model or a term leaves no directory behind.
    main_task = ClassificationTask(recipe, provider, backbone, distributed)
    with lock_run(recipe, stored_run) if distributed.is_main else nullcontext() as directory:
        writer = RunWriter(directory, main_task) if directory else None
        progress = distributed.broadcast_object(writer.start_run(methods) if writer else RunProgress([]))
        if progress.weights:
            main_task.ema_model.load_state_dict(progress.weights)
        if directory and progress.remaining_methods:
            log.info("%s", _describe_run(main_task, directory.path))
        for method in progress.remaining_methods:
            is_main = method == recipe.method
            task = (
                main_task
                if is_main
                else ClassificationTask(recipe.make_baseline(method), provider, backbone, distributed)
            )
            checkpoint = (
                progress.checkpoint if progress.checkpoint and progress.checkpoint["method"] == method else None
            )
            is_trained = is_main and progress.weights is not None
            with writer.record_method(task, checkpoint, is_trained) if writer else nullcontext() as monitor:
                if not is_trained:
                    _fit_task(task, monitor, checkpoint)
        written = distributed.broadcast_object((writer.directory.path, writer.finish_run()) if writer else None)
    assert written
    path, metrics = written
    outcome, *baselines = metrics.method_results
    model = main_task.get_evaluation_model()
    return Result(path, model, provider.domains.classes, outcome, baselines, metrics.notes, metrics.verdict)


def _fit_task(task: ClassificationTask, monitor: ClassificationMonitor | None, checkpoint: Checkpoint | None) -> None:
    if not is_linear_probe(task):
        Trainer(task, task.provider.device, task.provider.bf16, task.distributed).train(monitor, checkpoint)
        return
    if monitor and not checkpoint:
        monitor.log_embeddings(0)
    fit_linear_probe(task)
    if monitor:
        monitor.log_embeddings(task.recipe.train.steps)
        # The file marks the run as unfinished until its report is written.
        monitor.save_checkpoint({"model": task.ema_model.state_dict(), "step": torch.tensor(task.recipe.train.steps)})


def _require_real_images(recipe: Recipe, domains: Domains) -> None:
    for key, method in (("method", recipe.method), *(("baselines", baseline) for baseline in recipe.baselines)):
        if method != "source_only" and not (domains.target or domains.labelled):
            raise DirlError(f"{key}: {method} needs real images. Set data.target, or train with method=source_only.")
    if recipe.method == "source_target" and not domains.labelled:
        raise DirlError("method: source_target needs real labels. Set data.labelled or data.shots.")


def _select_baselines(recipe: Recipe, domains: Domains) -> list[str]:
    """Return the baselines that the data allows to train and to compare, with a note for each of the others."""
    methods = [method for method in dict.fromkeys(recipe.baselines) if method != recipe.method]
    if methods and not domains.test:
        domains.findings.notes.append("The baselines are not trained, as there is no data.test to compare them on.")
        return []
    if "source_target" in methods and not domains.labelled:
        domains.findings.notes.append("The source_target baseline is not trained, as there are no real labels.")
        methods.remove("source_target")
    return methods


def _describe_run(task: ClassificationTask, path: Path) -> str:
    recipe, domains, provider, world_size = task.recipe, task.domains, task.provider, task.distributed.world_size
    devices = f"{world_size} × {provider.device.type}" if world_size > 1 else provider.device
    return (
        f"{len(domains.classes)} classes. Images: {len(domains.source):,} simulated, {len(domains.target):,} real, "
        f"{len(domains.labelled):,} real with labels, {len(domains.test):,} to test on.\n"
        f"Training {METHODS[recipe.method].title} for {recipe.train.steps:,} steps on {devices} in "
        f"{'bf16' if provider.bf16 else 'fp32'}{', backbone frozen' if provider.is_frozen else ''}, into {path}"
    )

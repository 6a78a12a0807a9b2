"""Classification as a `Task`: one method's model, loss, batches and labelling rounds."""

import logging
import math
from collections.abc import Iterator, Mapping
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from dirl.adapt.term import Stream
from dirl.classification.feature_provider import FeatureProvider
from dirl.classification.labeller_inputs import RoundInputs
from dirl.classification.loss import ClassificationLoss
from dirl.classification.negatives import NegativePool
from dirl.data.image_store import ImageStore
from dirl.data.loader import InputBatch
from dirl.data.sampler import BLOCK_LENGTH, Sampler, SamplingWeights, StreamSizes
from dirl.inference.outputs import Outputs
from dirl.models.build import list_custom_components
from dirl.models.classifier import Classifier
from dirl.models.dcnet.fuse import fuse_decoupled_layers
from dirl.models.mlp import enable_bf16
from dirl.ops.distributed import SINGLE_PROCESS, Distributed
from dirl.ops.random_state import derive_seed
from dirl.recipe.schema import Recipe
from dirl.runs.initial_model import build_initial_model
from dirl.training.schedule import count_delay_steps

# On a CPU, compiling decoupled layers costs about as much time as it saves in this many steps.
MIN_STEPS_TO_FUSE = 500
# A network from scratch is labelled from this fraction of the run. Earlier, it cannot separate similar classes even
# in the source, and whole clusters of real images would keep a wrong label.
FROM_SCRATCH_FRACTION = 0.4
ROUND_COUNT = 30
# A short run has fewer rounds of this many steps, but at least `MIN_ROUND_COUNT` of them.
MIN_ROUND_LENGTH, MIN_ROUND_COUNT = 25, 4

log = logging.getLogger("dirl")


class ClassificationTask:
    """Every result of a round is stored in the buffers of `loss`, so a checkpoint within a round resumes exactly."""

    def __init__(
        self,
        recipe: Recipe,
        provider: FeatureProvider,
        backbone: nn.Module | None = None,
        distributed: Distributed = SINGLE_PROCESS,
    ) -> None:
        """Build the model of `recipe.method`. This seeds torch, so every method starts from the same weights."""
        self.recipe, self.provider, self.distributed = recipe, provider, distributed
        self.domains, self.class_count = provider.domains, len(provider.domains.classes)
        torch.manual_seed(recipe.train.seed)
        self.model, self.pretrained_modules = build_initial_model(recipe, self.domains, backbone)
        self.loss = ClassificationLoss(recipe, self.model, provider, distributed).to(provider.device).train()
        _convert_to_channels_last(self.model)
        shared_modules = {id(module): module for module in provider.freeze_modules(self.model)}
        self.ema_model = deepcopy(self.model, shared_modules).eval().requires_grad_(False)
        if self.loss.objective.is_adversarial:
            provider.prepare_for_alignment(self.model)
        if provider.bf16:
            enable_bf16(self.loss)
        if recipe.train.fuse is True or (recipe.train.fuse == "auto" and recipe.train.steps >= MIN_STEPS_TO_FUSE):
            fuse_decoupled_layers(self.model)
        if distributed.rank:
            # Each process augments differently.
            torch.manual_seed(derive_seed(recipe.train.seed, distributed.rank))

        self.stream_sizes = self._select_stream_sizes()
        self._sizes_by_stage = self._plan_stages()
        self.stages = [*self._sizes_by_stage]
        self.round_length = self._choose_round_length()
        self._labelled_class_count = len({*self.domains.labelled.labels.tolist()})

    def load_batches(self, steps: range) -> Iterator[InputBatch]:
        sizes = next(sizes for stage, sizes in self._sizes_by_stage.items() if steps.start in stage)
        shard = self.distributed.rank, self.distributed.world_size
        sampler = Sampler(self.domains, sizes, self.recipe.train.seed, *shard, self.round_length, self._get_weights)
        batches = self.provider.load_batches(self.get_evaluation_model(), sampler, steps)
        negatives = self.provider.negatives
        if not (sizes.labelled or (self.loss.labeller.is_active and steps.stop > self.find_first_labelling_step())):
            # Beside no real image of a class, photos would teach that every real image is unknown. Renders do not.
            negatives = negatives.take(np.flatnonzero(negatives.images.records["channels"] == 4))
        if negatives:
            pool = NegativePool(negatives, self.domains.source.images.channels, self.provider.device)
            batches = pool.mix_into_batches(batches)
        yield from batches

    def start_round(self, step: int) -> None:
        """Update the class weights and, if it is due, the labeller. The main process labels for all of them."""
        labeller = self.loss.labeller
        self.loss.hard_class_weights.start_round()
        if not labeller.is_due(step, self.find_first_labelling_step()):
            return
        if self.distributed.is_main:
            inputs = RoundInputs(
                self.provider,
                self.get_evaluation_model(),
                progress=self._compute_labeller_progress(step),
                source_proportions=self.loss.hard_class_weights.class_proportions.cpu(),
                draw_count=self.round_length * self.stream_sizes.unlabelled,
                seed=(self.recipe.train.seed, step),
            )
            labeller.update(inputs)
        state = {name: buffer.cpu() for name, buffer in labeller.state_dict().items()}
        labeller.load_state_dict(self.distributed.broadcast_object(state))

    def has_converged(self, step: int) -> bool:
        """Return whether the held-out source views have stopped improving by `step` of the source stage."""
        views, early_stopping = self.provider.validation_views, self.loss.early_stopping
        if not (views and early_stopping and 0 < step < count_delay_steps(self.recipe.train)):
            return False
        logits = self.provider.infer_images(self.get_evaluation_model(), views.images, self.provider.bf16).logits
        if has_converged := self.distributed.broadcast_object(early_stopping.add_evaluation(logits, views.labels)):
            log.info("Held-out source views stopped improving.")
        return has_converged

    def select_accuracy(self, logged: Mapping[str, Tensor]) -> Tensor | None:
        """Return the accuracy on the source, or on the real labels if their term outweighs it and it is higher.

        Such labels may contradict the source, and a model that fits them has not collapsed. They may cover few
        classes, so the accuracy of a constant model on them is mapped to chance.
        """
        weights = self.loss.objective.weights
        if "source" not in weights:
            return None
        source_accuracy, labelled_accuracy = logged["accuracy/source_views"], logged.get("accuracy/labelled_views")
        if labelled_accuracy is None or weights.get("labelled", 0) <= weights["source"]:
            return source_accuracy
        return source_accuracy.maximum(labelled_accuracy - 1 / self._labelled_class_count + 1 / self.class_count)

    def list_uncapturable_modules(self) -> list[str]:
        """Unless it is marked `capturable`, a module may read from the device or keep state in Python."""
        modules: dict[str, nn.Module] = {f"the term '{name}'": term for name, term in self.loss.objective.terms.items()}
        modules |= {f"your own {name}": getattr(self.model, name) for name in list_custom_components(self.recipe.model)}
        return [description for description, module in modules.items() if not getattr(module, "capturable", False)]

    def get_evaluation_model(self) -> Classifier:
        """Return `ema_model` in evaluation mode.

        Some timm networks cache values that derive from their weights, and clear them only on entering training mode.
        """
        return self.ema_model.train().eval()

    def infer_images(self, images: ImageStore) -> Outputs:
        """Run the evaluation model on `images`, without augmentation. The outputs are on the CPU."""
        return self.provider.infer_images(self.get_evaluation_model(), images)

    def _select_stream_sizes(self) -> StreamSizes:
        """Return `train.batch`, with 0 for each stream that has no images or that no term reads."""
        batch, streams = self.recipe.train.batch, self.loss.objective.streams
        uses_labelled = Stream.LABELLED in streams and self.domains.labelled
        uses_unlabelled = self.loss.labeller.is_active or (Stream.UNLABELLED in streams and self.domains.target)
        return StreamSizes(
            batch.source, batch.labelled if uses_labelled else 0, batch.unlabelled if uses_unlabelled else 0
        )

    def _plan_stages(self) -> dict[range, StreamSizes]:
        """While no term learns from unlabelled rows, the fraction `train.lend` of them become source rows."""
        config, world_size = self.recipe.train, self.distributed.world_size
        source, labelled, unlabelled = self.stream_sizes
        extra_rows = int(config.lend * config.batch.unlabelled / world_size) * world_size
        source_sizes = StreamSizes(source + extra_rows, labelled, max(0, unlabelled - extra_rows))
        adaptation_sizes = self.stream_sizes if unlabelled else source_sizes
        if source_sizes == adaptation_sizes and not self.loss.early_stopping:
            return {range(config.steps): source_sizes}
        delay_steps = count_delay_steps(config)
        return {range(delay_steps): source_sizes, range(delay_steps, config.steps): adaptation_sizes}

    def _choose_round_length(self) -> int:
        step_count = self.recipe.train.steps
        if round_count := self.recipe.pseudo_labels.rounds:
            return math.ceil(step_count / round_count)
        if not (self.loss.labeller.is_iterative or self.loss.early_stopping):
            return BLOCK_LENGTH
        return max(math.ceil(step_count / ROUND_COUNT), min(MIN_ROUND_LENGTH, math.ceil(step_count / MIN_ROUND_COUNT)))

    def find_first_labelling_step(self) -> int:
        """Return the first step of the first round that has pseudo-labels."""
        config = self.recipe.train
        if self._has_source_stage():
            step = count_delay_steps(config)
        elif self.model in self.pretrained_modules or not self.loss.labeller.is_iterative:
            step = 0
        else:
            step = round(FROM_SCRATCH_FRACTION * config.steps)
        return math.ceil(step / self.round_length) * self.round_length

    def _compute_labeller_progress(self, step: int) -> float:
        """Return the position in the labeller's schedule. A source stage ends at `FROM_SCRATCH_FRACTION` of it."""
        step_count = self.recipe.train.steps
        if not self._has_source_stage():
            return step / step_count
        return float(np.interp(step, (self.find_first_labelling_step(), step_count), (FROM_SCRATCH_FRACTION, 1)))

    def _has_source_stage(self) -> bool:
        """Return whether a pretrained backbone is fine-tuned on the source before it labels the target."""
        config, is_pretrained = self.recipe.train, self.model.backbone in self.pretrained_modules
        return bool(config.delay or config.early_stopping) and is_pretrained and not self.provider.is_frozen

    def _get_weights(self) -> SamplingWeights:
        class_weights, labeller = self.loss.hard_class_weights, self.loss.labeller
        return SamplingWeights(
            class_weights.class_proportions.cpu().double().numpy() if class_weights.strength else None,
            labeller.sampling_weights.cpu().double().numpy() if labeller.is_iterative else None,
        )


def _convert_to_channels_last(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.ndim == 4:
            parameter.data = parameter.data.contiguous(memory_format=torch.channels_last)

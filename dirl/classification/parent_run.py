"""Load the run that a new run starts from, and compare the two."""

from dataclasses import replace

import numpy as np
import torch
from torch import nn

from dirl.classification.predictor import Run
from dirl.data.classes import UNKNOWN, UNKNOWN_LABEL
from dirl.data.domains import Domains
from dirl.data.sample_set import SampleSet
from dirl.inference.novelty import NoveltyScorer, is_unknown
from dirl.inference.outputs import Outputs
from dirl.metrics.parent_comparison import ParentComparison, compare_predictions
from dirl.models.build import PYTHON_MODULE_BACKBONE, list_custom_components
from dirl.recipe.schema import Recipe
from dirl.runs.directory import RunDirectory
from dirl.runs.initial_model import load_classifier
from dirl.runs.lineage import Lineage


def load_parent_run(directory: RunDirectory, recipe: Recipe, device: torch.device, backbone: nn.Module | None) -> Run:
    """Load the run in `directory`, with the custom code that its child's `recipe` names, or with `backbone`."""
    stored_recipe, metadata = directory.read_recipe(), directory.read_metadata()
    import_paths = {name: getattr(recipe.model, name) for name in list_custom_components(stored_recipe.model)}
    is_module = import_paths.get("backbone") == PYTHON_MODULE_BACKBONE
    parent_backbone = backbone if is_module else import_paths.get("backbone")
    model = load_classifier(directory, stored_recipe, parent_backbone, import_paths.get("head")).to(device).eval()
    return Run(
        directory.path, stored_recipe, metadata.classes, metadata.preprocessing, model, directory.read_reference()
    )


def name_predictions(outputs: Outputs, novelty: NoveltyScorer, classes: list[str]) -> list[str]:
    """Return the class name of each row of `outputs`, or `UNKNOWN_LABEL` if `novelty` rejects it."""
    rows = zip(outputs.logits.argmax(dim=1).tolist(), is_unknown(novelty(outputs)).tolist(), strict=True)
    return [UNKNOWN_LABEL if is_rejected else classes[label] for label, is_rejected in rows]


def infer_with_parent(parent: Run, images: SampleSet, recipe: Recipe) -> Outputs:
    """Return the outputs of `parent` for `images`, which were decoded with `recipe`, at the parent's own framing."""
    framing = {f"data.{name}": getattr(parent.recipe.data, name) for name in ("image_size", "fit", "boxes")}
    if all(recipe.get_value(key) == value for key, value in framing.items()):
        return parent.compute_cached_outputs(images.images)
    parent = replace(parent, recipe=parent.recipe.model_copy(update={"data": recipe.replace_values(framing).data}))
    # The batches are in decoding order, so each carries its row numbers as labels.
    batches = [
        (batch.labels, parent.compute_outputs(batch.images))
        for batch in parent.read_batches(images.samples, np.arange(len(images)))
    ]
    order = np.concatenate([rows for rows, _ in batches]).argsort().tolist()
    return Outputs(*(tensor[order] for tensor in Outputs.concatenate_rows(outputs for _, outputs in batches)))


def compare_with_parent(
    parent: Run, images: SampleSet, predictions: list[str], recipe: Recipe, domains: Domains, lineage: Lineage
) -> ParentComparison | None:
    """Compare the `predictions` of the labelled `images` with those of `parent`, or return None if no image qualifies.

    An image is excluded if it was a real label or a source image of any run in `lineage`.
    """
    overlap = lineage.find_overlap(images, recipe.data, domains.preprocessing)
    rows = np.unique(images.images.records["digest"], return_index=True)[1]
    rows = np.sort(rows[~(overlap.labelled | overlap.source)[rows]])
    if not len(rows):
        return None
    images = images.take(rows)
    labels = [UNKNOWN_LABEL if label == UNKNOWN else domains.classes[label] for label in images.labels]
    before = name_predictions(infer_with_parent(parent, images, recipe), parent.reference.novelty, parent.classes)
    after = [predictions[row] for row in rows]
    return compare_predictions(str(parent.folder), labels, before, after, int(overlap.target[rows].sum()))

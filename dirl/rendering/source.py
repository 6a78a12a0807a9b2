"""Render the meshes in `data.source` and `data.negatives` as samples."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import pdist

from dirl.data.sample_set import SampleSet
from dirl.data.samples import Sample
from dirl.errors import DirlError
from dirl.recipe.data import DataConfig
from dirl.recipe.paths import check_paths
from dirl.recipe.render import RenderConfig
from dirl.recipe.schema import Recipe
from dirl.rendering.distractors import render_distractors
from dirl.rendering.mesh_files import is_mesh_source, list_meshes
from dirl.rendering.render_cache import RenderedView, render_meshes

# Path tracing time is proportional to the pixel count, so larger images use renders that are upsampled by up to 2×.
DEFAULT_SIZE_RANGE = (64, 128)
VIEWS_PER_NEGATIVE = 60
SAME_SILHOUETTE_THRESHOLD = 0.03  # Jaccard distance


class RenderedSource(NamedTuple):
    config: RenderConfig  # with its defaults resolved
    samples: list[Sample]
    image_entries: list[str]  # the entries of `data.source` that are not meshes
    uncoloured_classes: set[str]
    notes: list[str]


class RenderedNegatives(NamedTuple):
    samples: list[Sample]  # a distractor has no label
    image_entries: list[str]  # the entries of `data.negatives` that are not meshes
    notes: list[str]


def list_mesh_entries(config: DataConfig) -> list[str]:
    """List the entries of `config.source` that are meshes."""
    return [entry for entry in config.source if is_mesh_source(Path(entry), config.source_include)]


def has_duplicate_shapes(renders: SampleSet) -> bool:
    """Return whether two classes in `renders` have the same shape.

    All classes are rendered in the same poses, so it suffices to compare the silhouettes of their first views.
    """
    first_rows = np.unique(renders.labels, return_index=True)[1]
    silhouettes = renders.images.read(first_rows, 4)[..., 3] < 128
    return bool((pdist(silhouettes.reshape(len(silhouettes), -1), "jaccard") < SAME_SILHOUETTE_THRESHOLD).any())


def render_source_samples(recipe: Recipe, entries: list[str]) -> RenderedSource:
    """Render the meshes in `entries`, which are some or all of `data.source`."""
    notes: list[str] = []
    check_paths(recipe)
    data = recipe.data
    meshes = [mesh for entry in entries for mesh in list_meshes(Path(entry), notes, data.source_include)]
    render_config, views = render_meshes(meshes, recipe.render.model_copy(update={"size": _choose_size(recipe)}), notes)
    _reject_duplicate_meshes(views)
    samples = [Sample(str(view.file), view.mesh.label) for view in views]
    image_entries = [entry for entry in data.source if entry not in entries]
    coloured_labels = {view.mesh.label for view in views if not view.has_random_colour}
    labels = {view.mesh.label for view in views}
    uncoloured_classes = {data.class_names.get(label) or label for label in labels - coloured_labels}
    return RenderedSource(render_config, samples, image_entries, uncoloured_classes, notes)


def render_negatives(recipe: Recipe) -> RenderedNegatives:
    """Render `render.distractors` shapes, and the meshes in `data.negatives`."""
    entries, size = recipe.data.negatives or [], _choose_size(recipe)
    mesh_entries = [entry for entry in entries if is_mesh_source(Path(entry))]
    samples, notes = render_distractors(recipe.render.distractors, size), list[str]()
    if meshes := [mesh for entry in mesh_entries for mesh in list_meshes(Path(entry), notes)]:
        config = recipe.render.model_copy(update={"size": size, "scale": "each", "views": VIEWS_PER_NEGATIVE})
        samples += [Sample(str(view.file), "unknown") for view in render_meshes(meshes, config, notes)[1]]
    return RenderedNegatives(samples, [entry for entry in entries if entry not in mesh_entries], notes)


def _choose_size(recipe: Recipe) -> int:
    image_side = max(recipe.data.image_size)
    return recipe.render.size or max(DEFAULT_SIZE_RANGE[0], min(image_side, DEFAULT_SIZE_RANGE[1]), image_side // 2)


def _reject_duplicate_meshes(views: list[RenderedView]) -> None:
    """Raise if two classes share a render, which happens when their meshes are identical."""
    meshes_by_file = {view.file: view.mesh for view in reversed(views)}
    for file, mesh, _ in views:
        if (first := meshes_by_file[file]) != mesh:
            raise DirlError(
                f"{first.path} and {mesh.path} are identical meshes with different labels, "
                f"'{first.label}' and '{mesh.label}'. Remove one."
            )

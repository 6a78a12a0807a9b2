"""Render mesh files into the cache. Each view is a separate file, so an interrupted render resumes."""

import json
import math
from collections import Counter
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from dirl.errors import DirlError, format_examples
from dirl.ops.progress import track_progress
from dirl.recipe.render import RenderConfig
from dirl.rendering.mesh_files import MeshFile
from dirl.rendering.mesh_summary import MeshSummary, load_summary, pin_summary_directory
from dirl.rendering.readers.model import FloatArray
from dirl.rendering.render_jobs import RenderJob, render_missing_views
from dirl.storage.cache import pin_cache_entry

# Part of the cache key. Increment it whenever the same mesh and config would produce different pixels.
RENDER_VERSION = 2
DEFAULT_SIZE = 224
# The default `render.views` is TOTAL_VIEW_BUDGET divided by the class count, clipped to VIEWS_PER_CLASS_RANGE.
TOTAL_VIEW_BUDGET, VIEWS_PER_CLASS_RANGE = 1600, (60, 160)
GREY_TOLERANCE = 0.03
MAX_SIZE_RATIO = 20
# Choosing a shared scale compares every pair of meshes.
MAX_MESH_COUNT = 5_000
# If meshes with a unit are this many times the size of those without, the latter are in metres, not millimetres.
MIN_UNIT_MISMATCH_RATIO = 100
REQUIRED_MODULES = ("trimesh", "cascadio", "collada", "DracoPy", "mapbox_earcut")
RAY_CASTER_MODULES = ("embreex", "igl")


class RenderedView(NamedTuple):
    file: Path
    mesh: MeshFile
    has_random_colour: bool  # whether the whole mesh is drawn in a random colour


def render_meshes(
    meshes: Sequence[MeshFile], config: RenderConfig, notes: list[str]
) -> tuple[RenderConfig, list[RenderedView]]:
    """Render the views of `meshes` that are not cached. Return `config` with its defaults resolved, and all views."""
    if not (all(map(find_spec, REQUIRED_MODULES)) and any(map(find_spec, RAY_CASTER_MODULES))):
        raise DirlError("Rendering meshes needs the extra 'render'. In dirl's directory, run: pip install '.[render]'")
    if len(meshes) > MAX_MESH_COUNT:
        raise DirlError(f"There are {len(meshes):,} meshes, over the limit of {MAX_MESH_COUNT:,}. Use fewer per class.")
    mesh_counts = Counter(mesh.label for mesh in meshes)
    views_per_class = config.views or int(np.clip(TOTAL_VIEW_BUDGET // len(mesh_counts), *VIEWS_PER_CLASS_RANGE))
    config = config.model_copy(update={"views": views_per_class, "size": config.size or DEFAULT_SIZE})
    summaries = _summarise_meshes(meshes)
    notes += _format_warnings(meshes, summaries)
    use_mesh_colours = _should_use_mesh_colours(meshes, summaries, config, notes)
    frame_radii = _compute_relative_frame_radii(meshes, summaries, config, notes)
    # The cache hashes the key's text, which must not depend on whether a value is 15 or 15.0, or a tuple or a list.
    view_settings = json.loads(json.dumps(dict(config), sort_keys=True), parse_int=float)
    for key in ("views", "colours", "scale", "seed", "distractors"):
        del view_settings[key]
    jobs, job_counts = [], Counter[str]()
    for mesh, summary, frame_radius in zip(meshes, summaries, frame_radii, strict=True):
        # Every class gets the same poses, lighting and colours, so that none of these correlates with the label.
        seed = config.seed + (job_counts[mesh.label] << 32)
        job_counts[mesh.label] += 1
        cache_key = (RENDER_VERSION, summary.digest, view_settings, seed, use_mesh_colours, frame_radius)
        directory = pin_cache_entry("renders", cache_key) / "views"
        view_count = math.ceil(views_per_class / mesh_counts[mesh.label])
        jobs.append(
            RenderJob(mesh.path.absolute(), directory.absolute(), view_count, seed, use_mesh_colours, frame_radius)
        )
    views = [
        RenderedView(file, mesh, not use_mesh_colours or summary.colour == "none")
        for mesh, job, summary in zip(meshes, jobs, summaries, strict=True)
        for file in job.list_files()
    ]
    render_missing_views(jobs, config)
    return config, views


def _summarise_meshes(meshes: Sequence[MeshFile]) -> list[MeshSummary]:
    summaries, error_messages, cache_directory = [], [], pin_summary_directory()
    for mesh in track_progress(meshes, "Reading meshes", len(meshes)):
        try:
            summaries.append(load_summary(mesh.path, cache_directory))
        except DirlError as error:
            error_messages.append(str(error))
        except OSError as error:
            error_messages.append(f"{error.filename or mesh.path} cannot be read ({error.strerror}).")
    if error_messages:
        raise DirlError("\n  ".join(error_messages))
    return summaries


def _format_warnings(meshes: Sequence[MeshFile], summaries: list[MeshSummary]) -> list[str]:
    """Return one message for each distinct warning, with the meshes that have it."""
    paths_by_warning: dict[str, list[str]] = {}
    for mesh, summary in zip(meshes, summaries, strict=True):
        for warning in summary.warnings:
            paths_by_warning.setdefault(warning, []).append(str(mesh.path))
    return [
        f"{'Each of ' * (len(paths) > 1)}{format_examples(paths)} {warning}"
        for warning, paths in paths_by_warning.items()
    ]


def _should_use_mesh_colours(
    meshes: Sequence[MeshFile], summaries: list[MeshSummary], config: RenderConfig, notes: list[str]
) -> bool:
    if config.colours != "auto":
        return config.colours == "own"
    colours = {summary.colour for summary in summaries} - {"none"}
    # Exporters assign one default colour to every part. It is unrelated to the class and to the real part's colour.
    common_colour = colours.pop() if len(colours) == 1 else None
    class_count = len({mesh.label for mesh in meshes})
    if isinstance(common_colour, tuple) and (class_count > 1 or np.ptp(common_colour) < GREY_TOLERANCE):
        notes.append("All meshes have the same colour, so they get random colours. Use render.colours=own to keep it.")
        return False
    uncoloured = [mesh.path.name for mesh, summary in zip(meshes, summaries, strict=True) if summary.colour == "none"]
    if uncoloured:
        notes.append(
            f"These meshes have no colour, so they get random colours and materials: {format_examples(uncoloured)}."
        )
    return True


def _compute_relative_frame_radii(
    meshes: Sequence[MeshFile], summaries: list[MeshSummary], config: RenderConfig, notes: list[str]
) -> list[float | None]:
    """Return the `frame_radius` of each mesh's `MeshRenderer`."""
    from dirl.rendering.shared_scale import compute_frame_radii

    labels, radii = [mesh.label for mesh in meshes], np.array([summary.radius for summary in summaries])
    has_unit = np.array([summary.has_unit for summary in summaries])
    is_rescaled = 0 < has_unit.sum() < len(radii) and (
        np.median(radii[has_unit]) > MIN_UNIT_MISMATCH_RATIO * np.median(radii[~has_unit])
    )
    if is_rescaled:
        radii[~has_unit] *= 1000
    if config.scale == "shared" and (ratio := radii.max() / radii.min()) > MAX_SIZE_RATIO:
        largest, smallest = (meshes[int(index)].path.name for index in (radii.argmax(), radii.argmin()))
        raise DirlError(
            f"{largest} is {ratio:,.0f} times the size of {smallest}, over the limit of {MAX_SIZE_RATIO} for a shared "
            "scale. Export them in the same units, or use render.scale=auto."
        )
    descriptors = np.array([summary.shape_descriptor for summary in summaries])
    frame_radii = compute_frame_radii(labels, radii, descriptors, config.scale)
    scaled_labels = sorted({label for label, frame_radius in zip(labels, frame_radii, strict=True) if frame_radius})
    if config.scale == "auto":
        notes += _format_unit_mismatches(meshes, radii, descriptors)
    if is_rescaled and scaled_labels:
        names = [mesh.path.name for mesh, summary in zip(meshes, summaries, strict=True) if not summary.has_unit]
        notes.append(
            f"These meshes have no unit, and are read as metres to match the others: {format_examples(names)}."
        )
    if config.scale == "auto" and scaled_labels:
        notes.append(
            f"{format_examples(scaled_labels, 6)} differ from another class mainly in size, so they keep their "
            "relative scale. Size distinguishes them only if all photos are taken from the same distance, "
            "and are not cropped to the part."
        )
    return [
        frame_radius and round(float(frame_radius / radius), 4)
        for frame_radius, radius in zip(frame_radii, radii, strict=True)
    ]


def _format_unit_mismatches(meshes: Sequence[MeshFile], radii: FloatArray, descriptors: FloatArray) -> list[str]:
    """Return a message if meshes of two classes have the same shape, but sizes too far apart to share a scale."""
    from dirl.rendering.shared_scale import SAME_SHAPE_THRESHOLD, SIZE_RATIO_RANGE

    labels = np.array([mesh.label for mesh in meshes])
    is_mismatch = cdist(descriptors, descriptors, "chebyshev") < SAME_SHAPE_THRESHOLD
    is_mismatch &= (radii[:, None] >= SIZE_RATIO_RANGE[1] * radii) & (labels[:, None] != labels)
    return [
        f"{meshes[int(large)].path} has the shape of {meshes[int(small)].path} at "
        f"{radii[large] / radii[small]:,.0f} times its "
        "size, so each fills the frame. If their units differ, export both in millimetres."
        for large, small in np.argwhere(is_mismatch)[:1]
    ]

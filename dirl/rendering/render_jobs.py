"""Render the views that the cache lacks, in worker processes on the cores that no other render is using."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import batched, chain
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
from filelock import FileLock, Timeout
from PIL import Image

from dirl.ops.progress import track_progress
from dirl.recipe.render import RenderConfig
from dirl.storage.cache import pin_cache_entry
from dirl.storage.files import atomic_write, is_intact_png

# The views of a mesh are locked and scheduled in blocks of this many.
BLOCK_SIZE = 20
# Starting a worker takes about as long as rendering half this many pixels.
MIN_PIXELS_PER_WORKER = 2_000_000
# A worker receives consecutive blocks, so that it seldom reads a mesh that another worker has read too.
BATCHES_PER_WORKER = 6


class RenderJob(NamedTuple):
    mesh_file: Path
    directory: Path
    view_count: int
    seed: int
    use_mesh_colours: bool
    frame_radius: float | None

    def list_files(self) -> list[Path]:
        return [self.directory / f"{index:05}.png" for index in range(self.view_count)]


class _Block(NamedTuple):
    job: RenderJob
    files: list[Path]  # those that are missing or corrupt
    lock_file: Path


def render_missing_views(jobs: Sequence[RenderJob], config: RenderConfig) -> None:
    """Write the files of `jobs` that are missing or corrupt. The pixels do not depend on the number of workers."""
    assert config.size
    blocks = [
        _Block(job, missing_files, files[0].with_suffix(".lock"))
        for job in jobs
        for files in batched(job.list_files(), BLOCK_SIZE, strict=False)
        if (missing_files := [file for file in files if not is_intact_png(file)])
    ]
    view_count, missing_count = sum(job.view_count for job in jobs), sum(len(block.files) for block in blocks)
    with ExitStack() as locks:
        worker_count = reserve_cores(min(len(blocks), missing_count * config.size**2 // MIN_PIXELS_PER_WORKER), locks)
        files = _render_in_workers(blocks, config, worker_count) if worker_count > 1 else _render_blocks(blocks, config)
        for _ in track_progress(files, "Rendering", view_count, view_count - missing_count):
            pass


def reserve_cores(max_count: int, locks: ExitStack) -> int:
    """Reserve up to `max_count` cores until `locks` closes, and return their number.

    The processes that share a cache share one lock file for each core, so together they start no more workers than
    there are cores.
    """
    count = 0
    for index in range(joblib.cpu_count()):
        if count < max_count:
            with suppress(Timeout):
                locks.enter_context(FileLock(pin_cache_entry("renders", "cores") / f"{index}.lock", blocking=False))
                count += 1
    return count


def _render_in_workers(blocks: list[_Block], config: RenderConfig, worker_count: int) -> Iterator[Path]:
    batches = batched(blocks, math.ceil(len(blocks) / (BATCHES_PER_WORKER * worker_count)), strict=False)
    # Unlike multiprocessing, loky does not import the caller's script again.
    with joblib.parallel_config("loky", inner_max_num_threads=1, idle_worker_timeout=2):
        parallel = joblib.Parallel(worker_count, return_as="generator_unordered", batch_size=1)
    return chain.from_iterable(parallel(joblib.delayed(_render_batch)(batch, config) for batch in batches))


def _render_batch(blocks: Sequence[_Block], config: RenderConfig) -> list[Path]:
    import cv2

    cv2.setNumThreads(1)
    return list(_render_blocks(blocks, config))


def _render_blocks(blocks: Sequence[_Block], config: RenderConfig) -> Iterator[Path]:
    """Yield each file of `blocks` after this process or another has written it."""
    render_functions: dict[RenderJob, Callable[[int], Image.Image]] = {}
    for job, files, lock_file in blocks:
        job.directory.mkdir(exist_ok=True)
        with FileLock(lock_file):
            for file in files:
                if not is_intact_png(file):
                    if job not in render_functions:
                        render_functions = {job: _build_render_function(job, config)}
                    image = render_functions[job](int(file.stem))
                    with atomic_write(file) as temporary_path:
                        image.save(temporary_path, "PNG", compress_level=1)
                yield file


def _build_render_function(job: RenderJob, config: RenderConfig) -> Callable[[int], Image.Image]:
    """Return a function from the index of a view of `job` to its image."""
    from dirl.rendering.mesh import read_mesh
    from dirl.rendering.poses import sample_poses
    from dirl.rendering.renderer import MeshRenderer

    assert config.size
    mesh = read_mesh(job.mesh_file)
    renderer = MeshRenderer(mesh, config.size, job.use_mesh_colours, job.frame_radius)
    poses = sample_poses(mesh, config, job.view_count, job.seed)
    return lambda index: renderer.render_view(poses[index], np.random.default_rng([job.seed, index]))

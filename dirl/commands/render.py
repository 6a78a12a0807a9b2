"""Render meshes into a directory of transparent images."""

import json
import logging
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from dirl.data.formats.names import list_files
from dirl.errors import DirlError, format_examples, format_suggestion
from dirl.recipe.messages import format_validation_error
from dirl.recipe.render import RenderConfig
from dirl.rendering.mesh_files import list_meshes
from dirl.rendering.render_cache import render_meshes
from dirl.storage.files import PARTIAL_SUFFIX, atomic_write, write_json

# Lists the renders in the output directory, so that no other file is ever replaced or deleted.
MANIFEST_NAME = ".dirl-render.json"

logger = logging.getLogger("dirl")


@dataclass(frozen=True)
class RenderResult:
    folder: Path  # the output directory
    counts: dict[str, int]  # the number of renders of each class


def render(meshes: str | Path, out: str | Path, overwrite: bool = False, **settings: Any) -> RenderResult:
    """Render `meshes`, a file or a directory, as transparent PNG files in one subdirectory of `out` per class.

    `settings` are the keys of a recipe's `render` section. Repeating a call resumes an interrupted render.
    `overwrite` replaces renders in `out` that came from other meshes or settings.

    >>> dirl.render("meshes", "renders", views=100, resting=True).counts
    {'bolt': 100, 'nut': 100}
    """
    mesh_path, output_directory = Path(meshes).expanduser(), Path(out).expanduser()
    if not mesh_path.exists():
        suggestion = format_suggestion(mesh_path.name, [path.name for path in mesh_path.parent.glob("*")])
        raise DirlError(f"{mesh_path} does not exist. {suggestion}Pass a mesh file or a directory of meshes.")
    try:
        config = RenderConfig.model_validate(settings)
        existing_names, notes = _list_existing_renders(output_directory), list[str]()
        _, views = render_meshes(list_meshes(mesh_path, notes), config, notes)
        counts, cached_files = Counter[str](), {}
        for view in views:
            cached_files[f"{view.mesh.label}/{counts[view.mesh.label]:05}.png"] = view.file
            counts[view.mesh.label] += 1
        for note in notes:
            logger.warning("%s", _replace_keys_with_options(note))
        _copy_renders(cached_files, existing_names, output_directory, overwrite)
    except ValidationError as error:
        raise DirlError(_replace_keys_with_options(format_validation_error(error, RenderConfig, "render."))) from None
    except DirlError as error:
        raise DirlError(_replace_keys_with_options(str(error))) from None
    except OSError as error:
        raise DirlError(
            f"Cannot use {error.filename or output_directory}: {error.strerror}. Check disk space and permissions."
        ) from error
    return RenderResult(output_directory, dict(counts))


def _replace_keys_with_options(message: str) -> str:
    """Replace each `render.KEY` in `message` with the command-line option `--KEY`."""
    keys = "|".join(RenderConfig.model_fields)
    message = re.sub(rf"\brender\.({keys})\b(=?)", lambda match: f"--{match[1]}{match[2] and ' '}", message)
    return message.removeprefix("render.: ")


def _list_existing_renders(output_directory: Path) -> list[str]:
    """Return the relative paths of the renders in `output_directory`. Raise if it contains any other file."""
    remedy = "Use a new or empty directory."
    if output_directory.exists() and not output_directory.is_dir():
        raise DirlError(f"--out: {output_directory} is a file. {remedy}")
    output_directory.mkdir(parents=True, exist_ok=True)
    try:
        manifest_names = set(json.loads((output_directory / MANIFEST_NAME).read_bytes())["files"])
    except FileNotFoundError, ValueError, KeyError, TypeError:
        manifest_names = set()
    names = list_files(output_directory)
    if other_names := [name for name in names if name.removesuffix(PARTIAL_SUFFIX) not in manifest_names]:
        raise DirlError(f"--out: {output_directory} contains other files: {format_examples(other_names)}. {remedy}")
    return [name for name in names if name in manifest_names]


def _copy_renders(
    cached_files: dict[str, Path], existing_names: list[str], output_directory: Path, overwrite: bool
) -> None:
    """Copy `cached_files`, which are keyed by relative output path, and delete stale renders if `overwrite` is set."""
    stale_files = [
        output_directory / name
        for name in existing_names
        if name not in cached_files or (output_directory / name).read_bytes() != cached_files[name].read_bytes()
    ]
    if stale_files and not overwrite:
        raise DirlError(
            f"--out: {output_directory} contains other renders. Choose another directory, or pass --overwrite."
        )
    for file in stale_files:
        file.unlink()
        if not any(file.parent.iterdir()):
            file.parent.rmdir()
    write_json(output_directory / MANIFEST_NAME, {"files": [*cached_files]})
    for name, cached_file in cached_files.items():
        if not (destination := output_directory / name).is_file():
            destination.parent.mkdir(exist_ok=True)
            with atomic_write(destination) as temporary_path:
                shutil.copyfile(cached_file, temporary_path)

"""Find and load the materials, textures and buffers that a mesh file refers to."""

import io
import os
import re
from pathlib import Path
from urllib.parse import unquote

import numpy as np
from PIL import Image

from dirl.data.formats.names import fold_name
from dirl.rendering.readers.model import FloatArray, check_byte_count, srgb_to_linear

MAX_TEXTURE_SIDE = 1024
GIT_LFS_SIGNATURE = b"version https://git-lfs"
# Where a file is searched for by its name alone. Gazebo models keep textures in ../materials/textures.
SEARCH_DIRECTORIES = (".", "textures", "texture", "images", "maps", "materials", "materials/textures")
MAX_PARENT_LEVELS = 2


class Resources:
    """The files that `mesh_file` refers to, and the warnings about whatever is not drawn as the file specifies."""

    def __init__(self, mesh_file: Path) -> None:
        self.mesh_file = mesh_file.absolute()
        self.warnings: list[str] = []
        self.references: list[tuple[str, str]] = []  # the arguments of each call of `find_file`

    def add_warning(self, predicate: str) -> None:
        """Record `predicate`, which follows the mesh file's name in a message."""
        if (predicate := predicate.encode(errors="replace").decode()) not in self.warnings:
            self.warnings.append(predicate)

    def find_file(self, reference: str, directory: Path | None = None) -> Path | None:
        """Return the file that `reference` names, relative to `directory` or else to the mesh file's directory."""
        directory = directory or self.mesh_file.parent
        self.references.append((reference, str(directory)))
        return resolve_reference(reference, directory)

    def load_texture(self, reference: str, directory: Path | None = None) -> FloatArray | None:
        """Return the texture that `reference` names, or None with a warning."""
        if not (file := self.find_file(reference, directory)):
            self.add_warning(f"is drawn without its texture {reference}, which is missing. Put it beside the mesh.")
            return None
        check_byte_count(file.stat().st_size)
        return self.decode_texture(file.read_bytes(), reference)

    def decode_texture(self, content: bytes, name: str) -> FloatArray | None:
        """Return the image file `content` as linear RGB [H, W, 3], or None with a warning."""
        try:
            image: Image.Image = Image.open(io.BytesIO(content))
            if image.mode.startswith("I;16"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGB")
        except OSError, ValueError, SyntaxError, Image.DecompressionBombError:
            cause = "is damaged, too large or in an unsupported format. Save it as PNG or JPEG"
            if content.startswith(GIT_LFS_SIGNATURE):
                cause = "is a Git LFS pointer. Run: git lfs pull"
            self.add_warning(f"is drawn without its texture {name}, which {cause}.")
            return None
        scale = min(1, MAX_TEXTURE_SIDE / max(image.size))
        # The renderer interpolates between two texels on each axis.
        width, height = (max(2, round(side * scale)) for side in image.size)
        return srgb_to_linear(np.asarray(image.resize((width, height), Image.Resampling.BOX)) / 255)


def resolve_reference(reference: str, directory: Path) -> Path | None:
    """Return the file that `reference` names in a file in `directory`, or None.

    `reference` may be a URI, a Windows path, or an absolute path on its author's machine. Its leading components are
    removed in turn, and the rest is searched for in `directory` and its nearest parents.
    """
    reference = reference.strip().strip('"').replace("\\", "/")
    for path in dict.fromkeys([reference, unquote(reference)]):
        if os.path.isfile(file := directory / path.removeprefix("file://")):
            return file
        parts = [part for part in path.split("/") if part not in ("", ".")]
        if not parts:
            continue
        candidates = [parts]
        for level in range(MAX_PARENT_LEVELS + 1):
            parents = [".."] * level
            candidates += [[*parents, *parts[start:]] for start in range(len(parts) - 1)]
            # Above the parent, a file of the same name probably belongs to another model.
            if level <= 1:
                candidates += [[*parents, *name.split("/"), parts[-1]] for name in SEARCH_DIRECTORIES]
        for candidate in candidates:
            if (match := _match_path(directory, candidate)) and os.path.isfile(match):
                return match
    return None


def _match_path(directory: Path, parts: list[str]) -> Path | None:
    """Join `parts` to `directory`, ignoring case. Characters of an unknown encoding match any that are not ASCII."""
    for part in parts:
        if not os.path.exists(directory / part):
            pattern = re.escape(fold_name(part))
            if re.search("[\udc80-\udcff]", part):
                pattern = re.sub(r"[^\x00-\x7f]+", lambda _: r"[^\x00-\x7f]+", pattern)
            try:
                (part,) = (name for name in os.listdir(directory) if re.fullmatch(pattern, fold_name(name)))
            except OSError, ValueError:
                return None
        directory /= part
    return directory

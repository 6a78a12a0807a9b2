"""List mesh files, and infer their class labels."""

import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from dirl.data.formats.names import clean_label, fold_name, is_image_name, list_files, matches_pattern
from dirl.errors import DirlError, format_examples
from dirl.rendering.mesh_selection import select_visual_meshes

MESH_SUFFIXES = (".stl", ".obj", ".ply", ".glb", ".gltf", ".dae", ".step", ".stp", ".off", ".3mf")
UNSUPPORTED_SUFFIXES = (
    ".3dm",
    ".3ds",
    ".amf",
    ".blend",
    ".catpart",
    ".f3d",
    ".fbx",
    ".fcstd",
    ".iam",
    ".iges",
    ".igs",
    ".ipt",
    ".jt",
    ".prt",
    ".skp",
    ".sldasm",
    ".sldprt",
    ".stpz",
    ".usd",
    ".usda",
    ".usdc",
    ".usdz",
    ".wrl",
    ".x3d",
    ".x_b",
    ".x_t",
)
# A directory with more images than this per mesh, excluding textures, is an image dataset that includes its models.
MAX_PREVIEWS_PER_MESH = 8
TEXTURE_REFERENCE_SUFFIXES = (".mtl", ".gltf", ".dae", ".ply", ".glb")
# PLY and GLB files name their textures at the start.
MAX_HEADER_BYTES = 65_536
PREVIEW_DIRECTORY_PATTERN = re.compile(r"(^|/)(thumbnails?|screenshots?)/", re.IGNORECASE)
# Directories inside one model, which do not name a class.
STRUCTURAL_DIRECTORY_PATTERN = re.compile(r"mesh(es)?|visuals?|models?|google_\d+k|poisson|tsdf", re.IGNORECASE)
# In BOP's annotations, obj_000005.ply is class 5.
BOP_NAME_PATTERN = re.compile(r"obj_(\d{6})")


class MeshFile(NamedTuple):
    path: Path
    label: str


def is_mesh_source(path: Path, include: str | None = None) -> bool:
    """Return whether `path` is a CAD file or a directory of CAD files, rather than an image dataset."""
    try:
        names = list_files(path) if path.is_dir() else [path.name] if path.is_file() else []
        included = [name for name in names if matches_pattern(name, include)]
        if not (mesh_count := sum(name.lower().endswith(MESH_SUFFIXES + UNSUPPORTED_SUFFIXES) for name in included)):
            return False
        max_image_count = MAX_PREVIEWS_PER_MESH * mesh_count
        image_names = _list_images(included)
        if len(image_names) > max_image_count:
            image_names = _exclude_textures(image_names, path, names)
    except OSError:  # The image reader reports the error when it lists `path`.
        return False
    return len(image_names) <= max_image_count


def list_meshes(path: Path, notes: list[str], include: str | None = None) -> list[MeshFile]:
    """List the meshes in `path` that match `include`. The label is the subdirectory's name, or else the file's stem."""
    directory, all_names = (path, list_files(path)) if path.is_dir() else (path.parent, [path.name])
    names = [name for name in all_names if matches_pattern(name, include)]
    meshes = [Path(name) for name in names if name.lower().endswith(MESH_SUFFIXES)]
    stems = {mesh.with_suffix("") for mesh in meshes}
    unsupported = [
        name
        for name in names
        if name.lower().endswith(UNSUPPORTED_SUFFIXES) and Path(name).with_suffix("") not in stems
    ]
    root = directory
    meshes = select_visual_meshes(root, meshes, all_names, notes)
    # An archive often extracts into an extra top-level directory. If that contains several meshes, it is not a class.
    while len(meshes) > 1 and len({mesh.parts[0] for mesh in meshes}) == 1:
        directory, meshes = directory / meshes[0].parts[0], [Path(*mesh.parts[1:]) for mesh in meshes]
    if directory != root:
        notes.append(f"The meshes are all in {directory}, so its files and subdirectories are the classes.")
    class_directories = {directory / mesh.parts[0] for mesh in meshes if len(mesh.parts) > 1}
    # An unsupported file is an error if its class would otherwise be missing.
    missing = [name for name in unsupported if class_directories.isdisjoint((root / name).parents)]
    formats = "STL, OBJ, PLY, GLB, DAE, 3MF or STEP"
    if missing:
        raise DirlError(
            f"dirl cannot read {format_examples(missing)} in {root}. "
            f"Export each as {formats}, or move it out of the directory."
        )
    if not meshes:
        raise DirlError(f"{path} contains no meshes{f' that match {include}' if include else ''}. Use {formats} files.")
    if unsupported:
        notes.append(f"These files in {root} have formats that dirl cannot read: {format_examples(unsupported)}.")
    if image_names := _exclude_textures(_list_images(names), root, all_names):
        notes.append(
            f"{root} is read as meshes, so {len(image_names):,} images in it that no mesh uses as a texture are "
            f"skipped: {format_examples(image_names)}. To train on them, move them to a directory of their own."
        )
    if len(meshes) == 1 and STRUCTURAL_DIRECTORY_PATTERN.fullmatch(meshes[0].parts[0]):
        return [MeshFile(directory / meshes[0], _infer_label(Path(directory.resolve().name, meshes[0])))]
    return [MeshFile(directory / mesh, _infer_label(mesh)) for mesh in meshes]


def _list_images(names: list[str]) -> list[str]:
    return [name for name in names if is_image_name(name) and not PREVIEW_DIRECTORY_PATTERN.search(name)]


def _exclude_textures(image_names: list[str], directory: Path, names: list[str]) -> list[str]:
    """Return the `image_names` that no material or mesh file among `names` refers to."""
    tokens = set[str]()
    for name in names if image_names else []:
        if name.lower().endswith(TEXTURE_REFERENCE_SUFFIXES) and (directory / name).is_file():
            with (directory / name).open("rb") as stream:
                content = stream.read(MAX_HEADER_BYTES if name.lower().endswith((".ply", ".glb")) else -1)
            text = fold_name(unquote(content.replace(b"\0", b"").decode(errors="replace")))
            tokens.update(token for token in re.split(r'[\s"<>/\\]', text) if is_image_name(token))
    return [name for name in image_names if fold_name(Path(name).name).split()[-1] not in tokens]


def _infer_label(relative_path: Path) -> str:
    name = relative_path.parts[0] if len(relative_path.parts) > 1 else relative_path.stem
    is_bop_model = relative_path.parent.name.startswith("models")
    if match := BOP_NAME_PATTERN.fullmatch(name) or (is_bop_model and BOP_NAME_PATTERN.fullmatch(relative_path.stem)):
        return str(int(match[1]))
    return clean_label(name) or relative_path.name

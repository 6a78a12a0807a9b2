"""Select the meshes that show an object's appearance, in robot models and in libraries of scanned objects."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from xml.etree import ElementTree

from dirl.errors import format_examples

DESCRIPTION_SUFFIXES = (".urdf", ".sdf", ".xacro")
COLLISION_DIRECTORY = re.compile(r"collisions?([_ -]?(mesh(es)?|models?))?|colliders?|vhacd|coacd")
COLLISION_STEM = re.compile(r"(.*[_. -])?(collisions?|collider|vhacd|coacd)([_. -]?(mesh|model|\d+))*")
# These are also words in the names of parts, so they mark a collision mesh only beside the mesh that they qualify.
QUALIFIED_STEM = re.compile(r"(?:collision|col)[_-](.+)|(.+?)[_. -](?:col|coll|convex|hull|convex_hull)(?:[_-]?\d+)?")
# Sibling directories with the same objects, best first: YCB's reconstructions, and BOP's models.
ALTERNATIVE_DIRECTORIES = (
    ("google_16k", "google_64k", "google_512k", "tsdf", "poisson", "clouds"),
    ("models", "models_fine", "models_reconst", "models_cad", "models_eval"),
)
# Of one mesh in several formats, the first is the most likely to have its colours.
SUFFIX_PRIORITY = (".glb", ".gltf", ".obj", ".dae", ".3mf", ".step", ".stp", ".ply", ".off", ".stl")


def select_visual_meshes(directory: Path, meshes: list[Path], names: list[str], notes: list[str]) -> list[Path]:
    """Return `meshes` without collision meshes and copies, which are named in `notes`.

    `meshes`, and the `names` of all files, are relative to `directory`.
    """
    described_collision_meshes = _read_descriptions(directory, meshes, names, notes)
    if collision_meshes := _find_collision_meshes(meshes, described_collision_meshes):
        notes.append(f"These are collision meshes, so they are not drawn: {_format_paths(collision_meshes)}.")
        meshes = [mesh for mesh in meshes if mesh not in collision_meshes]
    if copies := _find_copies(meshes, names):
        notes.append(f"These are other versions of a mesh that is drawn, so they are skipped: {_format_paths(copies)}.")
    return [mesh for mesh in meshes if mesh not in copies]


def _read_descriptions(directory: Path, meshes: list[Path], names: list[str], notes: list[str]) -> set[Path]:
    """Return the `meshes` that URDF and SDF files use only for collision. Note the settings that are not applied."""
    meshes_by_name, unapplied_names = defaultdict[str, list[Path]](list), []
    for mesh in meshes:
        meshes_by_name[mesh.name.lower()].append(mesh)
    used: dict[str, set[Path]] = {"visual": set(), "collision": set()}
    for name in (name for name in names if name.lower().endswith(DESCRIPTION_SUFFIXES)):
        try:
            root = ElementTree.parse(directory / name).getroot()
        except OSError, ValueError, LookupError, ElementTree.ParseError:
            unapplied_names.append(name)
            continue
        for role, paths in used.items():
            for element in root.iterfind(f".//{role}//mesh"):
                uri = (element.get("filename") or element.findtext("uri") or "").strip()
                parts = uri.lower().replace("\\", "/").split("/")
                # Libraries repeat file names, so choose by proximity to the description, then by the path's end.
                scores = {
                    mesh: (
                        _count_common_parts(mesh.parent.parts, Path(name).parent.parts),
                        _count_common_parts(mesh.as_posix().lower().split("/")[::-1], parts[::-1]),
                    )
                    for mesh in meshes_by_name[parts[-1]]
                }
                best_score = max(scores.values(), default=None)
                paths.update(mesh for mesh, score in scores.items() if score == best_score)
        scales = [item.get("scale") or item.findtext("scale") or "1" for item in root.iterfind(".//visual//mesh")]
        is_scaled = any(not re.fullmatch(r"1(\.0*)?", value) for scale in scales for value in scale.split())
        if len(scales) > 1 or is_scaled or root.find(".//visual/material") is not None:
            unapplied_names.append(name)
    if unapplied_names:
        notes.append(
            f"The link poses, scales and colours in {format_examples(unapplied_names)} are not applied: each mesh is "
            "drawn alone, as its own file defines it. To draw an assembly, export it as one file."
        )
    return used["collision"] - used["visual"]


def _find_collision_meshes(meshes: list[Path], described: set[Path]) -> set[Path]:
    """Return the collision meshes whose model also has a visual mesh."""
    stems = {(mesh.parent, re.sub(r"^visual[_-]|[_. -]vis(ual)?$", "", mesh.stem.lower())) for mesh in meshes}
    model_directories = {}
    for mesh in meshes:
        qualified = QUALIFIED_STEM.fullmatch(mesh.stem.lower())
        if parents := [parent for parent in mesh.parents if COLLISION_DIRECTORY.fullmatch(parent.name.lower())]:
            model_directories[mesh] = parents[-1].parent
        elif COLLISION_STEM.fullmatch(mesh.stem.lower()) or (
            qualified and (mesh.parent, qualified[1] or qualified[2]) in stems
        ):
            model_directories[mesh] = mesh.parent
        elif mesh in described:
            model_directories[mesh] = Path(*mesh.parent.parts[:1]) if len(mesh.parts) > 2 else Path()
    visual_directories = {parent for mesh in meshes if mesh not in model_directories for parent in mesh.parents}
    return {mesh for mesh, directory in model_directories.items() if directory in visual_directories}


def _find_copies(meshes: list[Path], names: list[str]) -> set[Path]:
    """Return the meshes that repeat another in a different format or resolution, or without its texture."""
    directories = {mesh.parent for mesh in meshes}
    textured_directories = {mesh.parent for mesh in meshes if mesh.stem.lower() == "textured"}
    material_directories = {Path(name).parent for name in names if name.lower().endswith(".mtl")}
    copies, versions = set(), defaultdict[Path, list[Path]](list)
    for mesh in meshes:
        better_names = [
            name
            for group in ALTERNATIVE_DIRECTORIES
            if mesh.parent.name in group
            for name in group[: group.index(mesh.parent.name)]
        ]
        if any(mesh.parent.with_name(name) in directories for name in better_names) or (
            mesh.parent in textured_directories and mesh.stem.lower() in ("nontextured", "textured_simple")
        ):
            copies.add(mesh)
        else:
            versions[mesh.with_suffix("")].append(mesh)

    def get_priority(mesh: Path) -> float:
        if mesh.suffix.lower() == ".obj" and mesh.parent not in material_directories:
            return SUFFIX_PRIORITY.index(".ply") + 0.5
        return SUFFIX_PRIORITY.index(mesh.suffix.lower())

    return copies.union(*(sorted(paths, key=get_priority)[1:] for paths in versions.values()))


def _count_common_parts(first: Sequence[str], second: Sequence[str]) -> int:
    return len(list(takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))))


def _format_paths(paths: set[Path]) -> str:
    return format_examples(sorted(path.as_posix() for path in paths))

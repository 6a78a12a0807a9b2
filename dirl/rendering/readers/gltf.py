"""Read the default scene of a glTF 2.0 file, in its rest pose."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.spatial.transform import Rotation

from dirl.rendering.readers.gltf_document import GltfDocument
from dirl.rendering.readers.model import (
    Body,
    FloatArray,
    Model,
    check_instance_count,
    collect_bodies,
    gather_rows,
    quantise_colours,
)
from dirl.rendering.readers.resources import Resources

TRIANGLES, TRIANGLE_STRIP, TRIANGLE_FAN = 4, 5, 6
WRAP_MODES = {33071: "clamp", 33648: "mirror"}


def read_gltf(content: bytes, resources: Resources) -> Model:
    return Model(collect_bodies(_read_bodies(GltfDocument(content, resources))), millimetres_per_unit=1000)


def _read_bodies(document: GltfDocument) -> Iterator[Body]:
    tree = document.tree
    nodes = tree.get("nodes") or [{"mesh": index} for index in range(len(tree.get("meshes", [])))]
    instances = _list_instances(tree, nodes)
    for node_index, matrix in instances:
        if "mesh" not in (node := nodes[node_index]):
            continue
        mesh, matrices = tree["meshes"][node["mesh"]], [matrix]
        if instancing := node.get("extensions", {}).get("EXT_mesh_gpu_instancing"):
            arrays = {name.lower(): document.read_accessor(index) for name, index in instancing["attributes"].items()}
            check_instance_count(max(map(len, arrays.values())))
            rows = zip(*arrays.values(), strict=True)
            matrices = [matrix @ _build_matrix(dict(zip(arrays, row, strict=True))) for row in rows]
        for primitive in mesh["primitives"]:
            if (mode := primitive.get("mode", TRIANGLES)) < TRIANGLES or "POSITION" not in primitive["attributes"]:
                document.resources.add_warning("has points or lines, which are not drawn.")
                continue
            attributes, indices = document.read_primitive(primitive)
            indices, positions = _list_triangle_indices(indices, mode), attributes["POSITION"].astype(float)
            for weight, target in zip(
                node.get("weights", mesh.get("weights", [])), primitive.get("targets", []), strict=False
            ):
                if weight and "POSITION" in target:
                    positions += weight * document.read_accessor(target["POSITION"])
            if "skin" in node and "JOINTS_0" in attributes:
                # The joints position a skinned mesh, and its own node's transform is ignored.
                positions = _apply_skin(document, tree["skins"][node["skin"]], dict(instances), attributes, positions)
                matrices = [np.eye(4)]
            body = Body(gather_rows(positions, indices))
            body = _apply_material(
                body, document, primitive, {name: rows[indices] for name, rows in attributes.items()}
            )
            yield from map(body.apply_transform, matrices)


def _list_instances(tree: Any, nodes: list[Any]) -> list[tuple[int, FloatArray]]:
    """Return the index and the world transform of each visible node of the default scene."""
    if tree.get("scenes"):
        roots = tree["scenes"][tree.get("scene", 0)].get("nodes", [])
    else:
        roots = sorted(set(range(len(nodes))) - {child for node in nodes for child in node.get("children", [])})
    stack, instances = [(index, np.eye(4)) for index in roots], []
    while stack:
        index, parent_matrix = stack.pop()
        if nodes[index].get("extensions", {}).get("KHR_node_visibility", {}).get("visible", True):
            instances.append((index, matrix := parent_matrix @ _build_matrix(nodes[index])))
            stack += [(child, matrix) for child in nodes[index].get("children", [])]
            check_instance_count(len(instances) + len(stack))
    return instances


def _build_matrix(node: Any) -> FloatArray:
    if "matrix" in node:
        return np.array(node["matrix"], float).reshape(4, 4).T
    matrix = np.eye(4)
    if "rotation" in node:
        matrix[:3, :3] = Rotation.from_quat(node["rotation"]).as_matrix()
    matrix[:3, :3] *= node.get("scale", 1)
    matrix[:3, 3] = node.get("translation", 0)
    return matrix


def _list_triangle_indices(indices: NDArray[Any], mode: int) -> NDArray[Any]:
    if mode == TRIANGLES:
        return indices.reshape(-1, 3).ravel()
    triangles = np.stack([indices[:-2], indices[1:-1], indices[2:]], axis=1)
    if mode == TRIANGLE_FAN:
        triangles[:, 0] = indices[:1]
    elif mode == TRIANGLE_STRIP:
        triangles[1::2] = triangles[1::2, ::-1]
    return triangles.ravel()


def _apply_skin(
    document: GltfDocument,
    skin: Any,
    world_matrices: dict[int, FloatArray],
    attributes: dict[str, NDArray[Any]],
    positions: FloatArray,
) -> FloatArray:
    joint_matrices = np.array([world_matrices.get(joint, np.eye(4)) for joint in skin["joints"]])
    if "inverseBindMatrices" in skin:
        inverse_matrices = document.read_accessor(skin["inverseBindMatrices"]).reshape(-1, 4, 4).mT
        joint_matrices = joint_matrices @ inverse_matrices[: len(joint_matrices)]
    points, skinned = np.insert(positions, 3, 1, axis=1), np.zeros_like(positions)
    for name in (name for name in attributes if name.startswith("JOINTS_")):
        for joints, weights in zip(attributes[name].T, attributes[name.replace("JOINTS", "WEIGHTS")].T, strict=True):
            skinned += np.einsum("n,nij,nj->ni", weights, joint_matrices[joints, :3], points)
    return skinned


def _apply_material(body: Body, document: GltfDocument, primitive: Any, attributes: dict[str, NDArray[Any]]) -> Body:
    """Return `body` with its base colour: the product of a factor, COLOR_0 and a texture. The first two are linear."""
    colours = attributes["COLOR_0"][:, :3] if "COLOR_0" in attributes else None
    if colours is not None and colours.dtype.kind == "u":
        colours = colours / np.iinfo(colours.dtype).max
    if "material" not in primitive:
        return body._replace(colours=colours)
    material, add_warning = document.tree["materials"][primitive["material"]], document.resources.add_warning
    extensions, pbr = material.get("extensions", {}), material.get("pbrMetallicRoughness", {})
    factor, texture_info = pbr.get("baseColorFactor", [1] * 3), pbr.get("baseColorTexture")
    if (specular := extensions.get("KHR_materials_pbrSpecularGlossiness")) is not None:
        factor, texture_info = specular.get("diffuseFactor", [1] * 3), specular.get("diffuseTexture")
    # Scans with baked lighting have a black base colour, and their colour in the emissive term.
    if not any(factor[:3]) and any(material.get("emissiveFactor", [])):
        factor, texture_info = material["emissiveFactor"], material.get("emissiveTexture")
    if material.get("alphaMode", "OPAQUE") != "OPAQUE" or "KHR_materials_transmission" in extensions:
        add_warning("has transparent materials, which are drawn opaque.")
    body = body._replace(colours=(tint := quantise_colours(factor[:3]) * (1 if colours is None else colours)))
    if not texture_info:
        return body
    texture = document.tree["textures"][texture_info["index"]]
    # `source` is the PNG or JPEG fallback of extensions such as EXT_texture_webp.
    sources = [item["source"] for item in (texture, *texture.get("extensions", {}).values()) if "source" in item]
    if not sources or (image := document.load_image(sources[0])) is None:
        return body
    transform = texture_info.get("extensions", {}).get("KHR_texture_transform", {})
    if (name := f"TEXCOORD_{transform.get('texCoord', texture_info.get('texCoord', 0))}") not in attributes:
        add_warning(f"is drawn without a texture, because it has no {name} attribute.")
        return body
    if tint.ndim == 2 and np.ptp(tint, axis=0).any():
        add_warning("multiplies a texture by vertex colours, of which only the mean is used.")
    cosine, sine = np.cos(angle := transform.get("rotation", 0)), np.sin(angle)
    uv = attributes[name].astype(float) * transform.get("scale", 1) @ [[cosine, -sine], [sine, cosine]]
    uv += transform.get("offset", 0)
    sampler = document.tree["samplers"][texture["sampler"]] if "sampler" in texture else {}
    # The renderer has one wrap mode for both axes, so use that of an axis on which the coordinates leave the texture.
    wrap_mode = WRAP_MODES.get(sampler.get("wrapS" if (np.abs(uv[:, 0] - 0.5) > 0.5).any() else "wrapT", 0), "repeat")
    tint = tint.reshape(-1, 3).mean(axis=0)
    return Body(body.vertices, None, image if (tint == 1).all() else image * tint, uv, wrap_mode)

"""Read COLLADA files with pycollada."""

import io
import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

import collada
import numpy as np

from dirl.rendering.readers.model import (
    EXPORT_HINT,
    Body,
    FloatArray,
    IndexArray,
    MeshError,
    Model,
    check_instance_count,
    collect_bodies,
    flip_uv,
    gather_rows,
    quantise_colours,
    srgb_to_linear,
)
from dirl.rendering.readers.polygons import triangulate_polygons, triangulate_rings
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import decode_text, parse_numbers


def read_dae(content: bytes, resources: Resources) -> Model:
    # The declaration is removed because editors change a file's encoding without updating it.
    text = re.sub(r"^\s*<\?xml.*?\?>", "", decode_text(content))
    # Exporters that follow the system's locale write decimal commas. File names keep theirs.
    text = re.sub(r"(<(?:init_from|ref)>[^<]*)|(?<=\d),(?=\d)", lambda match: match[1] or ".", text)
    document = _parse_document(text.encode(errors="backslashreplace"))
    # pycollada drops an instance whose material did not load, so those bindings are removed before a second parse.
    root, has_broken_binding = document.xmlnode.getroot(), False
    for parent in root.findall(".//{*}bind_material/{*}technique_common"):
        for binding in parent.findall("{*}instance_material"):
            if (name := binding.get("target", "").removeprefix("#")) not in document.materials:
                resources.add_warning(f"is drawn without its material '{name}', which is missing or invalid.")
                parent.remove(binding)
                has_broken_binding = True
    if has_broken_binding:
        document = _parse_document(collada.xmlutil.etree.tostring(root))
    for problem in document.errors:
        if re.search(r"(?i)invalid url in (geometry|node|controller)", problem.msg):
            raise MeshError(f"has external references ({problem.msg}). Export it as a single file.")
        if re.match(r"(?i)(geometry|controller|node) .* not found", problem.msg):
            raise MeshError(f"is damaged, or has unsupported geometry ({document.errors[0].msg}). {EXPORT_HINT}")
        if re.search(r"(?i)\b(translate|rotate|scale|matrix|lookat)\b", problem.msg):
            raise MeshError(f"is damaged ({problem.msg}). {EXPORT_HINT}")
        if not re.search(r"(?i)light|camera|animation", problem.msg):
            resources.add_warning(f"has an element that is not drawn ({problem.msg}).")
    return Model(collect_bodies(_read_bodies(document, resources)), 1000 * (document.assetInfo.unitmeter or 1))


def _parse_document(content: bytes) -> Any:
    try:
        return collada.Collada(io.BytesIO(content), ignore=[collada.DaeError])
    except collada.DaeError as error:
        raise MeshError(f"is damaged or truncated ({error.msg}). {EXPORT_HINT}") from None


def _read_bodies(document: Any, resources: Resources) -> Iterator[Body]:
    # COLLADA defines no colour space. Blender writes linear values, and CAD exporters write display values.
    is_linear = any("blender" in (item.authoring_tool or "").lower() for item in document.assetInfo.contributors)

    def convert_colours(colours: Any) -> FloatArray:
        return quantise_colours(colours) if is_linear else srgb_to_linear(quantise_colours(colours))

    load_texture = cache(resources.load_texture)
    for geometry, bindings, matrix in _list_instances(document):
        for primitive in geometry.primitives:
            if isinstance(primitive, collada.lineset.LineSet):
                continue
            binding = next((binding for binding in bindings if binding.symbol == primitive.material), None)
            body = _read_primitive(primitive, binding, convert_colours, load_texture, resources)
            yield body.apply_transform(matrix)


def _list_instances(document: Any) -> Iterator[tuple[Any, list[Any], FloatArray]]:
    """Yield the geometry, the material bindings and the world transform of each instance in the scene."""
    if not (scene := document.scene or next(iter(document.scenes), None)):
        yield from ((geometry, [], np.eye(4)) for geometry in document.geometries)
        return
    stack, instance_count = [(node, np.eye(4)) for node in scene.nodes], 0
    while stack:
        node, matrix = stack.pop()
        check_instance_count(instance_count := instance_count + 1)
        if isinstance(node, collada.scene.GeometryNode):
            yield node.geometry, node.materials, matrix
        elif isinstance(node, collada.scene.ControllerNode):
            if isinstance(node.controller, collada.controller.Skin):
                yield node.controller.geometry, node.materials, matrix @ node.controller.bind_shape_matrix
            else:
                yield node.controller.source_geometry, node.materials, matrix
        elif isinstance(node, collada.scene.Node):
            stack += [(child, matrix @ node.matrix) for child in node.children]


def _read_primitive(
    primitive: Any,
    binding: Any,
    convert_colours: Callable[[Any], FloatArray],
    load_texture: Callable[[str], FloatArray | None],
    resources: Resources,
) -> Body:
    indices = _triangulate_primitive(primitive)

    def read_input(entry: Any) -> FloatArray:
        offset, semantic, _, _, source = entry
        return gather_rows(source.data, indices[:, offset], semantic.lower()).astype(float)

    body, colour = Body(read_input(primitive.sources["VERTEX"][0])), None
    if binding:
        effect = binding.target.effect
        colour = effect.emission if effect.shadingtype == "constant" else effect.diffuse
    if isinstance(colour, collada.material.Map):
        image = colour.sampler.surface.image
        # COLLADA 1.5 has the path in a child of <init_from>.
        reference = (image.path or "").strip() or "".join(image.xmlnode.itertext()).strip()
        if not (uv_inputs := primitive.sources.get("TEXCOORD")):
            resources.add_warning(f"is drawn without its texture {reference}: it has no texture coordinates.")
        elif (texture := load_texture(reference)) is not None:
            uv_sets = [str(uv_set) for semantic, _, uv_set in binding.inputs if semantic == colour.texcoord]
            uv_input = next((entry for entry in uv_inputs if str(entry[3]) in uv_sets), uv_inputs[0])
            return Body(body.vertices, None, texture, flip_uv(read_input(uv_input)[:, :2]))
        colour = None
    if colour_inputs := primitive.sources.get("COLOR"):
        vertex_colours = read_input(colour_inputs[0])[:, :3]
        # Uniform vertex colours are an exporter's placeholder if there is also a material.
        if colour is None or (vertex_colours != vertex_colours[:1]).any():
            return body._replace(colours=convert_colours(vertex_colours))
    return body if colour is None else body._replace(colours=convert_colours(colour[:3]))


def _triangulate_primitive(primitive: Any) -> IndexArray:
    """Return the indices [3F, inputs] of the triangles of `primitive`."""
    indices = primitive.index.reshape(-1, primitive.nindices)
    offset, *_, source = primitive.sources["VERTEX"][0]
    if isinstance(primitive, collada.triangleset.TriangleSet):
        declared_count = int(primitive.xmlnode.get("count", 0)) if primitive.xmlnode.tag.endswith("triangles") else 0
        if len(indices) < 3 * declared_count:
            raise MeshError(f"is damaged: it has {len(indices) // 3:,} of {declared_count:,} triangles. {EXPORT_HINT}")
        return indices
    if primitive.vcounts.sum() != len(indices):
        raise MeshError(f"is damaged: the indices of a <polylist> do not match its <vcount>. {EXPORT_HINT}")
    triangles = [indices[triangulate_polygons(gather_rows(source.data, indices[:, offset]), primitive.vcounts)[0]]]
    # pycollada skips the polygons that have holes.
    for polygon in primitive.xmlnode.iterfind("{*}ph"):
        rings = [parse_numbers(ring.text).astype(int).reshape(-1, primitive.nindices) for ring in polygon]
        corners = np.concatenate(rings)
        triangles.append(corners[triangulate_rings(gather_rows(source.data, corners[:, offset]), [*map(len, rings)])])
    return np.concatenate(triangles)

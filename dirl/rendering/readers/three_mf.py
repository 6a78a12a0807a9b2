"""Read 3MF packages: the core specification, with the materials and production extensions."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

import numpy as np

from dirl.rendering.readers.model import (
    EXPORT_HINT,
    Body,
    FloatArray,
    IndexArray,
    MeshError,
    Model,
    check_byte_count,
    check_instance_count,
    collect_bodies,
    decode_colours,
    flip_uv,
    gather_rows,
)
from dirl.rendering.readers.resources import Resources
from dirl.rendering.readers.text import parse_numbers

MILLIMETRES_PER_UNIT = {"micron": 0.001, "millimeter": 1, "centimeter": 10, "inch": 25.4, "foot": 304.8, "meter": 1000}
PATH_ATTRIBUTE = "{http://schemas.microsoft.com/3dmanufacturing/production/2015/06}path"
# The elements of extensions that define geometry by other means than triangles.
UNSUPPORTED_ELEMENTS = ("beamlattice", "booleanshape", "displacementmesh", "levelset")
WRAP_MODES = {"mirror": "mirror", "clamp": "clamp", "none": "clamp"}


def read_3mf(content: bytes, resources: Resources) -> Model:
    try:
        package = _Package(zipfile.ZipFile(io.BytesIO(content)), resources)
        relationships = ElementTree.fromstring(package.read_part("_rels/.rels"))
        paths = [item.attrib["Target"] for item in relationships if item.get("Type", "").endswith("/3dmodel")]
        root = package.load_model(path := paths[0] if paths else "3D/3dmodel.model")
        if len(items := root.findall("{*}build/{*}item")) > 1:
            resources.add_warning(f"has {len(items):,} build items, which are drawn together as one part.")
        bodies = collect_bodies(package.read_items(path, items))
    except (zipfile.BadZipFile, ElementTree.ParseError) as error:
        raise MeshError(f"is damaged or truncated, or is not a 3MF package ({error}). {EXPORT_HINT}") from None
    return Model(bodies, MILLIMETRES_PER_UNIT[root.get("unit", "millimeter")])


class _Package:
    def __init__(self, archive: zipfile.ZipFile, resources: Resources) -> None:
        self.archive, self.resources = archive, resources
        self._parts = {unquote(info.filename).lower().lstrip("/"): info for info in archive.infolist()}
        self._models: dict[str, Element] = {}
        self._elements: dict[tuple[str, str | None], Element] = {}  # by part and resource id
        self._byte_count = 0

    def read_part(self, path: str) -> bytes:
        if not (info := self._parts.get(unquote(path).lower().lstrip("/"))):
            raise MeshError(f"is damaged, or is not a 3MF package: it has no part {path}. {EXPORT_HINT}")
        self._byte_count += info.file_size
        check_byte_count(self._byte_count)
        return self.archive.read(info)

    def load_model(self, path: str) -> Element:
        if path not in self._models:
            root = self._models[path] = ElementTree.fromstring(self.read_part(path))
            self._elements |= {(path, element.get("id")): element for element in root.iterfind("{*}resources/*")}
            for name in UNSUPPORTED_ELEMENTS:
                if root.find(f".//{{*}}{name}") is not None:
                    raise MeshError(f"uses the 3MF extension element <{name}>. Export it as a triangle mesh.")
        return self._models[path]

    def read_items(self, path: str, items: list[Element]) -> Iterator[Body]:
        """Yield the bodies of the build `items` of part `path`, and of their components."""
        stack, instance_count = [(path, item, np.eye(4)) for item in items], 0
        bodies: dict[Element, list[Body]] = {}
        while stack:
            path, item, parent_matrix = stack.pop()
            check_instance_count(instance_count := instance_count + 1)
            path, matrix = item.get(PATH_ATTRIBUTE, path), np.eye(4)
            if transform := item.get("transform"):
                matrix[:3] = parse_numbers(transform).reshape(4, 3).T
            element, matrix = self._get_resource(path, item.get("objectid")), parent_matrix @ matrix
            if element.get("type") in ("support", "solidsupport", "other"):
                self.resources.add_warning("has supports or modifiers for printing, which are not drawn.")
                continue
            if element not in bodies:
                bodies[element] = list(self._read_object(path, element))
            yield from (body.apply_transform(matrix) for body in bodies[element])
            stack += [(path, component, matrix) for component in element.iterfind("{*}components/{*}component")]

    def _get_resource(self, path: str, resource_id: str | None) -> Element:
        self.load_model(path)
        if (element := self._elements.get((path, resource_id))) is None:
            raise MeshError(f"is damaged: it refers to the resource {resource_id}, which is missing. {EXPORT_HINT}")
        return element

    def _read_object(self, path: str, element: Element) -> Iterator[Body]:
        """Yield one body for each property group that the triangles of the object `element` use."""
        vertices = _parse_attributes(element.findall("{*}mesh/{*}vertices/{*}vertex"), "xyz")
        rows_by_group: defaultdict[str | None, list[Any]] = defaultdict(list)
        for triangle in element.iterfind("{*}mesh/{*}triangles/{*}triangle"):
            group_id = triangle.get("pid", element.get("pid")) if "p1" in triangle.attrib else element.get("pid")
            first = triangle.get("p1", element.get("pindex", "0"))
            properties = first, triangle.get("p2", first), triangle.get("p3", first)
            rows_by_group[group_id].append([*(triangle.attrib[name] for name in ("v1", "v2", "v3")), *properties])
            if len(triangle.attrib) > 3 and any(
                name.endswith(("paint_color", "mmu_segmentation")) for name in triangle.attrib
            ):
                self.resources.add_warning("is drawn without the colours that were painted in a slicer.")
        for group_id, rows in rows_by_group.items():
            indices = np.array(rows, dtype=np.int64)
            body = Body(gather_rows(vertices, indices[:, :3].ravel()))
            yield body if group_id is None else self._apply_properties(body, path, group_id, indices[:, 3:].ravel())

    def _apply_properties(self, body: Body, path: str, group_id: str, indices: IndexArray) -> Body:
        """Return `body` with the colour or texture coordinate `indices` [3F] of the property group `group_id`."""
        group = self._get_resource(path, group_id)
        match group.tag.rpartition("}")[2]:
            case "basematerials" | "colorgroup":
                codes = [item.get("displaycolor") or item.attrib["color"] for item in group]
                palette = decode_colours([list(bytes.fromhex(code.strip()[1:7])) for code in codes], 255)
                return body._replace(colours=gather_rows(palette, indices, "colour"))
            case "texture2dgroup":
                image = self._get_resource(path, group.get("texid"))
                texture = self.resources.decode_texture(self.read_part(image.attrib["path"]), image.attrib["path"])
                if texture is None:
                    return body
                uv = flip_uv(gather_rows(_parse_attributes(list(group), "uv"), indices, "texture coordinate"))
                return Body(body.vertices, None, texture, uv, WRAP_MODES.get(image.get("tilestyleu", ""), "repeat"))
            case "multiproperties":
                group_ids = group.attrib["pids"].split()
                # An omitted index is 0.
                rows = [[*item.attrib["pindices"].split(), *["0"] * len(group_ids)] for item in group]
                top_indices = np.array([row[len(group_ids) - 1] for row in rows], dtype=np.int64)
                self.resources.add_warning("has layered materials, of which only the top layer is drawn.")
                return self._apply_properties(body, path, group_ids[-1], gather_rows(top_indices, indices, "material"))
            case name:
                self.resources.add_warning(f"is drawn without the colours of its <{name}>.")
                return body


def _parse_attributes(elements: list[Element], names: str) -> FloatArray:
    """Return the numeric attributes [N, len(`names`)] of `elements`. Each character of `names` is one attribute."""
    values = parse_numbers(" ".join(element.attrib[name] for element in elements for name in names))
    return values.reshape(len(elements), len(names))

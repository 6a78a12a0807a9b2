"""Parse the container, buffers, accessors and images of a glTF 2.0 file."""

import base64
import json
import struct
from typing import Any

import DracoPy
import numpy as np
from numpy.typing import NDArray

from dirl.rendering.readers.model import EXPORT_HINT, FloatArray, MeshError, check_byte_count
from dirl.rendering.readers.resources import GIT_LFS_SIGNATURE, Resources
from dirl.rendering.readers.text import decode_text

COMPONENT_TYPES = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
COMPONENT_COUNTS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
DRACO_EXTENSION = "KHR_draco_mesh_compression"
# Prefixes of the extensions that are implemented, or that do not affect shape or base colour.
SUPPORTED_EXTENSIONS = (
    *(DRACO_EXTENSION, "KHR_mesh_quantization", "EXT_mesh_gpu_instancing", "KHR_node_visibility"),
    *("KHR_materials_", "KHR_texture_", "EXT_texture_", "MSFT_texture_", "KHR_lights_", "EXT_lights_", "KHR_xmp"),
)


class GltfDocument:
    """The JSON `tree` of a .gltf or .glb file with the bytes `content`, and its binary data."""

    def __init__(self, content: bytes, resources: Resources) -> None:
        self.resources = resources
        self._buffers: dict[int, bytes] = {}
        self._images: dict[int, FloatArray | None] = {}
        self._binary_chunk = b""
        if content.startswith(b"glTF"):
            content, self._binary_chunk = _split_glb(content)
        try:
            self.tree: Any = json.loads(decode_text(content).rstrip("\0"))
        except json.JSONDecodeError as error:
            raise MeshError(f"is damaged or truncated: its JSON is invalid ({error}). {EXPORT_HINT}") from None
        if (version := str(self.tree.get("asset", {}).get("version", "2.0")))[:1] != "2":
            raise MeshError(f"is glTF {version}. Export it as glTF 2.0.")
        for name in self.tree.get("extensionsRequired", []):
            if not name.startswith(SUPPORTED_EXTENSIONS):
                raise MeshError(f"requires the glTF extension {name}, which dirl cannot read. Export it without that.")

    def read_accessor(self, index: int) -> NDArray[Any]:
        """Return the elements [count, components] of accessor `index`, with normalised integers as floats."""
        accessor = self.tree["accessors"][index]
        dtype = np.dtype(COMPONENT_TYPES[accessor["componentType"]])
        shape = accessor["count"], COMPONENT_COUNTS[accessor["type"]]
        check_byte_count(shape[0] * shape[1] * dtype.itemsize)
        values = self._read_array(accessor, shape, dtype) if "bufferView" in accessor else np.zeros(shape, dtype)
        if sparse := accessor.get("sparse"):
            index_type = np.dtype(COMPONENT_TYPES[sparse["indices"]["componentType"]])
            rows = self._read_array(sparse["indices"], (sparse["count"], 1), index_type)[:, 0]
            values[rows] = self._read_array(sparse["values"], (sparse["count"], shape[1]), dtype)
        return _normalise_values(values, accessor)

    def read_primitive(self, primitive: Any) -> tuple[dict[str, NDArray[Any]], NDArray[Any]]:
        """Return the attributes of `primitive` by name, and its vertex indices."""
        accessors, attributes, indices = primitive["attributes"], {}, None
        if draco := primitive.get("extensions", {}).get(DRACO_EXTENSION):
            try:
                decoded = DracoPy.decode(bytes(self._read_view(draco["bufferView"])))
            except (DracoPy.FileTypeException, DracoPy.EncodingFailedException) as error:
                raise MeshError(f"is damaged: its Draco data cannot be decoded. {EXPORT_HINT}") from error
            values = {attribute["unique_id"]: attribute["data"] for attribute in decoded.attributes}
            indices = np.ravel(decoded.faces)
            for name, unique_id in draco["attributes"].items():
                attributes[name] = _normalise_values(values[unique_id], self.tree["accessors"][accessors[name]])
        attributes |= {name: self.read_accessor(index) for name, index in accessors.items() if name not in attributes}
        if indices is None and "indices" in primitive:
            indices = self.read_accessor(primitive["indices"]).ravel()
        return attributes, np.arange(len(attributes["POSITION"])) if indices is None else indices

    def load_image(self, index: int) -> FloatArray | None:
        """Return image `index` as linear RGB, or None with a warning."""
        if index not in self._images:
            image = self.tree["images"][index]
            uri = image.get("uri", "")
            if uri and not uri.startswith("data:"):
                self._images[index] = self.resources.load_texture(uri)
            else:
                content = _decode_data_uri(uri) if uri else bytes(self._read_view(image["bufferView"]))
                name = f"{image.get('name', index)} ({image.get('mimeType', 'embedded')})"
                self._images[index] = self.resources.decode_texture(content, name)
        return self._images[index]

    def _read_array(self, source: Any, shape: tuple[int, int], dtype: np.dtype[Any]) -> NDArray[Any]:
        stride = self.tree["bufferViews"][source["bufferView"]].get("byteStride") or shape[1] * dtype.itemsize
        view = self._read_view(source["bufferView"])
        return np.ndarray(shape, dtype, view, source.get("byteOffset", 0), (stride, dtype.itemsize)).copy()

    def _read_view(self, index: int) -> memoryview:
        view = self.tree["bufferViews"][index]
        uri = self.tree["buffers"][view["buffer"]].get("uri")
        if view["buffer"] not in self._buffers:
            self._buffers[view["buffer"]] = self._load_buffer(uri) if uri else self._binary_chunk
        buffer, start = self._buffers[view["buffer"]], view.get("byteOffset", 0)
        if (end := start + view["byteLength"]) > len(buffer):
            name = uri if uri and not uri.startswith("data:") else view["buffer"]
            raise MeshError(f"is truncated: its buffer {name} has {len(buffer):,} of {end:,} bytes. {EXPORT_HINT}")
        return memoryview(buffer)[start:end]

    def _load_buffer(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return _decode_data_uri(uri)
        if not (file := self.resources.find_file(uri)):
            raise MeshError(f"has its geometry in {uri}, which is missing. Put it beside the mesh.")
        check_byte_count(file.stat().st_size)
        if (content := file.read_bytes()).startswith(GIT_LFS_SIGNATURE):
            raise MeshError(f"has its geometry in {uri}, which is a Git LFS pointer. Run: git lfs pull")
        return content


def _split_glb(content: bytes) -> tuple[bytes, bytes]:
    """Return the JSON chunk and the binary chunk of a GLB file."""
    version, length, json_length = struct.unpack_from("<3I", content, 4)
    if version != 2:
        cause = "is glTF 1.0" if version == 1 else "is damaged: its header has no valid version"
        raise MeshError(f"{cause}. Export it as glTF 2.0.")
    if len(content) < length:
        raise MeshError(f"is truncated: it has {len(content):,} of {length:,} bytes. {EXPORT_HINT}")
    return content[20 : 20 + json_length].rstrip(b"\0"), content[28 + json_length :]


def _decode_data_uri(uri: str) -> bytes:
    return base64.b64decode(uri.partition(",")[2])


def _normalise_values(values: NDArray[Any], accessor: Any) -> NDArray[Any]:
    if accessor.get("normalized") and values.dtype.kind in "iu":
        return np.maximum(values / np.iinfo(values.dtype).max, -1)
    return values

"""Rewrites of an exported graph into equivalent forms that TensorRT and OpenCV 4 accept too."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from dirl.deployment.graph_editor import GraphEditor


def make_portable(model: ModelProto) -> ModelProto:
    """Apply `REWRITES` to `model` in place, and return it."""
    graph = GraphEditor(model, "portable")
    graph.nodes = [node for node in graph.nodes if not _fold_constants(graph, node)]
    for node in graph.nodes:
        if rewrite := REWRITES.get(node.op_type):
            rewrite(graph, node)
    return graph.build_model()


def _fold_constants(graph: GraphEditor, node: NodeProto) -> bool:
    """If `node` reads only constants, store its outputs as constants and return True.

    The exporter folds only small tensors, and OpenCV 4.10 broadcasts the results of the others wrongly.
    """
    is_output = any(output.name in node.output for output in graph.model.graph.output)
    if is_output or not node.input or not all(name in graph.constants for name in node.input):
        return False
    inputs = {name: numpy_helper.to_array(graph.constants[name]) for name in node.input}
    opsets = {opset.domain: opset.version for opset in graph.model.opset_import}
    for name, values in zip(node.output, ReferenceEvaluator(node, opsets).run(None, inputs), strict=True):
        graph.constants[name] = numpy_helper.from_array(np.asarray(values), name)
    return True


def _copy_shared_bias(graph: GraphEditor, node: NodeProto) -> None:
    """The exporter merges equal constants, and OpenCV 4 cannot fuse a bias that another kind of layer reads too."""
    name = node.input[1]
    if graph.get_constant_rank(name) == 1 and {other.op_type for other in graph.consumers[name]} != {"Add"}:
        values = numpy_helper.to_array(graph.constants[name])
        node.input[1] = graph.add_constant(values, values.dtype.type)


def _rewrite_logic(graph: GraphEditor, node: NodeProto) -> None:
    """OpenCV 4 has no And or Or, and reads no constants of type bool."""
    operands = [
        graph.add_constant(graph.get_constant(name))
        if name in graph.constants
        else graph.insert_before(node, "Cast", name, to=TensorProto.FLOAT)
        for name in node.input
    ]
    _replace_operation(node, "Cast", graph.insert_before(node, "Mul" if node.op_type == "And" else "Max", *operands))
    node.attribute.append(helper.make_attribute("to", TensorProto.BOOL))


def _rewrite_shape(graph: GraphEditor, node: NodeProto) -> None:
    """OpenCV 4 ignores `start` and `end`, and TensorRT takes no shape of a uint8 tensor."""
    insert, attributes = partial(graph.insert_before, node), _get_attributes(node)
    start, end, _ = slice(attributes.get("start"), attributes.get("end")).indices(len(graph.shapes[node.input[0]]))
    shape = insert("Shape", insert("Cast", node.input[0], to=TensorProto.FLOAT))
    _replace_operation(node, "Slice", shape, graph.add_indices(start), graph.add_indices(end))


def _rewrite_unsqueeze(graph: GraphEditor, node: NodeProto) -> None:
    """OpenCV 4 inserts one axis at a time."""
    *first_axes, last_axis = sorted(graph.get_constant(node.input[1]).ravel() % len(graph.shapes[node.output[0]]))
    for axis in first_axes:
        node.input[0] = graph.insert_before(node, "Unsqueeze", node.input[0], graph.add_indices(axis))
    node.input[1] = graph.add_indices(last_axis)


def _rewrite_top_k(graph: GraphEditor, node: NodeProto) -> None:
    """OpenCV 4 cannot select every element, so a sort gets an extra one that comes last."""
    attributes, shape = _get_attributes(node), graph.shapes[node.input[0]]
    if shape == graph.shapes[node.output[0]] and all(shape):
        axis = attributes.get("axis", -1) % len(shape)
        value = np.finfo(np.float32).min if attributes.get("largest", 1) else np.finfo(np.float32).max
        padding = graph.add_constant(np.full([*shape[:axis], 1, *shape[axis + 1 :]], value))
        node.input[0] = graph.insert_before(node, "Concat", node.input[0], padding, axis=axis)


def _rewrite_grid_sample(graph: GraphEditor, node: NodeProto) -> None:
    """OpenCV 4 has no GridSample. For one image with a repeated border, gather and blend the four nearest pixels."""
    insert, attributes = partial(graph.insert_before, node), _get_attributes(node)
    count, channel_count, height, width = graph.shapes[node.input[0]]
    if count != 1 or attributes != {"align_corners": 0, "mode": b"bilinear", "padding_mode": b"border"}:
        return

    def apply_scalar(op_type: str, values: str, scalar: float) -> str:
        return insert(op_type, values, graph.add_constant(np.array([scalar])))

    def locate_cell(axis: int, size: int) -> tuple[str, str]:
        """Return the first pixel of the cell on `axis` of the grid, and the weight of the second."""
        coordinates = insert("Slice", node.input[1], *map(graph.add_indices, (axis, axis + 1, 3)))
        coordinates = insert("Reshape", coordinates, graph.add_indices(*graph.shapes[node.input[1]][:3]))
        coordinates = apply_scalar("Add", apply_scalar("Mul", coordinates, size / 2), (size - 1) / 2)
        coordinates = apply_scalar("Min", apply_scalar("Max", coordinates, 0), size - 1)
        first = apply_scalar("Min", insert("Floor", coordinates), size - 2)
        return first, insert("Sub", coordinates, first)

    def blend_values(first: str, second: str, weights: str) -> str:
        return insert("Add", first, insert("Mul", insert("Sub", second, first), weights))

    (left, x_weights), (top, y_weights) = locate_cell(0, width), locate_cell(1, height)
    offsets = insert("Add", apply_scalar("Mul", top, width), left)
    pixels = insert("Reshape", node.input[0], graph.add_indices(channel_count, height * width))
    corners = [
        insert("Gather", pixels, insert("Cast", apply_scalar("Add", offsets, step), to=TensorProto.INT32), axis=1)
        for step in (0, 1, width, width + 1)
    ]
    rows = blend_values(corners[0], corners[1], x_weights), blend_values(corners[2], corners[3], x_weights)
    _replace_operation(
        node, "Reshape", blend_values(*rows, y_weights), graph.add_indices(*graph.shapes[node.output[0]])
    )


def _get_attributes(node: NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def _replace_operation(node: NodeProto, op_type: str, *inputs: str) -> None:
    node.op_type, node.input[:] = op_type, inputs
    node.ClearField("attribute")


REWRITES: dict[str, Callable[[GraphEditor, NodeProto], None]] = {
    "Add": _copy_shared_bias,
    "And": _rewrite_logic,
    "Or": _rewrite_logic,
    "GridSample": _rewrite_grid_sample,
    "Shape": _rewrite_shape,
    "TopK": _rewrite_top_k,
    "Unsqueeze": _rewrite_unsqueeze,
}

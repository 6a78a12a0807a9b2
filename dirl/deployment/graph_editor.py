"""Insertion and removal of nodes in an ONNX graph. Requires the `export` extra."""

from collections import defaultdict
from copy import deepcopy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, helper, numpy_helper

FloatArray = NDArray[Any]


class GraphEditor:
    """Edits the nodes and constants of `model`. `build_model` writes the edits back to it."""

    def __init__(self, model: ModelProto, prefix: str = "int8") -> None:
        self.prefix, self.model, self.nodes = prefix, model, [deepcopy(node) for node in model.graph.node]
        self.constants = {tensor.name: tensor for tensor in model.graph.initializer}
        # A dynamic dimension is 0.
        self.shapes = {name: [*tensor.dims] for name, tensor in self.constants.items()} | {
            value.name: [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            for value in (*model.graph.input, *model.graph.value_info, *model.graph.output)
        }
        self.producers = {name: node for node in self.nodes for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self._inserted: dict[int, list[NodeProto]] = defaultdict(list)
        self._name_count = 0
        for node in self.nodes:
            for name in node.input:
                self.consumers[name].append(node)

    def get_constant_rank(self, name: str) -> int | None:
        """Return the number of dimensions of the constant `name`, or None if `name` is a computed tensor."""
        return len(self.constants[name].dims) if name in self.constants else None

    def get_constant(self, name: str) -> FloatArray:
        return numpy_helper.to_array(self.constants[name]).astype(np.float64)

    def find_exclusive_norm(self, node: NodeProto) -> NodeProto | None:
        """Return the affine layer norm whose only consumer is `node`, or None."""
        norm, is_exclusive = self.producers.get(node.input[0]), len(self.consumers[node.input[0]]) == 1
        return norm if is_exclusive and norm and norm.op_type == "LayerNormalization" and len(norm.input) == 3 else None

    def fold_consumer(self, node: NodeProto, op_type: str) -> FloatArray | None:
        """If the only consumer of `node` is an `op_type` with a constant [D], remove it and return the constant."""
        consumer, *other_consumers = self.consumers[node.output[0]]
        if other_consumers or consumer.op_type != op_type or self.get_constant_rank(consumer.input[1]) != 1:
            return None
        node.output[0] = consumer.output[0]
        self.nodes = [other for other in self.nodes if other is not consumer]
        return self.get_constant(consumer.input[1])

    def add_constant(self, values: FloatArray, dtype: type = np.float32) -> str:
        name = self._generate_name()
        self.constants[name] = numpy_helper.from_array(values.astype(dtype), name)
        return name

    def add_indices(self, *values: float) -> str:
        return self.add_constant(np.array(values), np.int64)

    def insert_before(self, node: NodeProto, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Insert an `op_type` node immediately before `node`, and return the name of its output."""
        name = self._generate_name()
        self._inserted[id(node)].append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def build_model(self) -> ModelProto:
        """Return the model with the edits applied and the unused constants removed."""
        nodes = [entry for node in self.nodes for entry in (*self._inserted[id(node)], node)]
        used_names = {name for node in nodes for name in node.input}
        constants = [deepcopy(tensor) for name, tensor in self.constants.items() if name in used_names]
        for field, content in (("node", nodes), ("initializer", constants)):
            self.model.graph.ClearField(field)
            getattr(self.model.graph, field).extend(content)
        return self.model

    def _generate_name(self) -> str:
        self._name_count += 1
        return f"{self.prefix}_{self._name_count}"

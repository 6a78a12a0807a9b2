"""Static int8 quantisation of an ONNX model's backbone, calibrated on real images. Requires the `export` extra.

A transformer's activations have a few outlier channels, so a per-tensor scale leaves the others too little precision.
Each channel gets its own scale, whose inverse is folded into the weights (SmoothQuant, Xiao et al. 2023).
"""

from collections import defaultdict
from collections.abc import Iterator
from copy import deepcopy
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
import onnx
from onnx import ModelProto, NodeProto
from onnxruntime import quantization

from dirl.data.samples import Pixels
from dirl.deployment.graph_editor import FloatArray, GraphEditor
from dirl.deployment.onnx_session import INPUT_NAME, open_session
from dirl.ops.progress import track_progress

# Weights are limited to 7 bits, because x86 processors without VNNI saturate on sums of full 8-bit products.
MAX_QUANTISED_WEIGHT, MAX_QUANTISED_INPUT = 63, 255
# A channel's calibrated range is extended on each side by this fraction, for images outside the calibration set.
RANGE_MARGIN = 0.1
# SmoothQuant's alpha: the exponent of the activation range in a channel's scale. The best is selected per layer.
SMOOTHING_EXPONENTS = (0.5, 0.65, 0.8, 1.0)
# The layers with the largest quantisation error stay in fp32, up to this fraction of the weights.
MAX_FP32_WEIGHT_FRACTION = 0.03
# These operations are quantised between two convolutions, so that the tensors are not converted back to floats.
PASS_THROUGH_OPS = ("Relu", "Clip", "MaxPool", "Add", "Concat")


class ChannelStatistics(NamedTuple):
    """The statistics [C] of a layer's input channels over the calibration images."""

    low: FloatArray
    high: FloatArray
    mean: FloatArray
    variance: FloatArray


class QuantisationParameters(NamedTuple):
    """The quantisation step sizes of a layer with weights [C, D]."""

    error: float  # the variance of the rounding noise in the outputs, relative to the variance of the outputs
    input_step: FloatArray  # [C]
    offset: FloatArray  # the zero point, in steps: [C], or one integer for all channels
    weight_step: FloatArray  # [D]


def quantise_model(model: ModelProto, images: Pixels) -> ModelProto:
    """Return `model` with int8 convolutions and token-wise linear layers, calibrated on `images` [N, H, W, 3].

    The layers after pooling stay in fp32, and `model` is not modified.
    """
    return _quantise_convolutions(_quantise_matmuls(model, images), images)


def _quantise_matmuls(model: ModelProto, images: Pixels) -> ModelProto:
    graph = GraphEditor(deepcopy(model))
    ranks = {value.name: len(value.type.tensor_type.shape.dim) for value in model.graph.value_info}
    matmuls = [
        node
        for node in graph.nodes
        if node.op_type == "MatMul" and ranks.get(node.input[0], 0) > 2 and graph.get_constant_rank(node.input[1]) == 2
    ]
    if not matmuls:
        return model
    statistics_by_name = _collect_statistics(model, list(dict.fromkeys(node.input[0] for node in matmuls)), images)
    layers = []
    for node in matmuls:
        statistics, can_shift = statistics_by_name[node.input[0]], graph.find_exclusive_norm(node) is not None
        layers.append((node, statistics, _search_parameters(graph.get_constant(node.input[1]), statistics, can_shift)))
    layers.sort(key=lambda layer: -layer[2].error)
    weight_counts = np.cumsum([len(parameters.input_step) * len(parameters.weight_step) for *_, parameters in layers])
    fp32_layer_count = (weight_counts <= MAX_FP32_WEIGHT_FRACTION * weight_counts[-1]).sum()
    # Runtimes fuse MatMulInteger with a product of two scales, but constant folding would first remove a product of
    # two constants. So one factor is a 1 that is computed from the input.
    first_node = matmuls[0]
    input_cast = next(node for node in model.graph.node if node.op_type == "Cast" and node.input[0] == INPUT_NAME)
    input_size = graph.insert_before(first_node, "Size", input_cast.output[0])
    input_size = graph.insert_before(first_node, "Cast", input_size, to=onnx.TensorProto.FLOAT)
    dynamic_one = graph.insert_before(first_node, "Sign", input_size)
    for node, statistics, parameters in layers[fp32_layer_count:]:
        _rewrite_matmul(graph, node, statistics, parameters, dynamic_one)
    return graph.build_model()


def _collect_statistics(model: ModelProto, names: list[str], images: Pixels) -> dict[str, ChannelStatistics]:
    """Return the per-channel statistics of the intermediate tensors `names` of `model` over `images`."""
    instrumented_model = deepcopy(model)
    instrumented_model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    session, per_image = open_session(instrumented_model.SerializeToString()), defaultdict(list)
    for image in track_progress(images, "Calibrating", len(images)):
        for name, values in zip(names, session.run(names, {INPUT_NAME: image[None]}), strict=True):
            rows = values.reshape(-1, values.shape[-1])
            per_image[name].append([rows.min(axis=0), rows.max(axis=0), rows.mean(axis=0), rows.var(axis=0)])
    stacked = {name: np.array(records, np.float64).swapaxes(0, 1) for name, records in per_image.items()}
    return {
        name: ChannelStatistics(
            low.min(axis=0), high.max(axis=0), mean.mean(axis=0), variance.mean(axis=0) + mean.var(axis=0)
        )
        for name, (low, high, mean, variance) in stacked.items()
    }


def _search_parameters(weights: FloatArray, statistics: ChannelStatistics, can_shift: bool) -> QuantisationParameters:
    """Return the parameters with the lowest error for `weights` [C, D], over SMOOTHING_EXPONENTS.

    Rounding to a step s adds noise of variance s²/12, to the inputs and the weights alike. With `can_shift`, a
    preceding layer norm applies per-channel offsets at no cost. Otherwise the channels share one offset, which saves
    an element-wise addition.
    """
    margin = (statistics.high - statistics.low) * RANGE_MARGIN + 1e-6
    centre = (statistics.high + statistics.low) / 2 * can_shift
    low, high = statistics.low - margin - centre, statistics.high + margin - centre
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    max_abs_weight, squared_norms = np.abs(weights).max(axis=1) + 1e-9, np.square(weights).sum(axis=1)

    def compute_parameters(exponent: float) -> QuantisationParameters:
        scale = (high - low) ** exponent / max_abs_weight ** (1 - exponent)
        step = scale * ((high / scale).max() - (low / scale).min()) / MAX_QUANTISED_INPUT
        offset = np.round(-(low / step).min())
        weight_step = np.abs(weights * step[:, None]).max(axis=0) / MAX_QUANTISED_WEIGHT + 1e-20
        noise = (step**2 @ squared_norms + np.square(weight_step).sum() * (statistics.variance / step**2).sum()) / 12
        error = noise / (statistics.variance @ squared_norms + 1e-20)
        return QuantisationParameters(error, step, offset - centre / step if can_shift else offset, weight_step)

    return min(map(compute_parameters, SMOOTHING_EXPONENTS), key=lambda parameters: parameters.error)


def _rewrite_matmul(
    graph: GraphEditor,
    node: NodeProto,
    statistics: ChannelStatistics,
    parameters: QuantisationParameters,
    dynamic_one: str,
) -> None:
    """Rewrite `node` from x W to round(x / step + offset) W' · scale + bias, which runtimes fuse into one operation."""
    weights, step, scale = graph.get_constant(node.input[1]), parameters.input_step, parameters.weight_step
    quantised_weights = (weights * step[:, None] / scale).round()
    # The bias also corrects the shift in the mean output that rounding the weights causes.
    bias = statistics.mean @ weights - (statistics.mean / step + parameters.offset) @ (quantised_weights * scale)
    if (addend := graph.fold_consumer(node, "Add")) is not None:
        bias = bias + addend
    if (factor := graph.fold_consumer(node, "Mul")) is not None:
        scale, bias = scale * factor, bias * factor

    values, zero_point = node.input[0], np.array(0)
    if norm := graph.find_exclusive_norm(node):
        gain, shift = map(graph.get_constant, norm.input[1:])
        norm.input[1:] = graph.add_constant(gain / step), graph.add_constant(shift / step + parameters.offset)
    else:
        values, zero_point = graph.insert_before(node, "Mul", values, graph.add_constant(1 / step)), parameters.offset
    unit_scale = graph.add_constant(np.array(1.0))
    values = graph.insert_before(node, "QuantizeLinear", values, unit_scale, graph.add_constant(zero_point, np.uint8))
    zero_points = graph.add_constant(np.array(0), np.uint8), graph.add_constant(np.array(0), np.int8)
    sums = graph.insert_before(
        node, "MatMulInteger", values, graph.add_constant(quantised_weights, np.int8), *zero_points
    )
    sums = graph.insert_before(node, "Cast", sums, to=onnx.TensorProto.FLOAT)
    scales = graph.insert_before(node, "Mul", dynamic_one, graph.add_constant(scale))
    node.input[:], node.op_type = (graph.insert_before(node, "Mul", sums, scales), graph.add_constant(bias)), "Add"


def _quantise_convolutions(model: ModelProto, images: Pixels) -> ModelProto:
    """Return `model` with its convolutions quantised by onnxruntime, if it has at least two.

    A single convolution is a transformer's patch embedding, whose run time is too small to justify the accuracy loss.
    """
    constants = {tensor.name for tensor in model.graph.initializer}
    quantised_nodes, quantised_tensors = [], set[str]()
    for node in model.graph.node:
        has_quantised_inputs = quantised_tensors and {*node.input} - constants - {""} <= quantised_tensors
        if (node.op_type in PASS_THROUGH_OPS and has_quantised_inputs) or (
            node.op_type == "Conv" and node.input[1] in constants
        ):
            quantised_nodes.append(node)
            quantised_tensors |= {*node.output}
    if sum(node.op_type == "Conv" for node in quantised_nodes) < 2:
        return model
    with TemporaryDirectory() as directory:
        onnx.save(model, fp32_path := Path(directory, "fp32.onnx"))
        quantization.quantize_static(
            fp32_path,
            int8_path := Path(directory, "int8.onnx"),
            _CalibrationReader(images),
            # onnxruntime 1.20 requires a range for every softmax, though none is quantised.
            op_types_to_quantize=[*{node.op_type for node in quantised_nodes}, "Softmax"],
            nodes_to_quantize=[node.name for node in quantised_nodes],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
        )
        return onnx.load(int8_path)


class _CalibrationReader(quantization.CalibrationDataReader):
    def __init__(self, images: Pixels) -> None:
        self._images: Iterator[Pixels] = iter(images)

    def get_next(self) -> dict[str, Pixels] | None:
        return next(({INPUT_NAME: image[None]} for image in self._images), None)

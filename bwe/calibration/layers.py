"""The layers that INT8 can serve, and their Q/DQ form as TensorRT takes it."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from bwe.calibration.bounding import bounded_codes
from bwe.graph.editable import Graph, Node
from bwe.graph.report import RESAMPLER_SCOPE, ROUNDED_MARK
from bwe.graph.runs import pairs_a_run

LEVELS = 127
FEWEST_TERMS = 4  # INT8 instructions sum four products at once; TensorRT turns a shorter sum back into float
FEWEST_ROUNDED = 4096  # weights; reading fewer takes no longer than scaling their input
SMALLEST_SCALE = 1e-12  # TensorRT refuses a scale of zero, which a dead channel would have


@dataclass(frozen=True)
class Layer:
    """A dense product of an activation with constant weights, named by its result.

    `size` and `norm` identify the weights under any hop, stream count, layout or renaming.
    `channels` are the input's. If `bounded`, its INT8 weights fit the 16-bit sums of `bwe.graph.runs`.
    """

    result: str
    activation: str
    name: str
    size: int
    norm: float
    multiply_adds: int
    channels: int
    bounded: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Matrix:
    """Weights that may be rounded to 8 bits while their layer stays float. They are summed along `axes`.

    If `carried`, each weight's rounding error is passed on to the next. That doubles the noise on unrelated inputs,
    and nearly cancels it on smooth ones, such as neighbouring samples or bands.
    """

    constant: str
    name: str
    size: int
    norm: float
    multiply_adds: int
    axes: tuple[int, ...]
    carried: bool = False


def find_matrices(graph: Graph) -> list[Matrix]:
    """The weights of the larger layers and recurrences, unless they are mostly zeros, which cost nothing already."""
    work, matrices = {layer.result: layer.multiply_adds for layer in find_layers(graph)}, {}
    for node in graph.nodes:
        recurrent = node.op in ("GRU", "LSTM", "RNN")
        for slot in (1, 2) if recurrent else (1,) if node.outputs[0] in work else ():
            constant = node.inputs[slot]
            weights = graph.constants.get(constant, np.zeros(0))
            if weights.dtype == np.float32 and FEWEST_ROUNDED <= weights.size < 2 * np.count_nonzero(weights):
                name = (node.name or constant) + (" (state)" if slot == 2 else "")
                axes = (2,) if recurrent else _summed_axes(node, weights)
                steps = math.prod(graph.shape(node.inputs[0])[:2])
                multiply_adds = steps * weights.size if recurrent else work[node.outputs[0]]
                matrices[constant] = Matrix(constant, name, weights.size, _norm(weights), multiply_adds, axes)
    return list(matrices.values())


def _norm(weights: np.ndarray) -> float:
    return float(np.linalg.norm(weights.astype(np.float64)))


def find_layers(graph: Graph) -> list[Layer]:
    """Every MatMul, Gemm and ungrouped Conv with constant FP32 weights; a depthwise one is too small to gain."""
    layers = []
    for node in graph.nodes:
        if node.op not in ("Conv", "Gemm", "MatMul") or node.attrs.get("group", 1) > 1:
            continue
        if RESAMPLER_SCOPE in node.name:  # it carries the audio itself, which needs more than 8 bits
            continue
        weights = graph.constants.get(node.inputs[1])
        if weights is None or weights.dtype != np.float32 or node.inputs[0] in graph.constants:
            continue
        if node.op != "Conv" and weights.ndim != 2:
            continue
        result, terms = node.outputs[0], weights.size // weights.shape[_channel_axis(node)]
        if terms >= FEWEST_TERMS:
            norm, multiply_adds = _norm(weights), math.prod(graph.shape(result)) * terms
            name, channels = node.name or result, weights.shape[1 - _channel_axis(node)]
            layers.append(Layer(result, node.inputs[0], name, weights.size, norm, multiply_adds, channels))
    return layers


def quantize(
    model: onnx.ModelProto, limits: Mapping[Layer, float], rounded: Collection[Matrix] = ()
) -> onnx.ModelProto:
    """`model` with these layers in symmetric INT8: each activation up to its limit, and weights by output channel.

    Biases and results stay float. Any other layer whose weights are `rounded` stays a float operator for every target.
    """
    graph = Graph.from_proto(model)
    limit_of = {layer.result: limit for layer, limit in limits.items()}
    bounded = {layer.result for layer in limits if layer.bounded and pairs_a_run(layer.channels)}
    pairs: dict[tuple[str, float], str] = {}
    coarse = {matrix.constant: graph.fresh(matrix.constant + ROUNDED_MARK) for matrix in rounded}
    for matrix in rounded:
        codes, scales = _codes(graph.constants[matrix.constant], matrix.axes, matrix.carried)
        graph.constants[coarse[matrix.constant]] = codes * scales

    def add(op: str, source: str, scale: np.ndarray, dtype: type, **attrs: int) -> str:
        result = graph.add(op, source, scale, np.zeros(scale.shape, np.int8), **attrs)
        graph.types[result] = np.dtype(dtype), graph.shape(source)
        return result

    for node in graph.drain():
        if (limit := limit_of.get(node.outputs[0])) is not None:
            key = node.inputs[0], limit
            if key not in pairs:
                scale = np.array(max(limit / LEVELS, SMALLEST_SCALE), np.float32)
                pairs[key] = add("DequantizeLinear", add("QuantizeLinear", key[0], scale, np.int8), scale, np.float32)
            weights, axis = graph.constants[node.inputs[1]], _channel_axis(node)
            if node.outputs[0] in bounded:
                codes, scales = _bounded_codes(weights, axis)
            else:
                codes, scales = _codes(weights, _summed_axes(node, weights))
            levels = graph.operand(codes)
            node.inputs[:2] = pairs[key], add("DequantizeLinear", levels, scales.ravel(), np.float32, axis=axis)
        node.inputs = [coarse.get(name, name) for name in node.inputs]
        graph.nodes.append(node)
    return graph.finished()


def _codes(weights: np.ndarray, axes: tuple[int, ...], carried: bool = False) -> tuple[np.ndarray, np.ndarray]:
    scales = np.maximum(np.abs(weights).max(axes, keepdims=True) / LEVELS, SMALLEST_SCALE).astype(np.float32)
    steps = weights / scales
    if carried:
        along = max(axes, key=lambda axis: weights.shape[axis])
        steps = np.diff(np.rint(steps.cumsum(along, np.float64)), axis=along, prepend=0).clip(-LEVELS, LEVELS)
    return np.rint(steps).astype(np.int8), scales


def _bounded_codes(weights: np.ndarray, channel_axis: int) -> tuple[np.ndarray, np.ndarray]:
    """Runs lie along the input's channels, as they do in memory."""
    axes = channel_axis, 1 - channel_axis
    moved = np.moveaxis(weights, axes, (0, -1))
    codes, scales = bounded_codes(moved.reshape(len(moved), -1, moved.shape[-1]), SMALLEST_SCALE)
    return np.moveaxis(codes.reshape(moved.shape), (0, -1), axes).copy(), scales


def unshare_int8_weights(graph: Graph) -> None:
    """Give each INT8 layer constants of its own.

    On x86 without VNNI, ONNX Runtime makes an unsigned copy of each layer's weights and zero point, under a name that
    it derives from theirs, and refuses the graph if two layers share one.
    """
    for node in graph.nodes:
        if node.op == "DequantizeLinear" and node.inputs[0] in graph.constants:
            for index, role in ((0, "levels"), (2, "zero")):
                if node.input(index) in graph.constants:
                    own = graph.fresh(f"{node.outputs[0]}/{role}")
                    graph.constants[own] = graph.constants[node.inputs[index]]
                    node.inputs[index] = own


def _summed_axes(node: Node, weights: np.ndarray) -> tuple[int, ...]:
    return tuple(axis for axis in range(weights.ndim) if axis != _channel_axis(node))


def _channel_axis(node: Node) -> int:
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1

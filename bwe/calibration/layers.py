"""The layers that INT8 can serve, and their Q/DQ form as TensorRT takes it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bwe.graph.editable import Graph, Node
from bwe.graph.report import RESAMPLER_SCOPE

LEVELS = 127
FEWEST_TERMS = 4  # INT8 instructions sum four products at once; TensorRT turns a shorter sum back into float
SMALLEST_SCALE = 1e-12  # TensorRT refuses a scale of zero, which a dead channel would have


@dataclass(frozen=True)
class Layer:
    """A dense product of an activation with constant weights, named by its result.

    `size` and `norm` identify the weights under any hop, stream count, layout or renaming.
    """

    result: str
    activation: str
    name: str
    size: int
    norm: float
    multiply_adds: int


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
            norm = float(np.linalg.norm(weights.astype(np.float64)))
            multiply_adds = math.prod(graph.shape(result)) * terms
            layers.append(Layer(result, node.inputs[0], node.name or result, weights.size, norm, multiply_adds))
    return layers


def quantize(model: onnx.ModelProto, limits: Mapping[Layer, float]) -> onnx.ModelProto:
    """`model` with these layers in symmetric INT8: each activation up to its limit, and weights by output channel.

    Biases and results stay float.
    """
    graph = Graph.from_proto(model)
    limit_of = {layer.result: limit for layer, limit in limits.items()}
    pairs: dict[tuple[str, float], str] = {}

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
            peaks = np.abs(weights).max(tuple(other for other in range(weights.ndim) if other != axis), keepdims=True)
            scales = np.maximum(peaks / LEVELS, SMALLEST_SCALE).astype(np.float32)
            levels = graph.operand(np.rint(weights / scales).astype(np.int8))
            node.inputs[:2] = pairs[key], add("DequantizeLinear", levels, scales.ravel(), np.float32, axis=axis)
        graph.nodes.append(node)
    return graph.finished()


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


def _channel_axis(node: Node) -> int:
    return 0 if node.op == "Conv" or node.attrs.get("transB") else 1

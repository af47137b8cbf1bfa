"""A model's size and arithmetic, counted from its graph."""

from __future__ import annotations

from math import prod
from pathlib import Path

import onnx

from bwe.contract import Contract
from bwe.export.pipeline import step_graph
from bwe.export.reading import read_model
from bwe.store import sources

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def cost(model: str | Path) -> dict[str, float]:
    """Parameters, and the multiply-accumulates and FLOPs for a second of audio, fixed filters included.

    A graph that is not ours does not tell learnt weights from fixed ones, so there all its constants count,
    except the scales and zero points of INT8.
    """
    source = sources.find(model)
    graph = step_graph(model, optimize=False) if source else onnx.load(model)
    if source:
        tensors = source.checkpoint.tensors()
        parameters = sum(
            tensors[item.name].size for item in read_model(model).graph.initializer if item.name in tensors
        )
    else:
        parameters = _constant_elements(graph.graph)
    audio = next(signal for signal in Contract.of(graph).inputs.values() if signal.rate)
    macs = multiply_accumulates(graph) * (audio.rate or 0) / audio.hop
    return {"parameters": parameters, "gmacs": macs / 1e9, "gflops": 2 * macs / 1e9}


def _constant_elements(graph: onnx.GraphProto) -> int:
    used = {name for node in graph.node for name in (node.input[:1] if node.op_type in _QUANTIZERS else node.input)}
    return sum(prod(item.dims) for item in graph.initializer if item.name in used)


def multiply_accumulates(model: onnx.ModelProto) -> int:
    """Of the convolutions, matrix products and recurrences in one run of a graph with static shapes."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = {item.name: list(item.dims) for item in graph.initializer}
    for value in (*graph.input, *graph.value_info, *graph.output):
        shapes[value.name] = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
    total = 0
    for node in graph.node:
        if node.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm", "GRU", "LSTM", "RNN"):
            total += _node_cost(node, shapes)
    return total


def _node_cost(node: onnx.NodeProto, shapes: dict[str, list[int]]) -> int:
    data, weight = shapes[node.input[0]], shapes[node.input[1]]
    if node.op_type in ("GRU", "LSTM", "RNN"):
        return prod(data[:2]) * (prod(weight) + prod(shapes[node.input[2]]))
    output = shapes[node.output[0]]
    if node.op_type == "Conv":
        return prod(output) * prod(weight[1:])
    if node.op_type == "ConvTranspose":
        # Counted from the output, since the input also holds history.
        strides = next((item.ints for item in node.attribute if item.name == "strides"), [1])
        return prod(output) // output[1] * prod(weight) // prod(strides)
    return prod(output) * data[-1] if node.op_type == "MatMul" else prod(data) * output[1]

"""A model's size and arithmetic, counted from its graph."""

from __future__ import annotations

from math import prod
from pathlib import Path

import onnx

from bwe.contract import Contract
from bwe.export.pipeline import step_graph
from bwe.export.reading import read_model
from bwe.graph.editable import Graph, Node
from bwe.store import sources

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


def cost(model: str | Path) -> dict[str, float]:
    """Parameters, and the multiply-accumulates and FLOPs for a second of audio, fixed filters included.

    A graph that is not ours does not tell learnt weights from fixed ones, so there all its constants count,
    except the scales and zero points of INT8.
    """
    source = sources.find(model)
    graph = step_graph(model, optimize=False) if source else onnx.load(model)
    step = Graph.from_proto(graph)
    if source:
        tensors = source.checkpoint.tensors()
        parameters = sum(tensors[x.name].size for x in read_model(model).graph.initializer if x.name in tensors)
    else:
        operands = (node.inputs[:1] if node.op in _QUANTIZERS else node.inputs for node in step.plain_nodes())
        parameters = sum(step.constants[name].size for name in set().union(*operands) & step.constants.keys())
    audio = next(signal for signal in Contract.of(graph).inputs.values() if signal.rate)
    macs = sum(_multiply_accumulates(step, node) for node in step.nodes) * (audio.rate or 0) / audio.hop
    return {"parameters": parameters, "gmacs": macs / 1e9, "gflops": 2 * macs / 1e9}


def _multiply_accumulates(graph: Graph, node: Node) -> int:
    """Only convolutions, matrix products and recurrences count."""
    if node.op in ("GRU", "LSTM", "RNN"):
        data, weight, recurrence = map(graph.shape, node.inputs[:3])
        return prod(data[:2]) * (prod(weight) + prod(recurrence))
    if node.op not in ("Conv", "ConvTranspose", "MatMul", "Gemm"):
        return 0
    data, weight, output = map(graph.shape, (*node.inputs[:2], node.outputs[0]))
    if node.op == "Conv":
        return prod(output) * prod(weight[1:])
    if node.op == "ConvTranspose":
        # Counted from the output, since the input also holds history.
        return prod(output) // output[1] * prod(weight) // prod(node.attrs.get("strides", [1]))
    return prod(output) * data[-1] if node.op == "MatMul" else prod(data) * output[1]

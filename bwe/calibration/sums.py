"""What an FP16 graph loses if its products also sum in FP16, which TensorRT may choose for speed.

Rounding after every term would take a node for each. Instead the running sum is read at a few points, and its rounding
errors there are scaled up to the number of terms, as independent errors add. A running sum that overflows there shows.
"""

from __future__ import annotations

import math

import numpy as np
import onnx

from bwe.graph.editable import Graph, Node

_POINTS = 4


def with_fp16_sums(model: onnx.ModelProto) -> onnx.ModelProto:
    """`model` with that error added to each FP16 product. It is for measuring, under `as_float32` with rounding."""
    graph = Graph.from_proto(model)
    graph.apply(dict.fromkeys(("Conv", "ConvTranspose", "Gemm", "MatMul"), _noisy_product))
    return graph.finished()


def _noisy_product(graph: Graph, node: Node) -> str | None:
    if graph.dtype(node.outputs[0]) != np.float16:
        return None
    source, weights, *bias = (graph.cast(name, np.float32) for name in node.inputs if name)
    order = _order_of_terms(node, graph.shape(node.inputs[1]))
    points = min(_POINTS, order.size)
    gain = np.float32(math.sqrt((order.size - 1) / points))  # the last rounding is the result's own
    total = graph.add(node.op, source, weights, *bias, **node.attrs)
    for point in range(points):
        kept = (order < (point + 0.5) * order.size / points).astype(np.float32)
        if weights in graph.constants:
            early = graph.operand(graph.constants[weights] * kept)
        else:
            early = graph.add("Mul", weights, kept)
        running = graph.add(node.op, source, early, **node.attrs)
        rounded = graph.cast(graph.cast(running, np.float16), np.float32)
        total = graph.add("Add", total, graph.add("Mul", graph.add("Sub", rounded, running), gain))
    return graph.cast(total, np.float16)


def _order_of_terms(node: Node, shape: tuple[int, ...]) -> np.ndarray:
    """Each weight's place in its sum, in a shape that broadcasts to the second operand's `shape`."""
    if node.op == "Conv":
        summed = [*range(1, len(shape))]
    elif node.op == "ConvTranspose":
        summed = [0, *range(2, len(shape))]
    else:
        summed = [1 if node.attrs.get("transB") else max(len(shape) - 2, 0)]
    sizes = [size if axis in summed else 1 for axis, size in enumerate(shape)]
    return np.arange(math.prod(sizes)).reshape(sizes)

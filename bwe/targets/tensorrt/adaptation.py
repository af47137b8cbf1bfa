"""The graph that TensorRT is given: in its parser's dialect, with the rewrites that only TensorRT gains from.

A hop is too little work to fill a GPU, so its time is the number of kernels launched. TensorRT gives every convolution,
pool and resize a kernel of its own, but fuses slices, arithmetic and a closing sum into one. Small ones are therefore
spelt out in those terms. Their sums run in FP32, as they did inside the operator. INT8 layers are left whole.
"""

from __future__ import annotations

import math
from functools import partial, reduce

import numpy as np
import onnx

from bwe.calibration.graphs import dequantized
from bwe.export.passes.shapes import repeats
from bwe.graph.editable import Graph, Node, Respelling
from bwe.graph.operators import Rules, is_padded
from bwe.targets.tensorrt import dialect

MOST_TAPS = 9
# Beyond this a product is worth a launch of its own, on tensor cores.
MOST_MULTIPLY_ADDS = 1 << 18
_FUSIBLE: Rules[Respelling] = Rules()


def adapt(model: onnx.ModelProto, *, optimize: bool) -> onnx.ModelProto:
    """The graph that TensorRT is given: the same inputs, outputs and arithmetic.

    Before:  Conv(x, weights), depthwise with two taps
    After:   Add(Mul(Slice(x), first weights), Mul(Slice(x), second weights))
    """
    graph = Graph.from_proto(model)
    for node in graph.nodes:
        dialect.drop_omitted(node)
    for rules in ({"DequantizeLinear": _float_weights} | (_FUSIBLE if optimize else {}), dialect.RULES):
        graph.apply(rules)
        graph.infer_types()
    return graph.finished()


def _float_weights(graph: Graph, node: Node) -> str | None:
    """Every TensorRT takes float weights behind a Q/DQ pair, and they round back to the same integers."""
    if node.inputs[0] not in graph.constants:
        return None
    weights, axis = dequantized(graph, node)
    levels = graph.add("QuantizeLinear", weights, *node.inputs[1:], axis=axis)
    return graph.add("DequantizeLinear", levels, *node.inputs[1:], axis=axis)


@_FUSIBLE.register("Conv")
def _convolution(graph: Graph, node: Node) -> str | None:
    if any(name not in graph.constants for name in filter(None, node.inputs[1:])):
        return None
    weights, groups = graph.constants[node.inputs[1]].astype(np.float32), node.attrs.get("group", 1)
    outputs, inputs, *kernel = weights.shape
    depthwise = inputs == 1 and groups == outputs
    shape = graph.shape(node.outputs[0])
    # Not a dense kernel of several taps, nor one step alone: spelt out, either can hang TensorRT's compiler.
    pointwise = groups == math.prod(kernel) == 1 and math.prod(shape[2:]) > 1
    small = math.prod(shape) * inputs <= MOST_MULTIPLY_ADDS
    if not (depthwise or (pointwise and small)) or not _has_plain_taps(node, kernel):
        return None
    taps, spread = dialect.taps(graph, node, graph.cast(node.inputs[0], np.float32), kernel), (1,) * len(kernel)
    if depthwise:
        by_tap = weights.reshape(outputs, -1).T.reshape(-1, 1, outputs, *spread)
        products = [graph.add("Mul", tap, tap_weights) for tap, tap_weights in zip(taps, by_tap, strict=True)]
        result = reduce(partial(graph.add, "Add"), products)
    else:
        product = graph.add("Mul", graph.add("Unsqueeze", taps[0], [1]), weights[None])
        result = graph.add("ReduceSum", product, [2], keepdims=0)
    if node.input(2):
        result = graph.add("Add", result, graph.constants[node.inputs[2]].astype(np.float32).reshape(1, -1, *spread))
    return _narrowed(graph, node, result)


@_FUSIBLE.register("AveragePool")
def _average_pool(graph: Graph, node: Node) -> str | None:
    kernel = node.attrs["kernel_shape"]
    if node.attrs.get("ceil_mode") or not _has_plain_taps(node, kernel):
        return None
    total = reduce(partial(graph.add, "Add"), dialect.taps(graph, node, graph.cast(node.inputs[0], np.float32), kernel))
    share = np.full((1,) * (2 + len(kernel)), 1 / math.prod(kernel), np.float32)
    return _narrowed(graph, node, graph.add("Mul", total, share))


@_FUSIBLE.register("Resize")
def _repeat(graph: Graph, node: Node) -> str | None:
    if not (factor := repeats(graph, node)):
        return None
    before, after = (graph.shape(names[0]) for names in (node.inputs, node.outputs))
    repeated = graph.add("Expand", graph.add("Unsqueeze", node.inputs[0], [len(before)]), [*before, factor])
    return graph.add("Reshape", repeated, after)


def _has_plain_taps(node: Node, kernel: list[int]) -> bool:
    return not is_padded(node) and math.prod(kernel) <= MOST_TAPS


def _narrowed(graph: Graph, node: Node, result: str) -> str:
    dtype = graph.dtype(node.outputs[0])
    return result if dtype == np.float32 else graph.cast(result, dtype)

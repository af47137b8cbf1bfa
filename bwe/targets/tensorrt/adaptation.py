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
from bwe.targets.tensorrt.merging import merge_siblings, normalise_in_place

FEW_TAPS = 9  # spelt out however much work they are
MOST_TAPS = 32  # with 64, TensorRT for RTX 1.7 writes each tap's product to memory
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
    graph.apply({"DequantizeLinear": _float_weights} | (_FUSIBLE if optimize else {}))
    graph.infer_types()
    for optimization in (merge_siblings, normalise_in_place) if optimize else ():
        optimization(graph)
        graph.infer_types()
    graph.apply(dialect.RULES)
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
    shape = graph.shape(node.outputs[0])
    if _deals_out_steps(graph, node):
        rows = graph.add("Reshape", graph.slice(node.inputs[0], -1, 0, shape[-1] * outputs), [shape[0], -1, outputs])
        return graph.add("Reshape", graph.add("Transpose", rows, perm=[0, 2, 1]), shape)
    depthwise = inputs == 1 and (groups > 1 or outputs == 1)
    # Not a dense kernel of several taps, nor one step alone: spelt out, either can hang TensorRT's compiler.
    pointwise = groups == math.prod(kernel) == 1 and math.prod(shape[2:]) > 1
    small = math.prod(shape) * inputs <= MOST_MULTIPLY_ADDS
    if not (depthwise or (pointwise and small)) or not _has_plain_taps(graph, node, kernel):
        return None
    taps, spread = dialect.taps(graph, node, graph.cast(node.inputs[0], np.float32), kernel), (1,) * len(kernel)
    if depthwise:
        by_tap = weights.reshape(outputs, -1).T.reshape(-1, 1, outputs, *spread)
        if groups < outputs:  # several filters read each channel
            by_tap = by_tap.reshape(-1, 1, groups, outputs // groups, *spread)
            taps = [graph.add("Unsqueeze", tap, [2]) for tap in taps]
        products = [graph.add("Mul", tap, tap_weights) for tap, tap_weights in zip(taps, by_tap, strict=True)]
        total = reduce(partial(graph.add, "Add"), products)
        result = graph.add("Reshape", total, shape) if groups < outputs else total
    else:
        product = graph.add("Mul", graph.add("Unsqueeze", taps[0], [1]), weights[None])
        result = graph.add("ReduceSum", product, [2], keepdims=0)
    if node.input(2):
        result = graph.add("Add", result, graph.constants[node.inputs[2]].astype(np.float32).reshape(1, -1, *spread))
    return _narrowed(graph, node, result)


@_FUSIBLE.register("AveragePool")
def _average_pool(graph: Graph, node: Node) -> str | None:
    kernel = node.attrs["kernel_shape"]
    if node.attrs.get("ceil_mode") or not _has_plain_taps(graph, node, kernel):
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


def _deals_out_steps(graph: Graph, node: Node) -> bool:
    """Whether a convolution only deals the steps of one channel out to several in turn, as a polyphase split does."""
    weights = graph.constants[node.inputs[1]]
    phases = len(weights)
    return (
        math.prod(graph.shape(node.inputs[0])[1:-1]) == 1
        and weights.shape[-1] == node.attrs.get("strides", [1])[-1] == phases
        and node.attrs.get("dilations", [1])[-1] == 1
        and not (is_padded(node) or node.input(2))
        and np.array_equal(weights.reshape(phases, -1), np.eye(phases))
    )


def _has_plain_taps(graph: Graph, node: Node, kernel: list[int]) -> bool:
    taps = math.prod(kernel)
    small = taps * math.prod(graph.shape(node.outputs[0])) <= MOST_MULTIPLY_ADDS
    return not is_padded(node) and taps <= (MOST_TAPS if small else FEW_TAPS)


def _narrowed(graph: Graph, node: Node, result: str) -> str:
    dtype = graph.dtype(node.outputs[0])
    return result if dtype == np.float32 else graph.cast(result, dtype)

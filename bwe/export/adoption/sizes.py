"""Nodes whose bounds change, as with a position, restated at the size that they were seen to have.

The comparison with the original shows whether that size holds.
"""

from __future__ import annotations

import numpy as np

from bwe.export.passes.spelling import stft_as_convolution
from bwe.export.rewrite import NotStreamableError
from bwe.graph.editable import Graph, Node, Respelling
from bwe.graph.operators import Rules

_RULES: Rules[Respelling] = Rules()
WAY_OUT = "If that is an input's, give --fix INPUT=VALUE; if a cache's, export the model with fixed sizes and a mask"


def fix_sizes(graph: Graph) -> None:
    """`graph.types` holds the shapes of one run. Afterwards they follow from the nodes alone. For example:

    Before:  Slice(table, position, position + 4)
    After:   Gather(table, position + [0, 1, 2, 3])
    """
    graph.apply(_RULES)
    graph.prune()
    seen = dict(graph.types)
    graph.infer_types()
    for node in graph.nodes:
        if any(name in seen and graph.shape(name) != seen[name][1] for name in node.outputs):
            raise NotStreamableError(node, "its size follows a value that changes", WAY_OUT)


def _is_bounded(graph: Graph, names: list[str]) -> bool:
    return all(name in graph.constants for name in names if name)


@_RULES.register("Reshape", "Expand")
def _shaped(graph: Graph, node: Node) -> None:
    if not _is_bounded(graph, node.inputs[1:]):
        node.inputs[1] = graph.operand(graph.shape(node.outputs[0]))


@_RULES.register("Range")
def _range(graph: Graph, node: Node) -> str:
    dtype, (count,) = graph.types[node.outputs[0]]
    return graph.add("Add", node.inputs[0], graph.add("Mul", np.arange(count, dtype=dtype), node.inputs[2]))


@_RULES.register("Slice")
def _slice(graph: Graph, node: Node) -> str | None:
    if _is_bounded(graph, node.inputs[1:]) or not _is_bounded(graph, node.inputs[3:]):
        return None
    (result, starts), count = node.inputs[:2], graph.shape(node.inputs[1])[0]
    axes, strides = graph.constants.get(node.input(3), range(count)), graph.constants.get(node.input(4), [1] * count)
    for index, (axis, stride) in enumerate(zip(axes, strides, strict=True)):
        length, size = np.int64(graph.shape(node.inputs[0])[axis]), graph.shape(node.outputs[0])[axis]
        start = graph.add("Gather", graph.cast(starts, np.int64), np.int64(index))
        start = graph.add("Max", graph.add("Min", start, length - 1), -length)  # Gather too counts back from the end
        result = graph.add("Gather", result, graph.add("Add", start, np.arange(size) * stride), axis=int(axis))
    return result


@_RULES.register("STFT")
def _stft(graph: Graph, node: Node) -> str | None:
    """No other target than ONNX Runtime has it."""
    (dtype, shape), constants = graph.types[node.inputs[0]], graph.constants
    if shape[2:] == (2,) or not _is_bounded(graph, node.inputs[1:]):
        return None
    taper = constants[node.inputs[2]] if node.input(2) else np.ones(int(constants[node.inputs[3]].item()))
    result, stride = graph.shape(node.outputs[0]), int(constants[node.inputs[1]].item())
    return graph.add("Reshape", *stft_as_convolution(graph, node.inputs[0], result, taper, stride, dtype))

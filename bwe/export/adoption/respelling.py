"""Plainer forms of the layers that streaming models are often written with."""

from __future__ import annotations

import numpy as np

from bwe.graph.editable import Graph, Node, Respelling
from bwe.graph.operators import Rules

_RULES: Rules[Respelling] = Rules()


def respell_layers(graph: Graph) -> None:
    """Each function below says what it does with its operator. For example:

    Before:  ConvTranspose(window, weights, pads=[2, 2]), with a kernel of 3
    After:   Conv(window, flipped weights)
    """
    graph.apply(_RULES)


@_RULES.register("ConvTranspose")
def _unstrided(graph: Graph, node: Node) -> str | None:
    """Without a stride it is a convolution, which computes only the steps that are kept."""
    attrs, weights = node.attrs, graph.constants.get(node.inputs[1])
    is_plain = attrs.get("auto_pad", "NOTSET") == "NOTSET" and "output_shape" not in attrs
    if weights is None or not is_plain or max(attrs.get("strides", [1])) > 1 or any(attrs.get("output_padding", ())):
        return None
    group, kernel = attrs.get("group", 1), weights.shape[2:]
    dilations = attrs.get("dilations", [1] * len(kernel))
    pads = np.tile((np.array(kernel) - 1) * dilations, 2) - attrs.get("pads", 0)
    if pads.min() < 0:
        return None
    turned = weights.reshape(group, -1, *weights.shape[1:]).swapaxes(1, 2).reshape(-1, len(weights) // group, *kernel)
    flipped = np.flip(turned, tuple(range(2, turned.ndim))).copy()
    return graph.add(
        "Conv", node.inputs[0], flipped, *node.inputs[2:], group=group, dilations=dilations, pads=pads.tolist()
    )


@_RULES.register("Expand", "Cast")
def _idle(graph: Graph, node: Node) -> str | None:
    """PyTorch writes these around an assignment to a slice, where they would hide that a cache is only moved."""
    (dtype, shape), (result_type, result) = graph.types[node.inputs[0]], graph.types[node.outputs[0]]
    is_idle = dtype == result_type and np.prod(shape) == np.prod(result)
    return graph.add("Reshape", node.inputs[0], result) if is_idle else None

"""Remove what a constant makes pointless, such as a causal mask once a hop holds one query."""

from __future__ import annotations

import numpy as np

from bwe.graph.editable import Graph, Node

# For each operator, the constant that changes nothing and the inputs at which it may stand.
_NEUTRAL = {"Add": (0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}


def _passed_through(graph: Graph, node: Node) -> str | None:
    constants = [graph.constants.get(name) for name in node.inputs]
    if node.op == "Where" and (mask := constants[0]) is not None and mask.all() == mask.any():
        return node.inputs[1 if mask.all() else 2]
    value, slots = _NEUTRAL.get(node.op, (0, ()))
    neutral = [slot for slot in slots if node.inputs[slot] in graph.constants and np.all(constants[slot] == value)]
    return node.inputs[1 - neutral[0]] if neutral else None


def drop_neutral(graph: Graph) -> None:
    """`merge_views` removes the Identity that is left.

    Before:  Where(all true, x, y), Add(x, 0) or Mul(x, 1)
    After:   Identity(x)
    """
    for node in graph.nodes:
        kept = _passed_through(graph, node)
        if kept and graph.types[kept] == graph.types[node.outputs[0]]:
            node.op, node.inputs = "Identity", [kept]

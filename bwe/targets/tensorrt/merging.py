"""Rewrites of several nodes at a time, which let TensorRT run them in one kernel."""

from __future__ import annotations

from collections import defaultdict

import numpy as np

from bwe.graph.editable import Graph, Node
from bwe.targets.tensorrt.dialect import normalised


def merge_siblings(graph: Graph) -> None:
    """Make one convolution of those that read a tensor in the same way. Grouped and INT8 ones are left alone.

    Before:  a = Conv(x, first);  b = Conv(x, second)
    After:   both = Conv(x, first and second);  a = Slice(both);  b = Slice(both)
    """
    alike = defaultdict(list)
    for node in graph.nodes:
        if node.op == "Conv" and node.attrs.get("group", 1) == 1 and {*node.inputs[1:]} <= graph.constants.keys():
            alike[node.inputs[0], graph.shape(node.inputs[1])[1:], repr(sorted(node.attrs.items()))].append(node)
    siblings = {node: nodes for nodes in alike.values() if len(nodes) > 1 for node in nodes}
    for node in graph.drain():
        if node not in siblings:
            graph.nodes.append(node)
        elif node is siblings[node][0]:
            _add_as_one(graph, siblings[node])


def _add_as_one(graph: Graph, nodes: list[Node]) -> None:
    weights = [graph.constants[node.inputs[1]] for node in nodes]
    biases = [
        graph.constants.get(node.input(2), np.zeros(len(own), own.dtype))
        for node, own in zip(nodes, weights, strict=True)
    ]
    merged = graph.add("Conv", nodes[0].inputs[0], np.concatenate(weights), np.concatenate(biases), **nodes[0].attrs)
    start = 0
    for node, own in zip(nodes, weights, strict=True):
        graph.slice(merged, 1, start, start + len(own))
        graph.nodes[-1].outputs = node.outputs
        start += len(own)


def normalise_in_place(graph: Graph) -> None:
    """Take a layer norm along the axis where its values lie, so that it fuses with a softmax along that axis.

    Before:  Transpose(LayerNormalization(Transpose(x))), with or without a Cast on either side of the norm
    After:   the norm's arithmetic on x
    """
    makers = {name: node for node in graph.nodes for name in node.outputs}

    def maker(name: str, op: str) -> Node | None:
        node = makers.get(name)
        if node and node.op == "Cast":
            node = makers.get(node.inputs[0])
        return node if node and node.op == op else None

    def rule(graph: Graph, back: Node) -> str | None:
        norm = maker(back.inputs[0], "LayerNormalization")
        forth = norm and maker(norm.inputs[0], "Transpose")
        if not (norm and forth and len(norm.outputs) == 1 and {*norm.inputs[1:]} <= graph.constants.keys()):
            return None
        order = forth.attrs.get("perm")
        if not order or back.attrs.get("perm") != np.argsort(order).tolist():
            return None
        affine = [
            graph.operand(np.array(graph.constants[name], ndmin=len(order)).transpose(back.attrs["perm"]))
            for name in norm.inputs[1:]
        ]
        inner, outer = graph.dtype(norm.inputs[0]), graph.dtype(back.outputs[0])
        source = graph.cast(forth.inputs[0], inner)
        result = normalised(graph, norm, source, sorted(order[norm.attrs.get("axis", -1) :]), affine)
        return result if inner == outer else graph.cast(result, outer)

    graph.apply({"Transpose": rule})
    graph.prune(keep_states=True)

"""Attention caches as rings: a hop overwrites the oldest slots instead of moving them all.

Attention does not mind the order of its keys, so long as values, masks and biases are in the same one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from bwe.export.passes.shapes import ELEMENTWISE
from bwe.graph.editable import Graph, History, Node, Shape


@dataclass(frozen=True)
class _Attention:
    keys: History
    values: History
    between: dict[Node, str]  # the nodes from one product to the other, and the scores that each takes


def _attentions(graph: Graph) -> list[_Attention]:
    users = graph.users()
    by_rows = {
        readers[0]: history
        for history in graph.histories()
        if len(readers := users[history.outputs[0]]) == 1 and history.axis == len(graph.shape(history.outputs[0])) - 2
    }
    found = []
    for turn, keys in by_rows.items():
        name = turn.outputs[0]
        between: dict[Node, str] = {}
        if turn.attrs.get("perm") != [*range(keys.axis), keys.axis + 1, keys.axis]:
            continue
        while len(users[name]) == 1 and name not in graph.outputs:
            (node,) = users[name]
            if node.op == "MatMul" and between:
                values = by_rows.get(node)
                if values and node.inputs[0] == name and (values.length, values.step) == (keys.length, keys.step):
                    found.append(_Attention(keys, values, dict(list(between.items())[1:])))
                break
            over_keys = node.op == "Softmax" and node.attrs.get("axis", -1) in (-1, len(graph.shape(name)) - 1)
            follows = over_keys or node.op in (*ELEMENTWISE, "Where", "Identity")
            if not (follows if between else node.op == "MatMul" and node.inputs[1] == name):
                break
            between[node], name = name, node.outputs[0]
    return found


def rings(graph: Graph) -> list[Node]:
    """Rewrite the caches, and return the nodes that write them.

    Before:  MatMul(Softmax(Add(MatMul(q, Transpose(History(k))), bias)), History(v))
    After:   each History is ScatterND(state_in, newest slots, new), and the bias is Gather(bias, each slot's age)
    """
    attentions = _attentions(graph)
    caches = {history for site in attentions for history in (site.keys, site.values)}
    writers, names = [], {}
    readers = {node: (scores, site.keys) for site in attentions for node, scores in site.between.items()}

    @cache
    def oldest(width: int, steps: int) -> str:
        """The slot that holds the oldest step once this hop's steps are written."""
        old, new = graph.add_state(np.dtype(np.int64), (1,))
        graph.add("Mod", graph.add("Add", old, [steps]), [width])
        graph.nodes[-1].outputs = [new]
        return new

    @cache
    def by_slot(name: str, width: int, steps: int) -> str:
        ages = graph.add("Mod", graph.add("Sub", np.arange(width), oldest(width, steps)), [width])
        return graph.add("Gather", name, ages, axis=-1)

    @cache
    def newest(width: int, shape: Shape) -> str:
        """The indices at which ScatterND writes new steps of `shape`, which leaves out their last axis."""
        is_slot = (np.arange(len(shape)) == len(shape) - 1).astype(np.int64)
        places = np.moveaxis(np.indices(shape), 0, -1) + is_slot * (width - shape[-1])
        moved = graph.add("Add", places, graph.add("Mul", oldest(width, shape[-1]), is_slot))
        return graph.add("Mod", moved, [*shape[:-1], width])

    for node in graph.drain():
        if isinstance(node, History) and node in caches:
            (state, new), (window, stored) = node.inputs, node.outputs
            graph.types[state], names[window] = graph.types[window], stored
            slots = newest(node.width, graph.shape(new)[:-1])
            writers.append(node := Node("ScatterND", [state, slots, new], [window], name=node.name))
        elif node in readers:
            scores, keys = readers[node]
            for index, name in enumerate(node.inputs):
                if name and name != scores and graph.shape(name)[-1:] == (keys.width,):
                    node.inputs[index] = by_slot(name, keys.width, keys.step)
        graph.nodes.append(node)
    graph.rename(names)
    return writers

"""Attention caches as rings: a hop overwrites the oldest slots instead of moving them all.

Attention does not mind the order of its keys, so long as values, masks and biases are in the same one.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import numpy as np

from bwe.contract import STATE_IN, STATE_OUT
from bwe.export.passes.caches import History, histories
from bwe.export.passes.shapes import ELEMENTWISE
from bwe.graph.editable import Graph, Node, Shape


@dataclass(frozen=True)
class _Attention:
    keys: History
    values: History
    between: dict[Node, str]  # the nodes from one product to the other, and the scores that each takes


def _attentions(graph: Graph) -> list[_Attention]:
    users = graph.users()
    by_rows = {
        history.readers[0]: history
        for history in histories(graph)
        if len(history.readers) == 1 and history.axis == len(graph.types[history.join.outputs[0]][1]) - 2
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
                if values and node.inputs[0] == name and (values.kept, values.steps) == (keys.kept, keys.steps):
                    found.append(_Attention(keys, values, dict(list(between.items())[1:])))
                break
            over_keys = node.op == "Softmax" and node.attrs.get("axis", -1) in (-1, len(graph.types[name][1]) - 1)
            follows = over_keys or node.op in (*ELEMENTWISE, "Where", "Identity")
            if not (follows if between else node.op == "MatMul" and node.inputs[1] == name):
                break
            between[node], name = name, node.outputs[0]
    return found


def rings(graph: Graph) -> list[Node]:
    """Rewrite the caches, and return the nodes that write them."""
    attentions = _attentions(graph)
    writers = {history.join: history for site in attentions for history in (site.keys, site.values)}
    readers = {node: (scores, site.keys) for site in attentions for node, scores in site.between.items()}

    @cache
    def oldest(width: int, steps: int) -> str:
        """The slot that holds the oldest step once this hop's steps are written."""
        key = graph.fresh("ring")
        old, new = STATE_IN + key, STATE_OUT + key
        graph.inputs.append(old)
        graph.outputs.append(new)
        graph.types[old] = graph.types[new] = np.dtype(np.int64), (1,)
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

    for history in writers.values():
        graph.nodes.remove(history.store)
    for node in graph.drain():
        if node in writers:
            (state, new), history = node.inputs, writers[node]
            graph.types[state] = graph.types[node.outputs[0]]
            node.op, node.attrs = "ScatterND", {}
            node.inputs = [state, newest(history.kept + history.steps, graph.types[new][1][:-1]), new]
        elif node in readers:
            scores, history = readers[node]
            width = history.kept + history.steps
            node.inputs = [
                by_slot(name, width, history.steps)
                if name and name != scores and graph.types[name][1][-1:] == (width,)
                else name
                for name in node.inputs
            ]
        graph.nodes.append(node)
    graph.rename({join.outputs[0]: history.store.outputs[0] for join, history in writers.items()})
    return list(writers)

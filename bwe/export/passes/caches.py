"""Fewer and cheaper cache copies."""

from __future__ import annotations

from collections import defaultdict

from bwe.graph.editable import Graph, Node


def share_histories(graph: Graph) -> None:
    """Where one tensor has several histories, keep the longest and slice the others from it.

    Before:  a = History(x, length=2);  b = History(x, length=8)
    After:   b = History(x, length=8);  a = Slice(b, from step 6)
    """
    groups = defaultdict(list)
    for history in graph.histories():
        groups[history.inputs[1], history.axis].append(history)
    for group in groups.values():
        longest = max(group, key=lambda history: history.length)
        first = graph.nodes.index(group[0])
        graph.nodes.remove(longest)
        graph.nodes.insert(first, longest)
        for history in (history for history in group if history is not longest):
            bounds = map(graph.operand, ([longest.length - history.length], [longest.width], [history.axis]))
            graph.replace(history, Node("Slice", [longest.outputs[0], *bounds], history.outputs[:1], name=history.name))


def keys_by_row(graph: Graph) -> None:
    """Cache attention keys before their Transpose, which is free in a product, so that they move in one piece.

    Before:  MatMul(q, History(k, axis=-1))
    After:   MatMul(q, Transpose(History(Transpose(k), axis=-2)))
    """
    users = graph.users()
    for history in graph.histories():
        (state, new), (window, stored) = history.inputs, history.outputs
        (dtype, shape), last = graph.types[state], len(graph.shape(state)) - 1
        if history.axis != last or last < 2 or any(n.op != "MatMul" or n.inputs[1] != window for n in users[window]):
            continue
        order = [*range(last - 1), last, last - 1]
        graph.types[state] = graph.types[stored] = dtype, tuple(shape[axis] for axis in order)
        turned, rows = graph.fresh(f"{new}/rows"), graph.fresh(f"{window}/rows")
        history.inputs, history.outputs, history.axis = [state, turned], [rows, stored], last - 1
        before = Node("Transpose", [new], [turned], {"perm": order}, turned)
        graph.replace(history, before, history, Node("Transpose", [rows], [window], {"perm": order}, rows))

"""Fewer and cheaper cache copies."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from bwe.contract import STATE_IN, STATE_OUT
from bwe.graph.editable import Graph, Node


@dataclass(frozen=True)
class History:
    """`join` puts `kept` steps of state before `steps` new ones, and `store` slices the next state off the result."""

    join: Node
    store: Node
    readers: list[Node]
    axis: int
    kept: int
    steps: int


def histories(graph: Graph) -> list[History]:
    users = graph.users()
    found = []
    for state in (name for name in graph.inputs if name.startswith(STATE_IN) and len(users[name]) == 1):
        (join,) = users[state]
        stored = STATE_OUT + state.removeprefix(STATE_IN)
        store = next((node for node in users[join.outputs[0]] if node.outputs == [stored] and node.op == "Slice"), None)
        if store and join.op == "Concat" and join.inputs[0] == state and len(join.inputs) == 2:
            readers, axis = [node for node in users[join.outputs[0]] if node is not store], join.attrs["axis"]
            kept, steps = (graph.types[name][1][axis] for name in join.inputs)
            found.append(History(join, store, readers, axis, kept, steps))
    return found


def share_histories(graph: Graph) -> None:
    """Where one tensor has several histories, keep the longest and slice the others from it."""
    groups = defaultdict(list)
    for history in histories(graph):
        groups[history.join.inputs[1], history.axis].append(history)
    for group in (group for group in groups.values() if len(group) > 1):
        longest = max(group, key=lambda history: history.kept)
        first = min(graph.nodes.index(history.join) for history in group)
        graph.nodes.remove(longest.join)
        graph.nodes.insert(first, longest.join)
        for history in (history for history in group if history is not longest):
            bounds = [longest.kept - history.kept], [longest.kept + longest.steps], [history.axis]
            history.join.op, history.join.attrs = "Slice", {}
            history.join.inputs = [longest.join.outputs[0], *map(graph.operand, bounds)]


def keys_by_row(graph: Graph) -> None:
    """Cache attention keys before their Transpose, which is free in a product, so that they move in one piece."""
    for history in histories(graph):
        join, store = history.join, history.store
        (state, new), (joined,) = join.inputs, join.outputs
        rank = len(graph.types[state][1])
        if (
            history.axis != rank - 1
            or rank < 3
            or any(n.op != "MatMul" or n.inputs[1] != joined for n in history.readers)
        ):
            continue
        order = [*range(rank - 2), rank - 1, rank - 2]
        dtype, shape = graph.types[state]
        graph.types[state] = graph.types[store.outputs[0]] = dtype, tuple(shape[axis] for axis in order)
        turned, rows = graph.fresh(f"{new}/rows"), graph.fresh(f"{joined}/rows")
        join.inputs, join.outputs, join.attrs = [state, turned], [rows], {"axis": rank - 2}
        store.inputs = [rows, *store.inputs[1:3], graph.operand([rank - 2])]
        at = graph.nodes.index(join)
        graph.nodes[at : at + 1] = [
            Node("Transpose", [new], [turned], {"perm": order}, turned),
            join,
            Node("Transpose", [rows], [joined], {"perm": order}, rows),
        ]

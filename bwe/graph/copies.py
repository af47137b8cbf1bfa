"""One step graph copied several times: for several streams, or for a longer hop. The copies share their weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from bwe.contract import Signal, is_state
from bwe.errors import BweError
from bwe.graph.editable import Graph, Node

_MOST_NODES = 20_000

Signals = dict[str, Signal]


def side_by_side(old: Graph, inputs: Signals, outputs: Signals, streams: int) -> tuple[Graph, Signals, Signals]:
    """A copy for each stream. A tensor that does not start with a batch of one gains an axis for the stream."""
    nodes = list(old.plain_nodes())
    if len(nodes) * streams > _MOST_NODES:
        raise BweError(
            f"this graph cannot run its streams as one batch, and {streams} copies of it are too many; export it with "
            f"a dynamic batch on axis 0, or use at most {_MOST_NODES // len(nodes)} streams"
        )
    graph, signals = _emptied(old), inputs | outputs
    for name in (*old.inputs, *old.outputs):
        dtype, shape = old.types[name]
        has_batch = shape[:1] == (1,) and (is_state(name) or signals[name].axis != 0)
        graph.types[name] = dtype, (streams, *shape[has_batch:])
        if not has_batch and name in signals and (axis := signals[name].axis) is not None:
            signals[name] = replace(signals[name], axis=axis + 1)
    parts: dict[str, list[str]] = {name: [] for name in old.outputs}
    for stream in range(streams):
        graph.scope = f"stream_{stream}"
        taken = {
            name: graph.add("Reshape", graph.slice(name, 0, stream, stream + 1), old.types[name][1])
            for name in old.inputs
        }
        names = _copy(graph, nodes, taken)
        for name in old.outputs:
            parts[name].append(graph.add("Reshape", names[name], (1, *graph.shape(name)[1:])))
    graph.nodes += [Node("Concat", parts[name], [name], {"axis": 0}, graph.fresh(f"{name}/join")) for name in parts]
    return graph, {name: signals[name] for name in inputs}, {name: signals[name] for name in outputs}


def in_a_row(old: Graph, inputs: Signals, outputs: Signals, count: int) -> tuple[Graph, Signals, Signals]:
    """A hop that is `count` times as long, in which each copy hands its state to the next."""
    nodes = list(old.plain_nodes())
    if len(nodes) * count > _MOST_NODES:
        most = _MOST_NODES // len(nodes) * next(iter(inputs.values())).hop
        raise BweError(f"this hop would take {count} copies of the graph, which are too many; use at most {most}")
    graph, signals = _emptied(old), inputs | outputs
    timed = {name: signal.axis for name, signal in signals.items() if signal.axis is not None}
    for name in (*old.inputs, *old.outputs):
        dtype, shape = old.types[name]
        graph.types[name] = (
            dtype,
            tuple(size * (count if axis == timed.get(name) else 1) for axis, size in enumerate(shape)),
        )
    taken, copies = {name: name for name in old.inputs}, []
    for call in range(count):
        graph.scope = f"call_{call}"
        for name in filter(timed.__contains__, inputs):
            taken[name] = graph.slice(name, timed[name], call * inputs[name].hop, (call + 1) * inputs[name].hop)
        copies.append(_copy(graph, nodes, taken))
        graph.types |= {new: old.types[name] for name, new in copies[-1].items() if name in old.types and new != name}
        taken |= {state: copies[-1][stored] for state, stored in old.states().items()}
    for name in old.outputs:
        parts = [names[name] for names in copies]
        graph.nodes.append(
            Node("Concat", parts, [name], {"axis": timed[name]})
            if name in timed
            else Node("Identity", parts[-1:], [name])
        )
    longer = {name: replace(signal, hop=signal.hop * count) for name, signal in signals.items()}
    return graph, {name: longer[name] for name in inputs}, {name: longer[name] for name in outputs}


def _emptied(old: Graph) -> Graph:
    graph = Graph([*old.inputs, *old.outputs, *old.constants])
    graph.inputs, graph.outputs, graph.constants = old.inputs, old.outputs, dict(old.constants)
    graph.types = {name: (array.dtype, array.shape) for name, array in old.constants.items()}
    return graph


def _copy(graph: Graph, nodes: list[Node], inputs: Mapping[str, str]) -> dict[str, str]:
    """Append the `nodes` in the graph's scope, reading these `inputs`, and return what each tensor is called there."""
    names = dict(inputs)
    for node in nodes:
        names.update({name: graph.fresh(f"{graph.scope}/{name}") for name in node.outputs if name})
        taken, made = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
        graph.nodes.append(Node(node.op, taken, made, node.attrs, graph.fresh(f"{graph.scope}/{node.name}")))
    return names

"""Several streams from a graph that cannot take them as a batch: one copy of its nodes for each."""

from __future__ import annotations

from dataclasses import replace

from bwe.contract import is_state
from bwe.errors import BweError
from bwe.export.rewrite.driver import Rewritten
from bwe.graph.editable import Graph, Node

_MOST_NODES = 20_000


def side_by_side(single: Rewritten, streams: int) -> Rewritten:
    """The copies share their weights. A tensor that does not start with a batch of one gains an axis for the stream."""
    old, nodes = single.graph, list(single.graph.plain_nodes())
    if len(nodes) * streams > _MOST_NODES:
        raise BweError(
            f"this graph cannot run its streams as one batch, and {streams} copies of it are too many; export it with "
            f"a dynamic batch on axis 0, or use at most {_MOST_NODES // len(nodes)} streams"
        )
    graph = Graph([*old.inputs, *old.outputs, *old.constants])
    graph.inputs, graph.outputs, graph.constants = old.inputs, old.outputs, dict(old.constants)
    signals = single.inputs | single.outputs
    for name in (*old.inputs, *old.outputs):
        dtype, shape = old.types[name]
        has_batch = shape[:1] == (1,) and (is_state(name) or signals[name].axis != 0)
        graph.types[name] = dtype, (streams, *shape[has_batch:])
        if not has_batch and name in signals and (axis := signals[name].axis) is not None:
            signals[name] = replace(signals[name], axis=axis + 1)
    parts: dict[str, list[str]] = {name: [] for name in old.outputs}
    for stream in range(streams):
        graph.scope = f"stream_{stream}"
        names = {
            name: graph.add("Reshape", graph.slice(name, 0, stream, stream + 1), old.types[name][1])
            for name in old.inputs
        }
        for node in nodes:
            names.update({name: graph.fresh(f"{graph.scope}/{name}") for name in node.outputs if name})
            inputs, outputs = ([names.get(name, name) for name in side] for side in (node.inputs, node.outputs))
            graph.nodes.append(Node(node.op, inputs, outputs, node.attrs, graph.fresh(f"{graph.scope}/{node.name}")))
        for name in old.outputs:
            parts[name].append(graph.add("Reshape", names[name], (1, *graph.shape(name)[1:])))
    graph.nodes += [Node("Concat", parts[name], [name], {"axis": 0}, graph.fresh(f"{name}/join")) for name in parts]
    taken, given = ({name: signals[name] for name in side} for side in (single.inputs, single.outputs))
    return replace(single, graph=graph, inputs=taken, outputs=given, flows=[])

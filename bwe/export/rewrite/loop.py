"""A Loop over time, which is how TensorFlow converters write a recurrent layer that they do not recognise.

Its body is written out once for each step of a hop.
"""

from __future__ import annotations

import math
from dataclasses import replace

from onnx import numpy_helper

from bwe.export.rewrite import opset
from bwe.export.rewrite.context import Context, Outcome, rule
from bwe.export.rewrite.history import after, aligned, require_plain_time
from bwe.export.rewrite.proof import OPEN_END
from bwe.graph.editable import Node, ancestors

_COPIES = ("Identity", "Cast", "Squeeze", "Unsqueeze")


def _require_every_step(
    ctx: Context, loop: Node, nodes: list[Node], counters: list[str], outer: dict[str, str]
) -> None:
    """The step graph never stops, so the loop must only count up, and stop at a bound that grows with the input."""
    body, trace = loop.attrs["body"], ctx.trace
    counting = [nodes[position] for position in ancestors(nodes, [body.output[0].name, *counters])[0]]
    copies = {inner.outputs[0]: inner.inputs[0] for inner in counting if inner.op in _COPIES}
    own = {tensor.name: numpy_helper.to_array(tensor) for tensor in body.initializer}

    def is_far(bound: str) -> bool:
        while bound in copies:
            bound = copies[bound]
        bound = outer.get(bound, bound)
        if bound in own or trace.is_constant(bound):
            return bool(((own[bound] if bound in own else trace.values[bound]) >= OPEN_END).all())
        return bound in trace.values and not trace.is_data(bound)

    bounds = [*filter(None, loop.inputs[:1]), *(inner.inputs[1] for inner in counting if inner.op == "Less")]
    only_counts = all(inner.op in (*_COPIES, "Add", "And", "Constant", "Less") for inner in counting)
    if not only_counts or not all(map(is_far, bounds)):
        raise ctx.refuse("it may stop, or skip steps, before the input ends", "Let it run once for every time step")


@rule("Loop")
def unroll(ctx: Context, node: Node) -> Outcome:
    body, graph, trace = node.attrs["body"], ctx.graph, ctx.trace
    nodes = [Node.from_proto(proto) for proto in body.node]
    if any(inner.op == "SequenceInsert" for inner in nodes):
        raise ctx.refuse(
            "it collects its steps in a list, which a step graph cannot hold",
            "Use the GRU, LSTM or RNN operator, or give each step as a scan output of the Loop",
        )
    step, _, *carried = (value.name for value in body.input)
    _, *results = (value.name for value in body.output)
    outer = dict(zip(carried, node.inputs[2:], strict=False))
    copies = {inner.outputs[0]: inner.inputs[0] for inner in nodes if inner.op == "Identity"}
    changing = {old: new for old, new in zip(carried, results, strict=False) if copies.get(new, new) != old}
    states = {old: new for old, new in changing.items() if trace.values[outer[old]].dtype.kind == "f"}
    counters = {step, *changing} - states.keys()
    for inner in nodes:
        if inner.op in ("Identity", "Cast") and inner.inputs[0] in counters:
            counters.add(inner.outputs[0])
    reads = [inner for inner in nodes if inner.op == "Gather" and inner.inputs[1] in counters]
    collected = results[len(carried) :]
    kept, needed = ancestors(nodes, [*states.values(), *collected], [inner.outputs[0] for inner in reads])
    sources = [outer.get(inner.inputs[0], inner.inputs[0]) for inner in reads]
    over_time = all(
        name in trace.shapes and trace.time_axes(name) == [inner.attrs.get("axis", 0)]
        for name, inner in zip(sources, reads, strict=True)
    )
    if not reads or not collected or not over_time or needed & counters:
        raise ctx.refuse(
            "it is not a recurrence that reads one time step and writes one",
            "Use the GRU, LSTM or RNN operator, or unroll the loop",
        )
    _require_every_step(ctx, node, nodes, [new for old, new in changing.items() if old not in states], outer)
    signals = aligned(ctx, [ctx.flow(name) for name in sources], settle=True)
    x = signals[0]
    require_plain_time(ctx, x)

    names = {tensor.name: graph.operand(numpy_helper.to_array(tensor)) for tensor in body.initializer}
    local = {name for inner in nodes for name in inner.outputs} | names.keys() | states.keys()
    for name in sorted(needed - local):
        names[name] = str(ctx.value(outer.get(name, name)))
    initial = {name: ctx.initial_state(outer[name]) for name in states}
    batches = {name: trace.batch_axis(node.outputs[carried.index(name)]) for name in states}
    stores = {}
    for name, value in initial.items():
        names[name], stores[name] = ctx.state(value.shape, value.dtype, batches[name])
    waiting_hops, boundary = divmod(x.delay, x.steps)
    rows: list[list[str]] = [[] for _ in collected]
    for index in range(x.steps):
        for name, value in initial.items():
            if index == boundary and (x.delay or value.any()):
                started = after(ctx, waiting_hops + 1, value.shape, batches[name])
                names[name] = graph.add("Where", started, names[name], value)
        for inner, signal in zip(reads, signals, strict=True):
            one = graph.slice(signal.name, signal.axis, index, index + 1)
            names[inner.outputs[0]] = graph.add("Squeeze", one, [signal.axis])
        for inner in (nodes[position] for position in kept):
            inputs = [names[name] for name in inner.inputs]
            names.update({name: name and graph.fresh(name) for name in inner.outputs})
            copy = Node(inner.op, inputs, [names[n] for n in inner.outputs], inner.attrs, graph.fresh(node.name))
            graph.nodes.append(opset.conform(copy, graph.constants))
        for row, name in zip(rows, collected, strict=True):
            row.append(graph.add("Unsqueeze", names[name], [0]))
        names.update({old: names[new] for old, new in states.items()})
    for name, store in stores.items():
        store(names[name])
    sequences = [
        replace(ctx.result(graph.add("Concat", *row, axis=0), signals, x.steps, x.delay, output=index), memory=math.inf)
        for index, row in enumerate(rows, len(carried))
    ]
    return [*[ctx.final_state()] * len(carried), *sequences]

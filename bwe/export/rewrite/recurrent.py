"""Recurrences: GRU, LSTM, RNN and CumSum carry their own state from hop to hop."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np
import onnx

from bwe.export.rewrite.context import Context, Outcome, rule
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.frames import within_frames
from bwe.export.rewrite.history import after, filled, part, require_plain_time, settled
from bwe.graph.editable import Node

_LAYERS = ("GRU", "LSTM", "RNN")


def _backward(ctx: Context) -> NotStreamableError:
    return ctx.refuse(
        "it runs backwards in time, from the end of the input", "Make it forward only, or give it a bounded look-ahead"
    )


def require_no_frozen_recurrence(model: onnx.ModelProto) -> None:
    """For a graph that does not run at other lengths: refuse a layer after which its declared shapes are fixed."""
    shapes = {value.name: value.type.tensor_type.shape.dim for value in model.graph.value_info}
    free = {name for name, dims in shapes.items() if any(dim.dim_param for dim in dims)}
    fixed = {name for name, dims in shapes.items() if dims and all(dim.dim_value > 0 for dim in dims)}
    layers: dict[str, Node] = {}  # for each tensor that is a layer's output sequence, laid out in any way
    for node in map(Node.from_proto, model.graph.node):
        layer = node if node.op in _LAYERS and node.inputs[0] in free else layers.get(node.input(0))
        if layer is None or node.op not in (*_LAYERS, "Reshape", "Squeeze", "Transpose") or not node.outputs[0]:
            continue
        if node.outputs[0] in fixed:
            raise NotStreamableError(
                layer,
                "the file has the example's length from this layer on, which torch.onnx.export(dynamo=True) fixes "
                "there even if time is dynamic",
                "Give the PyTorch module itself to bwe.export_stream, and save the result with onnx.save",
            )
        layers[node.outputs[0]] = layer


@rule(*_LAYERS)
def recur(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    if x.axis == 1:
        return within_frames(ctx, node)
    require_plain_time(ctx, x)
    if node.attrs.get("direction", "forward") != "forward":
        raise _backward(ctx)
    if ctx.trace.is_data(node.input(4)):
        raise ctx.refuse("it takes sequence lengths", "Export without packed sequences")
    x, graph = settled(ctx, x), ctx.graph
    weights = [str(ctx.value(node.input(index))) for index in (1, 2, 3)]
    peepholes = [str(ctx.value(name)) for name in node.inputs[7:]]
    shape, batch = (1, x.shape[1], node.attrs["hidden_size"]), 1 if x.batch else None
    starts = map(node.input, (5, 6) if node.op == "LSTM" else (5,))
    initial = [ctx.initial_state(name) if name else np.zeros(shape, x.dtype) for name in starts]
    carried, stores = zip(*(ctx.state(shape, x.dtype, batch) for _ in initial), strict=True)

    # The state must be the initial one at offline step 0, which may fall inside a hop: then the hop runs in two parts.
    waiting_hops, boundary = divmod(x.delay, x.steps)
    sequences = []
    for start, end in [(0, boundary)] * (boundary > 0) + [(boundary, x.steps)]:
        if start == boundary and (x.delay or any(value.any() for value in initial)):
            started = after(ctx, waiting_hops + 1, shape, batch)
            carried = tuple(graph.add("Where", started, *pair) for pair in zip(carried, initial, strict=True))
        name = graph.fresh(node.name)
        sequence, *finals = (graph.fresh(f"{name}/{output}") for output in ("Y", "Y_h", "Y_c")[: 1 + len(initial)])
        inputs = [part(ctx, x, start, end - start).name, *weights, "", *carried, *peepholes]
        graph.nodes.append(Node(node.op, inputs, [sequence, *finals], node.attrs, name))
        sequences.append(sequence)
        carried = tuple(finals)
    for store, final in zip(stores, carried, strict=True):
        store(final)
    ending = ctx.final_state()
    if not node.outputs[0]:
        return [ending] * len(node.outputs)
    name = graph.add("Concat", *sequences, axis=0) if boundary else sequences[0]
    return [replace(ctx.result(name, [x], x.steps, x.delay), memory=math.inf), ending, ending]


@rule("CumSum")
def accumulate(ctx: Context, node: Node) -> Outcome:
    x, graph = ctx.flow(node.inputs[0]), ctx.graph
    if ctx.integers(node.inputs[1])[0] % x.rank != x.axis:
        return within_frames(ctx, node)
    require_plain_time(ctx, x)
    if node.attrs.get("reverse"):
        raise _backward(ctx)
    x = filled(ctx, settled(ctx, x), np.zeros((), x.dtype))
    total, store_total = ctx.state(x.shape_of(1), x.dtype, x.batch)
    excess, store_excess = ctx.state(x.shape_of(1), x.dtype, x.batch)
    # Compensated summation: a plain float32 total stops growing after 2**24 steps.
    gain = graph.add("Sub", x.name if x.steps == 1 else graph.add("ReduceSum", x.name, [x.axis]), excess)
    grown = graph.add("Add", total, gain)
    store_total(grown)
    store_excess(graph.add("Sub", graph.add("Sub", grown, total), gain))
    if x.steps > 1 or node.attrs.get("exclusive"):
        grown = graph.add("Add", total, ctx.emit("CumSum", [x, np.int64(x.axis)], node.attrs)[0])
    return replace(ctx.result(grown, [x], x.steps, x.delay), memory=math.inf)

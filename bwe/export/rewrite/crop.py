"""Padding and cropping. Along time they add no node: they only change which offline step a hop holds."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

import numpy as np

from bwe.export.rewrite.context import Context, Flow, Outcome, Value, rule
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.frames import same_steps, within_frames
from bwe.export.rewrite.history import aligned, edge_padded, keep_edge, padded, require_plain_time, settled, windows
from bwe.export.rewrite.proof import OPEN_END
from bwe.export.rewrite.reflection import reflected
from bwe.graph.editable import Node

_COPIES = ("Concat", "Expand", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Transpose", "Unsqueeze")


def cropped(ctx: Context, x: Flow, steps: int) -> Flow:
    """`x` without its first `steps` steps."""
    if steps == 0:
        return x
    require_plain_time(ctx, x)
    x = settled(ctx, x) if x.edge else x
    delay = x.delay + steps
    prefix = x.prefix.take(range(steps, -x.delay), x.axis) if x.prefix is not None and delay < 0 else None
    return replace(x, delay=delay, prefix=prefix)


def steady(ctx: Context, values: list[int], what: str) -> int:
    """An offset along time, which must be the same at every traced length."""
    if len(set(values)) > 1:
        raise ctx.refuse(
            f"{what} depends on the length of the whole input", "Make that a fixed number of steps from the start"
        )
    return values[0]


def _arguments(ctx: Context, name: str, default: list[int]) -> list[list[int]]:
    if name and ctx.trace.is_data(name):
        ctx.constant(name)
    return [probe.ravel().tolist() for probe in ctx.trace.probes(name)] if name else [default] * 3


@rule("Pad")
def pad(ctx: Context, node: Node) -> Value:
    x, mode = ctx.flow(node.inputs[0]), node.attrs.get("mode", "constant")
    if x.band:
        require_plain_time(ctx, x)
    axes = [axis % x.rank for axis in ctx.integers(node.input(3), range(x.rank))]
    pads = np.zeros((3, 2, x.rank), np.int64)
    pads[:, :, axes] = np.reshape(_arguments(ctx, node.inputs[1], []), (3, 2, -1))
    before = steady(ctx, pads[:, 0, x.axis].tolist(), "its padding")
    if mode == "wrap" and before > 0:
        raise ctx.refuse("circular padding puts the end of the input before its start", "Pad with zeros, or reflect")
    fill = ctx.constant(node.inputs[2]).reshape(()) if node.input(2) else np.zeros((), x.dtype)
    if before < 0:
        x = cropped(ctx, x, -before)
    elif mode == "reflect":
        x = reflected(ctx, x, before)
    else:
        x = edge_padded(ctx, x, before) if mode == "edge" else padded(ctx, x, before, fill)
    others = pads[0]
    others[:, x.axis] = 0
    if not others.any():
        return x
    (name,) = ctx.emit("Pad", [x, others.ravel(), fill], {"mode": mode})
    return keep_edge(x, ctx.result(name, [x], x.steps, x.delay, outer=x.outer))


def _fixed_part(ctx: Context, at_the_end: bool) -> NotStreamableError:
    if at_the_end:
        return ctx.refuse(
            "it takes a fixed stretch from the end of the input, which a stream never reaches",
            "Keep every step; in place of circular padding or a roll, pad in front with zeros or a reflection",
        )
    return ctx.refuse(
        "it takes a fixed stretch of time, whatever the length of the input",
        "Slice only to drop steps at either end, and pad with zeros, the edge or a reflection. If it is one block of a "
        "loop, or the example's length, export one call on the whole input, with a dynamic time axis",
    )


@rule("Slice")
def slice_(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    starts, ends = _arguments(ctx, node.inputs[1], []), _arguments(ctx, node.inputs[2], [])
    axes = [axis % x.rank for axis in ctx.integers(node.input(3), range(len(starts[0])))]
    strides = ctx.integers(node.input(4), [1] * len(axes))
    cuts = {axis: (starts[0][i], ends[0][i], strides[i]) for i, axis in enumerate(axes)}
    if x.band:
        if cuts.keys() & {x.axis, x.key_axis}:
            require_plain_time(ctx, x)
        return within_frames(ctx, node)
    steps = x.steps
    x = settled(ctx, x) if x.edge and list(cuts) != [x.axis] else x
    delay = x.delay
    if x.axis in cuts:
        i = axes.index(x.axis)
        if strides[i] < 0:
            raise ctx.refuse("it reverses time", "Keep every layer running forwards")
        # The traced inputs may be shorter than such a stretch.
        head = ends[0][i] == ends[2][i] and 0 <= ends[0][i] < OPEN_END
        tail = starts[0][i] == starts[2][i] and -OPEN_END < starts[0][i] < 0
        if head or tail or not ctx.trace.time_axes(node.outputs[0]):
            raise _fixed_part(ctx, tail or starts[0][i] != starts[2][i])
        if x.outer > 1:
            return _skewed(ctx, node, x, starts[0][i] == 0 and strides[i] == 1)
        lengths = [shape[x.axis] for shape in ctx.trace.shapes[node.inputs[0]]]
        first = [slice(start[i], None).indices(length)[0] for start, length in zip(starts, lengths, strict=True)]
        x = cropped(ctx, x, steady(ctx, first, "its start"))
        delay = x.delay
        del cuts[x.axis]
        if strides[i] > 1:
            require_plain_time(ctx, x)
            steps = ctx.whole(Fraction(steps, strides[i]))
            x, delay = windows(ctx, x, 1, strides[i])
            cuts[x.axis] = 0, x.steps, strides[i]
    if not cuts:
        return x
    begin, end, stride = zip(*cuts.values(), strict=True)
    (name,) = ctx.emit("Slice", [x, begin, end, list(cuts), stride], {})
    return ctx.result(name, [x], steps, delay, outer=x.outer)


def _skewed(ctx: Context, node: Node, x: Flow, from_the_start: bool) -> Flow:
    """TensorFlow's overlap-add lays padded rows end to end and trims the whole, which starts each row later."""
    before, after = (np.array(ctx.trace.shapes[name]) for name in (node.inputs[0], node.outputs[0]))
    lag, uneven = divmod(steady(ctx, (before - after)[:, x.axis].tolist(), "what it trims"), x.outer)
    if uneven or not from_the_start or np.delete(before - after, x.axis, 1).any():
        require_plain_time(ctx, x)
    rows = []
    for row in range(x.outer):
        name = ctx.graph.slice(x.name, x.axis, row * x.steps, (row + 1) * x.steps)
        alone = replace(x, name=name, outer=1)
        rows.append(padded(ctx, replace(alone, shape=alone.shape_of(x.steps)), row * lag, 0))
    rows = aligned(ctx, rows)
    return ctx.result(ctx.emit("Concat", rows, {"axis": x.axis})[0], rows, x.steps, x.delay, outer=x.outer)


@rule("Split")
def split(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    axis = node.attrs.get("axis", 0) % x.rank
    sizes = np.array([[shape[axis] for shape in ctx.trace.shapes[name]] for name in node.outputs])
    if axis not in (x.axis, x.key_axis):
        return same_steps(ctx, "Split", [settled(ctx, x) if x.edge else x, sizes[:, 0].tolist()], {"axis": axis})
    starts = sizes.cumsum(axis=0) - sizes
    return [
        cropped(ctx, x, int(start[0]))
        if start[0] == start[2] and size[0] != size[2]
        else _fixed_part(ctx, start[0] != start[2])
        for start, size in zip(starts, sizes, strict=True)
    ]


def _origins(ctx: Context, name: str) -> set[str]:
    """The data tensors whose values `name` holds, moved about, scaled or offset."""
    node = ctx.trace.offline.producers.get(name)
    sources = {source for source in node.inputs if ctx.trace.is_data(source)} if node else set()
    if node and (node.op in _COPIES or (node.op in ("Add", "Mul") and len(sources) == 1)):
        return set().union(*(_origins(ctx, source) for source in sources))
    return {name}


@rule("Concat")
def concat(ctx: Context, node: Node) -> Outcome:
    """Along time, constants in front of one signal are padding, and whatever follows it is never reached."""
    trace = ctx.trace
    axis = node.attrs["axis"] % len(trace.shapes[node.outputs[0]][0])
    if axis not in trace.time_axes(node.outputs[0]):
        return within_frames(ctx, node)
    growing = [index for index, name in enumerate(node.inputs) if trace.time_axes(name)]
    if len(growing) > 1:
        raise ctx.refuse(
            "it joins two signals end to end",
            "If one is a cache, the graph already has state: name it and its output with --state IN=OUT",
        )
    x = ctx.flow(node.inputs[growing[0]])
    for name in reversed(node.inputs[: growing[0]]):
        steps = trace.shapes[name][0][axis]
        if trace.is_data(name):
            signal = node.inputs[growing[0]]
            # Noise alone cannot tell a copy from, say, a copy that is clipped at a level which the noise never reaches.
            is_copy = _origins(ctx, name) == _origins(ctx, signal)
            if is_copy and (trace.values[name] == trace.values[signal].take([0], axis)).all():
                x = edge_padded(ctx, x, steps)
                continue
            behind = range(steps, 0, -1)
            is_only = is_copy and growing[0] == 1 and steps < trace.shapes[signal][0][axis]
            if is_only and np.array_equal(trace.values[name], trace.values[signal].take(behind, axis)):
                return reflected(ctx, x, steps)
            ctx.value(name)
            raise ctx.refuse(
                f"it puts {name!r} in front of the signal, so the graph already has state",
                "Name the output that returns it with --state IN=OUT, or export a model that pads instead",
            )
        x = padded(ctx, x, steps, ctx.constant(name))
    return x

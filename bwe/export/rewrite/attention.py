"""Attention: the band is read off the mask, and keys and values keep a history as wide as it is.

Scores have two time axes. A hop holds its own queries against the cached keys, so masks and relative biases shrink to
one constant block, which is the same on every hop.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bwe.errors import BweError
from bwe.export.rewrite import positions
from bwe.export.rewrite.band import MASKED, block, cut, plan, steady_hops
from bwe.export.rewrite.context import Band, Context, Flow, Value
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.history import after, arrival, delayed, filled, history, part, settled
from bwe.export.rewrite.masks import find_site
from bwe.export.rewrite.proof import TooFarError
from bwe.graph.editable import Node, ancestors
from bwe.graph.operators import einsum_labels

_MOVES = ("Pad", "Concat", "Slice", "Gather", "GatherElements", "Reshape")


def _queries(ctx: Context, x: Flow, band: Band) -> Flow:
    if x.delay > band.delay or x.steps != band.queries:
        raise ctx.refuse("one of its operands arrives after the attention has run", "Give all of them one look-ahead")
    return delayed(ctx, x, band.delay)


def _keys(ctx: Context, x: Flow, band: Band) -> Flow:
    if band.key_delay - x.delay + x.steps < band.width or x.steps != band.keys:
        raise ctx.refuse("its values arrive after its keys", "Give keys and values the same look-ahead")
    return part(ctx, history(ctx, x, band.key_delay - x.delay), 0, band.width)


def result(
    ctx: Context, name: str, sources: Sequence[Flow], band: Band, output: int = 0, key_axis: int | None = None
) -> Flow:
    """Describe an output that has both time axes, in the order that the scores among `sources` have them."""
    offline = ctx.node.outputs[output]
    axes, traced = ctx.trace.time_axes(offline), ctx.trace.values[offline]
    if len(axes) != 2:
        raise ctx.refuse(
            "it mixes the two time axes of attention scores", "Keep them apart until the values are summed"
        )
    if key_axis is None:
        key_axis = next(axes[x.key_axis > x.axis] for x in sources if x.key_axis is not None)
    query_axis = sum(axes) - key_axis
    sizes = {query_axis: band.queries, key_axis: band.width}
    shape = tuple(sizes.get(axis, size) for axis, size in enumerate(traced.shape))
    memory, batch = max(x.memory for x in sources), ctx.trace.batch_axis(offline)
    return Flow(name, shape, traced.dtype, query_axis, band.delay, memory, 1, batch, band=band, key_axis=key_axis)


def _landing(node: Node, operand: int, axis: int, ranks: Sequence[int]) -> int:
    """The output axis, counted from the end, that `axis` of a product's operand becomes."""
    if node.op != "Einsum":
        return operand - 2 if axis >= ranks[operand] - 2 else axis - ranks[operand]
    terms, output = einsum_labels(node.attrs["equation"], ranks)
    return output.index(terms[operand][axis]) - len(output)


def scores(ctx: Context, node: Node) -> Flow | NotStreamableError:
    """A product of queries with keys, or with a table of relative positions.

    Scores that are shifted afterwards stream only in their shifted form. This rule then gives the end of the shift its
    value, and returns a refusal for its own output, which is raised if anything else reads that.
    """
    trace, output = ctx.trace, node.outputs[0]
    site = find_site(ctx, output)
    rank = len(trace.shapes[output][0])
    key_axis = site.key_axes[output] - rank
    query_axis = sum(trace.time_axes(output)) - 2 * rank - key_axis
    # For each operand, which of its own axes becomes the query or the key axis.
    ranks = [len(trace.shapes[name][0]) for name in node.inputs]
    landings = [
        {_landing(node, index, axis, ranks): axis - ranks[index] for axis in trace.time_axes(name)}
        for index, name in enumerate(node.inputs)
    ]
    table = next((i for i, name in enumerate(node.inputs) if not trace.is_data(name) and key_axis in landings[i]), None)
    shifted = _shifted(ctx, output) if table is not None and len(landings[table]) == 1 else None
    sides = {
        index: settled(ctx, ctx.flow(name) if trace.is_data(name) else positions.generate(ctx, name, 0))
        for index, name in enumerate(node.inputs)
        if len(landings[index]) == 1 and not (shifted and index == table)
    }
    if not sides:
        raise ctx.refuse("it relates every time step to every other", "Multiply queries by keys")
    keys = {index: x for index, x in sides.items() if key_axis in landings[index]}
    queries = {index: x for index, x in sides.items() if index not in keys}
    if ("band", site.softmax.name) not in ctx.shared:
        query, key = (max((side or sides).values(), key=lambda x: x.delay) for side in (queries, keys))
        ctx.shared["band", site.softmax.name] = plan(ctx, site, query, key)
    band = ctx.shared["band", site.softmax.name]

    inputs: list[Value | np.ndarray] = []
    for index, name in enumerate(node.inputs):
        if index in sides:
            inputs.append((_keys if index in keys else _queries)(ctx, sides[index], band))
        elif shifted and index == table:
            columns, later = (_shifted_columns(ctx, output, shifted, band, (query_axis, key_axis), n) for n in (0, 1))
            used, places = np.unique(columns, return_inverse=True)
            inputs.append(_by_distance(ctx, name, band, landings[index][key_axis], used, np.unique(later) - used))
        elif landings[index]:
            inputs.append(block(ctx, name, band, landings[index][query_axis], landings[index][key_axis]))
        else:
            inputs.append(ctx.value(name))
    (name,) = ctx.emit(node.op, inputs, node.attrs)
    found = result(ctx, name, [x for x in inputs if isinstance(x, Flow)], band, key_axis=key_axis + rank)
    if not shifted:
        return found
    picked = ctx.graph.add("GatherElements", name, places.reshape(columns.shape).astype(np.int64), axis=key_axis)
    ctx.values[shifted] = replace(found, name=picked)
    return ctx.refuse("its scores are used before they are shifted to their keys", "Shift them first")


def _shifted(ctx: Context, name: str) -> str | None:
    """Transformer-XL scores queries against distances, then pads, reshapes and slices to put each under its key.

    This is the end of such a chain from `name`, if there is one.
    """
    chain = []
    for node in ctx.trace.offline.nodes:
        if name in node.inputs and node.op in _MOVES:
            chain.append(node.op)
            name = node.outputs[0]
    return name if set(chain) - {"Reshape"} else None


def _shifted_columns(ctx: Context, start: str, end: str, band: Band, axes: tuple[int, int], longer: int) -> np.ndarray:
    """Which column of `start` each of a hop's elements of `end` came from, on an input that is `longer` hops longer.

    That is found by sending the column numbers through. A masked element takes the column of one that is seen, since a
    causal shift wraps the far end of the next row into it.
    """
    trace, hops = ctx.trace, steady_hops(ctx, band)
    computed = trace.offline.producers.keys() - trace.offline.sources.keys()
    for name in computed & ancestors(trace.offline.nodes, [end], [start, *computed])[1]:
        course = ctx.proof.course(name)
        is_regular = not course.curve and ctx.proof.hops(course.onset) <= hops and ctx.proof.period_hops(course) == 1
        if trace.time_axes(name) and not is_regular:
            raise ctx.refuse(f"its shift by {name!r} may change later on", "Shift every query's scores alike")
    numbers = np.indices(trace.shape_at(start, hops + longer), sparse=True)[axes[1]].astype(trace.values[start].dtype)
    numbers = np.broadcast_to(numbers, trace.shape_at(start, hops + longer)).copy()
    columns = cut(trace.position(end, hops + longer, {start: numbers}), band, *axes).astype(np.int64)
    pairs, seen = np.moveaxis(columns, axes, (-2, -1)), ctx.shared["seen", band.name]
    pairs[..., ~seen] = pairs[..., seen].max()
    return columns


def _by_distance(ctx: Context, name: str, band: Band, axis: int, used: np.ndarray, pace: np.ndarray) -> np.ndarray:
    """The columns `used` of a table of distances. They move by `pace` with each hop of input, and must not change."""
    trace, proof, first = ctx.trace, ctx.proof, steady_hops(ctx, band)
    course, columns = proof.course(name), trace.position(name, first).take(used, axis)
    refusal = ctx.refuse(f"{name!r} depends on the length of the whole input", "Compute it from the distances alone")
    turns = {proof.hops(turn) + side for turn in course.turns for side in (-2, 1)}
    for hops in (hops for hops in {*turns, max([first, *turns]) + proof.period_hops(course)} if hops > first):
        try:
            table = proof.over(name, hops)
        except TooFarError:
            raise refusal from None
        except BweError:  # past the end of a stored table
            continue
        if table.shape == trace.shape_at(name, hops):
            found = table.take(used + pace * (hops - first), axis)
            if not np.allclose(found, columns, atol=1e-5 * abs(columns).max(), rtol=0):
                raise refusal
    return columns


def operands(ctx: Context, node: Node) -> list[Value | np.ndarray]:
    """The operands of an elementwise node that acts on scores."""
    lead = next(x for x in map(ctx.values.get, node.inputs) if isinstance(x, Flow) and x.band)
    assert lead.band and lead.key_axis is not None
    query_axis, key_axis = lead.axis - lead.rank, lead.key_axis - lead.rank
    inputs: list[Value | np.ndarray] = []
    for name in node.inputs:
        if name and not ctx.trace.is_data(name) and ctx.trace.time_axes(name):
            inputs.append(block(ctx, name, lead.band, query_axis, key_axis))
        elif node.op == "Where" and ctx.trace.is_constant(name) and ctx.constant(name).dtype.kind == "f":
            inputs.append(np.maximum(ctx.constant(name), MASKED).astype(ctx.constant(name).dtype))
        elif isinstance(x := ctx.value(name), Flow) and not x.band:
            inputs.append((_keys if x.axis - x.rank == key_axis else _queries)(ctx, settled(ctx, x), lead.band))
        elif isinstance(x, Flow) and x.band != lead.band:
            raise ctx.refuse("it mixes the scores of two attentions", "Give each its own Softmax and values")
        else:
            inputs.append(x)
    return inputs


def without_empty_slots(ctx: Context, x: Flow) -> Flow:
    """Mask the keys from before the stream began, since a key of zeros would still get weight."""
    band = x.band
    assert band and x.key_axis is not None
    if band.key_delay == 0 and ctx.options.attention_window is None:
        return x
    keys = replace(x, axis=x.key_axis).along(np.arange(band.width))
    hops = arrival(band.keys, band.width, band.key_delay).reshape(keys.shape)
    if ctx.options.attention_window and any(node is ctx.node for node, _, _ in ctx.windowed):
        age = x.along(np.arange(band.queries)) - band.delay - (keys - band.key_delay)
        hops = np.where(age < ctx.options.attention_window, hops, np.iinfo(np.int32).max + 1)
    name = ctx.graph.add("Where", after(ctx, hops, x.shape, x.batch), x.name, np.asarray(MASKED, x.dtype))
    return replace(x, name=name)


def weighted_sum(ctx: Context, node: Node) -> Flow:
    """The product of attention weights with values, which leaves one time axis."""
    weights = next(x for x in map(ctx.values.get, node.inputs) if isinstance(x, Flow) and x.band)
    band, trace = weights.band, ctx.trace
    assert band and weights.key_axis is not None
    inputs: list[Value | np.ndarray] = []
    for name in node.inputs:
        x = ctx.value(name) if trace.is_data(name) or not trace.time_axes(name) else None
        if x is None:
            axes = [axis - len(trace.shapes[name][0]) for axis in trace.time_axes(name)]
            inputs.append(block(ctx, name, band, axes[0], axes[-1]))
        elif isinstance(x, Flow) and not x.band:
            # A weight of zero does not cancel a NaN from before the stream began.
            inputs.append(_keys(ctx, filled(ctx, settled(ctx, x), np.zeros((), x.dtype)), band))
        else:
            inputs.append(x)
    (name,) = ctx.emit(node.op, inputs, node.attrs)
    return ctx.result(name, [x for x in inputs if isinstance(x, Flow)], band.queries, band.delay)

"""Moving a flow in time: histories, delays, the alignment of branches, and the first hops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bwe.export.rewrite.context import Context, Flow
from bwe.export.rewrite.errors import RateError
from bwe.graph.editable import Shape

_LAST_COUNT = np.iinfo(np.int32).max - 1
# How far the self-check follows a table. Offline attention would not fit in memory to the end of a long one.
_CHECKED_TABLE_STEPS, _CHECKED_TABLE_HOPS = 2048, 32


def hop_count(ctx: Context, shape: Shape, batch: int | None) -> str:
    """How many hops each stream has taken, as int32, shaped to broadcast against a tensor of `shape`.

    It stops at the largest int32 instead of wrapping round.
    """
    graph, streams = ctx.graph, ctx.streams
    if "count" not in ctx.shared:
        count, store = ctx.state((streams, 1), np.dtype(np.int32), 0)
        store(graph.add("Add", graph.add("Min", count, np.int32(_LAST_COUNT)), np.int32(1)))
        ctx.shared["count"] = count
    if streams == 1 and len(shape) >= 2:
        return ctx.shared["count"]
    if streams > 1 and batch is None:
        raise ctx.refuse("it has no batch axis", "Export one stream")
    wanted = tuple(size if axis == batch else 1 for axis, size in enumerate(shape))
    if ("count", wanted) not in ctx.shared:
        count = ctx.shared["count"]
        if batch is not None and shape[batch] > streams:
            count = graph.add("Expand", count, [streams, shape[batch] // streams])
        ctx.shared["count", wanted] = graph.add("Reshape", count, wanted)
    return ctx.shared["count", wanted]


def after(ctx: Context, hops: np.ndarray | int, shape: Shape, batch: int | None) -> str:
    """A mask that is true once `hops` hops have been taken."""
    last_false = np.asarray(np.maximum(hops, 0) - 1, np.int32)
    key = "after", last_false.shape, last_false.tobytes(), hop_count(ctx, shape, batch)
    if key not in ctx.shared:
        ctx.shared[key] = ctx.graph.add("Greater", key[-1], last_false)
    return ctx.shared[key]


def arrival(steps_per_hop: int, length: int, delay: int) -> np.ndarray:
    """For each of `length` positions that lag by `delay`, the first hop on which it holds a real step."""
    return -((np.arange(length) - delay) // steps_per_hop)


def filled(ctx: Context, x: Flow, fill: np.ndarray) -> Flow:
    """`x`, with `fill` in the steps that come before offline step 0."""
    if x.delay <= 0:
        return x
    real = after(ctx, x.along(arrival(x.steps, x.steps, x.delay)), x.shape, x.batch)
    return replace(x, name=ctx.graph.add("Where", real, x.name, fill))


def padded(ctx: Context, x: Flow, steps: int, fill: np.ndarray | float) -> Flow:
    """`x` with `steps` steps of `fill` in front. They cost nothing until a history needs them."""
    if steps == 0:
        return x
    require_plain_time(ctx, x)
    x = settled(ctx, x) if x.edge else x
    fill = np.asarray(fill, x.dtype)
    if x.delay > 0 and fill.ndim:
        if np.ptp(fill, axis=x.axis).any():
            raise ctx.refuse("it puts changing values before a delayed signal", "Pad with one value")
        fill = fill.take([0], x.axis)
    x = filled(ctx, x, fill)
    early = min(steps, steps - x.delay)
    if early <= 0:
        return replace(x, delay=x.delay - steps)
    parts = [np.broadcast_to(fill, x.shape_of(early)), *([] if x.prefix is None else [x.prefix])]
    return replace(x, delay=x.delay - steps, prefix=np.concatenate(parts, x.axis))


def edge_padded(ctx: Context, x: Flow, steps: int) -> Flow:
    """`x` with its first step repeated `steps` more times in front."""
    if steps == 0:
        return x
    require_plain_time(ctx, x)
    x = x if x.edge and not x.mirror else settled(ctx, x)
    return replace(x, delay=x.delay - steps, edge=x.edge + steps, prefix=None)


def keep_edge(x: Flow, result: Flow) -> Flow:
    return replace(result, edge=x.edge, mirror=x.mirror, prefix=None) if x.edge else result


def require_plain_time(ctx: Context, x: Flow) -> None:
    if x.outer > 1 or x.band:
        raise ctx.refuse(
            "it moves along an axis in which time is mixed with something else", "Give time an axis of its own first"
        )


def history(ctx: Context, x: Flow, steps: int) -> Flow:
    """`x` with the `steps` steps before this hop in front. The result is longer than a hop."""
    if steps == 0:
        return x
    key = "history", x.name, steps, x.delay, x.edge, x.mirror, None if x.prefix is None else x.prefix.tobytes()
    if key not in ctx.shared:
        require_plain_time(ctx, x)
        ctx.note_cache(steps, x.steps)
        starts_silent = not x.edge and (x.prefix is None or not x.prefix.any())
        if starts_silent and (ctx.streams == 1 or (x.batch == 0 and x.shape[0] == ctx.streams)):
            ctx.shared[key] = ctx.graph.add_history(x.name, x.dtype, x.shape, x.axis, steps)
        else:
            ctx.shared[key] = _spelt_out_history(ctx, x, steps)
    delay = x.delay + steps
    return replace(
        x,
        name=ctx.shared[key],
        shape=x.shape_of(steps + x.steps),
        delay=delay,
        memory=x.memory + steps / x.steps,
        prefix=x.prefix.take(range(-delay), x.axis) if x.prefix is not None and delay < 0 else None,
        edge=0,
        mirror=0,
    )


def _spelt_out_history(ctx: Context, x: Flow, steps: int) -> str:
    """The window where a History node will not do: the padding is not zeros, or the streams are not on axis 0."""
    graph, shape = ctx.graph, x.shape_of(steps)
    old, store = ctx.state(shape, x.dtype, x.batch)
    if x.prefix is not None and x.prefix.any():
        start = np.concatenate([np.zeros(shape, x.dtype), x.prefix], x.axis).take(range(-steps, 0), x.axis)
        old = graph.add("Where", after(ctx, 1, shape, x.batch), old, _compact(start))
    joined = graph.add("Concat", old, x.name, axis=x.axis)
    first = x.delay + x.edge
    if x.mirror:
        # The hop that brings the last step to be copied fills in all the padding.
        hop, places = (first + x.mirror) // x.steps, np.arange(steps + x.steps)
        centre = steps + first - hop * x.steps
        sources = np.where(places < centre, centre + np.minimum(centre - places, x.mirror), places)
        mirrored = graph.add("Gather", joined, sources.astype(np.int64), axis=x.axis)
        joined = graph.add("Where", after(ctx, hop + 1, shape, x.batch), joined, mirrored)
    elif x.edge:
        # On the hop that brings the first real step, it replaces everything before it; later hops keep that.
        hops = np.minimum(arrival(x.steps, steps + x.steps, steps + first), first // x.steps + 1)
        real = after(ctx, x.along(hops), shape, x.batch)
        at = first % x.steps
        joined = graph.add("Where", real, joined, graph.slice(x.name, x.axis, at, at + 1))
    store(graph.slice(joined, x.axis, x.steps, x.steps + steps))
    return joined


def _compact(values: np.ndarray) -> np.ndarray:
    """The smallest array that broadcasts to `values`."""
    for axis in range(values.ndim):
        if (values == values.take([0], axis)).all():
            values = values.take([0], axis)
    return values


def part(ctx: Context, x: Flow, start: int, steps: int) -> Flow:
    """`steps` of this hop's steps, from `start`."""
    if start == 0 and steps == x.steps:
        return x
    name = ctx.graph.slice(x.name, x.axis, start, start + steps)
    return replace(x, name=name, shape=x.shape_of(steps), delay=x.delay - start)


def delayed(ctx: Context, x: Flow, delay: int) -> Flow:
    """`x`, held back until its delay is `delay`."""
    if delay == x.delay:
        return x
    if x.outer == 1:
        return part(ctx, history(ctx, x, delay - x.delay), 0, x.steps)
    apart = (*x.shape[: x.axis], x.outer, x.steps, *x.shape[x.axis + 1 :])
    batch = x.batch if x.batch is None or x.batch <= x.axis else x.batch + 1
    split = replace(x, name=ctx.graph.add("Reshape", x.name, apart), shape=apart, axis=x.axis + 1, outer=1, batch=batch)
    late = delayed(ctx, split, delay)
    return replace(x, name=ctx.graph.add("Reshape", late.name, x.shape), delay=delay, memory=late.memory)


def earliest(x: Flow) -> int:
    """The least delay at which every step of `x`, padding included, is in some hop."""
    return x.delay + x.edge + x.mirror if x.edge else max(x.delay, 0)


def settled(ctx: Context, x: Flow) -> Flow:
    return delayed(ctx, x, earliest(x))


def aligned(ctx: Context, branches: Sequence[Flow], settle: bool = False) -> list[Flow]:
    """The branches, each held back to the delay of the latest."""
    if len({(x.steps, x.outer) for x in branches}) > 1:
        raise RateError(ctx.node, "its inputs advance at different rates", "Resample one of them to the other's rate")
    delay = max(earliest(x) if settle or x.edge else x.delay for x in branches)
    return [delayed(ctx, x, delay) for x in branches]


def windows(ctx: Context, x: Flow, extent: int, stride: int, unread: int = 0) -> tuple[Flow, int]:
    """What a window of `extent` steps, moved by `stride`, must cover on one hop, and the delay of its results.

    The first window starts at offline step 0, and each ends as soon as its last step has arrived. Its first `unread`
    steps get no weight, so no reflection has to be waited for there.
    """
    x = replace(x, mirror=max(min(x.mirror, x.edge - unread), 0))
    kept = max(extent - stride, x.edge + x.mirror - stride + 1, 1) if x.edge else extent - stride
    kept += -(kept + x.delay) % stride
    covered = history(ctx, x, kept) if kept >= 0 else part(ctx, x, -kept, x.steps + kept)
    if kept >= extent:  # repeated padding had to wait for the step that it repeats
        covered = part(ctx, covered, 0, x.steps - stride + extent)
    return covered, (x.delay + kept) // stride


def opening(ctx: Context, first: np.ndarray, steps: int, loop: int = 1) -> str:
    """`steps` steps that are `first[h]` on hop `h`, and then repeat the last `loop` of those. For one stream."""
    if len(first) == 1:
        return ctx.graph.operand(first[0])
    if ctx.streams > 1:
        raise ctx.refuse("it depends on each stream's position", "Export one stream")
    graph = ctx.graph
    ctx.note_cache(min(len(first), max(_CHECKED_TABLE_STEPS // steps, _CHECKED_TABLE_HOPS)), 1)
    index, store = ctx.state((1,), np.dtype(np.int32), 0)
    successors = np.append(np.arange(1, len(first)), len(first) - loop).astype(np.int32)
    store(graph.add("Gather", successors, index))
    return graph.add("Reshape", graph.add("Gather", first, index), first.shape[1:])

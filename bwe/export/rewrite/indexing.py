"""Indexing. Along time, indices must advance with the input, as those of unfold and of slice assignment do."""

from __future__ import annotations

from dataclasses import replace
from fractions import Fraction

import numpy as np

from bwe.export.rewrite import positions
from bwe.export.rewrite.context import Context, Flow, Outcome, Value, rule
from bwe.export.rewrite.crop import cropped
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.frames import operands, require_other_axes, same_steps, within_frames
from bwe.export.rewrite.history import after, aligned, arrival, padded, require_plain_time, windows
from bwe.graph.editable import Node


def _uneven(ctx: Context) -> NotStreamableError:
    return ctx.refuse("it picks time steps that do not advance with the input", "Take every step, or every n-th")


def _chosen_by_values(ctx: Context) -> NotStreamableError:
    return ctx.refuse(
        "the input's values choose its time steps, however far away", "Unfold a window, and choose in that"
    )


def _unlike_frames(ctx: Context, node: Node) -> NotStreamableError:
    """For an index along time that `overlap.py` has left."""
    for name in node.inputs[1:]:
        if ctx.trace.is_data(name):
            ctx.value(name)  # an earlier refusal is the cause
        for axis in ctx.trace.time_axes(name):
            ctx.growth(name, axis)
    if ctx.trace.is_data(node.inputs[1]):
        return _chosen_by_values(ctx)
    if node.op == "GatherElements":
        return ctx.refuse("it picks time steps element by element", "Use index_select, unfold or a slice")
    return ctx.refuse(
        "it scatters along time, and does not add up evenly spaced frames",
        "Add frame n at n * hop + arange(size), by scatter_add or index_add; to replace some steps, use Where",
    )


def _index_rows(ctx: Context, name: str) -> tuple[np.ndarray, int]:
    """The first steps of an index tensor, with its time axis moved to the front; and that axis."""
    if ctx.trace.is_data(name):
        ctx.value(name)  # an earlier refusal is the cause
        raise _chosen_by_values(ctx)
    if not (axes := ctx.trace.time_axes(name)):
        raise ctx.refuse(
            "it picks fixed time steps, such as the first or the last, which do not advance with the input",
            "Keep every step, and pick from the stream's output",
        )
    if len(axes) != 1:
        raise _uneven(ctx)
    if (rows := positions.first_steps(ctx, name)) is None:
        course = ctx.proof.course(name)
        culprit = course.curve or course.cause or ctx.node
        raise ctx.refuse(
            f"after node {culprit.name!r} ({culprit.op}), its indices may not advance with the input for ever",
            "Take every step, or every n-th",
        )
    return rows, axes[0]


@rule("Gather", "GatherND")
def gather(ctx: Context, node: Node) -> Outcome:
    source, indices = node.inputs
    if not (time := ctx.trace.time_axes(source)):
        return within_frames(ctx, node)
    shape, skipped = ctx.trace.shapes[source][0], node.attrs.get("batch_dims", 0)
    if node.op == "Gather":
        indexed = [node.attrs.get("axis", 0) % len(shape)]
    else:
        indexed = list(range(skipped, skipped + ctx.trace.shapes[indices][0][-1]))
    if not set(time) & set(indexed):
        return within_frames(ctx, node)
    x = ctx.flow(source)
    require_plain_time(ctx, x)
    rows, axis = _index_rows(ctx, indices)
    is_time = np.array(indexed) == x.axis if node.op == "GatherND" else np.array(True)
    steady = rows[len(rows) // 2 :]  # the first indices may be clamped, as an interpolation's are
    period_hops = positions.period_hops(ctx, indices)
    periods = (n for n in range(1, len(steady) // 2 + 1) if period_hops * ctx.growth(indices, axis) % n == 0)
    period = next((n for n in periods if _advance(steady, n, is_time) is not None), None)
    stride = period and _advance(steady, period, is_time)
    if not period or not stride or stride < 0 or rows[..., is_time].min() < 0:
        raise _uneven(ctx)
    # Every `period` results come from one window, and the windows are `stride` apart.
    blocks, block = (
        ctx.whole(Fraction(x.steps, stride)),
        (np.arange(len(rows)) // period).reshape(-1, *[1] * (rows.ndim - 1)),
    )
    offsets = (rows - block * stride)[..., is_time]
    start = int(offsets.min())
    x = cropped(ctx, x, start) if start >= 0 else padded(ctx, x, -start, 0)
    covered, delay = windows(ctx, x, int(offsets.max()) - start + 1, stride)
    local = (rows + is_time * (((block + delay) % blocks - block) * stride - start)).astype(np.int64)
    if node.op == "GatherND" and len(indexed) == 1 and not skipped:
        node, local = replace(node, op="Gather", attrs={}), local[..., 0]
    picks = positions.repeating(ctx, local, axis, blocks * period, delay * period, period_hops)
    if picks is None:
        raise _uneven(ctx)
    return ctx.result(ctx.emit(node.op, [covered, picks], node.attrs)[0], [covered], blocks * period, delay * period)


def _advance(rows: np.ndarray, period: int, is_time: np.ndarray) -> int | None:
    """How far the time indices move every `period` rows, if they all move alike and no other index does."""
    moves = rows[period:] - rows[:-period]
    stride = int(moves[..., is_time].flat[0])
    return stride if (moves == is_time * stride).all() else None


@rule("GatherElements", "ScatterElements")
def elementwise_index(ctx: Context, node: Node) -> Outcome:
    if time := ctx.trace.time_axes(node.inputs[0]):
        if node.attrs.get("axis", 0) % len(ctx.trace.shapes[node.inputs[0]][0]) in time:
            raise _unlike_frames(ctx, node)
        (x,) = operands(ctx, node.inputs[:1])
        assert isinstance(x, Flow)
        require_other_axes(ctx, x, [node.attrs.get("axis", 0)])
    return within_frames(ctx, node)


@rule("ScatterND")
def scatter(ctx: Context, node: Node) -> Outcome:
    """Assignment to a slice, which may start later in time than the tensor does."""
    trace, (target, indices, updates) = ctx.trace, node.inputs
    if len(time := trace.time_axes(target)) != 1 or time[0] >= trace.shapes[indices][0][-1]:
        return within_frames(ctx, node)
    rows, axis = _index_rows(ctx, indices)
    is_time = np.arange(rows.shape[-1]) == time[0]
    start = int(rows[..., is_time].flat[0])
    if _advance(rows, 1, is_time) != 1 or np.ptp(rows[0][..., is_time]):
        raise _unlike_frames(ctx, node)
    new = ctx.flow(updates) if trace.is_data(updates) else positions.generate(ctx, updates, 0)
    new = padded(ctx, new, start, 0)
    old = ctx.flow(target) if trace.is_data(target) else positions.generate(ctx, target, max(new.delay, 0))
    old, new = aligned(ctx, [old, new], settle=True)
    require_plain_time(ctx, old)
    local = np.stack([rows[0] + is_time * (step - start) for step in range(old.steps)], axis)
    (result,) = same_steps(ctx, node.op, [old, local, new], node.attrs, old)
    assert isinstance(result, Flow)
    if start == 0:
        return result
    reached = after(ctx, old.along(arrival(old.steps, old.steps, old.delay + start)), old.shape, old.batch)
    return replace(result, name=ctx.graph.add("Where", reached, result.name, old.name))


@rule("SplitToSequence")
def split_to_sequence(ctx: Context, node: Node) -> Value:
    """Nothing is split until SequenceAt asks for a piece."""
    x = ctx.flow(node.inputs[0])
    if node.attrs.get("axis", 0) % x.rank in (x.axis, x.key_axis):
        raise ctx.refuse("it cuts time into a list, which grows with the input", "Keep the steps in one tensor")
    return x


@rule("SequenceAt")
def sequence_at(ctx: Context, node: Node) -> Value:
    x, split = ctx.flow(node.inputs[0]), ctx.trace.offline.producers[node.inputs[0]]
    axis, sizes = split.attrs.get("axis", 0) % x.rank, ctx.constant(split.inputs[1]) if split.input(1) else np.array(1)
    edges = np.append(0, sizes.cumsum()) if sizes.ndim else np.arange(0, x.shape[axis] + int(sizes), int(sizes))
    index = ctx.integers(node.inputs[1])[0] % (len(edges) - 1)
    piece = ctx.graph.slice(x.name, axis, edges[index], edges[index + 1])
    result = ctx.result("", [x], x.steps, x.delay, outer=x.outer)
    return replace(result, name=ctx.emit("Reshape", [piece, result.shape], {})[0])

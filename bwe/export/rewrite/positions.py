"""Tensors that depend on the position in time but not on the input: ramps, envelopes and rotary tables.

Where the proof says how far to look, they are recognised by their values: as a table that ends in a loop, a line or a
wave. Any other is computed in the step graph by its own nodes, from a count of the hops.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from bwe.export.rewrite.context import Context, Flow
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.history import hop_count, opening
from bwe.export.rewrite.proof import IrregularError

_SAMPLED_STEPS = 1024
_LONGEST_LOOP_HOPS = 64  # that is searched for, beside the period that the proof gives
_SMALL_TABLE_ELEMENTS = 2**16
# Phases are integers, so that they are as exact after a year as on the first hop.
_TURN = 2**30


def generate(ctx: Context, name: str, delay: int) -> Flow:
    """The position tensor `name` as a flow that lags by `delay`."""
    if ("position", name, delay) not in ctx.shared:
        ctx.shared["position", name, delay] = _generate(ctx, name, delay)
    return ctx.shared["position", name, delay]


def _generate(ctx: Context, name: str, delay: int) -> Flow:
    trace, course = ctx.trace, ctx.proof.course(name)
    if len(trace.time_axes(name)) != 1:
        raise ctx.refuse(
            f"{name!r} relates every time step to every other",
            "Use such a matrix only to mask attention, and filter along time with a convolution",
        )
    (axis,) = trace.time_axes(name)
    ctx.growth(name, axis)
    width = math.prod(size for other, size in enumerate(trace.shapes[name][0]) if other != axis)
    if course.stored or course.reach * ctx.proof.rate(name, axis) * width <= _SMALL_TABLE_ELEMENTS:
        return _from_values(ctx, name, delay) or _from_operands(ctx, name, delay)
    try:
        return _from_operands(ctx, name, delay)
    except NotStreamableError:
        if found := _from_values(ctx, name, delay):
            return found
        raise


def _from_values(ctx: Context, name: str, delay: int) -> Flow | None:
    trace, graph = ctx.trace, ctx.graph
    (axis,), node = trace.time_axes(name), trace.offline.producers[name]
    steps, rows, like = ctx.growth(name, axis), first_steps(ctx, name), trace.values[name]
    shape = (*like.shape[:axis], steps, *like.shape[axis + 1 :])
    times = (np.arange(steps) - delay).reshape(-1, *[1] * (like.ndim - 1))

    def flow(source: str) -> Flow:
        return Flow(source, shape, like.dtype, axis, delay, batch=trace.batch_axis(name))

    def wave(op: str, start: np.ndarray, pace: np.ndarray) -> Flow:
        offsets = np.moveaxis((start + pace * times) % (2 * np.pi), 0, axis).astype(like.dtype)
        phase = _phase(ctx, np.expand_dims(pace * steps, axis), like.dtype)
        return flow(graph.add(op, graph.add("Add", phase, offsets)))

    if rows is not None and (repeats := repeating(ctx, rows, axis, steps, delay, period_hops(ctx, name))):
        return flow(repeats)
    if ctx.streams > 1:
        raise ctx.refuse("it depends on each stream's position", "Export one stream")
    # A fitted slope is off by a rounding, which could move a threshold by a step; the graph's own arithmetic is not.
    if rows is not None and (line := _line(rows)) and (node.op == "Range" or _is_table(ctx, name) or _is_exact(*line)):
        count = graph.cast(hop_count(ctx, shape, None), like.dtype)
        moved = graph.add("Mul", count, np.expand_dims(line[1] * steps, axis).astype(like.dtype))
        return flow(graph.add("Add", moved, np.moveaxis(line[0] + line[1] * times, 0, axis).astype(like.dtype)))
    angles = first_steps(ctx, node.inputs[0]) if node.op in ("Sin", "Cos") else None
    if angles is not None and (line := _line(angles)):
        return wave(node.op, *line)
    if rows is not None and _is_table(ctx, name) and ctx.proof.course(name).stored:
        return wave("Sin", *_sinusoids(ctx, name, rows))
    return None


def period_hops(ctx: Context, name: str) -> int:
    return ctx.proof.period_hops(ctx.proof.course(name))


def first_steps(ctx: Context, name: str) -> np.ndarray | None:
    """The steps of `name`, with time on axis 0, until their later half shows how it goes on for ever.

    Of a stored table, they are all its steps. None if no sample can show that.
    """
    if ("rows", name) not in ctx.shared:
        try:
            ctx.shared["rows", name] = None if ctx.proof.course(name).curve else _sampled(ctx, name)
        except IrregularError:
            ctx.shared["rows", name] = None
    return ctx.shared["rows", name]


def _sampled(ctx: Context, name: str) -> np.ndarray:
    trace, proof, (axis,) = ctx.trace, ctx.proof, ctx.trace.time_axes(name)
    course, period = proof.course(name), period_hops(ctx, name)
    least = max(16, _SAMPLED_STEPS // ctx.growth(name, axis), trace.hops[2])
    enough = max(least, trace.hops[0] + 2 * (proof.hops(course.onset) + 2 * period))
    wanted = 2 * -(-enough // period) * period
    hops, values = proof.whole([name], course, wanted)
    long = np.moveaxis(values[name], axis, 0)
    # The end is left out: an envelope falls off there, but a stream never reaches it.
    for count in sorted({min(least, hops // 2), hops // 2}):
        short = np.moveaxis(trace.position(name, -(-max(count, 1) // period) * period), axis, 0)
        changed = np.flatnonzero((short != long[: len(short)]).reshape(len(short), -1).any(axis=1))
        end = len(short) - changed[0] if len(changed) else 0
        if end > len(short) - len(short) // 2:
            reason = f"{name!r} depends on the length of the whole input"
            raise NotStreamableError(trace.offline.producers[name], reason, "Count positions from the start")
    return long[: len(long) * 3 // 4 if hops == wanted else len(long) - end]


def repeating(ctx: Context, rows: np.ndarray, axis: int, steps: int, delay: int, period: int) -> str | None:
    """A tensor that goes through `rows`, `steps` a hop along `axis`, if they come to repeat, as by `period` hops."""
    rows = rows[max(-delay, 0) :]
    waiting, offset = divmod(max(delay, 0), steps)
    hops = rows[-offset % steps :]
    hops, rest = np.split(hops, [len(hops) // steps * steps])
    hops = hops.reshape(-1, steps, *rows.shape[1:])
    flat = hops.reshape(len(hops), -1)
    for loop in (*range(1, _LONGEST_LOOP_HOPS + 1), period):
        if loop > len(hops) // 4 or not np.array_equal(flat[-1], flat[-1 - loop]):
            continue
        if not np.array_equal(rest, hops[-loop, : len(rest)]):
            continue
        changes = np.flatnonzero((flat[loop:] != flat[:-loop]).any(axis=1))
        start = int(changes[-1]) + 1 if len(changes) else 0
        if start <= len(hops) // 2:
            # Nothing reads the steps of the delay. Filling them from the loop lets a steady tensor be a constant.
            lead = hops[start + (np.arange(-waiting - (offset > 0), 0) - start) % loop]
            if offset:
                lead[-1, offset:] = rows[: steps - offset]
            table = np.concatenate([lead, hops[: start + loop]])
            if np.array_equal(table[loop:], table[:-loop]):
                table = table[:loop]
            return opening(ctx, np.moveaxis(table, 1, axis + 1), steps, loop)
    return None


def _line(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The first value and the slope of each column, if all are straight lines."""
    exact = rows.astype(np.float64)
    slope = (exact[-1] - exact[0]) / max(len(rows) - 1, 1)
    straight = exact[0] + np.multiply.outer(np.arange(len(rows)), slope)
    return (exact[0], slope) if (abs(exact - straight) <= 1e-6 * abs(exact).max(axis=0)).all() else None


def _is_exact(start: np.ndarray, slope: np.ndarray) -> bool:
    return not (np.array([start, slope]) % 0.25).any()


def _phase(ctx: Context, radians_per_hop: np.ndarray, dtype: np.dtype) -> str:
    key = "phase", radians_per_hop.shape, radians_per_hop.tobytes(), dtype
    if key not in ctx.shared:
        graph = ctx.graph
        phase, store = ctx.state(radians_per_hop.shape, np.dtype(np.int32), None)
        advance = (np.round(radians_per_hop / (2 * np.pi) * _TURN) % _TURN).astype(np.int32)
        store(graph.add("Mod", graph.add("Add", phase, advance), np.int32(_TURN)))
        turns = graph.cast(phase, dtype)
        ctx.shared[key] = graph.add("Mul", turns, np.asarray(2 * np.pi / _TURN, dtype))
    return ctx.shared[key]


def _is_table(ctx: Context, name: str) -> bool:
    node = ctx.trace.offline.producers[name]
    return node.op in ("Slice", "Gather") and ctx.trace.is_constant(node.inputs[0])


def _sine_paces(columns: np.ndarray) -> np.ndarray:
    """For each column, the `w` that best fits sin(w * t), refined over ever longer stretches."""
    pace, length = np.arcsin(np.clip(columns[1], -1, 1)), 2
    while length < len(columns):
        length = min(4 * length, len(columns))
        times = np.arange(length)[:, None]
        gradient = times * np.cos(pace * times)
        pace += (gradient * (columns[:length] - np.sin(pace * times))).sum(0) / ((gradient**2).sum(0) + 1e-30)
    return pace


def _sinusoids(ctx: Context, name: str, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The phase and pace of each column of a stored table of sines and cosines, which lets it go on for ever.

    A slow cosine hardly moves within the table, so every cosine takes its pace from a sine, here or in another table.
    """
    trace, columns = ctx.trace, rows.reshape(len(rows), -1).astype(np.float64)
    times, is_sine = np.arange(len(rows))[:, None], columns[0] == 0
    paces = np.zeros(len(is_sine))
    paces[is_sine] = _sine_paces(columns[:, is_sine])

    def fits(start: float, pace: np.ndarray, found: np.ndarray) -> bool:
        angles = pace * times  # which the table's maker rounded to float32
        return len(pace) == found.shape[1] and (abs(np.sin(start + angles) - found) <= 1e-3 + 3e-7 * abs(angles)).all()

    def known_paces() -> Iterator[np.ndarray]:
        yield paces[is_sine]
        for table in (n for n in trace.offline.producers if n in trace.shapes and n != name and not trace.is_data(n)):
            is_other = _is_table(ctx, table) and len(trace.time_axes(table)) == 1
            if is_other and (other := first_steps(ctx, table)) is not None:
                other = other.reshape(len(other), -1).astype(np.float64)
                yield _sine_paces(other[:, other[0] == 0])

    cosines = columns[:, ~is_sine]
    found = paces[:0] if is_sine.all() else next((x for x in known_paces() if fits(np.pi / 2, x, cosines)), None)
    if found is None or not fits(0, paces[is_sine], columns[:, is_sine]):
        raise NotStreamableError(
            trace.offline.producers[name],
            "it reads a table of absolute positions, which a stream would run past",
            "Use relative, rotary or sinusoidal positions",
        )
    paces[~is_sine] = found
    return np.where(is_sine, 0, np.pi / 2).reshape(rows.shape[1:]), paces.reshape(rows.shape[1:])


def _from_operands(ctx: Context, name: str, delay: int) -> Flow:
    """Stream the node that computes `name` as if its own position operands were signals."""
    trace, node = ctx.trace, ctx.trace.offline.producers[name]
    timed = {operand: generate(ctx, operand, delay) for operand in node.inputs if operand and trace.time_axes(operand)}
    before = {operand: ctx.values[operand] for operand in timed if operand in ctx.values}
    ctx.values.update(timed)
    try:
        found = ctx.apply(node)[node.outputs.index(name)]
    finally:
        for operand in timed:
            del ctx.values[operand]
        ctx.values.update(before)
    if isinstance(found, NotStreamableError):
        raise found
    if not isinstance(found, Flow) or found.delay != delay:
        raise ctx.refuse(f"it cannot tell how {name!r} goes on in time", "Compute it from arange, step by step")
    ctx.rewritten.append(node)
    return found

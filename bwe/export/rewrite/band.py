"""Reading an attention's band off its mask, and cutting masks and biases down to what one hop sees."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bwe.export.rewrite.context import Band, Context, Flow
from bwe.export.rewrite.errors import HopError, NotStreamableError
from bwe.export.rewrite.masks import BLOCKS_BELOW, MOST_MASK_ELEMENTS, WIDEST_PATTERN_STEPS, Masks, Site
from bwe.export.rewrite.proof import POSITION, IrregularError

# Low enough to get no weight, and finite in FP16 even when two masks are added.
MASKED = -3e4
_LEAST_SEARCHED_STEPS = 256
_ONE_BAND = "Make it depend only on the distance from query to key"


def plan(ctx: Context, site: Site, query: Flow, key: Flow) -> Band:
    """Find the band in the mask, and the least delay at which every query's keys have arrived."""
    window, softmax = ctx.options.attention_window, site.softmax
    fewest, most = sorted([query.steps, key.steps])
    masks = Masks(ctx, site, fewest, max(_LEAST_SEARCHED_STEPS, 8 * most, 4 * (window or 0)))
    allowed, end_hops = masks.allowed(max(query.delay, key.delay) // fewest + 1)
    # A key that is seen from past the mask's onset in lag is seen again in every period, from ever further away.
    onset_hops = np.inf if masks.course.stored else ctx.proof.hops(masks.course.lag) + 1
    if allowed is not None:
        end = len(allowed) - end_hops * query.steps if end_hops else len(allowed) * 3 // 4
        rows = np.arange(len(allowed) // 2, end + 1)
        last = allowed.shape[1] - 1 - allowed[rows, ::-1].argmax(axis=1)
    if allowed is None or last.max() == allowed.shape[1] - 1 or max(last / key.steps - rows / query.steps) > onset_hops:
        raise masks.refusal(
            "this attention is not masked against the future, so every output depends on the end of the input",
            "Give it a causal mask, or one with a bounded look-ahead",
        )
    shortened = False
    if window and query.steps == key.steps:
        recent = np.triu(allowed, 1 - window)
        allowed, shortened, onset_hops = recent, (recent != allowed).any(), np.inf
    first = allowed[rows].argmax(axis=1)
    if first.min() == 0 or max(rows / query.steps - first / key.steps) > onset_hops:
        raise masks.refusal(
            "this attention looks back to the start of the input, so its cache would grow without end",
            "Train it with a banded mask, or cut it to the last N steps with --attention-window N",
        )
    edges = np.stack([first, last])
    for period in range(1, len(rows) // (2 * query.steps) + 1):
        shift = period * query.steps
        if (edges[:, shift:] - edges[:, :-shift] == period * key.steps).all():
            if period > 1:
                raise HopError(softmax, period)
            break
    else:
        if (period := ctx.proof.period_hops(masks.course)) > 1:
            raise HopError(softmax, period)
    delay = max(query.delay, int(((last + key.delay) // key.steps * query.steps - rows).max()))
    key_delay = max(key.delay, int(((rows + delay) // query.steps * key.steps - first).max()))
    band = Band(softmax.name, query.steps, delay, key.steps, key_delay, key_delay - key.delay + key.steps)
    if (outside := _first_query_outside(allowed, band)) is not None:
        raise NotStreamableError(softmax, f"its mask lets step {outside:,} see more than other steps", _ONE_BAND)
    ctx.shared["seen", band.name] = cut(allowed, band, -2, -1)  # as [queries, keys]
    if shortened:
        source = softmax.inputs[0]
        key_axis, rank = site.key_axes[source], len(ctx.trace.shapes[source][0])
        ctx.windowed.append((softmax, sum(ctx.trace.time_axes(source)) - key_axis - rank, key_axis - rank))
    return band


def _first_query_outside(allowed: np.ndarray, band: Band) -> int | None:
    """The first query that may see a key which its hop does not hold."""
    starts = (np.arange(len(allowed)) + band.delay) // band.queries * band.keys - band.key_delay
    first, last = allowed.argmax(axis=1), allowed.shape[1] - 1 - allowed[:, ::-1].argmax(axis=1)
    outside = allowed.any(axis=1) & ((first < starts) | (last >= starts + band.width))
    return int(outside.argmax()) if outside.any() else None


def _steady_hop(band: Band) -> int:
    """The first hop whose queries and cached keys are all real."""
    return max(-(-band.key_delay // band.keys), -(-band.delay // band.queries))


def steady_hops(ctx: Context, band: Band) -> int:
    """How many hops of input it takes to show that hop."""
    return max(_steady_hop(band) + 2, ctx.trace.hops[0])


def cut(values: np.ndarray, band: Band, query_axis: int, key_axis: int, later: int = 0) -> np.ndarray:
    """The part of `values` that such a hop, or a `later` one, sees. Axes count from the end, and may be broadcast."""
    hop = _steady_hop(band) + later
    queries = np.arange(band.queries) + hop * band.queries - band.delay
    keys = np.arange(band.width) + hop * band.keys - band.key_delay
    for axis, steps in ((query_axis, queries), (key_axis, keys)):
        if values.ndim >= -axis and values.shape[axis] > 1:
            values = values.take(steps, axis, mode="clip")
    return values


def block(ctx: Context, name: str, band: Band, query_axis: int, key_axis: int) -> np.ndarray:
    """A mask or bias as the constant that it is on every hop."""
    values = cut(ctx.trace.position(name, steady_hops(ctx, band)), band, query_axis, key_axis)
    key = "alike", name, replace(band, name=""), query_axis, key_axis, _reaches_the_softmax_as_a_term(ctx, band)
    if key not in ctx.shared:  # layers often share one mask
        _require_every_hop_alike(ctx, name, band, (query_axis, key_axis), values)
        ctx.shared[key] = True
    return np.maximum(values, values.dtype.type(MASKED)) if values.dtype.kind == "f" else values


def _require_every_hop_alike(ctx: Context, name: str, band: Band, axes: tuple[int, int], first: np.ndarray) -> None:
    proof, course = ctx.proof, ctx.proof.course(name)
    drifts, period, onset = POSITION in proof.drifts(name), proof.period_hops(course), proof.hops(course.onset)
    if not (drifts or period > 1 or onset):
        return
    may_shift = _reaches_the_softmax_as_a_term(ctx, band)
    culprit = course.curve or course.cause
    through = f", through node {culprit.name!r} ({culprit.op})" if culprit else ""
    refusal = ctx.refuse(f"{name!r} depends on where in the input the query is{through}", _ONE_BAND)
    is_far = not course.stored and onset + period > max(WIDEST_PATTERN_STEPS // band.queries, 2)
    if is_far or (drifts and (course.curve or not may_shift)):
        raise refusal
    wanted = -(-(steady_hops(ctx, band) + 2 * (onset + period)) // period) * period
    try:
        hops, values = proof.whole([name], course, wanted, MOST_MASK_ELEMENTS)
    except IrregularError:
        raise refusal from None
    # A stream never reaches what happens at the end of the input. A stored table is compared to its end.
    count = int(hops) - _steady_hop(band) - (2 + onset if hops == wanted else 1)
    blocks = (cut(values[name], band, *axes, later) for later in range(count + 1))
    differing = [later for later, x in enumerate(blocks) if not _alike(first, x, axes[1] if may_shift else None)]
    if differing and period > 1 and all(later % period for later in differing):
        raise HopError(ctx.node, period)
    if differing:
        raise refusal


def _alike(first: np.ndarray, other: np.ndarray, free_axis: int | None) -> bool:
    """Whether two blocks are the same but for rounding, and for a term that is constant along `free_axis`."""
    if first.dtype.kind != "f":
        return np.array_equal(first, other)
    seen = first > BLOCKS_BELOW
    if not np.array_equal(seen, other > BLOCKS_BELOW):
        return False
    first, other = np.where(seen, first, 0), np.where(seen, other, 0)
    change = other.astype(np.float64) - first
    if free_axis is not None:
        change -= np.where(seen, change, -np.inf).max(free_axis, keepdims=True) if change.ndim >= -free_axis else change
    return bool((abs(change[seen]) <= 16 * np.finfo(first.dtype).eps * max(abs(other).max(), 1)).all())


def _reaches_the_softmax_as_a_term(ctx: Context, band: Band) -> bool:
    """If so, what the current node adds to all of a query's scores changes nothing, as ALiBi by key needs."""
    trace, name = ctx.trace, ctx.node.outputs[0]
    for node in trace.offline.nodes if ctx.node.op in ("Add", "Sub") else ():
        if name in node.inputs and trace.is_data(node.outputs[0]):
            scales = node.op in ("Mul", "Div") and trace.is_constant(node.inputs[1])
            if not scales and node.op not in ("Add", "Sub", "Where", "Cast", "Identity", "Reshape", "Transpose"):
                return node.name == band.name
            name = node.outputs[0]
    return False

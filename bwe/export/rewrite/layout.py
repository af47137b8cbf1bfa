"""Operators that move, split, merge or repeat axes."""

from __future__ import annotations

import math
from dataclasses import replace
from fractions import Fraction

from bwe.export.rewrite import attention
from bwe.export.rewrite.context import Context, Flow, Outcome, Value, rule
from bwe.export.rewrite.frames import same_steps, within_frames
from bwe.export.rewrite.history import delayed, earliest, keep_edge, require_plain_time, settled
from bwe.graph.editable import Node


@rule("Identity", "Dropout")
def identity(ctx: Context, node: Node) -> Value:
    return ctx.flow(node.inputs[0])


@rule("Transpose")
def transpose(ctx: Context, node: Node) -> Value:
    x = ctx.flow(node.inputs[0])
    order = list(node.attrs.get("perm") or reversed(range(x.rank)))
    (name,) = ctx.emit("Transpose", [x], {"perm": order})
    if x.band:
        return attention.result(ctx, name, [x], x.band, key_axis=order.index(x.key_axis))
    return keep_edge(x, ctx.result(name, [x], x.steps, x.delay, outer=x.outer))


def _rescaled(ctx: Context, x: Flow, ratio: Fraction, settle: bool = False) -> tuple[Flow, int, int]:
    """`x`, held back to a whole step of a result with `ratio` times its steps; and the result's steps and delay."""
    steps = ctx.whole(x.steps * ratio)
    least = earliest(x) if settle or (x.edge and ratio != 1) else x.delay
    x = delayed(ctx, x, least + -least % ratio.denominator)
    return x, steps, int(x.delay * ratio)


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshape(ctx: Context, node: Node) -> Value:
    """Time may be merged with, or split from, the axes on either side, but what lies in front must stay in front."""
    x = ctx.flow(node.inputs[0])
    axes, shape = ctx.trace.time_axes(node.outputs[0]), ctx.trace.shapes[node.outputs[0]][0]
    if x.band:
        result = attention.result(ctx, "", [x], x.band)
        return replace(result, name=ctx.emit("Reshape", [x, result.shape], {})[0])
    outer = Fraction(math.prod(x.shape[: x.axis]) * x.outer, math.prod(shape[: axes[0]])) if len(axes) == 1 else None
    if outer is None or outer.denominator != 1:
        raise ctx.refuse(
            "it spreads time over other axes, so that each step's place depends on the length of the input",
            "Transpose first, and split time as (frames, steps in a frame)",
        )
    ratio = Fraction(math.prod(x.shape[x.axis + 1 :]), math.prod(shape[axes[0] + 1 :]))
    x, steps, delay = _rescaled(ctx, x, ratio, settle=outer > 1)
    result = keep_edge(x, ctx.result("", [x], steps, delay, outer=int(outer)))
    return replace(result, name=ctx.emit("Reshape", [x, result.shape], {})[0])


@rule("DepthToSpace", "SpaceToDepth")
def shuffle(ctx: Context, node: Node) -> Outcome:
    x = ctx.flow(node.inputs[0])
    if x.axis == 0:
        return within_frames(ctx, node)
    require_plain_time(ctx, x)
    block = Fraction(node.attrs["blocksize"])
    x, steps, delay = _rescaled(ctx, x, block if node.op == "DepthToSpace" else 1 / block)
    return ctx.result(ctx.emit(node.op, [x], node.attrs)[0], [x], steps, delay)


@rule("Expand", "Tile")
def repeat(ctx: Context, node: Node) -> Outcome:
    """Repeat along other axes, or spread an input that has no time axis over time."""
    x, output = ctx.value(node.inputs[0]), node.outputs[0]
    before = ctx.trace.shapes[node.inputs[0]][0]
    after = ctx.trace.shapes[output][0]
    before = (1,) * (len(after) - len(before)) + before
    axes = ctx.trace.time_axes(output)
    counts = [new // old for old, new in zip(before, after, strict=True)]
    if len(axes) != 1 or (counts[axes[0]] if isinstance(x, Flow) else before[axes[0]]) != 1:
        raise ctx.refuse("it repeats the whole signal", "Repeat each step instead, with Resize")
    if isinstance(x, Flow):
        return same_steps(ctx, node.op, [settled(ctx, x) if x.edge else x, counts], {})
    counts[axes[0]] = ctx.growth(output, axes[0])
    return ctx.result(ctx.emit(node.op, [x, counts], {})[0], [], counts[axes[0]], 0)

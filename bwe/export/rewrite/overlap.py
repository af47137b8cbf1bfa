"""Overlap-add written as a scatter, which is how `torch.istft`, `scatter_add` and `index_add` are exported.

Before:  ScatterND(target, frame * stride + arange(size), frames, reduction="add")
After:   target + flattened(frames[:, :stride] + one frame later(frames[:, stride : 2 * stride] + ...))
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bwe.export.rewrite import positions
from bwe.export.rewrite.context import Context
from bwe.export.rewrite.draft import Draft
from bwe.graph.editable import Node

SCATTERS = ("ScatterElements", "ScatterND")


@dataclass(frozen=True)
class Frames:
    """Frame `n` lands on `size` steps from `start + n * stride`. `order` turns the updates so that frames come last."""

    start: int
    size: int
    stride: int
    order: list[int]


def frames_of(ctx: Context, node: Node) -> Frames | None:
    """The frames that a scatter lays along time, if that is what it does for ever."""
    trace, (target, indices, updates) = ctx.trace, node.inputs
    if trace.is_data(indices) or any(len(trace.time_axes(name)) != 1 for name in node.inputs):
        return None
    (time,), (axis,) = trace.time_axes(target), trace.time_axes(indices)
    whole, places, values = (trace.shapes[name][0] for name in node.inputs)
    if node.op == "ScatterND":
        fits = time == 0 and places[-1] == 1
        order = [*range(len(places) - 1, len(values)), axis, *(a for a in range(len(places) - 1) if a != axis)]
    else:
        fits = time == axis == node.attrs.get("axis", 0) % len(whole) and trace.shapes[indices] == trace.shapes[updates]
        fits = fits and np.array_equal(np.delete(whole, time), np.delete(values, time))
        order = [*(other for other in range(len(whole)) if other != time), time]
    ctx.node = node
    if trace.growth(indices, axis).denominator > 1:  # the rules will find out which hop is long enough
        return None
    if not fits or (rows := positions.first_steps(ctx, indices)) is None:
        return None
    rows = rows.reshape(len(rows), -1).astype(np.int64)
    if node.op == "ScatterElements" and np.ptp(rows, axis=1).any():
        return None
    steps = rows.ravel() if node.op == "ScatterND" else rows[:, 0]
    jumps = np.flatnonzero(np.diff(steps) != 1)
    size = int(jumps[0]) + 1 if len(jumps) else 1
    start, stride = int(steps[0]), int(steps[size] - steps[0])
    frame, offset = np.divmod(np.arange(len(steps)), size)
    is_even = start >= 0 and stride > 0 and np.array_equal(steps, start + frame * stride + offset)
    return Frames(start, size, stride, order) if is_even else None


def as_shifted_sums(ctx: Context, draft: Draft) -> None:
    """Each sum keeps one stride of state, and the operators have lemmas, which the window's envelope needs."""
    for node in ctx.trace.offline.nodes:
        if node.op in SCATTERS and node.attrs.get("reduction") == "add" and (frames := frames_of(ctx, node)):
            with draft.replacing(node):
                _add_frames(ctx, draft, node, frames)


def _add_frames(ctx: Context, draft: Draft, node: Node, frames: Frames) -> None:
    target, _, updates = node.inputs
    (time,), rank, stride = ctx.trace.time_axes(target), ctx.trace.values[target].ndim, frames.stride
    kept, none = [0] * (rank - 1), [0] * (rank - 1)  # the other axes: as a Reshape keeps them, and with no padding
    rows = draft.add("Reshape", draft.add("Transpose", updates, perm=frames.order), [*kept, -1, frames.size])
    total = ""
    for later, start in enumerate(reversed(range(0, frames.size, stride))):
        piece = draft.add("Slice", rows, [start], [min(start + stride, frames.size)], [rank])
        piece = draft.add("Pad", piece, [*none, 0, 0, *none, later, max(start + stride - frames.size, 0)])
        total = draft.add("Add", piece, draft.add("Pad", total, [*none, 1, 0, *none, 0, 0])) if later else piece
    flat = draft.add("Reshape", total, [*kept, -1])
    wanted, found = (draft.add("Gather", draft.add("Shape", x), [axis]) for x, axis in ((target, time), (flat, -1)))
    rest = draft.add("Sub", draft.add("Sub", wanted, found), [frames.start])
    flat = draft.add("Pad", flat, draft.add("Concat", [*none, frames.start, *none], rest, axis=0))
    draft.add("Add", target, draft.add("Transpose", flat, perm=[*range(time), rank - 1, *range(time, rank - 1)]))

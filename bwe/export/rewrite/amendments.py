"""Where an exported graph is not quite the model that was meant. Each amendment comes with a note for the user.

Unlike an idiom, it changes what the graph computes, so the check compares the stream with the amended graph.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from bwe.errors import BweError
from bwe.export.rewrite.context import Context
from bwe.export.rewrite.draft import Draft
from bwe.export.rewrite.drift import with_exact_positions
from bwe.export.rewrite.overlap import SCATTERS, frames_of
from bwe.export.rewrite.proof import OPEN_END
from bwe.export.rewrite.trace import Offline, Trace
from bwe.graph.editable import Node

_SHORTEST_BLOCK_STEPS = 8192  # a shorter slice from the start is taken to be meant
_UNDRIFTED_STEPS = 32
_UNDRIFTED_ERROR = 1e-3

Amendment = tuple[Offline, str]


def amended(ctx: Context) -> Amendment | None:
    """The graph after the first amendment that applies, and the note."""
    return _without_fixed_ends(ctx.trace) or _with_summing_scatters(ctx) or _without_drift(ctx)


@dataclass(frozen=True)
class _Cut:
    """Bound `index` of a Slice ends time, which is `axis`, at a fixed step. `end` is what it stands for."""

    index: int
    axis: int
    end: int
    note: str


def _fixed_end(trace: Trace, node: Node) -> _Cut | None:
    if node.op != "Slice" or not all(map(trace.is_constant, filter(None, node.inputs[1:]))):
        return None
    source, (starts, ends) = node.inputs[0], (trace.values[name].tolist() for name in node.inputs[1:3])
    axes = trace.values[node.inputs[3]] % trace.values[source].ndim if node.input(3) else range(len(ends))
    strides = trace.values[node.inputs[4]].tolist() if node.input(4) else [1] * len(ends)
    maker = trace.offline.producers.get(source)
    while maker and maker.op == "Transpose":
        maker = trace.offline.producers.get(maker.inputs[0])
    for index, (axis, start, end, stride) in enumerate(zip(axes, starts, ends, strides, strict=True)):
        if axis not in trace.time_axes(source) or stride != 1 or not 0 <= start < end < OPEN_END:
            continue
        kept = f"node {node.name!r} keeps only {end - start:,} steps; that is assumed to be"
        if maker and maker.op == "ScatterND" and maker.attrs.get("reduction") == "add":
            note = f"{kept} the example's length, which torch.istft(length=) freezes, so the stream goes on past them"
            return _Cut(index, axis, -start or 10 * OPEN_END, note)
        if trace.is_data(source) and start == 0 and end >= _SHORTEST_BLOCK_STEPS:
            note = f"{kept} one block of a traced loop, so the stream goes on past them with its state"
            return _Cut(index, axis, 10 * OPEN_END, note)
    return None


def _without_fixed_ends(trace: Trace) -> Amendment | None:
    """A loop over blocks, traced on less than one, leaves `x[:, :65535]`. An inverse STFT may be cut likewise."""
    cuts = {node: cut for node in trace.offline.nodes if (cut := _fixed_end(trace, node))}
    notes = [cut.note for node, cut in cuts.items() if trace.is_data(node.inputs[0])]
    if not notes:
        return None

    def ending(early: bool) -> Offline:
        draft = Draft(trace.offline)
        for node, cut in cuts.items():
            ends = trace.values[node.inputs[2]].copy()
            ends[cut.index] = trace.shapes[node.inputs[0]][0][cut.axis] if early else cut.end
            with draft.replacing(node):
                draft.add("Slice", *node.inputs[:2], ends, *node.inputs[3:])
        return Offline(draft.model())

    # If the graph has any output past the cut, the stream would not be that.
    with suppress(BweError):
        short = ending(early=True)
        first, second = (short.run(trace.inputs, hops, trace.streams) for hops in trace.hops[1:])
        if any(first[name].shape != second[name].shape for name in trace.offline.outputs):
            return None
    return ending(early=False), notes[0]


def _with_summing_scatters(ctx: Context) -> Amendment | None:
    """PyTorch's older exporter writes a sum at indices as `x + Scatter(zeros, ...)`, which loses the overlap."""
    trace, draft = ctx.trace, Draft(ctx.trace.offline)
    added = {node.inputs[1]: node.inputs[0] for node in trace.offline.nodes if node.op == "Add"}
    for node in trace.offline.nodes:
        if node.op not in SCATTERS or node.attrs.get("reduction", "none") != "none" or node.outputs[0] not in added:
            continue
        zeros = trace.offline.producers.get(node.inputs[0])
        is_sum = zeros and zeros.op == "ConstantOfShape" and not trace.values[node.inputs[0]].any()
        if is_sum and (frames := frames_of(ctx, node)) and frames.size > frames.stride:
            with draft.replacing(node):
                draft.add(node.op, *node.inputs, **{**node.attrs, "reduction": "add"})
            name = node.name
    if not draft:
        return None
    return Offline(draft.model()), (
        f"node {name!r} writes overlapping frames, which ONNX leaves undefined; they are assumed to add up, as in the "
        "index_add or scatter_add that PyTorch's older exporter writes that way"
    )


def _without_drift(ctx: Context) -> Amendment | None:
    """The first steps, where nothing has drifted yet, show that it is still the same graph."""
    trace, draft = ctx.trace, Draft(ctx.trace.offline)
    with_exact_positions(ctx, draft)
    if not draft:
        return None
    exact = Offline(draft.model())
    try:
        values = exact.run(trace.inputs, trace.hops[0], trace.streams)
    except BweError:
        return None
    for name in filter(trace.time_axes, trace.offline.outputs):
        if values[name].shape != trace.values[name].shape:
            return None
        both = (np.moveaxis(run[name], trace.time_axes(name)[0], 0) for run in (trace.values, values))
        given, found = (run[:_UNDRIFTED_STEPS].astype(np.float64) for run in both)
        if np.linalg.norm(given - found) > _UNDRIFTED_ERROR * np.linalg.norm(given):
            return None
    return exact, (
        "the offline graph interpolates at float32 positions, which drift as the input grows; the stream's are exact, "
        "and it was checked against the graph with exact ones"
    )

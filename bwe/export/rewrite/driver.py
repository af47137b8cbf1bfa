"""Take an offline graph through the rules, at a hop that every node can follow."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import numpy as np
import onnx

from bwe.contract import Signal
from bwe.errors import BweError
from bwe.export.rewrite import opset
from bwe.export.rewrite.amendments import amended
from bwe.export.rewrite.context import Context, Flow, Options
from bwe.export.rewrite.draft import Draft
from bwe.export.rewrite.errors import HopError, NotStreamableError, RateError, UntraceableError
from bwe.export.rewrite.frames import operands, require_no_chance
from bwe.export.rewrite.history import filled, settled
from bwe.export.rewrite.idioms import respelled
from bwe.export.rewrite.overlap import as_shifted_sums
from bwe.export.rewrite.probing import trace
from bwe.export.rewrite.proof import require_known_lengths
from bwe.export.rewrite.rates import guessed_rates, timings
from bwe.export.rewrite.recurrent import require_no_frozen_recurrence
from bwe.export.rewrite.reflection import differing_steps, zero_padded
from bwe.export.rewrite.signals import NO_TIME_AXIS, Input, read_inputs
from bwe.export.rewrite.trace import Offline
from bwe.graph.editable import Graph, Node, ancestors

LONGEST_HOP = 2**17
_GROWTH_TOLERANCE = 0.25  # a length may be rounded up to some multiple


@dataclass(frozen=True)
class Rewritten:
    """A step graph before it is simplified, and what a check of it needs to know."""

    graph: Graph
    inputs: dict[str, Signal]
    outputs: dict[str, Signal]
    receptive_steps: int | None  # of the first time input; None if there is a recurrence
    longest_cache_hops: int
    given: onnx.ModelProto  # the offline graph, with any amendments
    prepared: onnx.ModelProto  # the same, as the rules saw it
    noise: Sequence[Input]  # makes input for them
    unit_hops: int  # they run at two or more times this many hops
    windowed: list[tuple[Node, int, int]]
    flows: list[tuple[Node, str, Flow]]  # each offline tensor with time: its node, its name and what it became
    # For each output, the first steps that differ from `given`, since `prepared` has zeros for a reflection.
    differing_steps: dict[str, int] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # what the user should know that the rewrite did or assumed


def rewrite(model: onnx.ModelProto, options: Options) -> Rewritten:
    prepared = opset.prepare(model)
    inputs = read_inputs(prepared, options.time_axes, options.paces)
    if same := {spec.name for spec in inputs} & {value.name for value in prepared.graph.output}:
        raise BweError(f"{min(same)!r} is both an input and an output; pass it through an Identity node")
    for spec, value in zip(inputs, prepared.graph.input, strict=True):
        if spec.axis is not None and value.type.tensor_type.shape.dim[spec.axis].dim_value > 0:
            value.type.tensor_type.shape.dim[spec.axis].dim_param = spec.clock
    offline, given = Offline(prepared), opset.as_given(model, prepared)
    require_no_chance(offline)
    if unknown := options.paces.keys() - {spec.name for spec in inputs if spec.clock}:
        raise BweError(f"the graph has no input {min(unknown)!r} with a time axis, so that cannot be given a hop")
    if options.streams > 1 and any(spec.batch != 0 for spec in inputs):
        raise BweError("several streams need a dynamic batch on axis 0 of every input")
    try:
        result = _at_any_rates(offline, given, inputs, options)
    except UntraceableError:
        require_no_frozen_recurrence(model)
        raise
    if len(result.graph.inputs) == len(inputs) and any(spec.guessed for spec in inputs):
        # With no state at all, the axis taken for time may be the batch, of a time-major graph or a fixed-length one.
        if any(spec.guessed and spec.batch is None for spec in inputs):
            raise BweError(NO_TIME_AXIS)
        swapped = [replace(s, axis=s.batch, batch=s.axis, clock="time") if s.guessed else s for s in inputs]
        other = _rewrite(offline, given, swapped, options)
        return other if len(other.graph.inputs) > len(inputs) else result
    return result


def _at_any_rates(offline: Offline, given: onnx.ModelProto, inputs: Sequence[Input], options: Options) -> Rewritten:
    """Inputs go at the rates that were given, or that their axes' names suggest, or else at any that work."""
    first, *others = (spec for spec in inputs if spec.clock)
    if not others:
        return _rewrite(offline, given, inputs, options)
    failures = []
    for clocked, paces in timings(offline, inputs, options.paces):
        try:
            result = _rewrite(offline, given, clocked, replace(options, paces=paces))
            is_guess = not paces and len({signal.hop for signal in result.inputs.values()} - {0}) == 1
            return replace(result, notes=(*result.notes, *guessed_rates(offline, inputs))) if is_guess else result
        except UntraceableError as error:
            failures.append(error.failure)
        except RateError as error:
            failures.append(str(error).rpartition(". ")[0])
    tried = "the hops given" if options.paces else "any ratio tried"
    raise BweError(
        f"the inputs do not keep step at {tried} ({failures[0]}). Give the hop of {first.name!r} with --hop, and how "
        f"far each other input goes meanwhile with --input-hop {others[0].name}=N (input_hops= in Python). If those "
        "are right, a length was fixed when the graph was exported; export it again with dynamic time axes."
    )


def _rewrite(offline: Offline, given: onnx.ModelProto, inputs: Sequence[Input], options: Options) -> Rewritten:
    try:
        ctx = _walk_at(offline, inputs, options)
    except HopError as error:
        least = _first_timed(_walk_at(offline, inputs, replace(options, hop=None, streams=1)).trace.inputs).hop
        raise NotStreamableError(
            error.node,
            f"a hop of {options.hop} would give it part of a step, since the graph's total stride is {least}",
            f"Use a hop that is a multiple of {least}",
        ) from None
    result = _finish(ctx, ctx.amendments[-1][0].model if ctx.amendments else given)
    return _with_a_start(ctx, result) if ctx.reflections else result


def _with_a_start(ctx: Context, exact: Rewritten) -> Rewritten:
    """Choose between reflect padding as it is written and zeros, and say what the choice costs."""
    silent = _walk(zero_padded(ctx), ctx.trace.inputs, ctx.options)
    zeroed = _finish(silent, exact.given)
    if exact.outputs == zeroed.outputs:
        return exact
    if (steps := differing_steps(ctx, silent)) is None:
        name = next(name for name, signal in exact.outputs.items() if signal != zeroed.outputs[name])
        note = (
            f"reflect padding adds {exact.outputs[name].delay - zeroed.outputs[name].delay:,} steps to the delay of "
            f"{name!r}, since a start from zeros would change it for good; padding with zeros needs no such wait"
        )
        return replace(exact, notes=(*exact.notes, note))
    counts = ", ".join(f"{count} step{'s' * (count != 1)} of {name!r}" for name, count in steps.items())
    note = f"reflect padding starts from zeros, so the first {counts} differ from offline"
    note += " (estimated on noise, as a recurrence forgets them)" * (zeroed.receptive_steps is None)
    return replace(zeroed, differing_steps=steps, notes=(*exact.notes, note))


def _first_timed(inputs: Sequence[Input]) -> Input:
    return next(spec for spec in inputs if spec.axis is not None)


def _walk_at(offline: Offline, inputs: Sequence[Input], options: Options) -> Context:
    """Walk the graph at the hop asked for, or at ever longer ones until no node objects."""
    inputs, meeting = _relate_clocks(offline, inputs, options)
    hop, least = options.hop, _first_timed(inputs).hop
    if hop is not None and hop % least:
        raise HopError(meeting, least)
    steps = hop or least
    while True:
        try:
            return _walk(offline, [replace(spec, hop=spec.hop * steps // least) for spec in inputs], options)
        except HopError as error:
            if hop is not None:
                raise
            steps *= error.factor
            if steps > LONGEST_HOP:
                reason = f"no hop up to {LONGEST_HOP} gives it whole steps"
                raise NotStreamableError(error.node, reason, "Resample by a simpler ratio") from None


def _relate_clocks(offline: Offline, inputs: Sequence[Input], options: Options) -> tuple[list[Input], Node]:
    """The inputs with the smallest hops that keep them in step, and the node that requires those.

    Inputs at different rates show their ratio where they first meet: the two operands there advance together.
    """
    clocks = {spec.name: spec.clock for spec in inputs if spec.clock}
    paces = {clocks[name]: pace for name, pace in options.paces.items() if name in clocks}
    paces[_first_timed(inputs).clock] = Fraction(1)
    extras: dict[str, int] = {}
    meeting = offline.nodes[0]
    pending = list(offline.nodes) if len(set(clocks.values())) > 1 else []
    while pending:
        node = pending.pop(0)
        reached = {n: {clocks[s] for s in offline.sources.get(n, ()) if s in clocks} for n in node.inputs}
        known = [name for name, found in reached.items() if found and found <= paces.keys()]
        new = [name for name, found in reached.items() if len(found) == 1 and not found & paces.keys()]
        if not known or not new or node.op in ("Shape", "Size"):
            continue
        (clock,), meeting = reached[new[0]], node
        old_pace, old_extra = _pace(offline, known[0], inputs, options)
        new_pace, new_extra = _pace(offline, new[0], inputs, options)
        lead = next(spec for spec in inputs if spec.name in offline.sources[known[0]] and spec.clock)
        paces[clock] = paces[lead.clock] * old_pace / new_pace
        # Attention relates two lengths freely; anything else needs them equal.
        if node.op not in ("MatMul", "Einsum"):
            extras[clock] = round((old_extra - new_extra) / new_pace)
        pending = list(offline.nodes)
    least = math.lcm(*(pace.denominator for pace in paces.values()))
    related = [replace(s, hop=int(paces.get(s.clock, 1) * least), extra=extras.get(s.clock, 0)) for s in inputs]
    return related, meeting


def _pace(offline: Offline, name: str, inputs: Sequence[Input], options: Options) -> tuple[Fraction, int]:
    """The steps of tensor `name` for each step of its first time input, and by how many its length exceeds that."""
    if name not in offline.producers:
        return Fraction(1), 0
    part = Offline(offline.part([name]))
    ctx = _walk_at(
        part, [spec for spec in inputs if spec.name in part.sources], replace(options, hop=None, streams=1, paces={})
    )
    x = ctx.flow(name)
    lead = next(spec for spec in ctx.trace.inputs if spec.name in part.sources[name] and spec.clock)
    return Fraction(x.steps, lead.hop), ctx.trace.shapes[name][0][x.axis] // x.outer - ctx.trace.hops[0] * x.steps


def _walk(offline: Offline, inputs: Sequence[Input], options: Options) -> Context:
    streams = options.streams
    traced = trace(offline, inputs, streams)
    ctx, draft = Context(traced, options), Draft(offline)
    if amendment := amended(ctx):
        ctx = _walk(amendment[0], inputs, options)
        ctx.amendments.insert(0, amendment)
        return ctx
    as_shifted_sums(ctx, draft)
    if plainer := draft.model() if draft else respelled(traced):
        return _walk(Offline(plainer), inputs, options)
    ctx.node = offline.nodes[-1]
    for spec in traced.inputs:
        shape = spec.shape(spec.hop, streams)
        ctx.graph.inputs.append(spec.name)
        ctx.graph.types[spec.name] = spec.dtype, shape
        batch = traced.batch_axis(spec.name)
        ctx.values[spec.name] = (
            spec.name if spec.axis is None else Flow(spec.name, shape, spec.dtype, spec.axis, batch=batch)
        )
    computed = offline.producers.keys() - offline.sources.keys()
    needed = [offline.nodes[position] for position in ancestors(offline.nodes, offline.outputs, computed)[0]]
    for node in needed:
        if node.outputs[0] in ctx.values:  # a rule has rewritten a run of nodes at once
            continue
        try:
            results = ctx.apply(node)
        except NotStreamableError as error:
            results = [error] * len(node.outputs)
        ctx.values.update((name, found) for name, found in zip(node.outputs, results, strict=False) if name)
    for name in filter(traced.is_data, offline.outputs):
        ctx.value(name)
    for node, name, x in _flows(ctx):
        if abs(traced.growth(name, x.axis) / x.shape[x.axis] - 1) > _GROWTH_TOLERANCE:
            reason = "its output does not grow in step with its input"
            raise RateError(node, reason, "Make every length a fixed multiple of the input's")
    ctx.rewritten += needed
    return ctx


def _flows(ctx: Context) -> list[tuple[Node, str, Flow]]:
    made = ((node, name, ctx.values.get(name)) for node in ctx.trace.offline.nodes for name in node.outputs)
    return [(node, name, x) for node, name, x in made if isinstance(x, Flow) and name in ctx.trace.shapes]


def _finish(ctx: Context, given: onnx.ModelProto) -> Rewritten:
    """Give the outputs their offline names, and work out their delays."""
    graph, traced, signals, reach = ctx.graph, ctx.trace, {}, 0.0
    hop = _first_timed(traced.inputs).hop
    for name in traced.offline.outputs:
        ctx.node = traced.offline.producers.get(name, ctx.node)
        (x,) = operands(ctx, [name])
        if isinstance(x, Flow):
            if x.band or x.outer > 1:
                raise ctx.refuse(
                    f"the output {name!r} has no plain time axis, since that is paired or merged with another",
                    "Leave attention weights out of the graph, and transpose time to the front before a reshape",
                )
            x = settled(ctx, x)
            x = filled(ctx, x, np.zeros((), x.dtype)) if ctx.options.silent_start else x
            signals[name], graph.types[name] = Signal(x.axis, x.steps, x.delay), (x.dtype, x.shape)
            reach = max(reach, x.memory * hop + math.ceil(hop / x.steps))
        else:
            signals[name], graph.types[name] = Signal(None, 0), (traced.values[name].dtype, traced.shapes[name][0])
        if ctx.streams > 1 and (traced.batch_axis(name) != 0 or graph.shape(name)[0] != ctx.streams):
            raise ctx.refuse(f"the output {name!r} does not start with the batch", "Export one stream")
        source = x.name if isinstance(x, Flow) else x
        graph.nodes.append(Node("Identity", [source], [name], name=graph.fresh(f"{name}/output")))
        ctx.rewritten.append(replace(ctx.node, op="Identity", inputs=[name]))
    for node in ctx.rewritten:
        require_known_lengths(ctx.proof, node)
    if all(signal.axis is None for signal in signals.values()):
        raise BweError("no output has a time axis, so there is nothing to stream")
    graph.outputs[:0] = traced.offline.outputs
    graph.prune()
    receptive = round(reach) if math.isfinite(reach) else None
    inputs = {spec.name: Signal(spec.axis, 0 if spec.axis is None else spec.hop) for spec in traced.inputs}
    return Rewritten(
        graph,
        inputs,
        signals,
        receptive,
        ctx.longest_cache_hops,
        given=given,
        prepared=traced.offline.model,
        noise=traced.inputs,
        unit_hops=traced.hops[0] // 2,
        windowed=ctx.windowed,
        flows=_flows(ctx),
        notes=tuple(note for _, note in ctx.amendments),
    )

"""Reflect padding in front of a signal, which makes the first outputs depend on later input.

Waiting for that input delays the whole stream. So a stream starts from zeros instead, and the export says how many
first steps that changes. It does reflect where that adds no delay, or where the change would never fade.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from bwe.errors import BweError
from bwe.export.rewrite.context import Context, Flow
from bwe.export.rewrite.draft import Draft
from bwe.export.rewrite.history import require_plain_time, settled
from bwe.export.rewrite.trace import Offline
from bwe.graph.sessions import Values, literal_session, run_quietly

_FADED = 1e-9  # of the mean power: the check's 90 dB, but at every step
_LONGEST_FADE_STEPS = 512  # of the slowest signal
_TRIALS = 2


def reflected(ctx: Context, x: Flow, steps: int) -> Flow:
    """`x` with the `steps` steps that follow its first in front, backwards."""
    if steps == 0:
        return x
    require_plain_time(ctx, x)
    ctx.reflections.append((ctx.node, steps, x.axis))
    x = settled(ctx, x)
    return replace(x, delay=x.delay - steps, edge=steps, mirror=steps, prefix=None)


def zero_padded(ctx: Context) -> Offline:
    """The offline graph with zeros for each reflection in front of a signal."""
    draft = Draft(ctx.trace.offline)
    for node, steps, axis in ctx.reflections:
        rank = ctx.trace.values[node.outputs[0]].ndim
        with draft.replacing(node):
            if node.op == "Pad":
                axes = [other % rank for other in ctx.integers(node.input(3), range(rank))]
                pads = draft.add("Mul", node.inputs[1], [*(int(other != axis) for other in axes), *[1] * len(axes)])
                rest = draft.add("Pad", node.inputs[0], pads, *node.inputs[2:], **node.attrs)
            else:
                rest = draft.add("Concat", *node.inputs[1:], **node.attrs)
            draft.add("Pad", rest, [steps * (other == axis) for other in range(2 * rank)])
    return Offline(draft.model())


def differing_steps(exact: Context, ctx: Context) -> dict[str, int] | None:
    """How many first steps of each output the zeros in `ctx` change, or None if the change does not fade.

    That follows from the layers' reach. Behind a recurrence it is measured on noise, and doubled.
    """
    flows = {name: x for name in ctx.trace.offline.outputs if isinstance(x := ctx.values.get(name), Flow)}
    sessions = [literal_session(each.trace.offline.model) for each in (exact, ctx)]
    slowest = min(x.steps for x in ctx.values.values() if isinstance(x, Flow))
    unit, rng = ctx.trace.hops[0] // 2, np.random.default_rng(1)
    pads = [(ctx.values.get(node.outputs[0]), steps) for node, steps, _ in exact.reflections]
    signals = [replace(x, delay=x.delay + steps) for x, steps in pads if isinstance(x, Flow)]
    reach = {name: _reach(signals, x) for name, x in flows.items()}
    hops = 4 * max(unit, *(math.ceil(reach[name] / x.steps) for name, x in flows.items()))
    while True:
        hops, found = -(-hops // unit) * unit, dict.fromkeys(flows, 0)
        for _ in range(_TRIALS):
            feeds = {spec.name: spec.noise(hops, 1, rng) for spec in ctx.trace.inputs}
            try:
                pair = [run_quietly(session, feeds) for session in sessions]
            except BweError:  # past the end of a table
                return None
            found = {name: max(found[name], _last_change(pair, name, x.axis)) for name, x in flows.items()}
        if all(2 * found[name] <= hops * x.steps for name, x in flows.items()):
            return {name: max(reach[name], found[name] * (1 + math.isinf(x.memory))) for name, x in flows.items()}
        if hops * slowest >= 2 * _LONGEST_FADE_STEPS:
            return None
        hops *= 2


def _reach(signals: Sequence[Flow], output: Flow) -> int:
    """How many first steps of `output` see what is in front of `signals`. 0 behind a recurrence."""
    if math.isinf(output.memory):
        return 0
    ends = (x.delay / x.steps + output.memory - x.memory for x in signals if x.memory <= output.memory)
    return max(math.ceil(round(max(ends, default=0) * output.steps, 6)) - output.delay, 0)


def _last_change(pair: Sequence[Values], name: str, axis: int) -> int:
    """The count of steps up to the last at which the two runs differ."""
    first, second = (np.moveaxis(values[name], axis, 0).astype(np.float64) for values in pair)
    error = ((first - second) ** 2).reshape(len(first), -1).mean(axis=1)
    changed = np.flatnonzero(~(error <= _FADED * np.mean(first**2)))
    return int(changed[-1]) + 1 if len(changed) else 0

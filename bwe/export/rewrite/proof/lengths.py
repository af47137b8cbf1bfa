"""Hold the constants and bounds that the rules read off the trace to inputs of every length.

`length > 4000` looks constant at three short lengths, and `min(length, 4000)` looks like the length. The proof says at
which lengths such a tensor may change its ways, and it is computed at those.
"""

from __future__ import annotations

import math

import numpy as np

from bwe.errors import BweError
from bwe.export.rewrite.errors import NotStreamableError
from bwe.export.rewrite.proof.course import Course
from bwe.export.rewrite.proof.induction import SIZING, Proof, TooFarError
from bwe.export.rewrite.proof.moves import OPEN_END
from bwe.export.rewrite.trace import Trace
from bwe.graph.editable import Node

_MOST_LENGTHS_IN_A_PERIOD = 1024
_REMEDY = "Make it a constant, or a fixed multiple of the length"


def require_known_lengths(proof: Proof, node: Node) -> None:
    """Refuse `node` if an operand that is neither data nor along time leaves the line that the trace shows."""
    trace = proof.trace
    for index, name in enumerate(node.inputs):
        if name not in trace.shapes or name in trace.offline.weights or trace.is_data(name) or trace.time_axes(name):
            continue
        if node.op == "Concat" and _follows_the_signal(proof, node, index):
            continue
        if trace.is_constant(name) or trace.values[name].dtype.kind == "i":
            _require_straight(proof, node, index)
    if node.op == "Slice" and trace.is_data(node.inputs[0]):
        _require_bounds_to_stay_outside(trace, node)


def _require_bounds_to_stay_outside(trace: Trace, node: Node) -> None:
    """A bound that lies beyond the signal has no effect on the trace, so the signal must never catch up with it."""
    first, _, last = np.array(trace.shapes[node.inputs[0]])
    for name in node.inputs[1:3]:
        early, _, late = (abs(bounds.astype(np.float64)) for bounds in trace.probes(name))
        axes = trace.values[node.inputs[3]] if node.input(3) else np.arange(len(late))
        if ((last[axes] < late) & (late < OPEN_END) & (late - early < (last - first)[axes])).any():
            raise NotStreamableError(node, f"only a long input would reach its bound {name!r}", _REMEDY)


def _follows_the_signal(proof: Proof, concat: Node, index: int) -> bool:
    axis = concat.attrs["axis"] % len(proof.trace.shapes[concat.outputs[0]][0])
    return any(axis in proof.trace.time_axes(name) for name in concat.inputs[:index])


def _require_straight(proof: Proof, node: Node, index: int) -> None:
    name, trace = node.inputs[index], proof.trace
    course, is_size = proof.course(name), index in SIZING.get(node.op, ())
    # These share out or repeat the steps that there are, so a wrong size along time makes the offline graph fail.
    is_view = is_size and node.op in ("Reshape", "Expand")
    # Sizes may rely on a length that the strides divide. A value must hold for any number of hops.
    spacing = trace.hops[1] - trace.hops[0] if is_size or node.op in ("Concat", "If") else 1
    phases = proof.period_hops(course) // math.gcd(proof.period_hops(course), spacing)

    def refusal(reason: str) -> NotStreamableError:
        return NotStreamableError(node, f"{name!r} depends on the length of the whole input, {reason}", _REMEDY)

    if course.curve and not is_view:
        raise refusal(f"through node {course.curve.name!r} ({course.curve.op})")
    for hops in _doubtful_lengths(proof, course, spacing, phases):
        try:
            found = proof.over(name, hops)
        except TooFarError:
            if is_view:
                continue
            raise refusal("and may change on one too long to try") from None
        except BweError:  # nor does the graph run at this length
            continue
        if not _agrees(proof, node, index, found, hops, phases > 1):
            raise refusal(f"and changes on one of {hops * max(spec.hop for spec in trace.inputs):,} steps")
    if phases > _MOST_LENGTHS_IN_A_PERIOD and not is_size:
        raise refusal("with a period too long to try")


def _doubtful_lengths(proof: Proof, course: Course, spacing: int, phases: int) -> list[int]:
    """In hops: either side of each turn that the trace has not passed, then a whole period, and one far beyond."""
    first = proof.trace.hops[0]
    turns = [-((first - proof.hops(turn)) // spacing) for turn in course.turns if turn > proof.first_tick]
    if not turns and phases == 1:
        return []
    last = max(turns, default=0)
    period = range(last, last + phases + 1, -(-phases // _MOST_LENGTHS_IN_A_PERIOD))
    counts = {*(turn + side for turn in turns for side in (-1, 0, 1)), *period, last + phases, 2 * (last + phases)}
    return [first + count * spacing for count in sorted(counts) if count > 0]


def _agrees(proof: Proof, node: Node, index: int, found: np.ndarray, hops: int, rounds: bool) -> bool:
    """`rounds` if the traced lengths caught it at different points of its period."""
    first, _, last = proof.trace.probes(node.inputs[index])
    if found.shape != first.shape:
        return False
    if first.dtype.kind != "i":
        return found.tobytes() == first.tobytes()
    expected, grows = proof.trace.extended(first, last, hops), first != last
    agrees = found == expected
    if index == 1 and (
        node.op == "Reshape" or (node.op == "Expand" and (rounds or proof.course(node.inputs[1]).stored))
    ):
        agrees |= grows
    elif node.op == "Pad" and index == 1:  # a stream never reaches the padding after its end
        end = _time_pads_at_the_end(proof, node)
        agrees[end] |= found[end] >= np.minimum(first[end], 0)
    elif node.op == "Slice" and index == 2 and rounds:  # nor an end that is rounded to whole strides
        agrees |= grows & (abs(found - expected) < abs(expected) / 2)
    return bool(agrees.all())


def _time_pads_at_the_end(proof: Proof, pad: Node) -> list[int]:
    trace, rank = proof.trace, len(proof.trace.shapes[pad.inputs[0]][0])
    axes = (trace.values[pad.inputs[3]] % rank).tolist() if pad.input(3) else list(range(rank))
    return [len(axes) + place for place, axis in enumerate(axes) if axis in trace.time_axes(pad.inputs[0])]

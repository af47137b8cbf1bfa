"""How far one must look at a position tensor, or at a length, to know it for ever.

It is an induction over the nodes. The shapes of data are straight lines in the length. Each operator has a lemma in
`arithmetic.py` or `moves.py`, which gives its output's `Course` from those of its operands, and measures them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache

import numpy as np

from bwe.errors import BweError
from bwe.export.rewrite.proof.course import EVERYWHERE, Course, IrregularError, Pair, Ruler, joined
from bwe.export.rewrite.trace import MEASURES, Trace
from bwe.graph.editable import Node, ancestors
from bwe.graph.operators import Rules
from bwe.graph.sessions import Values

# The operands that give sizes or bounds, and no values.
SIZING = {
    "Col2Im": (1,),
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Pad": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (2, 3),
    "Slice": (1, 2, 4),
    "Split": (1,),
    "Tile": (1,),
}
_SIZED_BY_VALUES = ("NonZero", "Compress", "Unique", "If", "Loop")
_MOST_ELEMENTS = 2**25  # a mask of 5,800 steps, which takes about a second
_MOST_HOPS = 2**40
# Rounding hides a slow drift over a few steps. These are for no time axis, one, and two.
_BASELINE_STEPS = (1, 1024, 8)

LEMMAS: Rules[Callable[[Proof, Node, Course], Course]] = Rules()
lemma = LEMMAS.register


class TooFarError(IrregularError):
    """A sample would be too large."""


@dataclass(frozen=True)
class Sample:
    """Tensors at two lengths past their onset. They come from the trace where that is long enough."""

    proof: Proof
    ruler: Ruler
    traced: bool

    def values(self, name: str) -> Pair:
        if self.traced:
            short, long, _ = self.proof.trace.probes(name)
            return short, long
        short, long = (self.proof.at(name, self.ruler.length + more) for more in (0, self.ruler.stride))
        return short, long

    def shapes(self, name: str) -> np.ndarray:
        """As `[2, rank]`."""
        shapes = self.proof.trace.shapes[name][:2] if self.traced else [x.shape for x in self.values(name)]
        return np.array(shapes, np.int64).reshape(2, -1)


class Proof:
    """The courses of one trace's tensors, worked out when they are asked for."""

    def __init__(self, trace: Trace) -> None:
        self.trace, self._producers = trace, trace.offline.producers
        span = trace.hops[2] - trace.hops[0]
        growths = (trace.probes(name)[2] - trace.probes(name)[0] for name in trace.lengths)
        self.tick_hops = Fraction(span, math.gcd(*(int(size) for growth in growths for size in growth.flat)) or span)
        self.unit_ticks = (trace.hops[1] - trace.hops[0]) / self.tick_hops
        self.first_tick = math.ceil(trace.hops[0] / self.tick_hops)  # the shortest traced length
        self._spare = 8 * max((x.size for x in trace.offline.weights.values()), default=0)  # any table can be read
        self.course, self.extent = cache(self._course), cache(self._extent)
        self.drifts, self._timed_sources = cache(self._drifts), cache(self._find_timed_sources)

    def hops(self, ticks: int) -> int:
        return math.ceil(ticks * self.tick_hops)

    def period_hops(self, course: Course) -> int:
        return (course.period * self.tick_hops).numerator

    def rate(self, name: str, axis: int) -> Fraction:
        """Steps a tick."""
        return self.trace.growth(name, axis) * self.tick_hops

    def is_traced(self, course: Course) -> bool:
        """Whether the trace shows all that a shape or a length of this course does."""
        return not course.curve and course.onset <= self.first_tick and self.unit_ticks % course.period == 0

    def is_fixed(self, name: str) -> bool:
        """Whether its shape is the same at every length."""
        if name not in self.trace.shapes:  # a sequence, or an omitted operand
            return name not in self._producers or all(map(self.is_fixed, self._producers[name].inputs))
        return not self.trace.time_axes(name) and self.is_traced(self.extent(name))

    def _course(self, name: str) -> Course:
        node = self._producers.get(name)
        if node is None or self.trace.is_data(name):
            return Course()
        if node.op in MEASURES:
            extent, is_area = self.extent(node.inputs[0]), len(self.trace.time_axes(node.inputs[0])) > 1
            return extent.curved(node) if is_area and node.op == "Size" else replace(extent, drifts=EVERYWHERE)
        operands = [self.course(operand) for operand in node.inputs]
        sizing = SIZING.get(node.op, ())
        given = joined(replace(x, drifts=frozenset()) if i in sizing else x for i, x in enumerate(operands))
        if not any(self.drifts(x) or not self.is_fixed(x) for x in node.inputs if x):
            return replace(given, drifts=frozenset())
        try:
            if node.op not in LEMMAS or any(x not in self.trace.shapes for x in (*node.inputs, name) if x):
                raise IrregularError
            if self.trace.time_axes(name) and self._reads_a_remainder(node):
                raise IrregularError
            found = LEMMAS[node.op](self, node, given)
        except IrregularError:
            return given.curved(node)
        except (BweError, ValueError):
            # Past the end of a table the graph does not run, so there is nothing left to prove.
            return replace(given, drifts=frozenset()) if given.stored and not given.curve else given.curved(node)
        if found.curve:
            return found
        rates = (self.rate(name, axis) * found.period for axis in self.trace.time_axes(name))
        return found.slowed(math.lcm(*(rate.denominator for rate in rates)), node)

    def _reads_a_remainder(self, node: Node) -> bool:
        """Whether its values follow, say, `length % 7`. Every sample would catch that at the same point."""
        ends = {"Pad": (), "Range": (1,), "Slice": (2,)}.get(node.op, SIZING.get(node.op, ()))
        values = (name for index, name in enumerate(node.inputs) if name and index not in ends)
        periods = (self.period_hops(self.course(name)) for name in values if not self.trace.time_axes(name))
        return max(periods, default=1) > self.period_hops(Course())  # a tick is several hops if the hop is too short

    def _extent(self, name: str) -> Course:
        """The course of a tensor's shape."""
        node = self._producers.get(name)
        if node is None or self.trace.is_data(name) or node.op in MEASURES:
            return Course()
        if node.op in _SIZED_BY_VALUES:
            return self.course(name)
        found = joined(map(self.extent, node.inputs))
        if node.op not in SIZING and "strides" not in node.attrs:
            return found
        bounds = [self.course(node.input(index)).curve for index in SIZING.get(node.op, ())]
        # The sizes of a Reshape, such as the square of the length, only share out elements that are there.
        curve = found.curve or (None if node.op == "Reshape" else next(filter(None, bounds), None))
        return replace(self.course(name), curve=curve, drifts=frozenset())

    def _drifts(self, name: str) -> frozenset[str]:
        """The kinds of gap along which a tensor does drift, where its course only says that it may."""
        course = self.course(name)
        if course.curve or not course.drifts:
            return course.drifts
        try:
            sample = self.sample([name])
            return sample.ruler.drifts(sample.values(name))
        except (IrregularError, BweError):
            return course.drifts

    def sample(self, names: Sequence[str], shaped: Iterable[str] = ()) -> Sample:
        """For the values of `names`, which must be regular, and the shapes of `shaped`."""
        course = joined([*map(self.course, names), *map(self.extent, shaped)])
        if course.curve:
            raise IrregularError
        if self.is_traced(course) and all(map(self.is_fixed, names)) and self.unit_ticks.denominator == 1:
            return Sample(self, Ruler(course, self.first_tick, int(self.unit_ticks)), True)
        axes = max([len(self.trace.time_axes(name)) for name in names], default=0)
        axes = max(axes, not all(map(self.is_fixed, names)))
        rates = [self.rate(name, axis) for name in names for axis in self.trace.time_axes(name)]
        baseline = _BASELINE_STEPS[min(axes, 2)] / max([*map(abs, rates), Fraction(1)])
        # Long enough for all the gaps to be past their onsets at once.
        gaps = [course.onset, *[course.onset, course.lag][:axes]]
        length = self.first_tick + sum(-(-gap // course.period) + 1 for gap in gaps) * course.period
        return Sample(self, Ruler(course, length, math.ceil(baseline / course.period) * course.period), False)

    def at(self, name: str, ticks: int) -> np.ndarray:
        return self.over(name, self._hops_at(ticks))

    def _hops_at(self, ticks: int) -> Fraction:
        return self.trace.hops[0] + (ticks - self.first_tick) * self.tick_hops

    def over(self, name: str, hops: int | Fraction, most_elements: int = _MOST_ELEMENTS) -> np.ndarray:
        """`Trace.position`, unless a tensor on the way would be too large."""
        sizes = (math.prod(self.trace.shape_at(source, hops)) for source in self._timed_sources(name))
        if hops > self.trace.hops[2] and (hops > _MOST_HOPS or max(sizes, default=0) > most_elements + self._spare):
            raise TooFarError
        return self.trace.position(name, hops)

    def _find_timed_sources(self, name: str) -> list[str]:
        _, needed = ancestors(self.trace.offline.nodes, [name], self.trace.lengths)
        return [source for source in needed if source in self.trace.shapes and self.trace.time_axes(source)]

    def whole(
        self, names: Sequence[str], course: Course, hops: int | Fraction, most_elements: int = _MOST_ELEMENTS
    ) -> tuple[Fraction, Values]:
        """Tensors over `hops` hops, or over the most that a stored table gives them; and that number."""
        ticks = {(turn // course.period + side) * course.period for turn in course.turns for side in range(-2, 2)}
        ends, has_ended = {*map(self._hops_at, ticks), *map(Fraction, self.trace.hops)}, False
        shorter = sorted((end for end in ends if course.stored and 0 < end < hops), reverse=True)
        for count in (Fraction(hops), *shorter):
            try:
                values = {name: self.over(name, count, most_elements) for name in names}
            except TooFarError:
                continue
            except BweError:
                values = None
            if values is not None and all(x.shape == self.trace.shape_at(n, count) for n, x in values.items()):
                if count == hops or has_ended:
                    return count, values
                break
            has_ended = True
        raise IrregularError

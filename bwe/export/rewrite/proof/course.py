"""What is known about a tensor that depends on position or length, for inputs of every length.

An element lies among *gaps*: from the start of the input to its step, from there to the end, and, with two time axes,
the lag between its two steps. A tensor with no time axis has one gap, the length. Gaps are counted in *ticks*, the
least by which the input can grow. A tensor is *regular* if, wherever a gap is past the tensor's onset, widening it by
a period adds a fixed amount, its *drift*, to each element. Then a sample that covers onset and period shows everything.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import reduce
from itertools import combinations

import numpy as np

from bwe.graph.editable import Node

POSITION, LAG = "position", "lag"  # the kinds of gap; the length counts as a position
EVERYWHERE = frozenset([POSITION, LAG])
_MOST_TURNS = 8  # that one operator adds
_LONGEST_PERIOD_TICKS = 2**40

Pair = tuple[np.ndarray, np.ndarray]  # one tensor at a length, and at a longer one


@dataclass(frozen=True)
class Course:
    """`turns` are the positions or lengths at which the tensor may change its ways, and `lag` is the onset in lag.

    It may drift along the kinds of gap in `drifts`. If `curve` is set, that node made it irregular along those. If
    `stored`, it reads a table, and the graph may not run past the table's end. `cause` set its furthest feature.
    """

    turns: frozenset[int] = frozenset()
    lag: int = 0
    period: int = 1
    drifts: frozenset[str] = frozenset()
    curve: Node | None = None
    stored: bool = False
    cause: Node | None = None

    @property
    def onset(self) -> int:
        return max(self.turns, default=0)

    @property
    def reach(self) -> int:
        """How wide a gap must get to show all that it does."""
        return max(self.onset, self.lag) + self.period

    def __or__(self, other: Course) -> Course:
        return Course(
            self.turns | other.turns,
            max(self.lag, other.lag),
            math.lcm(self.period, other.period),
            self.drifts | other.drifts,
            self.curve or other.curve,
            self.stored or other.stored,
            max(self, other, key=lambda course: course.reach).cause,
        )

    def shifted(self, ticks: float | Fraction, node: Node) -> Course:
        """After `node` has moved steps by up to `ticks`."""
        ticks = math.ceil(ticks)
        return self | Course(frozenset([self.onset + ticks]), self.lag + ticks, cause=node) if ticks else self

    def slowed(self, factor: int, node: Node) -> Course:
        return self | Course(period=self.period * factor, cause=node) if factor > 1 else self

    def curved(self, node: Node, drifts: frozenset[str] = EVERYWHERE) -> Course:
        return replace(self, curve=self.curve or node, drifts=drifts)


def joined(courses: Iterable[Course]) -> Course:
    return reduce(Course.__or__, courses, Course())


class IrregularError(Exception):
    """A tensor cannot be shown to be regular."""


@dataclass(frozen=True)
class Widening:
    """What widening one gap does to each element: `change`, which is zero where it says nothing about wide gaps."""

    kind: str
    gap: np.ndarray
    change: np.ndarray
    noise: np.ndarray  # the rounding error in `change`


@dataclass(frozen=True)
class Ruler:
    """Measures tensors of one `course` over `length` ticks and over `stride` more, a multiple of the period."""

    course: Course
    length: int
    stride: int

    def widenings(self, first: Pair, second: Pair | None = None) -> Iterator[Widening]:
        """Those of `first - second`, one for each gap along which it changes."""
        pairs = [first] if second is None else [first, second]
        short, long = (np.broadcast_shapes(*(pair[index].shape for pair in pairs)) for index in (0, 1))
        if len(short) != len(long) or any(a > b for a, b in zip(short, long, strict=True)):
            raise IrregularError
        axes = [axis for axis in range(-len(short), 0) if short[axis] != long[axis]]
        rates = {axis: (long[axis] - short[axis]) / self.stride for axis in axes}
        places = {axis: np.arange(short[axis]).reshape(-1, *[1] * (-axis - 1)) / rates[axis] for axis in axes}
        left = {axis: places[axis][::-1] for axis in axes}
        # The longer input has its extra ticks inside one gap, so the axes whose steps lie after that gap have moved.
        for moved in (set(chosen) for count in range(len(axes) + 1) for chosen in combinations(axes, count)):
            changes = [_change(pair, moved) for pair in pairs]
            change = changes[0] if second is None else changes[0] - changes[1]
            noise = np.asarray(sum(_noise(pair, own, axes) for pair, own in zip(pairs, changes, strict=True)))
            if not (is_real := abs(change) > noise).any():
                continue
            still = set(axes) - moved
            margins = [*(places[axis] for axis in moved), *(left[axis] for axis in still)]
            gap = reduce(np.minimum, margins) if axes else np.array(float(self.length))
            kind, is_real = POSITION, is_real & (gap >= self.course.onset)
            if moved and still:
                gap = reduce(np.minimum, (places[late] - places[early] for late in moved for early in still))
                kind, is_real = LAG, is_real & (gap >= self.course.lag) & (gap > 0)
            yield Widening(kind, gap, change * is_real, noise)

    def drifts(self, values: Pair) -> frozenset[str]:
        kinds = frozenset(widening.kind for widening in self.widenings(values) if widening.change.any())
        # Once it is broadcast against a second time axis, a drift in position is one in lag too.
        return EVERYWHERE if POSITION in kinds else kinds

    def crossings(self, first: Pair, second: Pair, node: Node) -> Course:
        """The onsets past which `first - second` keeps its sign, however wide the gaps get."""
        with np.errstate(invalid="ignore"):
            difference = np.subtract(first[0], second[0], dtype=np.float64)
        finite = np.isfinite(difference)
        above, below = finite & (difference >= 0), finite & (difference <= 0)
        rising = falling = np.zeros((), bool)
        found: dict[str, list[float]] = {POSITION: [], LAG: []}
        for widening in self.widenings(first, second):
            change, rises, falls = widening.change, widening.change > 0, widening.change < 0
            rising, falling = rising | rises, falling | falls
            if (nearing := (rises & below) | (falls & above)).any():
                ticks = abs(difference[nearing] / change[nearing]) * self.stride
                ends = np.unique(np.floor(np.broadcast_to(widening.gap, change.shape)[nearing] + ticks + 1e-6) + 1)
                found[widening.kind] += (ends if len(ends) <= _MOST_TURNS else ends[[0, -1]]).tolist()
        if (rising & falling).any():  # as in `step < length / 2`: one gap can always undo another
            raise IrregularError
        return Course(frozenset(map(int, found[POSITION])), int(max(found[LAG], default=0)), cause=node)

    def periods_to_whole(self, values: Pair, divisor: np.ndarray) -> int:
        """After how many periods `values / divisor` has drifted by whole numbers."""
        count = 1
        for widening in self.widenings(values):
            scale = self.course.period / self.stride / np.where(divisor == 0, 1, divisor).astype(np.float64)
            paces, errors = np.broadcast_arrays(abs(widening.change * scale), abs(widening.noise * scale))
            errors = np.minimum(errors, 1e-3 * paces) + 1e-12 * paces
            while (uneven := abs(paces * count - np.round(paces * count)) > errors * count).any():
                count *= _denominator(float(paces[uneven][0]) * count, float(errors[uneven][0]) * count)
                if count > _LONGEST_PERIOD_TICKS:
                    raise IrregularError
        return count


def _change(values: Pair, moved: set[int]) -> np.ndarray:
    short, long = values
    same = (slice(size - own, None) if axis in moved else slice(own) for axis, own, size in _sizes(short, long))
    with np.errstate(invalid="ignore"):
        change = np.subtract(long[tuple(same)], short, dtype=np.float64)
    return np.nan_to_num(change, posinf=0, neginf=0) if short.dtype.kind == "f" else change


def _sizes(short: np.ndarray, long: np.ndarray) -> Iterator[tuple[int, int, int]]:
    return zip(range(-short.ndim, 0), short.shape, long.shape, strict=True)


def _noise(values: Pair, change: np.ndarray, axes: list[int]) -> np.ndarray:
    """For each column, a few roundings of the largest value that changed."""
    if values[0].dtype.kind != "f":
        return np.zeros(())
    sizes = np.where(change != 0, abs(values[0]) + abs(change), 0)
    largest = sizes.max(tuple(axis for axis in axes if sizes.ndim >= -axis), keepdims=True, initial=0)
    return 4 * float(np.finfo(values[0].dtype).eps) * largest


def _denominator(value: float, error: float) -> int:
    """That of a simple fraction, not a whole number, within `error` of `value`."""
    near = (Fraction(value).limit_denominator(2**power) for power in range(1, 64))
    return next((x.denominator for x in near if x.denominator > 1 and abs(x - value) <= error), _LONGEST_PERIOD_TICKS)

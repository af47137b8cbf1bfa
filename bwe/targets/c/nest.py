"""A scheduled kernel: its loops, and the tile of values that fills the registers."""

from __future__ import annotations

from dataclasses import dataclass

from bwe.targets.c.codelets import Codelet
from bwe.targets.c.expression import Expr, View


@dataclass(frozen=True, eq=False)
class Loop:
    size: int
    strides: tuple[int, ...]  # in elements, for each access
    reduces: bool = False

    def blocks(self, count: int, length: int) -> Loop:
        return Loop(count, tuple(stride * length for stride in self.strides), self.reduces)


@dataclass(frozen=True)
class Nest:
    """A kernel, or part of one, as C loops (`outer`, then `inner`) around a tile of `taps` x `rows` x `lanes`.

    `lanes` is covered by vectors of `width`; the last one overlaps its neighbour rather than overrun.
    `accesses` holds the output, then one view for each of `expr.views()`; their strides are in the loops.
    """

    expr: Expr
    accesses: tuple[View, ...]
    outer: tuple[Loop, ...]
    inner: tuple[Loop, ...]
    taps: Loop
    rows: Loop
    lanes: Loop
    width: int
    chains: int = 1  # sums that take turns over the taps
    row_width: int = 1  # when lanes are reduced, the rows' results form vectors of this width
    codelet: Codelet | None = None  # makes the rows from the taps, in place of a constant factor of the reduction

    def shares(self, slot: int) -> bool:
        """Whether several of the tile's rows use the same elements of an operand."""
        return self.rows.size > 1 and not self.codelet and self.rows.strides[slot] in (0, self.taps.strides[slot])

    def transposes(self, slot: int) -> bool:
        """Whether an operand's lanes are scattered, but its rows make it a square block of whole vectors."""
        square = self.rows.size == self.width > 1 and not self.lanes.reduces and not self.codelet
        return square and slot > 0 and self.rows.strides[slot] == 1 and self.lanes.strides[slot] not in (0, 1)

"""Loop scheduling: which axis fills the vectors, and which tile fills the registers."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from bwe.targets.c.codelets import find_codelet, operations
from bwe.targets.c.expression import BOOL, FLOAT, PAIR, QUAD, SCALAR_OPERATIONS, Expr, Kernel, Role, View
from bwe.targets.c.nest import Loop, Nest
from bwe.targets.c.packing import gathered, packed, repackable
from bwe.targets.c.target import Target

VECTOR_DTYPES = {np.dtype(name) for name in ("float32", "float16", "int16", "int8", "uint8")} | {QUAD, PAIR}
# The numbers in this file only rank tilings, every one of which computes the same. Those that do not follow from how
# processors are built are round estimates, which `python -m benchmarks` can judge.
_UNROLLED_TAPS = 9  # a 3 x 3 kernel, and any shorter one, runs without a loop
_UNROLLED_OPERATIONS = 24  # in a loop's body: enough to hide its counting, and few enough for the instruction cache
_TALLEST_TILE = 12  # rows, each with an address: x86-64 has 16 integer registers
_ROWS_OF_RUNS = 4  # 16-bit sums use up weights faster than they come, unless each serves so many rows at once
_CHAINS = 8  # independent sums that hide a multiply-add's latency on two pipes
_LATENCY_CYCLES = 4  # of a multiply-add, on recent x86 and Arm cores
_L1_BYTES = 32768  # the smallest data cache among them
_L2_BYTES_A_CYCLE = 12  # an estimate of what the next cache sustains, well under its peak of 32 or 64


def schedule(kernel: Kernel, target: Target) -> list[Nest]:
    """The nests that together compute `kernel`."""
    planner = _Planner(kernel, target)
    nests = min(planner.candidates(), key=lambda candidate: sum(map(planner.cycles, candidate)))
    return [packed(nest, target) for nest in nests]


class _Planner:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.expr, self.target = kernel.expr, target
        self.reduction = kernel.expr.reduction()
        views = kernel.expr.views()
        self.slot = {view: slot for slot, view in enumerate(views, 1)}
        self.body = self.reduction.args[0] if self.reduction else kernel.expr
        self.body_slots = [self.slot[view] for view in self.body.views()]
        self.body_cost = max(self.body.cost(), 1)
        self.accesses, loops = _merged_loops(kernel, [kernel.out, *views])
        self.fixed = [repackable(view, kernel.expr) for view in (kernel.out, *views)]
        self.free = [loop for loop in loops if not loop.reduces]
        self.reduced = [loop for loop in loops if loop.reduces]
        self.largest = max(self.body_slots or [0], key=lambda slot: self.accesses[slot].buffer.nbytes)
        self.unit = Loop(1, (0,) * len(self.accesses))

    def _vectorises(self, loop: Loop, root: Expr) -> bool:
        """Whether everything under `root` that changes along `loop` has a vector form."""
        if not loop.reduces and self.accesses[0].buffer.dtype not in VECTOR_DTYPES:
            return False
        for node in root.nodes():
            scalar = node.kind not in (FLOAT, BOOL) or node.op in SCALAR_OPERATIONS
            scalar |= node.view is not None and node.view.buffer.dtype not in VECTOR_DTYPES
            if scalar and any(loop.strides[self.slot[view]] for view in node.views()):
                return False
        return root.kind in (FLOAT, BOOL)

    def _width(self, size: int) -> int:
        return next((width for width in (16, 8, 4) if width <= min(size, self.target.lanes)), 1)

    def candidates(self) -> Iterator[list[Nest]]:
        vectors = [loop for loop in self.free if loop.size >= 4 and self._vectorises(loop, self.expr)]
        for loop in vectors:
            yield from self._across(loop, self._width(loop.size))
            yield from self._as_codelet(loop, self._width(loop.size))
        if not any(loop.strides[0] == 1 for loop in vectors) and not (vectors and self.body.op == "dot"):
            yield from self._across(self.free[-1] if self.free else self.unit, 1)
        for loop in self.reduced:
            if loop.size >= 4 and self.body.op != "dot" and self._vectorises(loop, self.body):
                yield from self._along(loop)

    def _across(self, lanes: Loop, width: int) -> Iterator[list[Nest]]:
        """Tilings in which each lane computes its own output."""
        vectors = math.ceil(lanes.size / width)
        others = [loop for loop in self.free if loop is not lanes]
        if not self.reduction:
            most = 1 if width == 1 else max(1, min(4, _UNROLLED_OPERATIONS // self.body_cost))
            count = next(n for n in range(most, 0, -1) if vectors % n == 0) if vectors > max(most, 2) else vectors
            yield self._tiled(lanes, width, count, self.unit, 1)
            for rows in others:
                side = min(width, self._width(rows.size))
                if side > 1 and self.body_cost <= 4 and any(rows.strides[slot] == 1 for slot in self.body_slots):
                    yield self._tiled(lanes, side, 1, rows, side)
            return
        # A quarter of the registers is left for operands, and nearly all for a body that has values of its own.
        budget = self.target.registers * 3 // 4 if width > 1 and self.body_cost <= 2 else 4
        product = self.body.dot in ("dotw", "dotr")  # has a register until it is added
        for rows in others or [self.unit]:
            for count in _tile_sizes(vectors, budget):
                fitting = (n for n in _tile_sizes(rows.size, budget // count) if n <= _TALLEST_TILE)
                for height in sorted(fitting)[-3:]:
                    starves = self.body.dot == "dotr" and height < min(rows.size, _ROWS_OF_RUNS)
                    if count * height + min(count, height) + product < self.target.registers and not starves:
                        yield self._tiled(lanes, width, count, rows, height)

    def _tiled(self, lanes: Loop, width: int, count: int, rows: Loop, height: int) -> list[Nest]:
        others = tuple(loop for loop in self.free if loop is not lanes and loop is not rows)
        nests = []
        for lane_start, lane_blocks, lane_tile in _cut(lanes, count * width, width):
            for row_start, row_blocks, row_tile in _cut(rows, height, 1 if self.reduction else height):
                inner, taps, chains = self._taps(row_tile, row_tile.size * math.ceil(lane_tile.size / width))
                # A matrix product keeps a panel of weights near while rows pass; anything else walks memory in order.
                outer = (*others, lane_blocks, row_blocks)
                if not self.reduction or all(lanes.strides[slot] for slot in self.body_slots):
                    outer = tuple(sorted(outer, key=lambda loop: (self._rereads(loop), -abs(loop.strides[0]))))
                accesses = _advanced(_advanced(self.accesses, lanes, lane_start), rows, row_start)
                nests.append(Nest(self.expr, accesses, outer, inner, taps, row_tile, lane_tile, width, chains))
        return nests

    def _as_codelet(self, lanes: Loop, width: int) -> Iterator[list[Nest]]:
        """The product with a small matrix as straight-line code, in which each lane has inputs of its own."""
        reduction = self.reduction
        if not reduction or (reduction.op, self.body.op, len(self.reduced)) != ("reduce_add", "mul", 1):
            return
        (taps,), (signal, factor) = self.reduced, self.body.args
        if factor.view is None or not self.fixed[slot := self.slot[factor.view]] or lanes.strides[slot]:
            return
        varying = [loop for loop in self.free if loop.strides[slot]]
        if len(varying) != 1 or any(varying[0].strides[self.slot[view]] for view in signal.views()):
            return
        (rows,) = varying
        expr = self.expr.mapped(lambda node, args: args[0] if node is self.body else replace(node, args=args))
        matrix = replace(self.accesses[slot], strides=(rows.strides[slot], taps.strides[slot]))
        if factor.view in expr.views() or not (codelet := find_codelet(matrix.array((rows.size, taps.size)))):
            return
        slots = [0, *(self.slot[view] for view in expr.views())]
        nests = []
        for start, blocks, tile in _cut(lanes, width, width):
            accesses = _advanced(self.accesses, lanes, start)
            loops = (*(loop for loop in self.free if loop is not lanes and loop is not rows), blocks, taps, rows, tile)
            *outer, t, r, v = (replace(loop, strides=tuple(loop.strides[kept] for kept in slots)) for loop in loops)
            nests.append(
                Nest(expr, tuple(accesses[i] for i in slots), tuple(outer), (), t, r, v, width, codelet=codelet)
            )
        yield nests

    def _rereads(self, loop: Loop) -> bool:
        """Whether every turn of `loop` reads the same constants, and they outgrow the L1 cache."""
        same = (self.accesses[slot] for slot in self.body_slots if self.fixed[slot] and not loop.strides[slot])
        return sum(view.buffer.nbytes for view in same) > _L1_BYTES

    def _taps(self, rows: Loop, sums: int) -> tuple[tuple[Loop, ...], Loop, int]:
        """The reduction as (loops, unrolled taps, chains)."""
        if not self.reduced:
            return (), self.unit, 1
        *inner, last = self.reduced
        if self.body.dot == "dotr":  # the taps are one run
            (taps,) = self.body.extents
            blocks = [last.blocks(last.size // taps, taps)] if last.size > taps else []
            return (*inner, *blocks), replace(last, size=taps), 1
        if last.size <= _UNROLLED_TAPS and (last.size * sums <= _UNROLLED_OPERATIONS or any(self._slides(last, rows))):
            return tuple(inner), last, 1
        chains = next(n for n in (8, 4, 3, 2, 1) if last.size % n == 0 and (n == 1 or n * sums <= _CHAINS + 1))
        return (*inner, last.blocks(last.size // chains, chains)), replace(last, size=chains), chains

    def _slides(self, taps: Loop, rows: Loop) -> list[bool]:
        """For each operand, whether neighbouring rows read the same elements, as in a convolution."""
        return [rows.size > 1 and 0 != taps.strides[slot] == rows.strides[slot] for slot in self.body_slots]

    def _along(self, lanes: Loop) -> Iterator[list[Nest]]:
        """Tilings in which the lanes share a reduction, and are combined at its end."""
        inner = tuple(loop for loop in self.reduced if loop is not lanes)
        width = self._width(lanes.size)
        for rows in self.free or [self.unit]:
            others = tuple(loop for loop in self.free if loop is not rows)
            vector = self._vectorises(rows, self.expr)
            for height in (n for n in (8, 4, 2, 1) if n <= min(rows.size, width)):
                nests = []
                for start, blocks, tile in _cut(rows, height, 1):
                    row_width = tile.size if vector and tile.size in (4, 8) else 1
                    accesses = _advanced(self.accesses, rows, start)
                    outer = tuple(sorted((*others, blocks), key=lambda loop: -abs(loop.strides[self.largest])))
                    nests.append(Nest(self.expr, accesses, outer, inner, self.unit, tile, lanes, width, 1, row_width))
                yield nests

    def cycles(self, nest: Nest) -> float:
        """A rough time on a core that does two loads and two operations a cycle."""
        vectors = math.ceil(nest.lanes.size / nest.width)
        results = nest.rows.size * vectors

        def moves(slot: int) -> float:
            """Loads or stores of one access in a tile."""
            stride = nest.lanes.strides[slot]
            scattered = stride not in ((-1, 0, 1) if slot else (0, 1)) and (nest.codelet or not self.fixed[slot])
            each = (math.log2(nest.width) if nest.transposes(slot) else 2 * nest.width) if scattered else 1
            count = vectors * each if stride else 1
            return count * (nest.rows.size if nest.rows.strides[slot] else 1)

        tiles = math.prod(loop.size for loop in nest.outer)
        if nest.codelet:  # its values spill, and its code is long
            work: float = operations(nest.codelet) + nest.taps.size * (self.body_cost - 1)
            reads = nest.taps.size * sum(
                moves(slot) for slot in range(1, len(nest.accesses)) if not nest.rows.strides[slot]
            )
            return tiles * (work + reads) / 2 + tiles * moves(0) + self.target.nest_cycles + work
        loads = sum(
            moves(slot) * (1 + (nest.taps.size - 1) / nest.rows.size if slides else nest.taps.size)
            for slot, slides in zip(self.body_slots, self._slides(nest.taps, nest.rows), strict=True)
        )
        widened = sum(moves(slot) for slot in self.body_slots if self.accesses[slot].buffer.dtype == PAIR)
        work = (results * self.body_cost + widened / 2) * nest.taps.size
        latency = (
            _LATENCY_CYCLES * (vectors if nest.lanes.reduces else nest.taps.size / nest.chains) if nest.inner else 0
        )
        steps = math.prod(loop.size for loop in nest.inner)
        panel_bytes = 4 * nest.taps.size * nest.lanes.size
        # A panel that outgrows the L1 cache is fetched again for every tile of rows, so taller tiles pay.
        fetch = panel_bytes / _L2_BYTES_A_CYCLE if steps * panel_bytes > _L1_BYTES and len(self.free) > 1 else 0
        step = max(work / 2, loads / 2, latency, fetch) + loads / 8 + 0.5  # of equals, the fewer loads and turns
        if nest.lanes.reduces:
            finish = 1.5 * (nest.rows.size + math.log2(nest.width)) + nest.rows.size / nest.row_width
        else:
            finish = moves(0) + _LATENCY_CYCLES * bool(nest.inner)
        return tiles * (steps * step + finish) + self.target.nest_cycles + work / 2 + results


def _tile_sizes(total: int, most: int) -> list[int]:
    """The tile sizes worth trying: those that cut `total` into equal or nearly equal parts."""
    return sorted({math.ceil(total / math.ceil(total / size)) for size in range(1, min(total, most) + 1)})


def _cut(loop: Loop, length: int, least: int) -> Iterator[tuple[int, Loop, Loop]]:
    """Split `loop` into whole tiles of `length` and a rest of at least `least`, as (start, blocks, tile)."""
    count, rest = divmod(loop.size, length)
    if count:
        yield 0, loop.blocks(count, length), replace(loop, size=length)
    if rest:
        rest = max(rest, least)
        yield loop.size - rest, loop.blocks(1, 0), replace(loop, size=rest)


def _advanced(accesses: tuple[View, ...], loop: Loop, steps: int) -> tuple[View, ...]:
    if not steps:
        return accesses
    pairs = zip(accesses, loop.strides, strict=True)
    return tuple(View(view.buffer, view.offset + steps * stride, ()) for view, stride in pairs)


def _merged_loops(kernel: Kernel, accesses: list[View]) -> tuple[tuple[View, ...], list[Loop]]:
    """The kernel's axes, outermost first, with neighbours joined wherever every access allows."""
    reduction = kernel.expr.reduction()
    shape = kernel.shape + (reduction.extents if reduction else ())
    loops = [
        Loop(size, tuple(v.strides[axis] if axis < len(v.strides) else 0 for v in accesses), axis >= len(kernel.shape))
        for axis, size in enumerate(shape)
        if size != 1
    ]
    variables = [slot for slot, view in enumerate(accesses) if view.buffer.role is not Role.CONSTANT]
    loops.sort(key=lambda loop: (loop.reduces, [-abs(loop.strides[slot]) for slot in variables]))
    for slot, view in enumerate(accesses):
        if repackable(view, kernel.expr):
            accesses[slot], loops = gathered(view, slot, loops)
    merged: list[Loop] = []
    for loop in loops:
        if merged and merged[-1].reduces == loop.reduces and merged[-1].strides == loop.blocks(1, loop.size).strides:
            loop = replace(loop, size=loop.size * merged.pop().size)
        merged.append(loop)
    return tuple(accesses), merged

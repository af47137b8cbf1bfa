"""One stream's kernels, rewritten to advance a tile of several streams.

State and signals stay each stream's own, wherever they lie. Scratch belongs to the tile, in one of two layouts:

- *Interleaved*: element `i` of every stream is one run of memory, so the streams fill the vectors of every kernel,
  however small or scattered its own axes are. That suits a small network.
- *Side by side*: each stream has a copy. A product with large weights takes the streams as rows, and so reads those
  once, and the other kernels run for one stream after another.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from bwe.runtime.native import SMALLEST_TILE
from bwe.targets.c.expression import PAIR, QUAD, Buffer, Expr, Kernel, Role, View
from bwe.targets.c.layout import dense_strides
from bwe.targets.c.lower import Program
from bwe.targets.c.memory import Memory, aligned
from bwe.targets.c.target import Target

_L2_BYTES = 1 << 19  # the cache that an interleaved tile must not outgrow, on most x86 and Arm cores
_LARGE_WEIGHTS = 4096  # bytes; smaller ones stay in the L1 cache from one stream to the next
_FEW_USES = 4  # of a weight in one stream's hop; from there on, that stream alone fills a register tile
_MOST_BLOCKS = 8  # of one operand, that are worth a prefetch each
_LARGEST_TILE = 16  # streams; those left over run alone, so a larger tile would waste what it gains


@dataclass(frozen=True)
class Together:
    """A kernel whose first axis is the streams."""

    kernel: Kernel


@dataclass(frozen=True)
class InTurn:
    """One stream's kernel, run for each. Its scratch views are the first stream's."""

    kernel: Kernel

    def blocks(self) -> list[tuple[View, int]]:
        """The start and the bytes of each unbroken stretch of state that it uses, if those are few."""
        blocks = []
        for view in (x for x in (self.kernel.out, *self.kernel.expr.views()) if x.buffer.root()[0].role is Role.STATE):
            starts, count = [view.offset + _span(view, self.kernel)[0]], 1
            for stride, size in sorted(zip(map(abs, view.strides), _extents(self.kernel), strict=False)):
                if stride <= count:
                    count += stride * (size - 1)
                elif len(starts) <= _MOST_BLOCKS:
                    starts = [start + step * stride for start in starts for step in range(size)]
            if len(starts) <= _MOST_BLOCKS:
                blocks += [(View(view.buffer, start, ()), count * view.buffer.dtype.itemsize) for start in starts]
        return blocks


@dataclass(frozen=True)
class Move:
    """`count` words between each stream's `own` memory and the tile's interleaved scratch."""

    own: View
    scratch: View
    count: int
    inwards: bool


@dataclass(frozen=True)
class Pack:
    """Interleaved `codes` as interleaved `quads`, in which each stream has the four bytes that a dot product takes."""

    codes: View
    quads: View


Step = Together | InTurn | Move | Pack


def is_own(view: View) -> bool:
    """Whether this lies in a stream's own memory."""
    return view.buffer.root()[0].role in (Role.STATE, Role.SIGNAL)


def interleaved_streams(program: Program, memory: Memory, target: Target) -> int | None:
    """How many streams to interleave, if that suits. A dot product that reads a state needs that stream's layout."""
    if any(x.buffer.dtype == QUAD and is_own(x) for kernel in program.kernels for x in kernel.expr.views()):
        return None
    # With two vectors of streams, a product loads a weight for every two multiply-adds, which keeps them busy.
    sizes = (count for count in (2 * target.lanes, target.lanes) if SMALLEST_TILE <= count <= _LARGEST_TILE)
    return next((count for count in sizes if count * memory.size <= _L2_BYTES), None)


class Tile:
    """`steps` advance so many `streams`. `pitch` is the bytes between two streams' parts of a scratch buffer."""

    def __init__(self, program: Program, streams: int, interleaved: bool) -> None:
        self.interleaved, self.streams = interleaved, streams
        self.steps: list[Step] = []
        self.pitch: dict[Buffer, int] = {}
        self._buffers: dict[Buffer, Buffer] = {}
        self._quads: dict[Buffer, Buffer] = {}  # by one stream's codes
        self._staged: dict[tuple[Buffer, int, int], View] = {}  # by a stretch of own memory, its copy in scratch
        for kernel in program.kernels:
            self._add(kernel)
            written = kernel.out.buffer.root()[0]
            self._staged = {key: copy for key, copy in self._staged.items() if key[0].root()[0] is not written}

    def _add(self, kernel: Kernel) -> None:
        if self.interleaved and (move := self._move(kernel)):
            self.steps.append(move)
        elif (self.interleaved or _gains_as_rows(kernel)) and _can_stage(kernel):
            self._add_together(kernel)
        else:
            self.steps.append(InTurn(self._rewritten(kernel, together=False)))

    def _add_together(self, kernel: Kernel) -> None:
        """A kernel needs one stride from stream to stream, so what is their own goes by way of scratch."""
        staged = {}
        for view in filter(is_own, kernel.expr.views()):
            start, count = _span(view, kernel)
            if (key := (view.buffer, view.offset + start, count)) not in self._staged:
                self._staged[key] = copy = View(Buffer(count, view.buffer.dtype), 0, (1,))
                self._add_copy(copy, View(*key[:2], (1,)), (count,), _kind(view, kernel.expr))
            staged[view] = View(self._staged[key].buffer, -start, view.strides)
        out = kernel.out
        if is_own(out):
            start, count = _span(out, kernel)
            out = View(Buffer(count, out.buffer.dtype), -start, out.strides)
        inner = Kernel(out, kernel.shape, kernel.expr.with_views(lambda view: staged.get(view, view)))
        self.steps.append(Together(self._rewritten(inner, together=True)))
        if is_own(kernel.out):
            self._add_copy(kernel.out, out, kernel.shape, kernel.expr.kind)

    def _add_copy(self, to: View, source: View, shape: tuple[int, ...], kind: str) -> None:
        copy = Kernel(to, shape, Expr("load", kind, view=source))
        self.steps.append((self.interleaved and self._move(copy)) or InTurn(self._rewritten(copy, together=False)))

    def _move(self, kernel: Kernel) -> Move | None:
        """The kernel as a move, if all it does is copy one block of words into or out of a stream's own memory."""
        out, source = kernel.out, kernel.expr.view
        if not source or kernel.expr.args or source.buffer.dtype != out.buffer.dtype or out.buffer.dtype.itemsize != 4:
            return None
        own, scratch = (source, out) if is_own(source) else (out, source)
        order = sorted(range(len(kernel.shape)), key=lambda axis: -out.strides[axis])
        is_block = source.strides == out.strides == dense_strides(kernel.shape, order)
        if not is_block or not is_own(own) or scratch.buffer.root()[0].role is not Role.SCRATCH:
            return None
        return Move(own, self._view(scratch, together=False), math.prod(kernel.shape), own is source)

    def _rewritten(self, kernel: Kernel, together: bool) -> Kernel:
        def change(node: Expr, args: tuple[Expr, ...]) -> Expr:
            view = node.view and self._view(node.view, together)
            spread = self.interleaved and view and args and view.buffer.root()[0] in self.pitch
            value = node.value * self.streams if spread else node.value  # an index's stride
            return replace(node, args=args, view=view, value=value)

        shape = (self.streams, *kernel.shape) if together else kernel.shape
        return Kernel(self._view(kernel.out, together), shape, kernel.expr.mapped(change))

    def _view(self, view: View, together: bool) -> View:
        step = 0
        if self.interleaved and view.buffer.dtype == PAIR:
            view = replace(view, buffer=_widened(view.buffer))
        elif view.buffer.root()[0].role is Role.SCRATCH:
            packed = self.interleaved and view.buffer.dtype == QUAD
            buffer = self._packed(view.buffer) if packed else self._buffer(view.buffer)
            scale = self.streams if self.interleaved else 1
            view = View(buffer, view.offset * scale, tuple(stride * scale for stride in view.strides))
            step = self.pitch[buffer.root()[0]] // buffer.dtype.itemsize
        return replace(view, strides=(step, *view.strides)) if together else view

    def _packed(self, quads: Buffer) -> Buffer:
        """The tile's counterpart of one stream's codes, read in fours. It is filled just before its first use."""
        assert quads.home is not None
        codes = quads.home[0]
        if codes not in self._quads:
            self._quads[codes] = packed = Buffer(quads.size * self.streams, QUAD)
            self.pitch[packed] = QUAD.itemsize
            self.steps.append(Pack(View(self._buffer(codes), 0, ()), View(packed, 0, ())))
        return self._quads[codes]

    def _buffer(self, buffer: Buffer) -> Buffer:
        """The tile's counterpart of one stream's scratch buffer."""
        if buffer not in self._buffers:
            itemsize = buffer.dtype.itemsize
            self._buffers[buffer] = tiled = Buffer(aligned(buffer.nbytes) // itemsize * self.streams, buffer.dtype)
            if buffer.home:
                tiled.home = self._buffer(buffer.home[0]), buffer.home[1] * (self.streams if self.interleaved else 1)
            else:
                self.pitch[tiled] = itemsize if self.interleaved else aligned(buffer.nbytes)
        return self._buffers[buffer]


def _widened(pairs: Buffer) -> Buffer:
    """Weights in the 16 bits that they are multiplied in, since a load that fills every lane cannot also widen."""
    assert pairs.data is not None
    return Buffer.holding(pairs.data.view(np.int8).astype(np.int16).view(QUAD))


def _extents(kernel: Kernel) -> tuple[int, ...]:
    reduction = kernel.expr.reduction()
    return kernel.shape + (reduction.extents if reduction else ())


def _span(view: View, kernel: Kernel) -> tuple[int, int]:
    """Where the elements that `kernel` reaches through `view` start, from its offset, and how far they stretch."""
    reaches = [stride * (size - 1) for stride, size in zip(view.strides, _extents(kernel), strict=False)]
    return sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))


def _kind(view: View, expr: Expr) -> str:
    return next(node.kind for node in expr.nodes() if node.view == view)


def _can_stage(kernel: Kernel) -> bool:
    """Whether the kernel's part of a stream's own memory is known now, and takes less to copy than to work on."""
    if any(node.view and node.args and is_own(node.view) for node in kernel.expr.nodes()):
        return False
    own = list(filter(is_own, (kernel.out, *kernel.expr.views())))
    if any(view.buffer.dtype == QUAD for view in own):
        return False
    work = math.prod(_extents(kernel)) * kernel.expr.cost()
    return sum(_span(view, kernel)[1] for view in own) <= work


def _gains_as_rows(kernel: Kernel) -> bool:
    """Whether it reads each of many weights only a few times, and less than that of a stream's own memory."""
    if not (reduction := kernel.expr.reduction()):
        return False
    extents = _extents(kernel)
    own_bytes = sum(_span(view, kernel)[1] * view.buffer.dtype.itemsize for view in filter(is_own, kernel.expr.views()))
    for view in reduction.args[0].views():
        count = math.prod(size for size, stride in zip(extents, view.strides, strict=True) if stride)
        is_large = count * view.buffer.dtype.itemsize >= max(_LARGE_WEIGHTS, own_bytes)
        if view.buffer.role is Role.CONSTANT and is_large and math.prod(extents) < _FEW_USES * count:
            return True
    return False

"""Lazy tensors. Moving data changes only strides, arithmetic builds an expression, and a kernel is made on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bwe.targets.c.expression import BOOL, DTYPES, FLOAT, Buffer, Expr, Kernel, Role, Shape, View, kind_of
from bwe.targets.c.layout import dense_strides, natural_order, reshape_groups

_COMPARISONS = {"less", "less_equal", "equal"}
# What follows a reduction is repeated for every register of its tile, so only a little may be fused there.
_EPILOGUE_COST = 4
_FUSED_COST = 120


def _operator(op: str, reflected: bool = False) -> Callable[[Tensor, Tensor | float], Tensor]:
    return lambda this, other: apply(op, other, this) if reflected else apply(op, this, other)


@dataclass(eq=False)
class Tensor:
    """A shape, and the expression that gives the element at any index in it."""

    shape: Shape
    expr: Expr

    @staticmethod
    def constant(value: np.ndarray | float, kind: str | None = None, dtype: np.dtype | None = None) -> Tensor:
        """`dtype` stores the values in another type than their kind's."""
        array = np.asarray(value)
        kind = kind or kind_of(array.dtype)
        data = np.asarray(array, dtype or DTYPES[kind])
        if data.size == 1:
            return Tensor(array.shape, Expr("literal", kind, value=data.item()))
        return Tensor.of(Buffer.holding(data), array.shape, kind)

    @staticmethod
    def of(buffer: Buffer, shape: Shape, kind: str, order: Sequence[int] | None = None) -> Tensor:
        return Tensor(shape, Expr("load", kind, view=View(buffer, 0, dense_strides(shape, order))))

    @staticmethod
    def empty(shape: Shape, kind: str, order: Sequence[int], dtype: np.dtype | None = None) -> Tensor:
        return Tensor.of(Buffer(math.prod(shape), dtype or DTYPES[kind]), shape, kind, order)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return self.expr.kind

    @property
    def view(self) -> View:
        assert self.expr.view is not None and not self.expr.args
        return self.expr.view

    @property
    def value(self) -> np.ndarray | None:
        """The elements, if they are known now."""
        if self.expr.op == "literal":
            return np.broadcast_to(np.array(self.expr.value, DTYPES[self.kind]), self.shape)
        if self.expr.op == "dequantize":
            codes, zero, scale = (Tensor(self.shape, arg).value for arg in self.expr.args)
            return None if codes is None or zero is None or scale is None else (codes - zero) * scale
        if self.expr.args or self.view.buffer.role is not Role.CONSTANT:
            return None
        return self.view.array(self.shape)

    def order(self) -> list[int]:
        return natural_order(self.shape, self.expr)

    def stored(self) -> Tensor:
        """Compute the tensor once, here, so that using it costs a load. Quantised values stay narrow."""
        if self.expr.args and self.expr.op != "dequantize":
            self.expr = self.copy(self.order()).expr
        return self

    def copy(self, order: Sequence[int], dtype: np.dtype | None = None) -> Tensor:
        result = Tensor.empty(self.shape, self.kind, order, dtype)
        result.assign(self)
        return result

    def assign(self, source: Tensor) -> Kernel:
        """Add the kernel that writes `source` to this tensor's memory."""
        kernel = Kernel(self.view, self.shape, source.broadcast(self.shape).expr)
        if self.size:
            self.view.buffer.writers.append(kernel)
        return kernel

    def place(self, source: Tensor) -> None:
        """Like `assign`, but where the layouts agree, whatever computed `source` now writes here instead."""
        if source.expr.op == "load" and not source.expr.args:
            here, there = self.view, source.view
            buffer = there.buffer
            whole = there.offset == 0 and there.strides == dense_strides(self.shape, source.order())
            movable = buffer.role is Role.SCRATCH and not buffer.home and buffer.size == self.size
            if whole and movable and there.strides == here.strides and buffer.dtype == here.buffer.dtype:
                buffer.home = here.buffer, here.offset * buffer.dtype.itemsize
                here.buffer.writers += buffer.writers
                return
        self.assign(source)

    def _restride(self, shape: Shape, change: Callable[[Shape], tuple[int, Sequence[int]]]) -> Tensor:
        def move(view: View) -> View:
            offset, strides = change(view.strides[: self.rank])
            strides = tuple(stride if size != 1 else 0 for stride, size in zip(strides, shape, strict=True))
            return View(view.buffer, view.offset + offset, strides + view.strides[self.rank :])

        return Tensor(shape, self.expr.with_views(move))

    def index(self, axes: Sequence[tuple[int, int | None, int]], starts: Mapping[int, int] | None = None) -> Tensor:
        """Any affine view. Each new axis is (length, the old axis that it walks or None, its step along that)."""
        shape = tuple(size for size, _, _ in axes)
        if math.prod(shape) > self.size or (math.prod(shape) < self.size and self.expr.reduction()):
            self.stored()

        def change(strides: Shape) -> tuple[int, list[int]]:
            offset = sum(strides[axis] * start for axis, start in (starts or {}).items())
            return offset, [0 if axis is None else strides[axis] * step for _, axis, step in axes]

        return self._restride(shape, change)

    def transpose(self, *axes: int) -> Tensor:
        return self.index([(self.shape[axis], axis, 1) for axis in axes])

    def move(self, source: int, destination: int) -> Tensor:
        axes = list(range(self.rank))
        axes.insert(destination % self.rank, axes.pop(source))
        return self.transpose(*axes)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Tensor:
        axis %= self.rank
        axes = [(count, old, step) if old == axis else (size, old, 1) for old, size in enumerate(self.shape)]
        return self.index(axes, {axis: start})

    def split(self, axis: int, parts: int) -> list[Tensor]:
        size = self.shape[axis] // parts
        return [self.slice(axis, part * size, size) for part in range(parts)]

    def __getitem__(self, position: int) -> Tensor:
        return self.slice(0, position, 1).reshape(*self.shape[1:])

    def broadcast(self, shape: Shape) -> Tensor:
        if shape == self.shape:
            return self
        added = len(shape) - self.rank
        return self.index([(size, axis - added if axis >= added else None, 1) for axis, size in enumerate(shape)])

    def reshape(self, *sizes: int) -> Tensor:
        rest = math.prod(size for size in sizes if size != -1)
        shape = tuple(self.size // max(rest, 1) if size == -1 else size for size in sizes)
        if math.prod(shape) != self.size:
            raise ValueError(f"cannot reshape {self.shape} to {shape}")
        if not self.size:
            return Tensor.constant(np.zeros(shape), self.kind)
        groups = reshape_groups(self.shape, shape)
        merged = [pair for before, _ in groups for pair in pairwise(before)]
        if any(v.strides[a] != v.strides[b] * self.shape[b] for v in self.expr.views() for a, b in merged):
            if (value := self.value) is not None:
                return Tensor.constant(value.reshape(shape), self.kind, value.dtype)
            # Make each merged run contiguous, and otherwise keep the layout.
            depth = self.order().index
            runs = sorted((before for before, _ in groups), key=lambda run: max(map(depth, run)))
            units = [axis for axis, size in enumerate(self.shape) if size == 1]
            return self.copy(units + [axis for run in runs for axis in run]).reshape(*shape)

        def change(old: Shape) -> tuple[int, list[int]]:
            strides = [0] * len(shape)
            for before, after in groups:
                step = old[before[-1]]
                for axis in reversed(after):
                    strides[axis] = step
                    step *= shape[axis]
            return 0, strides

        return self._restride(shape, change)

    def cast(self, kind: str) -> Tensor:
        if kind == self.kind:
            return self
        if (value := self.value) is not None:
            return Tensor.constant(value != 0 if kind == BOOL else value, kind)
        if kind == BOOL:
            return 1 - apply("equal", self, 0)
        return Tensor(self.shape, Expr("cast", kind, (self.expr,)))

    def reduce(self, op: str, axes: Sequence[int]) -> Tensor:
        """Combine `axes` with `add`, `mul`, `max`, `min` or `dot`; they stay, with length 1."""
        axes = sorted(axis % self.rank for axis in axes)
        if all(self.shape[axis] == 1 for axis in axes) and op != "dot":
            return self
        if self.expr.reduction():
            self.stored()
        kept = [(1, None, 0) if axis in axes else (size, axis, 1) for axis, size in enumerate(self.shape)]
        body = self.index(kept + [(self.shape[axis], axis, 1) for axis in axes])
        expr = Expr(f"reduce_{op}", self.kind, (body.expr,), extents=body.shape[self.rank :])
        return Tensor(body.shape[: self.rank], expr)

    def mean(self, axes: Sequence[int]) -> Tensor:
        count = math.prod(self.shape[axis] for axis in axes)
        total = self.reduce("add", axes)
        return total * (1 / count) if self.kind == FLOAT else total / count

    __add__ = _operator("add")
    __sub__ = _operator("sub")
    __mul__ = _operator("mul")
    __truediv__ = _operator("div")
    __rsub__ = _operator("sub", reflected=True)
    __rtruediv__ = _operator("div", reflected=True)

    def __neg__(self) -> Tensor:
        return apply("neg", self)


def apply(op: str, *operands: Tensor | float) -> Tensor:
    """An elementwise operation, with broadcasting."""
    kind = [operand.kind for operand in operands if isinstance(operand, Tensor)][-1]
    tensors = [operand if isinstance(operand, Tensor) else Tensor.constant(operand, kind) for operand in operands]
    shape = np.broadcast_shapes(*(tensor.shape for tensor in tensors))
    for tensor in tensors:
        if tensor.size < math.prod(shape) or tensor.expr.cost() > _FUSED_COST // 2:
            tensor.stored()

    def build() -> Expr:
        args = tuple(tensor.broadcast(shape).expr for tensor in tensors)
        return Expr(op, BOOL if op in _COMPARISONS else kind, args)

    reducing = [tensor for tensor in tensors if tensor.expr.reduction()]
    for tensor in reducing[1:]:
        tensor.stored()
    expr = build()
    if reduction := expr.reduction():
        others = [arg for arg in expr.args if arg is not reduction]
        summed = op == "add" and reduction.op == "reduce_add" and len(reduction.args) == len(others) == 1
        if summed and not others[0].args:  # a bias starts the sum, which saves clearing it and adding afterwards
            return Tensor(shape, replace(reduction, args=(*reduction.args, *others)))
        if expr.cost() - reduction.cost() > _EPILOGUE_COST:
            reducing[0].stored()
            expr = build()
    return Tensor(shape, expr)


def concat(parts: Sequence[Tensor], axis: int, outermost: bool = False) -> Tensor:
    """Join `parts` in the layout of the largest; with `outermost`, each is one block of memory."""
    parts = [part for part in parts if part.size] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    largest = max(parts, key=lambda part: (part.value is None, part.size))
    axis %= largest.rank
    order = largest.order()
    if outermost or largest.shape[axis] == 1:
        order = [axis] + [other for other in order if other != axis]
    shape = (*largest.shape[:axis], sum(part.shape[axis] for part in parts), *largest.shape[axis + 1 :])
    whole, start = Tensor.empty(shape, largest.kind, order), 0
    for part in parts:
        whole.slice(axis, start, part.shape[axis]).place(part)
        start += part.shape[axis]
    return whole


def pad(tensor: Tensor, pads: Mapping[int, tuple[int, int]], fill: Tensor | float = 0) -> Tensor:
    """Add (before, after) elements to each axis in `pads`; a negative count removes them."""
    filler = fill.reshape() if isinstance(fill, Tensor) else Tensor.constant(fill, tensor.kind)
    for axis, (before, after) in pads.items():
        head, tail = (
            filler.broadcast((*tensor.shape[:axis], max(count, 0), *tensor.shape[axis + 1 :]))
            for count in (before, after)
        )
        tensor = concat([head, tensor, tail], axis)
        if before < 0 or after < 0:
            tensor = tensor.slice(axis, max(-before, 0), tensor.shape[axis] + min(before, 0) + min(after, 0))
    return tensor


def take(tensor: Tensor, axis: int, indices: Tensor) -> Tensor:
    """`tensor` with the index along `axis` replaced by `indices`, which has the same rank and is in range."""
    if tensor.stored().expr.op == "literal":
        return Tensor(indices.shape, tensor.expr)
    view = (tensor.copy(tensor.order()) if tensor.expr.args else tensor).view
    base = replace(view, strides=tuple(
        0 if other == axis or size == 1 else view.strides[other] for other, size in enumerate(indices.shape)
    ))  # fmt: skip
    if indices.expr.reduction():
        indices.stored()
    return Tensor(indices.shape, Expr("load", tensor.kind, (indices.expr,), base, view.strides[axis]))

"""Constants, laid out in the order in which a loop nest reads them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from bwe.targets.c.expression import Buffer, Expr, Role, View
from bwe.targets.c.layout import dense_strides
from bwe.targets.c.nest import Loop, Nest
from bwe.targets.c.target import Target

_NARROW_FROM = 256  # elements; in FP16 a smaller constant saves under eight cache lines, and still has to be widened


def repackable(view: View, expr: Expr) -> bool:
    """Constants may be laid out afresh, except tables that an index reaches into."""
    return view.buffer.role is Role.CONSTANT and not any(node.view == view and node.args for node in expr.nodes())


def gathered(view: View, slot: int, loops: list[Loop], narrow: bool = False) -> tuple[View, list[Loop]]:
    """A constant copied in the order in which `loops` read it, and those loops with its new strides."""
    shape = tuple(loop.size if loop.strides[slot] else 1 for loop in loops)
    strides = tuple(loop.strides[slot] for loop in loops)
    copies, key = view.buffer.copies, (view.offset, shape, strides, narrow)
    if key not in copies:
        values = np.ascontiguousarray(replace(view, strides=strides).array(shape))
        narrow = narrow and values.dtype == np.float32 and values.size >= _NARROW_FROM
        copies[key] = Buffer.holding(_narrowed(values) if narrow else values)
    loops = [
        replace(loop, strides=(*loop.strides[:slot], stride, *loop.strides[slot + 1 :]))
        for loop, stride in zip(loops, dense_strides(shape), strict=True)
    ]
    return View(copies[key], 0, ()), loops


def packed(nest: Nest, target: Target) -> Nest:
    """Lay each constant out in the order in which it is read, in FP16 where that loses nothing."""
    loops = [*nest.outer, *nest.inner, nest.taps, nest.rows, nest.lanes]
    accesses = list(nest.accesses)
    for slot, view in enumerate(nest.expr.views(), 1):
        if repackable(view, nest.expr):
            narrow = target.halves and nest.width > 1 and loops[-1].strides[slot] != 0
            accesses[slot], loops = gathered(accesses[slot], slot, loops, narrow)
    *around, taps, rows, lanes = loops
    outer, inner = (tuple(loop for loop in around if loop.size > 1 and loop.reduces == r) for r in (False, True))
    return replace(nest, accesses=tuple(accesses), outer=outer, inner=inner, taps=taps, rows=rows, lanes=lanes)


def _narrowed(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        halves = values.astype(np.float16)
    return halves if np.array_equal(halves, values) else values

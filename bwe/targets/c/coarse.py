"""Values that an INT8 layer made, and that FP16 can therefore hold: its rounding is far below theirs."""

from __future__ import annotations

import math

import numpy as np

from bwe.targets.c.expression import Expr, Role

_PEAKS = (1.0, float(np.finfo(np.float16).max))  # under the first, usual values would come near FP16's subnormals
_LARGEST_DOT = 4 * 255 * 127


def fits_half(expr: Expr) -> bool:
    """Whether `expr` is the scaled and shifted result of 8-bit products, and no input takes it out of FP16's range."""
    return _PEAKS[0] <= _peak(expr) <= _PEAKS[1]


def _peak(expr: Expr) -> float:
    """A bound on its size; infinite if it depends on a signal in any other way than through a dot product."""
    if expr.op == "literal":
        return abs(expr.value)
    if expr.op == "reduce_dot":
        # Words are either 8-bit codes or a row that was scaled to fill them, and that scale has no bound.
        return math.prod(expr.extents) * _LARGEST_DOT
    if expr.op in ("add", "sub", "mul"):
        return (math.prod if expr.op == "mul" else sum)(map(_peak, expr.args))
    if expr.view is None or expr.args:
        return math.inf
    buffer = expr.view.buffer
    if buffer.data is not None:
        return float(np.abs(buffer.data.astype(np.float64)).max())
    if buffer.role is Role.SCRATCH and len(buffer.writers) == 1 and buffer.writers[0].expr.reduction():
        return _peak(buffer.writers[0].expr)
    return math.inf

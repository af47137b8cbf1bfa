"""Values that an INT8 layer made, and that FP16 can therefore hold: its rounding is far below theirs."""

from __future__ import annotations

import functools
import math

import numpy as np

from bwe.targets.c.expression import Expr, Role

_PEAKS = (1.0, float(np.finfo(np.float16).max))  # under the first, usual values would come near FP16's subnormals
_LARGEST_DOT = 4 * 255 * 127  # of 8-bit codes. A row that fills 16-bit words has a scale that nothing bounds


def fits_half(expr: Expr) -> bool:
    """Whether `expr` is the scaled and shifted result of 8-bit products, and no input takes it out of FP16's range."""

    @functools.cache
    def peak(node: Expr, is_writer: bool) -> float:
        if node.op == "literal":
            return abs(node.value)
        if node.op == "reduce_dot":
            return math.prod(node.extents) * _LARGEST_DOT
        if node.op in ("add", "sub", "mul"):
            peaks = [peak(arg, is_writer) for arg in node.args]
            return math.prod(peaks) if node.op == "mul" else sum(peaks)
        if node.view is None or node.args:
            return math.inf
        buffer = node.view.buffer
        if buffer.data is not None:
            return float(np.abs(buffer.data.astype(np.float64)).max())
        if buffer.role is Role.SCRATCH and len(buffer.writers) == 1 and not is_writer:
            return peak(buffer.writers[0].expr, True)
        return math.inf

    return _PEAKS[0] <= peak(expr, False) <= _PEAKS[1]

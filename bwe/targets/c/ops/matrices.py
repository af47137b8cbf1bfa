"""Products with constant matrices whose structure saves work: 8-bit codes, filter banks and the bases of transforms."""

from __future__ import annotations

import math

import numpy as np

from bwe.graph.runs import pairs_a_run
from bwe.targets.c.codelets import find_codelet
from bwe.targets.c.expression import DOTS, FLOAT, PAIR, QUAD, Buffer, Expr, Shape, View
from bwe.targets.c.layout import with_innermost
from bwe.targets.c.ops.fourier import Cosines, Fourier
from bwe.targets.c.target import Target
from bwe.targets.c.tensor import Tensor, apply, concat, pad, take

_BLOCK = 8  # outputs that share their list of inputs, unless vectors are wider
_INDEXED_COST = 3  # dense multiply-adds that take as long as one that must first read an index
_KERNEL_STEPS = 24  # of a sum, that take as long as starting another kernel
_LEAST_SIDE = 64  # of a matrix whose factors can save half the work
_LEAST_INTERLEAVED_SIDE = 24  # the same, where a factor's sides need not fill vectors
_LONGEST_PERIOD = 64  # enough for a transform of 4,096 points
_TRIALS = 4  # of the cheapest periods that pass a first look, since each costs an SVD
_ROUNDING = 2e-7  # a few units in FP32's last place, against the largest entry


def structured_product(x: Tensor, weights: Tensor, summed: int, target: Target) -> Tensor | None:
    """As `(x * weights).reduce("add", ...)` over the last `summed` axes, or None where that is as quick."""
    values, depth = weights.value, math.prod(x.shape[-summed:])
    axes = [axis for axis, size in enumerate(weights.shape[:-summed]) if size > 1]
    if values is None or values.dtype != np.float32 or x.kind != FLOAT or not x.size or not np.isfinite(values).all():
        return None
    if len(axes) != 1 or x.shape[axes[0]] > 1 or weights.shape[-summed:] != x.shape[-summed:]:
        return None
    matrix, block = values.reshape(-1, depth).T, max(target.lanes, _BLOCK)
    if groups := _bands(matrix, block):
        rows = x.reshape(-1, depth)
        result = concat([_sparse_product(rows, positions, entries) for positions, entries in groups], 1)
    elif target.rounded and (grid := _on_grid(matrix)):
        result = _rounded_product(x.reshape(-1, depth), *grid, target)
    elif (order := _codelet_order(x, axes[0], summed, target)) and find_codelet(matrix.T):
        return (x * weights).reduce("add", range(-summed, 0)).copy(order)  # the scheduler finds it again
    elif min(matrix.shape) < (_LEAST_INTERLEAVED_SIDE if target.interleaved else _LEAST_SIDE):
        return None
    elif target.interleaved and (cosines := Cosines.find(matrix)):
        result = cosines(x.reshape(-1, depth).stored())
    elif transform := Fourier.find(matrix, 1 if target.interleaved else target.lanes):
        result = transform(x.reshape(-1, depth).stored())
    elif factors := _butterflies(matrix, 1 if target.interleaved else block):
        result = _two_stages(x.reshape(-1, depth), *factors)
    else:
        return None
    others = [size for axis, size in enumerate(x.shape) if axis != axes[0]]
    result = result.slice(1, 0, matrix.shape[1]).reshape(*others[:-summed], *[1] * summed, -1)
    return result.move(-1, axes[0])


def _codelet_order(x: Tensor, outputs: int, summed: int, target: Target) -> list[int] | None:
    """A layout of the result in which neighbours have inputs of their own, side by side, if `x` allows one."""
    if target.interleaved:
        return with_innermost(range(x.rank), outputs)
    inner = x.order()[-1]
    fills = inner < x.rank - summed and x.shape[inner] >= target.lanes
    return with_innermost(range(x.rank), inner) if fills else None


def integer_sums(codes: View, shape: Shape, weights: np.ndarray, summed: int, dot: str) -> Tensor:
    """The sums of integer products, taking four bytes of `codes` at a time along the last axis."""
    buffer, group = codes.buffer, QUAD.itemsize // codes.buffer.dtype.itemsize
    quads = Buffer(buffer.size // group, QUAD, home=(buffer, 0), writers=buffer.writers)
    view = View(quads, codes.offset // group, (*(stride // group for stride in codes.strides[:-1]), 1))
    packed = np.ascontiguousarray(weights).view(PAIR if dot == "dotw" else QUAD)
    x = Tensor((*shape[:-1], shape[-1] // group), Expr("load", FLOAT, view=view))
    whole = np.broadcast_shapes(x.shape, packed.shape)
    args = tuple(each.broadcast(whole).expr for each in (x, Tensor.of(Buffer.holding(packed), packed.shape, FLOAT)))
    run = (pairs_a_run(shape[-1]),) if dot == "dotr" else ()
    return Tensor(whole, Expr("dot", FLOAT, args, value=DOTS.index(dot), extents=run)).reduce("dot", range(-summed, 0))


def _on_grid(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """The 8-bit codes of a rounded matrix, and the scale of each column."""
    scales = np.maximum(np.abs(matrix).max(0) / 127, np.finfo(np.float32).tiny)
    codes = np.rint(matrix / scales)
    return (codes.astype(np.int8), scales) if np.abs(codes - matrix / scales).max() < 1e-3 else None


def _rounded_product(rows: Tensor, codes: np.ndarray, scales: np.ndarray, target: Target) -> Tensor:
    """Where the processor multiplies 16-bit words, each row is scaled to fill them, so that it needs no range."""
    count, depth = rows.shape
    if not target.words or depth % 2:
        sums = (rows.reshape(count, 1, depth) * Tensor.constant(codes.T, FLOAT)).reduce("add", [2])
        return sums.reshape(count, -1) * Tensor.constant(scales)
    levels = min(2**15, 2**31 // int(np.abs(codes, dtype=np.int64).sum(0).max() + 1)) - 1  # no sum overflows
    step = apply("max", apply("abs", rows).reduce("max", [1]) * (1 / levels), 1e-30).stored()
    words = (rows * (1 / step)).copy(range(2), np.dtype(np.int16)).reshape(count, 1, depth)
    sums = integer_sums(words.view, words.shape, codes.T[None], 1, "dotw").reshape(count, -1)
    return sums * Tensor.constant(scales) * step


def _padded(matrix: np.ndarray, row_period: int, column_period: int) -> np.ndarray:
    """With zeros up to whole periods, as `[turns, row_period, turns, column_period]`."""
    matrix = np.pad(matrix, [(0, -len(matrix) % row_period), (0, -matrix.shape[1] % column_period)])
    return matrix.reshape(len(matrix) // row_period, row_period, -1, column_period)


def _bands(matrix: np.ndarray, block: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each block of columns, the `[blocks, count]` rows that are not zero, and `[blocks, block, count]` entries.

    Neighbouring blocks with about as many rows form a group. There are none if the matrix is too dense to gain.
    """
    if np.count_nonzero(matrix) * _INDEXED_COST > matrix.size:
        return []
    blocks = _padded(matrix, 1, block)[:, 0].transpose(1, 2, 0)
    used = np.asarray(blocks.any(1))
    counts = used.sum(1).clip(1)
    spans = [slice(0, 1)]
    for end in range(2, len(blocks) + 1):
        joined = counts[spans[-1].start : end]
        if joined.max() * len(joined) - joined.sum() <= _KERNEL_STEPS:
            spans[-1] = slice(spans[-1].start, end)
        else:
            spans.append(slice(end - 1, end))
    if sum(counts[span].max() * len(counts[span]) * _INDEXED_COST + _KERNEL_STEPS for span in spans) > used.size:
        return []
    groups = []
    for span in spans:
        count = counts[span].max()
        count += -count % 4 if count > 8 else 0  # so that a long sum splits into independent chains
        positions = np.argsort(~used[span], axis=1, kind="stable")[:, :count]
        groups.append((positions, np.take_along_axis(blocks[span], positions[:, None], 2)))
    return groups


def _sparse_product(rows: Tensor, positions: np.ndarray, entries: np.ndarray) -> Tensor:
    count, (blocks, block, terms) = rows.shape[0], entries.shape
    indices = Tensor.constant(positions[:, None], dtype=np.dtype(np.int32)).broadcast((count, blocks, block, terms))
    inputs = take(rows.reshape(count, 1, 1, -1), 3, indices)
    return (inputs * Tensor.constant(entries)).reduce("add", [3]).copy(range(4)).reshape(count, -1)


def _butterflies(matrix: np.ndarray, block: int) -> tuple[np.ndarray, np.ndarray] | None:
    """Two factors of a matrix of sinusoids, whatever its window, scale and phases: one step of Cooley and Tukey's FFT.

    Take every p-th row and q-th column of cos(2 pi row column / (p q)). The angle is then a term of the row plus a
    term of the column, so that part has rank 2. The factors are `[p, 2, q, turns]`, over the rows and over the columns.
    """
    (height, width), limit = matrix.shape, _ROUNDING * np.abs(matrix).max()
    longest = [min(side // 4, _LONGEST_PERIOD) for side in matrix.shape]
    p, q = np.mgrid[2 : longest[0] + 1, 2 : longest[1] + 1].reshape(2, -1)
    cost = 2 * (q + -q % block) * (height + -height % p + p * -(-width // q))
    hopeful = np.flatnonzero(3 * cost <= 2 * matrix.size if block == 1 else 2 * cost <= matrix.size)
    for shift in range(
        4
    ):  # nearly every pair of periods fails on nine entries near the middle, where a window is large
        rows = height // 2 - shift + np.outer(p[hopeful], (-1, 0, 1))
        columns = width // 2 - shift + np.outer(q[hopeful], (-1, 0, 1))
        nine = matrix[rows[:, :, None], columns[:, None]].astype(np.float64)
        hopeful = hopeful[np.abs(np.linalg.det(nine)) <= limit * (nine**2).sum((1, 2))]
    for choice in sorted(hopeful, key=cost.__getitem__)[:_TRIALS]:
        parts = _padded(matrix.astype(np.float64), p[choice], q[choice]).transpose(1, 3, 0, 2)
        left, sizes, right = np.linalg.svd(parts, full_matrices=False)
        left, right = left[..., :2], sizes[..., :2, None] * right[..., :2, :]
        if np.abs(left @ right - parts).max() <= limit:
            return left.transpose(0, 3, 1, 2), right.transpose(0, 2, 1, 3)
    return None


def _two_stages(rows: Tensor, first: np.ndarray, second: np.ndarray) -> Tensor:
    count, (period, _, columns, turns) = rows.shape[0], first.shape
    rows = pad(rows, {1: (0, period * turns - rows.shape[1])}).reshape(count, turns, period, 1, 1).move(1, -1)
    middle = (rows * Tensor.constant(first, FLOAT)).reduce("add", [4]).copy(range(5))
    result = (middle * Tensor.constant(second, FLOAT)).reduce("add", [1, 2]).reshape(count, columns, -1)
    return result.transpose(0, 2, 1).copy(range(3)).reshape(count, -1)

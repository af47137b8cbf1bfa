"""A small constant matrix as straight-line arithmetic, with the sums that its symmetries let rows share.

Two columns that are equal but for signs and one factor need only the sum and the difference of their inputs, which
halves their work. Two such rows are the sum and the difference of two parts. What remains usually falls apart into
blocks that fold again. On the matrix of a DFT or a DCT, of any size and order, that finds most of an FFT's savings.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

SIDES = range(8, 65)  # a larger matrix takes long to search, and its values are far from fitting the registers
_MOST_WORK = 0.6  # of the dense product's, which keeps its sums in registers
_ROUNDING = 3e-7  # a few units in FP32's last place
_ZERO = 1e-12  # what FP64 leaves of a cosine that should be zero, against its row and its column


@dataclass(frozen=True, eq=False)
class Sum:
    """Each term is a factor, and another sum or the number of an input."""

    terms: tuple[tuple[float, Sum | int], ...]


type Codelet = dict[int, Sum]  # by row, in an order that keeps few values alive
type _Pair = tuple[int, int, float]  # the second column is the first times this factor, or its negative


def operations(codelet: Codelet) -> int:
    seen, pending = set(codelet.values()), list(codelet.values())
    while pending:
        fresh = {value for _, value in pending.pop().terms if isinstance(value, Sum)} - seen
        seen |= fresh
        pending += fresh
    return sum(len(each.terms) - any(factor == 1 for factor, _ in each.terms) for each in seen)


def find_codelet(matrix: np.ndarray) -> Codelet | None:
    """`matrix @ inputs`, if that saves enough."""
    if any(side not in SIDES for side in matrix.shape) or matrix.dtype != np.float32 or not np.isfinite(matrix).all():
        return None
    return _search(matrix.tobytes(), len(matrix))


@functools.lru_cache(64)
def _search(content: bytes, rows: int) -> Codelet | None:
    matrix = np.frombuffer(content, np.float32).reshape(rows, -1).astype(np.float64)
    sizes = np.abs(matrix)
    matrix[sizes <= _ZERO * np.minimum(sizes.max(0), sizes.max(1, keepdims=True))] = 0
    codelet = _factored(matrix, range(matrix.shape[1]))
    return codelet if operations(codelet) <= _MOST_WORK * matrix.size else None


def _factored(matrix: np.ndarray, inputs: Sequence[Sum | int]) -> Codelet:
    codelet: Codelet = {}
    for rows, columns in _blocks(matrix):
        block, used = matrix[np.ix_(rows, columns)], [inputs[column] for column in columns]
        options = [{row: _sum(factors, used) for row, factors in enumerate(block)}]
        if pairs := _pairs(block):
            options.append(_with_columns_folded(block, used, pairs))
        if pairs := _pairs(block.T):
            options.append(_with_rows_folded(block, used, pairs))
        codelet |= {int(rows[row]): value for row, value in min(options, key=operations).items()}
    return codelet


def _sum(factors: Sequence[float] | np.ndarray, values: Sequence[Sum | int]) -> Sum:
    """A term that needs no multiplication comes first, so that the others are multiply-adds."""
    terms = [(float(factor), value) for factor, value in zip(factors, values, strict=True) if factor]
    return Sum(tuple(sorted(terms, key=lambda term: term[0] != 1)))


def _blocks(matrix: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The rows and columns of each part that shares no input with another."""
    used, left = matrix != 0, np.ones(len(matrix), bool)
    while left.any():
        rows = np.arange(len(matrix)) == left.argmax()
        while (reached := rows | used[:, used[rows].any(0)].any(1)).sum() > rows.sum():
            rows = reached
        left &= ~rows
        yield np.flatnonzero(rows), np.flatnonzero(used[rows].any(0))


def _pairs(matrix: np.ndarray) -> list[_Pair]:
    """The most disjoint pairs of columns that agree on which rows take their sum, and which their difference."""
    if min(matrix.shape) < 2 or len(matrix) < 3:
        return []
    sizes, (first, second) = np.abs(matrix), np.triu_indices(matrix.shape[1], 1)
    ratios = sizes.sum(0)[second] / sizes.sum(0)[first]
    ratios[np.abs(ratios - 1) <= _ROUNDING / 3] = 1
    alike = (np.abs(sizes[:, first] * ratios - sizes[:, second]) <= _ROUNDING * sizes[:, second]).all(0)
    alike &= np.count_nonzero(matrix, 0)[first] > 2
    candidates = list(zip(first[alike].tolist(), second[alike].tolist(), ratios[alike].tolist(), strict=True))
    signs = np.sign(matrix[:, first[alike]] * matrix[:, second[alike]]).T
    best: list[_Pair] = []
    for pattern in signs[np.sort(np.unique(signs, axis=0, return_index=True)[1])][: SIDES.stop]:
        chosen: list[_Pair] = []
        taken: set[int] = set()
        for index in np.flatnonzero(np.abs(signs @ pattern) == np.abs(signs) @ np.abs(pattern)):
            if taken.isdisjoint(candidates[index][:2]):
                chosen.append(candidates[index])
                taken.update(candidates[index][:2])
        best = max(best, chosen, key=len)
    return best if 4 * len(best) >= matrix.shape[1] else []  # fewer are chance, and would make the search endless


def _folded(matrix: np.ndarray, pairs: Sequence[_Pair]) -> np.ndarray:
    """Each pair's first column keeps the rows in which the two agree, and its second takes the others."""
    folded = matrix.copy()
    for first, second, _ in pairs:
        agree = matrix[:, first] * matrix[:, second] > 0
        folded[:, first], folded[:, second] = matrix[:, first] * agree, matrix[:, first] * ~agree
    return folded


def _with_columns_folded(matrix: np.ndarray, inputs: Sequence[Sum | int], pairs: Sequence[_Pair]) -> Codelet:
    mixed = list(inputs)
    for first, second, ratio in pairs:
        mixed[first], mixed[second] = (_sum((1, sign * ratio), (inputs[first], inputs[second])) for sign in (1, -1))
    return _factored(_folded(matrix, pairs), mixed)


def _with_rows_folded(matrix: np.ndarray, inputs: Sequence[Sum | int], pairs: Sequence[_Pair]) -> Codelet:
    parts = _factored(_folded(matrix.T, pairs).T, inputs)
    pair_of = {row: pair for pair in pairs for row in pair[:2]}
    codelet: Codelet = {}
    for row, part in parts.items():
        if row not in pair_of:
            codelet[row] = part
        elif row not in codelet:
            first, second, ratio = pair_of[row]
            both = parts[first], parts[second]
            codelet |= {first: _sum((1, 1), both), second: _sum((ratio, -ratio), both)}
    return codelet

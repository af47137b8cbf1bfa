"""A matrix that is a windowed real DFT, or the inverse of one, computed as an FFT of two stages.

Graphs spell that as a DFT or an STFT node, a MatMul or a Conv, and every one of them arrives here as a matrix. A
transform of `size = span * phases` points is one of `span` points, a rotation, and one of `phases` points. Each stage
is a small product, which fills vectors better than the many short stages of a textbook FFT do.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product

import numpy as np

from bwe.targets.c.expression import FLOAT
from bwe.targets.c.tensor import Tensor, pad

_ROUNDING = 4e-7  # a few units in FP32's last place, against the largest entry
_LONGEST_SIDE = 32  # complex points, that a codelet still takes


@dataclass(frozen=True)
class Fourier:
    """Sample `k` and part `u` of bin `n` are joined by `window[k] * gains[u, n] * (cos, sin)[u](2 pi k n / size)`."""

    window: np.ndarray
    gains: np.ndarray
    size: int
    span: int
    interleaved: bool  # each bin's two parts are neighbours; otherwise all the cosines come first
    inverse: bool

    @staticmethod
    def find(matrix: np.ndarray, lanes: int) -> Fourier | None:
        """The transform that `rows @ matrix` is, if it is one and two stages halve its work."""
        limit = _ROUNDING * np.abs(matrix).max()
        for inverse, interleaved in product((False, True), repeat=2):
            basis = matrix.T if inverse else matrix
            (samples, columns), window = basis.shape, basis[:, 0].astype(np.float64)
            if columns % 2 or not window.any():
                continue
            bins = columns // 2
            parts = basis.reshape(-1, bins, 2).swapaxes(1, 2) if interleaved else basis.reshape(-1, 2, bins)
            for size in (size for size in (2 * bins - 2, 2 * bins - 1, bins) if size >= samples):
                span = min((n for n in range(1, size) if size % n == 0), key=lambda n: _work(size, n, bins, lanes))
                if (
                    2 * _work(size, span, bins, lanes) > matrix.size
                    or _fit(parts[..., :2], window, size, limit) is None
                ):
                    continue
                if (gains := _fit(parts, window, size, limit)) is not None:
                    return Fourier(window, gains, size, span, interleaved, inverse)
        return None

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows @ matrix`."""
        (count, _), bins, span, phases = rows.shape, self.gains.shape[1], self.span, self.size // self.span
        blocks = -(-bins // span)
        # Sample `k = step * phases + phase` meets bin `n = block * span + rest`. A pair is a complex number's parts.
        inner = _constant(_pairs(_turns(span, span, span)))  # [step, pair, rest]
        turn, last = _turns(phases, span, self.size), _turns(phases, blocks, phases)
        rotation = _constant(np.stack([_pairs(turn), _pairs(1j * turn)], 1))  # [phase, pair, turned pair, rest]
        outer = _constant(np.stack([_pairs(last), _pairs(1j * last)], 1))  # [phase, turned pair, part, block]
        window, gains = _constant(self.window), _constant(self.gains)
        if self.inverse:
            parts = rows.reshape(count, bins, 2).move(2, 1) if self.interleaved else rows.reshape(count, 2, bins)
            x = pad((parts * gains).copy(range(3)), {2: (0, blocks * span - bins)})
            x = _summed(x.reshape(count, 1, 1, 2, blocks, span) * outer.reshape(phases, 2, 2, blocks, 1), 3, 4)
            x = _summed(x.reshape(count, phases, 1, 2, span) * rotation, 3)
            x = _summed(
                x.reshape(count, 1, phases, 2, span).move(2, -1).copy(range(5)) * inner.reshape(span, 2, span, 1), 2, 3
            )
            return x.reshape(count, -1).slice(1, 0, window.size) * window
        x = pad(rows * window, {1: (0, self.size - window.size)}).stored().reshape(count, span, phases).move(1, 2)
        x = _summed(x.reshape(count, phases, span, 1, 1) * inner, 2)
        x = _summed(x.reshape(count, phases, 2, 1, span) * rotation, 2)
        x = _summed(x.reshape(count, phases, 2, 1, 1, span) * outer.reshape(phases, 2, 2, blocks, 1), 1, 2)
        parts = x.reshape(count, 2, -1).slice(2, 0, bins) * gains
        return (parts.move(1, 2) if self.interleaved else parts).reshape(count, -1)


@dataclass(frozen=True)
class Cosines:
    """Neighbouring rows of a DCT-IV, which is the heart of an MDCT. Row `k` is `gains[k]` times frequency `first + k`.

    It is a complex FFT of half the size between two rotations. Its data moves too much unless streams fill the vectors.
    """

    gains: np.ndarray
    first: int
    size: int
    backwards: bool  # the columns

    @staticmethod
    def find(matrix: np.ndarray) -> Cosines | None:
        (count, size), limit = matrix.shape, _ROUNDING * np.abs(matrix).max()
        if size % 2 or not size // 2 <= count <= size or not 1 < _side(size // 2) >= size // 2 / _LONGEST_SIDE:
            return None
        ideal = np.cos(np.pi / size * np.outer(np.arange(size) + 0.5, np.arange(size) + 0.5))
        for backwards in (False, True):
            given = matrix[:, ::-1] if backwards else matrix
            rows = ideal[(first := int(np.abs(ideal @ given[0]).argmax())) :][:count]
            if len(rows) == count:
                gains = (rows * given).sum(1) * 2 / size
                if np.abs(rows * gains[:, None] - given).max() <= limit:
                    return Cosines(gains, first, size, backwards)
        return None

    def __call__(self, rows: Tensor) -> Tensor:
        """`rows @ matrix`."""
        count, size, half = rows.shape[0], self.size, self.size // 2
        span = _side(half)
        phases, padding = half // span, (self.first, size - self.first - len(self.gains))
        # Even inputs are the real parts, and odd ones, backwards, the imaginary. The outputs are paired likewise.
        x, gains = pad(rows, {1: padding}), np.pad(self.gains, padding)
        turn = np.exp(-1j * np.pi * (np.arange(half) + 0.25) / size)
        real, imaginary = (x.slice(1, *at).reshape(count, half, 1) for at in ((0, half, 2), (size - 1, half, -2)))
        x = real * _constant(_pairs(turn * gains[::2])) + imaginary * _constant(_pairs(1j * turn * gains[::-2]))
        # Point `step * phases + phase` meets bin `block * span + rest`.
        x = _transformed(x.reshape(count, span, phases, 2).move(1, 2).copy(range(4)))
        x = _rotated(x, _turns(phases, span, half).conj()).move(1, 2).copy(range(4))
        x = _transformed(x).move(1, 2)
        turn = np.exp(-1j * np.pi * np.arange(half) / size).reshape(phases, span)
        result = Tensor.empty((count, size), FLOAT, range(2))
        ordered = result.slice(1, size - 1, size, -1) if self.backwards else result
        for part, (start, step, sign) in enumerate(((0, 2, 1), (size - 1, -2, -1))):
            place = ordered.slice(1, start, half, step).reshape(count, phases, span, 1)
            place.assign(_rotated(x, sign * turn).slice(3, part, 1))
        return result


def _side(size: int) -> int:
    """The factor that is nearest to the square root from below."""
    return max(n for n in range(1, math.isqrt(size) + 1) if size % n == 0)


def _transformed(x: Tensor) -> Tensor:
    """The DFT of `[..., points, 2]`, which are complex numbers."""
    *others, points, _ = x.shape
    turns = _turns(points, points, points).conj()
    matrix = np.stack([_pairs(part, 2) for part in (turns, 1j * turns)], 1)
    terms = x.reshape(*others, 1, 2 * points) * _constant(matrix.reshape(2 * points, -1).T)
    return _summed(terms, -1).reshape(*x.shape)


def _rotated(x: Tensor, turns: np.ndarray) -> Tensor:
    """The complex numbers `[..., 2]` times these."""
    real, imaginary = (_constant(_pairs(part, -1)) for part in (turns, 1j * turns))
    return x.slice(-1, 0, 1) * real + x.slice(-1, 1, 1) * imaginary


def _work(size: int, span: int, bins: int, lanes: int) -> int:
    """Multiply-adds, with the lanes that a short vector wastes."""
    phases = size // span
    return 2 * phases * (span + -span % lanes) * (span + 2 + 2 * -(-bins // span))


def _fit(parts: np.ndarray, window: np.ndarray, size: int, limit: float) -> np.ndarray | None:
    """The gains with which `[samples, 2, bins]` is a windowed basis, to within `limit`."""
    ideal = _pairs(_turns(len(window), parts.shape[2], size)).round(14) * window[:, None, None]
    gains = (ideal * parts).sum(0) / (ideal**2).sum(0).clip(np.finfo(np.float64).tiny)
    return gains if np.abs(ideal * gains - parts).max() <= limit else None


def _turns(rows: int, columns: int, period: int) -> np.ndarray:
    return np.exp(2j * np.pi / period * (np.outer(np.arange(rows), np.arange(columns)) % period))


def _pairs(values: np.ndarray, axis: int = 1) -> np.ndarray:
    return np.stack([values.real, values.imag], axis)


def _constant(values: np.ndarray) -> Tensor:
    return Tensor.constant(values, FLOAT)


def _summed(terms: Tensor, *axes: int) -> Tensor:
    return terms.reduce("add", axes).copy(range(terms.rank))

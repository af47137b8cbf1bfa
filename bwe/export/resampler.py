"""A change of rate inside a step graph: a short Kaiser filter, with one row of weights for each phase."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from bwe.graph.editable import Graph

# In samples of the lower rate, to either side. This is the least at which two filters in a row are still flat to 0.1 dB
# up to 85% of the lower Nyquist frequency, and each is 60 dB down from 115%.
REACH = 12
_CUTOFF, _BETA = 0.9925, 5.9

_LANES = 8  # a row of outputs fills whole vectors of this many
_LONGEST_ROW = 48  # samples; a longer one multiplies more zeros than weights
_GATHER_COST = 16  # multiply-adds that take as long as copying one sample by its index


@dataclass(frozen=True)
class Polyphase:
    from_rate: int
    to_rate: int
    reach: int = REACH

    @property
    def least_delay(self) -> Fraction:
        """In seconds. A hop's last output sample comes one period before the hop ends, which saves that much."""
        return Fraction(self.reach, min(self.from_rate, self.to_rate)) - Fraction(1, self.to_rate)

    def append(self, graph: Graph, audio: str, streams: int, steps: int, delay: Fraction) -> str:
        """`[streams, 1, steps]` to the same at the other rate, `delay` seconds late, which need not be whole samples.

        The outputs are cut into short rows, each of which is a product of the few inputs around it with a matrix.
        Where every row has the same matrix, that is a strided convolution. Otherwise, as at 44.1 kHz, a few matrices
        take turns: they are the band of the one large matrix that a whole period would need.
        """
        made = steps * self.to_rate // self.from_rate
        row = min((n for n in range(1, _LONGEST_ROW + 1) if made % n == 0), key=self._cost)
        starts, weights = self._matrices(row, delay)
        stride, taps = len(weights) * row * self.from_rate // self.to_rate, weights.shape[1]
        window = graph.add_history(audio, np.dtype(np.float32), (streams, 1, steps), 2, -int(starts[0]))
        if len(weights) == 1:
            rows = graph.add("Conv", window, weights.transpose(2, 0, 1).copy(), kernel_shape=[taps], strides=[stride])
            rows = graph.add("Transpose", rows, perm=[0, 2, 1])
        else:
            places = (starts - starts[0])[:, None, None] + np.arange(0, steps, stride)[:, None] + np.arange(taps)
            around = graph.add("Gather", graph.add("Reshape", window, [streams, -1]), places.astype(np.int32), axis=1)
            rows = graph.add("Transpose", graph.add("MatMul", around, weights), perm=[0, 2, 1, 3])
        return graph.add("Reshape", rows, [streams, 1, made])

    @property
    def _width(self) -> float:
        """A sample of the lower rate, in input samples."""
        return max(self.from_rate / self.to_rate, 1)

    def _turns(self, row: int) -> int:
        """The rows after which the phases repeat."""
        return Fraction(row * self.from_rate, self.to_rate).denominator

    def _cost(self, row: int) -> float:
        """Multiply-adds for each output sample."""
        taps = (row - 1) * self.from_rate / self.to_rate + 2 * self.reach * self._width
        return taps * (math.ceil(row / _LANES) * _LANES + _GATHER_COST * (self._turns(row) > 1)) / row

    def _matrices(self, row: int, delay: Fraction) -> tuple[np.ndarray, np.ndarray]:
        """For each turn, the first input that it reads, counted from the hop's start, and its `[taps, row]` weights."""
        outputs = np.arange(self._turns(row) * row).reshape(-1, 1, row)
        centres, span = (outputs / self.to_rate - float(delay)) * self.from_rate, self.reach * self._width
        inside = span - 1e-6  # a sample exactly at the reach has no weight, and may not have arrived
        ends = np.ceil(centres[:, 0, -1] + inside).astype(int).clip(1)
        taps = (ends - np.ceil(centres[:, 0, 0] - inside).astype(int)).max()
        starts = ends - taps
        offsets = starts[:, None, None] + np.arange(taps)[:, None] - centres
        taper = np.i0(_BETA * np.sqrt(np.maximum(1 - (offsets / span) ** 2, 0))) / np.i0(_BETA)
        weights = np.sinc(_CUTOFF * offsets / self._width) * taper * (np.abs(offsets) < inside)
        return starts, (weights * _CUTOFF / self._width).astype(np.float32)

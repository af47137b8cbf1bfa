"""Resampling of live audio. soxr, which serves whole signals, works in blocks and would hold up to 170 ms back."""

from __future__ import annotations

from contextlib import suppress

import av.filter
import numpy as np

# Flat to 90% of the lower Nyquist frequency, and 90 dB down from 109%. It waits for half its taps, at the lower rate.
TAPS = 64
FILTER = f"filter_size={TAPS}:cutoff=0.99:kaiser_beta=9:phase_shift=14:linear_interp=0"


def wait_ms(from_rate: int, to_rate: int) -> float:
    return 0 if from_rate == to_rate else 1000 * TAPS / 2 / min(from_rate, to_rate)


class Resampler:
    """One channel of float32, aligned with its input. After `flush` it starts a new signal."""

    def __init__(self, from_rate: int, to_rate: int) -> None:
        self._from_rate, self._to_rate = from_rate, to_rate
        self._start()

    def _start(self) -> None:
        self._graph = graph = av.filter.Graph()
        source = graph.add_abuffer(sample_rate=self._from_rate, format="fltp", layout="mono")
        graph.link_nodes(source, graph.add("aresample", f"{self._to_rate}:{FILTER}"), graph.add("abuffersink"))
        graph.configure()
        self._taken = self._given = 0

    def process(self, chunk: np.ndarray) -> np.ndarray:
        if len(chunk):
            frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(chunk)[None], "fltp", "mono")
            frame.sample_rate = self._from_rate
            self._graph.push(frame)
        parts = [np.zeros(0, np.float32)]
        with suppress(av.BlockingIOError):
            while True:
                parts.append(self._graph.pull().to_ndarray()[0])
        out = np.concatenate(parts)
        self._taken, self._given = self._taken + len(chunk), self._given + len(out)
        return out

    def flush(self, chunk: np.ndarray) -> np.ndarray:
        owed = -(-(self._taken + len(chunk)) * self._to_rate // self._from_rate) - self._given
        silence = 2 * TAPS * -(-self._from_rate // self._to_rate)
        out = self.process(np.pad(chunk, (0, silence)))[:owed]
        self._start()
        return out

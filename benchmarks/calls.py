"""Whole paths of a call, resampling included: their delay, a step's time, and the first load at a new pair of rates."""

from __future__ import annotations

import os
import tempfile
from functools import partial

import numpy as np

import bwe
from benchmarks.timing import cpu_seconds, print_machine, print_table, side_by_side, speech
from bwe.data.codecs.base import to_pcm16
from bwe.store import sources

PATHS = [(48000, 48000), (16000, 48000), (8000, 48000), (16000, 32000), (8000, 8000), (44100, 44100)]


def main() -> None:
    print_machine()
    rows, calls = {}, {}
    with tempfile.TemporaryDirectory() as os.environ["BWE_CACHE_DIR"]:
        for rates in PATHS:
            start = cpu_seconds()
            model = bwe.load(sources.DEFAULT, input_rate=rates[0], output_rate=rates[1])
            first_seconds = cpu_seconds() - start
            hop, out = speech(rates[0], 1)[-model.hop_samples :], np.empty(model.output_hop_samples, np.int16)
            calls[rates, "float32"] = partial(model.stream().step, hop)
            calls[rates, "int16"] = partial(model.stream().step, to_pcm16(hop), out=out)
            rows[rates] = [
                f"{rates[0] / 1000:g} to {rates[1] / 1000:g}",
                f"{model.delay_ms:.2f}",
                f"{first_seconds:.1f}",
            ]
    times = side_by_side(calls, 0.3)
    for (rates, _), seconds in times.items():
        rows[rates].append(f"{seconds * 1e6:.1f}")
    print_table(["`fullband`, kHz", "Delay, ms", "First load, CPU s", "µs a 10 ms step", "With int16"], rows.values())


if __name__ == "__main__":
    main()

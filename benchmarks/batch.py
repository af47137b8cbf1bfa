"""Calls that one core holds, flat out: a single stream through `stream.step`, and full batches through `batch.step`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from itertools import cycle

import numpy as np

import bwe
from benchmarks.timing import print_machine, print_table, side_by_side, speech
from bwe.store import sources

_HOPS = 16  # of speech for each slot, which repeat


def _in_turn(step: Callable[[np.ndarray], object], hops: np.ndarray) -> Callable[[], object]:
    return partial(lambda turn: step(next(turn)), cycle(list(hops)))


def measure(name: str, sizes: Sequence[int], seconds: float) -> list[str]:
    model = bwe.load(name, "native")
    hops = np.resize(speech(model.input_rate, 7), (_HOPS, max(sizes), model.hop_samples))
    calls = {1: _in_turn(model.stream().step, hops[:, 0])}
    calls |= {size: _in_turn(model.batch(size).step, hops[:, :size].copy()) for size in sizes}
    each = {size: time / size for size, time in side_by_side(calls, seconds).items()}
    cells = (f"{time * 1e6:.1f} ({model.hop_ms / 1000 / time:,.0f})" for time in each.values())
    return [f"`{name}`, {model.precision.upper()}", *cells, f"{each[1] / each[max(sizes)]:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[sources.DEFAULT, sources.NARROW[8000], sources.WIDEBAND])
    parser.add_argument("--sizes", nargs="+", type=int, default=[16, 64], help="of the batches, each above 1")
    parser.add_argument("--seconds", type=float, default=1.5, help="of timing for each cell")
    args = parser.parse_args()
    print_machine()
    header = ["µs a call's hop (calls a core)", "One stream", *(f"Batch of {size}" for size in args.sizes)]
    rows = [measure(name, args.sizes, args.seconds) for name in args.models]
    print_table([*header, f"{max(args.sizes)} against one"], rows)


if __name__ == "__main__":
    main()

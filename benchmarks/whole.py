"""Whole signals: `model.extend` against the offline graph, quiet input, and two threads."""

from __future__ import annotations

import argparse
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import bwe
from benchmarks.timing import BUSY, print_machine, print_table, side_by_side, speech, timed
from bwe.contract import ADDED_DB
from bwe.export.pipeline import read_model
from bwe.runtime.onnx import inference_session
from bwe.store import sources

PIECES_SECONDS = (1, 4, 10)


def against_offline(name: str, seconds: float) -> list[str]:
    """ONNX Runtime gets separate pieces of its fastest length: in one, long attention would not fit in memory."""
    model = bwe.load(name)
    rate = model.input_rate or 0
    signal = speech(rate, seconds)
    offline = inference_session(read_model(name).SerializeToString())
    control = {ADDED_DB: np.zeros((1, 1), np.float32)} if model.has_added_db else {}
    pieces = {length: {"audio": signal[None, None, : length * rate], **control} for length in PIECES_SECONDS}
    trials = side_by_side({length: partial(offline.run, None, feed) for length, feed in pieces.items()}, 0.3, 3)
    best = min(trials, key=lambda length: trials[length] / length)

    def run_offline() -> None:
        for start in range(0, len(signal), best * rate):
            offline.run(None, {"audio": signal[None, None, start : start + best * rate], **control})

    model.stream(throughput=True)  # compiles the longer hop, unless it is cached
    tracemalloc.start()
    beyond = -model.extend(signal).nbytes + tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ours, theirs = timed(partial(model.extend, signal)), timed(run_offline)
    return [
        f"`{name}`",
        f"{ours:.2f}",
        f"{theirs:.2f} ({best} s pieces)",
        f"{theirs / ours:.1f}x",
        f"{beyond / 1e6:.1f}",
    ]


def steadiness(name: str) -> list[str]:
    """A second of each kind of input, relative to speech; and two streams on two threads, relative to one."""
    model = bwe.load(name)
    words = speech(model.input_rate, 1)
    signals = {"speech": words, "silence": words * 0, "denormal": np.full_like(words, 1e-40)}
    times = side_by_side({kind: partial(model.stream().process, signal) for kind, signal in signals.items()}, 0.5)
    longer = np.tile(words, 5)
    with ThreadPoolExecutor(2) as pool:
        calls = {count: lambda count=count: list(pool.map(model.extend, [longer] * count)) for count in (1, 2)}
        threads = side_by_side(calls, 0.5)
    quiet = (f"{times[kind] / times['speech']:.2f}x" for kind in ("silence", "denormal"))
    return [f"`{name}`", *quiet, "-" if BUSY else f"{2 * threads[1] / threads[2]:.2f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[sources.WIDEBAND, sources.NARROW[8000]])
    parser.add_argument("--seconds", type=int, default=600, help="of audio for model.extend")
    args = parser.parse_args()
    print_machine("onnxruntime")
    header = [f"{args.seconds} s of audio", "`model.extend`, s", "Offline graph in ONNX Runtime, s", "Speed ratio"]
    print_table([*header, "MB beyond the output"], [against_offline(name, args.seconds) for name in args.models])
    header = ["Relative to speech on one thread", "Time on silence", "Time on denormals", "Throughput of two threads"]
    print_table(header, [steadiness(name) for name in args.models])


if __name__ == "__main__":
    main()

"""Hops at the real pace, which is what a call sees, and flat out: ours through `stream.step`, and Opus BBWE's."""

from __future__ import annotations

import argparse
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from time import sleep, thread_time

import numpy as np

import bwe
from benchmarks.timing import cpu_seconds, print_machine, print_table, speech
from bwe.data.codecs.base import to_pcm16
from bwe.store import sources

RATE, BBWE_HOP = 16000, 320
_ROUNDS, _PACED_SECONDS, _FLAT_SECONDS = 5, 1, 20

# Each function below gives the CPU seconds that `signal` takes.


def flat_out(step: Callable[[np.ndarray], object], hop: int, signal: np.ndarray) -> float:
    hops, start = list(signal.reshape(-1, hop)), thread_time()
    for samples in hops:
        step(samples)
    return thread_time() - start


def paced(step: Callable[[np.ndarray], object], hop: int, signal: np.ndarray) -> float:
    total = 0.0
    for samples in signal.reshape(-1, hop):
        sleep(hop / RATE)
        thread_time()  # so that the clock's own code is warm
        start = thread_time()
        step(samples)
        total += thread_time() - start
    return total


def program_flat_out(demo: Path, signal: np.ndarray) -> float:
    """Less the program's start-up, which is measured on empty input."""

    def run(samples: np.ndarray) -> float:
        with tempfile.NamedTemporaryFile() as file:
            to_pcm16(samples).tofile(file.name)
            start = cpu_seconds()
            subprocess.run([demo, file.name, os.devnull], check=True)
            return cpu_seconds() - start

    return run(signal) - run(signal[:0])


def program_paced(demo: Path, signal: np.ndarray) -> float:
    """Through a pipe, less what `cat` takes to wake up and read the same."""

    def run(*command: str | Path) -> float:
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0) as process:
            assert process.stdin
            used, frames = [], to_pcm16(signal).reshape(-1, BBWE_HOP)
            for part in (frames[:5], frames):  # the first takes it past its start-up
                for frame in part:
                    process.stdin.write(frame.tobytes())
                    sleep(BBWE_HOP / RATE)
                used.append(int(Path(f"/proc/{process.pid}/schedstat").read_text().split()[0]))
        return (used[1] - used[0]) / 1e9

    return run(demo, "/dev/stdin", os.devnull) - run("cat")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--bbwe", type=Path, help="the bwe_demo program of Opus 1.6, configured with --enable-osce")
    args = parser.parse_args()
    long, short = speech(RATE, _FLAT_SECONDS), speech(RATE, 1 + _PACED_SECONDS)[RATE:]
    runs = {}
    for name, precision in ((sources.DEFAULT, None), (sources.DEFAULT, "fp32"), (sources.WIDEBAND, None)):
        model = bwe.load(name, precision=precision, input_rate=RATE)
        stream = model.stream().step, model.hop_samples
        label = f"`{name}`, {model.precision.upper()}, 16 to {(model.output_rate or 0) // 1000} kHz"
        runs[label] = partial(flat_out, *stream, long), partial(paced, *stream, short)
    if args.bbwe:
        demo = args.bbwe.absolute()
        runs["Opus BBWE, 16 to 48 kHz"] = partial(program_flat_out, demo, long), partial(program_paced, demo, short)
    rounds = np.array([[[run() for run in pair] for pair in runs.values()] for _ in range(_ROUNDS)])
    # A paced figure is a difference of noisy times, so its least would flatter it.
    times = np.stack([rounds[..., 0].min(0) / _FLAT_SECONDS, np.median(rounds[..., 1], 0) / _PACED_SECONDS], 1)

    def cell(time: float, peers: float) -> str:
        return f"{time * 1000:.2f}" + (f" ({peers / time:.1f}x)" if args.bbwe else "")

    print_machine()
    rows = ([label, *map(cell, row, times[-1])] for label, row in zip(runs, times, strict=True))
    print_table(["CPU ms a second of audio (speed ratio)", "Flat out", "At the real pace"], rows)


if __name__ == "__main__":
    main()

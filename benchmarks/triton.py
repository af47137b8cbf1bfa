"""The calls that one core of a real Triton server holds at the real pace. The client takes the other cores."""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import tempfile
from bisect import bisect
from pathlib import Path

import numpy as np

from benchmarks import triton_server
from benchmarks.timing import print_machine, print_table, speech
from bwe.contract import Contract
from bwe.export.pipeline import step_graph
from bwe.targets.triton import write_repository

CASES = [("fullband", None), ("fullband", 960), ("ubgan_blind", None)]  # each model, and its --hop
CALLS = [2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, 64, 80, 96, 128]
WARM_UP_SECONDS = 0.2  # of each trial, in which the connection opens, and which is not counted


def lateness_ms(address: str, model: str, audio: Path, calls: int, seconds: float) -> np.ndarray:
    """For each hop, the time from when it was due to be sent to its answer."""
    client = [triton_server.PYTHON, Path(__file__).with_name("triton_load.py")]
    late = json.loads(subprocess.check_output([*client, address, model, audio, str(calls), str(seconds)]))
    return 1000 * np.array(late[round(len(late) * WARM_UP_SECONDS / seconds) :])


def row(name: str, hop: int | None, seconds: float) -> list[str]:
    graph = step_graph(name, hop=hop)
    signal = Contract.of(graph).inputs["audio"]
    hop_ms, cores, found = 1000 * signal.hop / signal.rate, sorted(os.sched_getaffinity(0)), {}
    with tempfile.TemporaryDirectory() as folder:
        model = write_repository(graph, Path(folder), slots=CALLS[-1]).folder.name
        np.save(audio := Path(folder, "speech.npy"), speech(signal.rate, 10))
        os.sched_setaffinity(0, cores[:1])  # a process starts on its parent's cores
        with triton_server.serving(Path(folder)) as server:
            os.sched_setaffinity(0, cores[1:] or cores)

            def p99_ms(calls: int) -> float:
                found[calls] = np.percentile(lateness_ms(server.address, model, audio, calls, seconds), [50, 99])
                return found[calls][1]

            held = CALLS[: bisect(CALLS, hop_ms, key=p99_ms)]
        os.sched_setaffinity(0, cores)
    figures = [str(held[-1]), *(f"{ms:.1f}" for ms in found[held[-1]])] if held else [f"under {CALLS[0]}", "", ""]
    return [f"`{name}`", f"{hop_ms:g}", *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of each trial")
    args = parser.parse_args()
    triton_server.install()
    rows = [row(name, hop, args.seconds) for name, hop in CASES]
    print_table(["Model, FP32", "Hop, ms", "Calls", "Answer p50, ms", "p99, ms"], rows)
    print_machine()


if __name__ == "__main__":
    main()

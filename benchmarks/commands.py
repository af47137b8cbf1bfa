"""Whole commands as users run them, start-up included, with an empty cache and with a warm one."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
from functools import partial, partialmethod
from pathlib import Path
from statistics import median
from time import perf_counter
from unittest.mock import patch

import soundfile

import bwe
from benchmarks.timing import print_machine, print_table, speech, timed
from bwe.cli.common import write_json
from bwe.evaluate import bench
from bwe.runtime.native import NativeBackend, NativeSession

COMMANDS = {
    "`bwe-run`, 16 kHz": (16000, "bwe-run in.wav -o out.wav"),
    "`bwe-run`, 8 kHz": (8000, "bwe-run in.wav -o out.wav"),
    "`bwe-run --throughput`, 8 kHz": (8000, "bwe-run in.wav -o out.wav --throughput"),
    "`bwe-run`, 16 kHz speech in a 48 kHz file": (48000, "bwe-run in.wav -o out.wav"),
    "`bwe-encode`": (32000, "bwe-encode in.wav -o out.side"),
}


def measure(rate: int, command: str, long_seconds: int) -> list[str]:
    program, *arguments = command.split()
    with tempfile.TemporaryDirectory() as folder:
        run = partial(
            subprocess.run,
            [Path(sys.executable).with_name(program), *arguments],
            cwd=folder,
            env=os.environ | {"BWE_CACHE_DIR": f"{folder}/cache"},
            check=True,
            capture_output=True,
        )
        soundfile.write(f"{folder}/in.wav", speech(rate, 1), rate)
        first, warm = timed(run), median(timed(run) for _ in range(5))
        soundfile.write(f"{folder}/in.wav", speech(rate, long_seconds), rate)
        return [f"{first:.1f}", f"{warm:.2f}", f"{timed(run):.1f}"]


def planted_slowdown(trials: int) -> list[list[str]]:
    """How often `bwe-bench --baseline` fails an unchanged model, and one whose every hop is made 30% slower."""
    model, failures = bwe.load("ubgan_blind", "native"), {0.0: 0, 0.3: 0}
    make_session = NativeBackend.session

    def slowed(backend: NativeBackend, share: float) -> NativeSession:
        session = make_session(backend)
        step = session.step

        def slow_step() -> None:
            start = perf_counter()
            step()
            end = start + (perf_counter() - start) * (1 + share)
            while perf_counter() < end:
                pass

        session.step = slow_step if share else step
        return session

    with tempfile.TemporaryDirectory() as folder:
        for _ in range(trials):
            write_json(baseline := Path(folder, "old.json"), bench.measure(model, seconds=1).report)
            for share in failures:
                with patch.object(NativeBackend, "session", partialmethod(slowed, share)):
                    failures[share] += bool(bench.measure(model, seconds=1, baseline=baseline).problems)
    return [[f"{share:.0%}", f"{count} of {trials}"] for share, count in failures.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=120, help="of the long input")
    parser.add_argument("--trials", type=int, default=5, help="of bwe-bench against its own baseline")
    args = parser.parse_args()
    print_machine()
    header = ["Seconds", "1 s file, first run", "1 s file, warm cache", f"{args.seconds} s file"]
    print_table(header, ([title, *measure(*case, args.seconds)] for title, case in COMMANDS.items()))
    print_table(["Planted slowdown", "Runs that `--baseline` failed"], planted_slowdown(args.trials))


if __name__ == "__main__":
    main()

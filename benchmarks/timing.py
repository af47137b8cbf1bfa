"""Timing and table printing for the benchmarks."""

from __future__ import annotations

import os
import platform
import resource
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from statistics import median
from time import perf_counter, process_time

import numpy as np

from bwe import audio
from bwe.evaluate.bench import processor

# On a busy machine the wall clock flatters the fastest runtime, whose calls are too short to be pre-empted.
BUSY = bool(os.environ.get("BWE_BENCH_CPU_TIME"))


def cpu_seconds() -> float:
    """Of this process and of the programs that it has run."""
    return process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


clock = cpu_seconds if BUSY else perf_counter


def side_by_side[Key](calls: Mapping[Key, Callable[[], object]], seconds: float, rounds: int = 10) -> dict[Key, float]:
    """Seconds a call: the lowest median of any round, as neighbours only add time. The calls take turns."""
    medians: dict[Key, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            times: list[float] = []
            end = perf_counter() + seconds / rounds
            while not times or perf_counter() < end:
                times.append(timed(call))
            medians[name].append(median(times))
    return {name: min(values) for name, values in medians.items()}


def timed(call: Callable[[], object]) -> float:
    start = clock()
    call()
    return clock() - start


def speech(rate: int | None, seconds: float) -> np.ndarray:
    """The bundled sample, looped."""
    samples, rate = audio.read(audio.SAMPLE, rate)
    return np.resize(samples[:, 0], round(rate * seconds))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    for row in (header, ["---", *["---:"] * (len(header) - 1)], *rows):
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def _instructions() -> str:
    """Which kind of x86 processor this is, and what the generated C is held to."""
    flags = Path("/proc/cpuinfo").read_text().split() if Path("/proc/cpuinfo").exists() else []
    kinds = {"avx512_vnni": " with AVX-512 and VNNI", "avx2": " with AVX2 alone"}
    held = os.environ.get("BWE_CFLAGS")
    return next((kind for flag, kind in kinds.items() if flag in flags), "") + (f", held to `{held}`" if held else "")


def print_machine(*packages: str) -> None:
    versions = [f"Python {platform.python_version()}"]
    for package in packages:
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            continue
    measure = "CPU time on a busy machine" if BUSY else "wall-clock time"
    print(f"{processor()}{_instructions()}, one thread, {measure}; {', '.join(versions)}.\n")

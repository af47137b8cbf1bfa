"""Latency measurement, and the judgement of it against a budget or an earlier report."""

from __future__ import annotations

import json
import logging
import math
import mmap
import platform
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from pathlib import Path
from time import perf_counter, sleep, thread_time
from typing import Any

import numpy as np

from bwe.errors import BweError, check_version
from bwe.runtime.model import Model
from bwe.runtime.stats import LatencyStats

log = logging.getLogger(__name__)

VERSION = 1
TOLERANCE = 0.15
WARM_UP_HOPS = 100
ROUNDS = 20
ATTEMPTS = 3  # of a run, before it is believed to be slow


@dataclass
class Measurement:
    """A JSON-ready `report`, the statistics of each run in it, and a sentence for each limit that was broken."""

    report: dict[str, Any]
    stats: dict[str, LatencyStats]
    problems: list[str]


def measure(
    model: Model,
    *,
    seconds: float = 3,
    streams: int | None = None,
    budget_ms: float | None = None,
    baseline: str | Path | None = None,
    tolerance: float = TOLERANCE,
    strict: bool = False,
) -> Measurement:
    """Time single-hop calls for `seconds` flat out, then as long at the real hop rate, if the model has one.

    `budget_ms` limits the p99 of both runs. Unless `strict`, a run that misses it is repeated without counting the time
    for which other programs took the processor. `baseline` is an earlier report, whose best median the flat-out run's
    may exceed by the fraction `tolerance`.
    """
    streams = streams or model.contract.streams
    report = {"version": VERSION, **model.describe(), "streams": streams, "machine": processor()}
    before_ms = _read_baseline(Path(baseline), report) if baseline else None
    step, stats = _driver(model, streams, budget_ms)
    for _ in range(WARM_UP_HOPS):
        step()

    problems = []
    for _ in range(ATTEMPTS):
        flat_out, best_ms = _flat_out(step, stats, seconds)
        if before_ms is None or best_ms <= before_ms * (1 + tolerance):
            break
    else:
        assert before_ms is not None
        slowdown = best_ms / before_ms - 1
        problems.append(f"a hop takes {best_ms:.4f} ms, {slowdown:.0%} more than the {before_ms:.4f} ms in {baseline}")
    runs = {"flat_out": flat_out}
    report |= {"flat_out": _describe(flat_out, model.hop_ms) | {"best_p50_ms": best_ms}, "paced": None}
    if model.hop_ms:
        late = _paced(step, stats, seconds, model.hop_ms / 1000)
        runs["paced"] = stats
        report["paced"] = _describe(stats, model.hop_ms) | {"missed_deadlines": late}
    report["memory_mb"] = _resident_mb()
    for name, run in runs.items():
        if not budget_ms or (p99_ms := run.p99_ms) <= budget_ms:
            continue
        if not strict:
            period = (model.hop_ms or 0) / 1000 if name == "paced" else None
            p99_ms = report[name]["own_p99_ms"] = _own_p99_ms(model, streams, seconds, period, budget_ms)
        figure = f"p99 is {p99_ms:.3f} ms {name.replace('_', ' ')}"
        if p99_ms > budget_ms:
            problems.append(f"{figure}, over the budget of {budget_ms:g} ms")
        else:
            log.warning("the machine is busy; without the waits for other programs, %s", figure)
    return Measurement(report, runs, problems)


def _own_p99_ms(model: Model, streams: int, seconds: float, period: float | None, budget_ms: float) -> float:
    """The lowest p99 of up to `ATTEMPTS` runs, in which a hop that was pre-empted counts for its processor time."""
    step, _ = _driver(model, streams, None)
    own = LatencyStats()
    found_ms: list[float] = []

    def timed_step() -> None:
        switches, used, start = _preemptions(), thread_time(), perf_counter()
        step()
        passed, used = perf_counter() - start, thread_time() - used
        own.record(round(1e9 * (passed if _preemptions() == switches else used)))

    while len(found_ms) < ATTEMPTS and min(found_ms, default=math.inf) > budget_ms:
        if period:
            _paced(timed_step, own, seconds, period)
        found_ms.append((own if period else _flat_out(timed_step, own, seconds)[0]).p99_ms)
    return min(found_ms)


def _preemptions() -> int:
    if sys.platform == "win32":  # which does not count them
        return 0
    from resource import RUSAGE_SELF, getrusage

    return getrusage(RUSAGE_SELF).ru_nivcsw


def _driver(model: Model, streams: int, budget_ms: float | None) -> tuple[Callable[[], object], LatencyStats]:
    """A call that advances by one hop of noise, as a user's would, and the statistics that it feeds."""
    runner = model.stream(budget_ms) if streams == 1 else model.batch(streams, budget_ms)
    rng = np.random.default_rng(0)
    calls = []
    for _ in range(16):
        inputs = {
            name: (rng.uniform(-0.3, 0.3, shape) if dtype.kind == "f" else np.zeros(shape)).astype(dtype)
            for name, (shape, dtype) in runner.hop_types().items()
            if model.contract.inputs[name].axis is not None or not model.contract.inputs[name].range  # not a control
        }
        side_info = inputs.pop("side_info") if model.guided else None
        calls.append(partial(runner.step, inputs if len(inputs) > 1 else inputs.popitem()[1], side_info=side_info))
    turns = cycle(calls)
    return lambda: next(turns)(), runner.stats


def _flat_out(step: Callable[[], object], stats: LatencyStats, seconds: float) -> tuple[LatencyStats, float]:
    """All hops' statistics, and the lowest median of any round: other work on a machine only ever adds time."""
    total, medians_ms = LatencyStats(stats.budget_ms), []
    for _ in range(ROUNDS):
        stats.clear()
        end = perf_counter() + seconds / ROUNDS
        step()
        while perf_counter() < end:
            step()
        medians_ms.append(stats.p50_ms)
        total.merge(stats)
    return total, min(medians_ms)


def _paced(step: Callable[[], object], stats: LatencyStats, seconds: float, period: float) -> int:
    """Start a hop every `period` seconds, and count those that end after the next is due, late wake-ups included."""
    stats.clear()
    start, late = perf_counter(), 0
    for hop in range(1, max(round(seconds / period), 1) + 1):
        sleep(max(start + hop * period - perf_counter(), 0))
        step()
        late += perf_counter() > start + (hop + 1) * period
    return late


def _describe(stats: LatencyStats, hop_ms: float | None) -> dict[str, Any]:
    return stats.as_dict() | {"real_time_factor": hop_ms and stats.total_ms / (stats.hops * hop_ms)}


def _read_baseline(path: Path, report: dict[str, Any]) -> float:
    """The best median in an earlier report of the same work."""
    try:
        old = json.loads(path.read_bytes())
        check_version(path, old["version"], VERSION)
        best_ms = float(old["flat_out"]["best_p50_ms"])
        if not 0 < best_ms < float("inf"):
            raise ValueError(best_ms)
        for key in ("model", "hop_ms", "streams"):
            if old[key] != report[key]:
                raise BweError(f"{path} measured other work: its {key} is {old[key]}, not {report[key]}")
        for key in ("backend", "precision", "machine"):
            if old[key] != report[key]:
                log.warning("the %s in %s is %s, and here it is %s", key, path, old[key], report[key])
    except OSError as error:
        raise BweError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise BweError(f"{path} is not a report from bwe-bench --report") from error
    return best_ms


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _resident_mb() -> float | None:
    """The whole process's memory, where the system tells."""
    pages = Path("/proc/self/statm")
    return int(pages.read_text().split()[1]) * mmap.PAGESIZE / 1e6 if pages.exists() else None

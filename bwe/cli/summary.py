"""What bwe-run says and reports at the end."""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import Any

from bwe.audio import PIPE
from bwe.runtime.model import Model
from bwe.runtime.stats import LatencyStats
from bwe.widening.chain import Chain
from bwe.widening.recordings import Result

REPORT_VERSION = 2


class Summary:
    """Totals over a run's recordings. With `throughput`, calls span several hops, so no per-hop latency is given."""

    def __init__(self, throughput: bool, passed_over: dict[Path, str]) -> None:
        self.passed_over = passed_over
        self.stats: dict[Model, LatencyStats] = {}
        self.files: list[dict[str, Any]] = []
        self.failures: list[dict[str, str]] = []
        self._throughput = throughput
        self._chains: set[Chain] = set()

    def add(self, result: Result) -> str:
        """Count a recording, and return what there is to say of it."""
        chain, names = result.chain, result.chain.names
        self._chains.add(chain)
        for model, stats in result.stats:
            self.stats.setdefault(self._first(model), LatencyStats(stats.budget_ms)).merge(stats)
        self.files.append(
            {
                "input": str(result.source),
                "output": str(result.target),
                "models": names,
                "input_rate": chain.input_rate,
                "output_rate": chain.output_rate,
                "channels": result.channels,
                "seconds": result.seconds,
                "compute_seconds": result.compute_seconds,
                "clipped_samples": result.clipped,
                **asdict(result.damage),
                "interrupted": result.interrupted,
            }
        )
        facts = [f"{result.seconds:.1f} s", f"{chain.input_rate} -> {chain.output_rate} Hz", " + ".join(names)]
        if chain.resampled_to:
            facts.append(f"resampled to {chain.resampled_to} Hz for it")
        if result.clipped:
            facts.append(f"{result.clipped} samples clipped")
        wrote = f"wrote {'standard output' if result.target == PIPE else result.target}: {', '.join(facts)}"
        source = "standard input" if result.source == PIPE else str(result.source)
        return "\n".join([wrote, *result.damage.lines(source, result.seconds)])

    def _first(self, model: Model) -> Model:
        """Chains at several rates may each have loaded this model; it is counted as one."""
        return next((known for known in self.stats if known.contract == model.contract), model)

    def _latency_ms(self) -> tuple[float, float, float]:
        """Hop, delay and p99, each summed over the models of the slowest chain."""
        return max(
            (
                (
                    sum(model.hop_ms or 0 for model in chain.running),
                    chain.delay_ms,
                    sum(self.stats[self._first(model)].p99_ms for model in chain.running),
                )
                for chain in self._chains
            ),
            key=sum,
        )

    def _real_time_factor(self) -> float:
        return sum(file["compute_seconds"] for file in self.files) / sum(file["seconds"] for file in self.files)

    def lines(self) -> list[str]:
        lines = [f"passed over {path}: {reason}" for path, reason in self.passed_over.items()]
        if not self.files:
            return lines
        for model, stats in self.stats.items():
            lines.append(str(model))
            if not self._throughput:
                lines[-1] += f": {describe_hops(stats)}"
        speed = f"{1 / self._real_time_factor():.0f}x real time"
        if self._throughput:
            return [*lines, f"throughput: {speed}"]
        return [*lines, f"{describe_latency(*self._latency_ms())}; {speed}"]

    def over_budget(self) -> list[Model]:
        return [model for model, stats in self.stats.items() if stats.budget_ms and stats.p99_ms > stats.budget_ms]

    def report(self) -> dict[str, Any]:
        timed = self.files and not self._throughput
        return {
            "version": REPORT_VERSION,
            "models": [model.describe() | (stats.as_dict() if timed else {}) for model, stats in self.stats.items()],
            "latency_ms": sum(self._latency_ms()) if timed else None,
            "real_time_factor": self._real_time_factor() if self.files else None,
            "files": self.files,
            "failures": self.failures,
            "passed_over": [{"input": str(path), "reason": reason} for path, reason in self.passed_over.items()],
        }


def describe_hops(stats: LatencyStats) -> str:
    times = f"per hop p50 {stats.p50_ms:.3f}, p99 {stats.p99_ms:.3f}, max {stats.max_ms:.3f} ms"
    if stats.budget_ms is None:
        return times
    return f"{times}; {stats.misses} of {stats.hops} over the {stats.budget_ms:g} ms budget"


def describe_latency(hop_ms: float, delay_ms: float, p99_ms: float) -> str:
    return f"latency: hop {hop_ms:g} + delay {delay_ms:.2f} + p99 {p99_ms:.2f} = {hop_ms + delay_ms + p99_ms:.2f} ms"

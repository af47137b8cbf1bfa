"""A latency check for users' own pytest suites."""

from __future__ import annotations

import os
from contextlib import nullcontext
from typing import Any

from bwe.errors import BweError
from bwe.evaluate.bench import measure
from bwe.loading import load
from bwe.runtime.model import Model


def assert_latency(model: Model | str | os.PathLike[str] | list[str], **limits: Any) -> dict[str, Any]:
    """Fail as `bwe-bench` would on `budget_ms=` or `baseline=`, and return its report. See `bench.measure`."""
    __tracebackhide__ = True
    if not (limits.get("budget_ms") or limits.get("baseline")):
        raise BweError("there is nothing to assert; give budget_ms or baseline")
    with nullcontext(model) if isinstance(model, Model) else load(model) as loaded:
        measurement = measure(loaded, **limits)
    if measurement.problems:
        raise AssertionError(f"{loaded.name}: {'; '.join(measurement.problems)}")
    return measurement.report

"""The search for lengths at which a graph can be traced is bounded by work, and not by time."""

import time

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.export.rewrite import probing
from tests.export.graphs import Builder, drive, noise
from tests.export.rewrite.positions import (
    N,
)


def test_the_processor_s_speed_does_not_decide_an_export(monkeypatch):
    b = Builder()
    offline = b.model(b.Conv(b.input("x", 1, 1, "time"), b.weights(1, 1, 2), dilations=[3000]))
    clock = iter(range(0, 10**9, 1000))
    for name in ("thread_time", "process_time", "monotonic"):
        monkeypatch.setattr(time, name, lambda: next(clock))
    step = export_stream(offline, 8)
    monkeypatch.undo()
    assert np.array_equal(*(drive(x, noise(step, 9), 9).popitem()[1] for x in (step, export_stream(offline, 8))))


def test_the_search_for_a_length_stops_before_attention_outgrows_memory(monkeypatch):
    monkeypatch.setattr(probing, "_MOST_PROBE_WORK", 1e7)
    monkeypatch.setattr(probing, "_MOST_LAST_RESORT_WORK", 1e7)
    lengths, run = [], probing.Offline.run
    monkeypatch.setattr(probing.Offline, "run", lambda *args: lengths.append(args[2]) or run(*args))
    b = Builder()
    y = b.Reshape(b.attention(b.input("x", 1, "time", 4), 4, back=3), [1, 1009, 4], **N)
    with pytest.raises(BweError, match=r"node 'culprit'.*length was fixed"):
        export_stream(b.model(y))
    assert 500 < max(lengths) < 3000

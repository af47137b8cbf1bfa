"""The search for lengths at which a graph can be traced is bounded by work, and not by time."""

import time

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.export.rewrite import probing, trace
from tests.export.graphs import END, Builder, assert_streams, contract, drive, noise
from tests.export.rewrite.positions import N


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


STARTS = {
    "Range": lambda b, room, stride: b.Range(0, room, stride),
    "Div": lambda b, room, stride: b.Mul(b.Range(0, b.Div(b.Add(room, stride - 1), stride), 1), stride),
    "Slice": lambda b, room, stride: b.Slice(b.Range(0, room, 1), [0], [END], [0], [stride]),
}


def unfolded(spelling, stride):
    b = Builder()
    x = b.Pad(b.input("x", 1, "time"), [0, 2 * stride, 0, 0])
    starts = STARTS[spelling](b, b.Sub(b.length(x, 1), 3 * stride - 1), stride)
    return b.model(b.Gather(x, b.Add(b.Unsqueeze(starts, [1]), np.arange(3 * stride)), axis=1))


@pytest.mark.parametrize("spelling", STARTS)
@pytest.mark.parametrize("stride", [5, 32, 100])
def test_frames_that_grow_evenly_by_chance_do_not_hide_their_stride(spelling, stride):
    offline = unfolded(spelling, stride)
    step = export_stream(offline)
    assert contract(step)["inputs"]["x"]["hop"] == stride
    assert_streams(offline, step, 10)
    with pytest.raises(BweError, match=f"multiple of {stride}"):
        export_stream(offline, stride + 1)


@pytest.mark.parametrize("streams", [1, 2])
def test_a_trace_that_keeps_only_shapes_gives_the_same_graph(streams, monkeypatch):
    b = Builder()
    y = b.Conv(b.input("x", "batch", 2, "time"), b.weights(4, 2, 3), strides=[2])
    offline = b.model(b.attention(b.Transpose(y, perm=[0, 2, 1]), 4, back=3))
    whole = export_stream(offline, 4, streams=streams)
    monkeypatch.setattr(trace, "_MOST_KEPT_BYTES", 0)
    assert export_stream(offline, 4, streams=streams) == whole


def test_a_long_hop_is_traced_over_few_hops(monkeypatch):
    lengths, run = [], probing.Offline.run
    monkeypatch.setattr(probing.Offline, "run", lambda *args: lengths.append(args[2]) or run(*args))
    b = Builder()
    offline = b.model(b.Conv(b.input("x", 1, 1, "time"), b.weights(2, 1, 9), strides=[3], pads=[4, 4]))
    assert_streams(offline, export_stream(offline, 4800), 3)
    assert lengths == [2, 3, 4]

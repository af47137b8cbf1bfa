"""The rewrites for ONNX Runtime keep the result, and make the change that they are there to make."""

from collections import Counter

import numpy as np
import pytest

from bwe.export.pipeline import export_stream
from bwe.runtime.onnx import OnnxBackend
from bwe.targets import ort
from tests.export.graphs import Builder, contract, drive, noise, zero_state
from tests.export.rewrite.test_random_graphs import random_graph
from tests.speech import snr_db


def counts(step):
    return Counter(node.op_type for node in step.graph.node)


def assert_tuned_alike(step):
    tuned, signals = ort.tune(step), noise(step, 40)
    assert contract(tuned) == contract(step)
    session, described, pieces = OnnxBackend(tuned.SerializeToString()).session(), contract(step), []
    for hop in range(40):
        for name, signal in described["inputs"].items():
            whole = signal["axis"] is None
            session.inputs[name][...] = signals[name] if whole else np.split(signals[name], 40, signal["axis"])[hop]
        session.step()
        pieces.append({name: output.copy() for name, output in session.outputs.items()})
    for name, expected in drive(step, signals, 40).items():
        found = np.concatenate([piece[name] for piece in pieces], described["outputs"][name]["axis"])
        assert snr_db(expected, found) > 100
    return tuned


@pytest.mark.parametrize("hop", [1, 3])
def test_attention_caches_become_rings_in_onnx_runtime(hop):
    b = Builder()
    tuned = assert_tuned_alike(export_stream(b.model(b.attention(b.input("x", 1, "time", 4), 4, 6, 1)), hop))
    assert len(contract(tuned, ort.IN_PLACE_KEY)) == counts(tuned)["ScatterND"] == 2


@pytest.mark.parametrize("streams", [1, 2])
def test_images_turn_channels_last_in_onnx_runtime(streams, monkeypatch):
    monkeypatch.setattr(ort.platform, "machine", lambda: "x86_64")
    b = Builder()
    x = b.Conv(b.input("x", "batch", 2, 1, "time"), b.weights(6, 2, 1, 1), b.weights(6))
    gate = b.Mul(b.Softmax(b.Slice(x, [0], [3], [1]), axis=1), b.Add(b.Slice(x, [3], [6], [1]), b.weights(3, 1, 1)))
    y = b.Resize(gate, "", np.float32([1, 1, 1, 2]), coordinate_transformation_mode="asymmetric", nearest_mode="floor")
    step = export_stream(b.model(b.Conv(y, b.weights(2, 3, 1, 5))), 4, streams=streams)
    assert [state.shape for state in zero_state(assert_tuned_alike(step)).values()] == [(streams, 1, 4, 3)]


@pytest.mark.parametrize(("streams", "slices"), [(1, 0), (2, 1)])
def test_a_contiguous_cache_needs_no_slice_in_onnx_runtime(streams, slices, monkeypatch):
    monkeypatch.setattr(ort.platform, "machine", lambda: "x86_64")
    b = Builder()
    x = b.Tanh(b.input("x", "batch", 6, 1, "time"))
    tuned = assert_tuned_alike(export_stream(b.model(b.Conv(x, b.weights(2, 6, 1, 5), b.weights(2))), streams=streams))
    assert (counts(tuned)["Slice"], counts(tuned)["Conv"]) == (slices, 0)


@pytest.mark.parametrize("seed", range(20))
def test_tuning_keeps_any_graph_the_same(seed):
    assert_tuned_alike(export_stream(random_graph(seed)))

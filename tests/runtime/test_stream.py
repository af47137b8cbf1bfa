import gc
import sys
from itertools import cycle

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from onnx import TensorProto, helper, numpy_helper

import bwe
from bwe.runtime import stream as stream_module
from bwe.runtime.onnx import OnnxBackend
from bwe.runtime.stats import LatencyStats
from tests.runtime.graphs import DELAY, HOP, noise, running


def in_chunks(stream, audio, sizes):
    parts, at = [], 0
    for size in cycle(sizes):
        parts.append(stream.process(audio[at : at + size]))
        at += size
        if at >= len(audio):
            return np.concatenate([*parts, stream.flush()])


@pytest.mark.parametrize("delay", [DELAY, HOP, 2 * HOP + 1])
@pytest.mark.parametrize("length", [0, 1, 79, 80, 81, 51761])
def test_output_is_aligned_and_exactly_as_long_whatever_the_chunks(length, delay):
    model, audio = running(delay=delay), noise(length)
    assert_array_equal(model.extend(audio), audio.repeat(2))
    assert_array_equal(in_chunks(model.stream(), audio, [1, 79, 0, 80, 81, 997]), audio.repeat(2))


def test_step_is_late_by_the_stated_delay_and_flush_gives_the_rest():
    model, audio = running(), noise(5 * HOP)
    stream = model.stream()
    late = np.concatenate([*map(stream.step, audio.reshape(-1, HOP)), stream.flush()])
    assert model.delay_samples == 2 * DELAY
    assert_array_equal(late, np.pad(audio.repeat(2), (model.delay_samples, 0)))


def test_step_writes_into_out_and_takes_strided_input():
    stream, out, stereo = running().stream(), np.zeros((2 * HOP, 2), np.float32), noise(2 * HOP).reshape(-1, 2)
    stream.step(stereo[:, 0], out=out[:, 1])
    assert_array_equal(out[2 * DELAY :, 1], stereo[:-DELAY, 0].repeat(2))
    with pytest.raises(bwe.BweError, match=r"out must be float32 \[160\]"):
        stream.step(noise(HOP), out=out)


def test_flush_invents_nothing_and_starts_a_new_signal():
    stream = running().stream()
    assert len(stream.flush()) == len(stream.flush()) == 0
    assert len(stream.flush(noise(100))) == 200
    assert len(stream.flush()) == 0
    assert_array_equal(stream.flush(noise(100, 1)), noise(100, 1).repeat(2))


def test_reset_forgets_everything_and_streams_share_nothing():
    model, first, second = running(), noise(400, 1), noise(400, 2)
    a, b = model.stream(), model.stream()
    a.process(noise(123))
    a.reset()
    assert a.stats.hops == 0
    pairs = [(a.process(x), b.process(y)) for x, y in zip(first.reshape(5, -1), second.reshape(5, -1), strict=True)]
    for stream, parts, audio in zip((a, b), zip(*pairs, strict=True), (first, second), strict=True):
        assert_array_equal(np.concatenate([*parts, stream.flush()]), audio.repeat(2))


def test_the_caller_may_reuse_its_buffer():
    stream, buffer = running().stream(), noise(50)
    stream.process(buffer)
    buffer[:] = 0
    assert_array_equal(stream.flush(), noise(50).repeat(2))


@pytest.mark.parametrize("call", ["step", "process"])
def test_float32_float64_and_int16_are_alike(call):
    pcm = (noise(HOP) * 32768).astype(np.int16)
    forms = [pcm, pcm.astype(">i2"), pcm / 32768, (pcm / 32768).astype(np.float32), list(pcm / 32768)]
    results = [getattr(running().stream(), call)(form) for form in forms]
    for result in results:
        assert result.dtype == np.float32
        assert_array_equal(result, results[3])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("call", ["step", "process", "flush"])
@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (np.float32([0] * 79 + [np.nan]), "NaN or infinity"),
        (np.float32([-np.inf] * 80), "NaN or infinity"),
        (np.full(80, 1e30, np.float32), "beyond the limit"),
        (np.full(80, 1e300), "beyond the limit"),
        (np.zeros((2, 80), np.float32), "each channel"),
        (np.zeros((80, 2), np.float32), "each channel"),
        (np.zeros(80, np.int32), "not int32"),
        (0.5, "shape"),
        (None, "must be float32"),
        ([[0.0], [0.0, 0.0]], "not an array"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_state(call, bad, message):
    stream, audio = running().stream(), noise(3 * HOP)
    head = stream.process(audio[:HOP])
    with pytest.raises(bwe.BweError, match=message):
        getattr(stream, call)(bad)
    assert_array_equal(np.concatenate([head, stream.flush(audio[HOP:])]), audio.repeat(2))


def test_step_takes_one_hop_and_does_not_overtake_process():
    stream = running().stream()
    with pytest.raises(bwe.BweError, match=r"shape \[79\], not \[80\]"):
        stream.step(noise(79))
    stream.process(noise(10))
    with pytest.raises(bwe.BweError, match="flush or reset"):
        stream.step(noise(HOP))


def test_a_closed_model_refuses_work():
    with running() as model:
        stream, batch = model.stream(), model.batch(2)
    for call in (lambda: stream.step(noise(HOP)), model.stream, lambda: batch.step(np.zeros((2, HOP)))):
        with pytest.raises(bwe.BweError, match="closed"):
            call()


def test_device_arrays_are_refused_on_a_cpu():
    class OnDevice:
        __cuda_array_interface__ = None

    with pytest.raises(bwe.BweError, match="tensorrt backend"):
        running().stream().step(OnDevice())


def test_a_stall_is_counted_and_leaves_no_backlog(monkeypatch):
    times = np.cumsum([[0, 50_000_000 if hop == 100 else 100_000] for hop in range(300)])
    monkeypatch.setattr(stream_module, "perf_counter_ns", iter(times.tolist()).__next__)
    stream = running().stream()
    lengths = [len(stream.process(hop)) for hop in noise(300 * HOP).reshape(-1, HOP)]
    assert lengths[1:] == [2 * HOP] * 299
    assert (stream.stats.hops, stream.stats.misses, stream.stats.max_ms) == (300, 1, 50)
    assert stream.stats.p99_ms == pytest.approx(0.1, rel=0.005)


def test_percentiles_are_within_half_a_percent():
    stats, times = LatencyStats(), np.random.default_rng(0).lognormal(11, 1, 5001).astype(int)
    for time in times.tolist():
        stats.record(time)
    for percent in (50, 99, 99.9):
        exact = np.percentile(times, percent, method="inverted_cdf") / 1e6
        assert stats.percentile_ms(percent) == pytest.approx(exact, rel=0.005)


def test_memory_stays_flat_over_100000_hops():
    stream, chunk = running().stream(), noise(100 * HOP + 1)
    gc.collect()
    blocks = sys.getallocatedblocks()
    for _ in range(1000):
        stream.process(chunk)
    gc.collect()
    assert stream.stats.hops >= 100_000
    assert sys.getallocatedblocks() - blocks < 1000


def test_a_graph_with_several_signals_streams_by_name():
    """Features with time on axis 1, a gain with no time, and two outputs, one of them looking a step ahead."""
    nodes = [
        helper.make_node("Mul", ["x", "gain"], ["scaled"]),
        helper.make_node("Pad", ["scaled", "pads"], ["padded"]),
        helper.make_node("Slice", ["padded", "one", "end", "one"], ["next"]),
    ]
    constants = {"pads": [0, 0, 0, 0, 1, 0], "one": [1], "end": [2**62]}
    x, scaled, ahead = (
        helper.make_tensor_value_info(n, TensorProto.FLOAT, [1, "t", 3]) for n in ("x", "scaled", "next")
    )
    inputs = [x, helper.make_tensor_value_info("gain", TensorProto.FLOAT, [1, 1, 3])]
    weights = [numpy_helper.from_array(np.int64(value), name) for name, value in constants.items()]
    graph = helper.make_graph(nodes, "features", inputs, [scaled, ahead], weights)
    offline = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    model = bwe.Model(OnnxBackend(bwe.export_stream(offline, hop=4).SerializeToString()))

    features, gain = noise(30).reshape(1, 10, 3), np.float32([[[1, 2, 3]]])
    result = model.extend({"x": features, "gain": gain})
    assert_array_equal(result["scaled"], features * gain)
    assert_array_equal(result["next"], np.pad(features * gain, ((0, 0), (0, 1), (0, 0)))[:, 1:])
    stream, hop = model.stream(), features[:, :4]
    assert stream.step({"x": hop, "gain": gain})["next"].shape == (1, 4, 3)
    for bad, reason in [({"gain": 2 * gain, "x": hop * np.nan}, "NaN"), ({"gain": 2 * gain}, "needs x")]:
        with pytest.raises(bwe.BweError, match=reason):
            stream.step(bad)
    assert_array_equal(stream.step(hop)["scaled"], hop * gain)
    assert not model.plays_audio


@pytest.mark.parametrize("delay", [0, DELAY, HOP, HOP + 1])
def test_frames_of_whole_hops_equal_the_whole_and_are_checked(delay):
    stream, audio = running(delay=delay).stream(), noise(12 * HOP)
    parts = [
        stream.process(chunk)
        for chunk in np.split(audio, [HOP, 2 * HOP, 2 * HOP, 5 * HOP, 5 * HOP + 1, 7 * HOP + 1, 8 * HOP])
    ]
    with pytest.raises(bwe.BweError, match="NaN"):
        stream.process(np.full(HOP, np.nan, np.float32))
    assert stream.stats.hops == 12
    assert_array_equal(np.concatenate([*parts, stream.flush()]), audio.repeat(2))


@pytest.mark.parametrize("wrap", [np.asarray, list], ids=["the short path", "the checked one"])
def test_step_fills_int16_and_saturates(wrap):
    stream, out = running(delay=HOP).stream(), np.zeros((2 * HOP, 2), np.int16)[:, 0]
    levels = np.resize(np.int16([-32768, -1, 0, 1, 32767]), HOP)
    stream.step(wrap(levels))
    assert stream.step(wrap(np.resize(np.float32([-3, 1, 1e4, 1.6 / 32768, -1.6 / 32768]), HOP)), out=out) is out
    assert_array_equal(out, levels.repeat(2))
    assert stream.step(wrap(levels), out=out)[:10:2].tolist() == [-32768, 32767, 32767, 2, -2]

"""Tiles of streams, through the native backend and the C library, against the same streams alone."""

import ctypes

import numpy as np
import onnx
import pytest

import bwe
from bwe.runtime.native import SMALLEST_TILE, NativeBackend
from bwe.targets.c import CPUS, build_library, build_tile_library
from bwe.targets.c.batch import generate_tile
from bwe.targets.c.source import generate
from bwe.targets.c.target import Target
from tests.speech import speech
from tests.targets.c import test_operators, test_state
from tests.targets.c.graphs import Builder, assert_close, attending, quantized, random_hops, speech_like


def with_history():
    """A ring too large for the streams to be interleaved, which the products before it fetch."""
    return quantized(past=400)


def with_controls():
    """Tables read by a signal's and by a constant's indices, narrow and wide states, and counts that no vector fits."""
    b = Builder()
    x, gain, code = b.input(1, 1, 7), b.input(1, 1, 1), b.input(1, dtype=np.int32)
    half = b.history(b.Cast(x, to=onnx.TensorProto.FLOAT16), (1, 1, 70), 2, np.float16)
    window = b.Cast(half, to=onnx.TensorProto.FLOAT)
    count = b.state(1, dtype=np.int64)
    b.update(count, b.Add(count, np.int64(1)))
    b.output(b.Mul(b.Gather(b.Tanh(window), [3, 76, 0, 9, 40], axis=2), gain))
    b.output(b.Add(b.Gather(b.Exp(x), code, axis=2), b.Gather(b.history(x, (1, 1, 2), 2), code, axis=2)))
    b.output(b.Add(count, b.Cast(code, to=onnx.TensorProto.INT64)))
    return b.model()


GRAPHS = {"interleaved": speech_like, "controls": with_controls, "8 bits": quantized, "side by side": with_history}
GRAPHS["attention"] = attending


def check_slots(slots, sessions, model, hops=24, decibels=100):
    """Slots pause and restart at random, so every tile holds another mix of them, each at its own ring position."""
    random, size = np.random.default_rng(0), len(sessions)
    inputs = {name: x.reshape(hops, size, *x.shape[1:]) for name, x in random_hops(model, hops * size).items()}
    found, expected = ({name: [] for name in slots.outputs} for _ in range(2))
    for hop in range(hops):
        active = random.random(size) < (0.3 if hop % 6 == 5 else 0.9)
        restarted = random.integers(size)
        slots.reset_slot(restarted), sessions[restarted].reset()
        for name, values in inputs.items():
            slots.inputs[name][...] = values[hop]
        before = {name: rows[~active] for name, rows in slots.outputs.items()}
        slots.step_slots(active)
        for name, rows in before.items():
            np.testing.assert_array_equal(slots.outputs[name][~active], rows)
        for slot in np.flatnonzero(active):
            for name, values in inputs.items():
                sessions[slot].inputs[name][...] = values[hop, slot]
            sessions[slot].step()
            for name, rows in slots.outputs.items():
                found[name].append(rows[slot].copy())
                expected[name].append(sessions[slot].outputs[name].copy())
    for name in found:
        assert_close(np.stack(found[name]), np.stack(expected[name]), decibels)


def compiled(model, folder):
    build_library(model, folder / "alone")
    build_tile_library(model, folder / "tile")
    return NativeBackend(folder / "alone", lambda: folder / "tile")


@pytest.fixture(scope="module", params=GRAPHS)
def case(request, tmp_path_factory):
    model = GRAPHS[request.param]()
    return model, compiled(model, tmp_path_factory.mktemp("tile"))


def test_each_slot_equals_its_stream_alone(case):
    model, backend = case
    check_slots(backend.slots(70), [backend.session() for _ in range(70)], model)


@pytest.mark.full
@pytest.mark.parametrize("streams", [8, None], ids=["interleaved", "side by side"])
@pytest.mark.parametrize("cases", [test_state.CASES, test_operators.CASES], ids=["states", "operators"])
def test_every_case_of_the_generator_in_both_layouts(cases, streams, tmp_path, monkeypatch):
    monkeypatch.setattr("bwe.targets.c.batch.interleaved_streams", lambda *_: streams)
    builder = Builder()
    for name, case in cases.items():
        builder.output(case(builder), name)
    backend = compiled(model := builder.model(), tmp_path)
    check_slots(backend.slots(20), [backend.session() for _ in range(20)], model, decibels=90)


@pytest.mark.full
@pytest.mark.parametrize("graph", [quantized, with_history, attending])
def test_tiles_tuned_for_avx512_on_this_processor(graph, tmp_path, monkeypatch):
    monkeypatch.setattr("bwe.targets.c.library.native_target", lambda: CPUS["avx512"])
    backend = compiled(graph(), tmp_path)
    check_slots(backend.slots(40), [backend.session() for _ in range(40)], graph())


def test_a_slot_with_nan_spoils_no_other(case):
    model, backend = case
    clean, spoilt = backend.slots(32), backend.slots(32)
    for slots in (clean, spoilt):
        for name, values in random_hops(model, 32).items():
            slots.inputs[name][...] = values
    next(iter(spoilt.inputs.values()))[5] = np.nan
    for slots in (clean, spoilt) * 3:
        slots.step_slots(np.ones(32, bool))
    for name, rows in clean.outputs.items():
        np.testing.assert_array_equal(np.delete(spoilt.outputs[name], 5, 0), np.delete(rows, 5, 0))


@pytest.mark.parametrize("cpu", CPUS)
def test_both_layouts_are_tested_and_no_tile_is_smaller_than_the_backend_expects(cpu):
    small, large = (generate_tile(generate(make(), CPUS[cpu])) for make in (with_controls, with_history))
    assert "MOVE(interleave" in small.text and "MOVE(interleave" not in large.text
    assert "enqueue(QUEUE" in large.text
    assert min(small.streams, large.streams) >= SMALLEST_TILE


def test_a_file_gets_its_tile_only_for_a_batch_that_can_fill_one(tmp_path, monkeypatch):
    monkeypatch.setenv("BWE_CACHE_DIR", str(tmp_path / "cache"))
    onnx.save(with_controls(), tmp_path / "step.onnx")
    model = bwe.load(tmp_path / "step.onnx", "native")
    model.batch(SMALLEST_TILE - 1)
    assert len(list(tmp_path.rglob("*.so"))) == 1
    model.batch(SMALLEST_TILE)
    assert sum(hasattr(ctypes.CDLL(str(path)), "bwe_step_tiles") for path in tmp_path.rglob("*.so")) == 1


@pytest.mark.parametrize("change", ["file", "flags"])
def test_a_batch_still_runs_when_its_tile_cannot_be_built(change, tmp_path, monkeypatch, caplog):
    builder = Builder(seed=3)
    builder.output(builder.MatMul(builder.input(1, 32), builder.weights(32, 32)))
    onnx.save(builder.model(), tmp_path / "step.onnx")
    model, hops = bwe.load(tmp_path / "step.onnx", "native"), np.float32(np.eye(32))
    if change == "file":
        (tmp_path / "step.onnx").unlink()
    else:
        monkeypatch.setattr("bwe.targets.c.library.native_target", lambda: Target(4, 8, False))
    np.testing.assert_array_equal(model.batch(32).step(hops), [model.stream().step(hop) for hop in hops])
    assert "will step its slots in turn" in caplog.text


@pytest.mark.parametrize(
    ("name", "options", "decibels"),
    [
        ("fullband", {"input_rate": 8000, "output_rate": 48000}, 90),
        pytest.param("fullband", {}, 90, marks=pytest.mark.full),
        pytest.param("ubgan_blind", {"precision": "fp32"}, 90, marks=pytest.mark.full),
        pytest.param("ubgan_blind", {"precision": "int8"}, 60, marks=pytest.mark.full),
        pytest.param("streamwsr_8k", {"precision": "fp16"}, 50, marks=pytest.mark.full),
        pytest.param("streamwsr_8k", {"precision": "int8"}, 40, marks=pytest.mark.full),
    ],
)
def test_bundled_models(name, options, decibels):
    model, random = bwe.load(name, "native", **options), np.random.default_rng(0)
    batch, streams = model.batch(40), [model.stream() for _ in range(40)]
    calls = np.resize(speech(model.input_rate, 3), (40, 70, model.hop_samples))
    found, expected = [], []
    for hops in calls.swapaxes(0, 1):
        active = random.random(40) < 0.9
        found += list(batch.step(hops, active)[active])
        expected += [streams[slot].step(hops[slot]).copy() for slot in np.flatnonzero(active)]
    assert_close(np.stack(found), np.stack(expected), decibels)

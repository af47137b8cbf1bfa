"""Weights that fit 16-bit sums, and the FP16 histories of INT8 layers, against ONNX Runtime."""

import numpy as np
import pytest

from bwe.calibration.bounding import bounded_codes
from bwe.graph.runs import LIMIT, pairs_a_run
from bwe.targets.c import CPUS
from bwe.targets.c.source import generate
from tests.targets.c.graphs import Builder, assert_close, attending, random_hops, run_native, run_reference


def dense(b, x, codes):
    """With scales of 1, so that every result is a whole number."""
    one, zero = np.float32(1), np.int8(0)
    return b.MatMul(b.DequantizeLinear(b.QuantizeLinear(x, one, zero), one, zero), b.DequantizeLinear(codes, one, zero))


def at_the_limit(channels, outputs, excess=0):
    """Every run has the largest positive sum that is allowed, or in every other output the largest negative one."""
    pairs = pairs_a_run(channels)
    run = np.diff(np.linspace(0, LIMIT + excess, 2 * pairs + 1).round()).reshape(pairs, 1, 2)
    column = np.tile(np.broadcast_to(run, (pairs, 2, 2)).ravel(), channels // 4 // pairs)
    return np.outer(column, (-1) ** np.arange(outputs)).astype(np.int8)


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [("gcc", None), ("gcc", ""), pytest.param("clang", None, marks=pytest.mark.full)],
    ids=["gcc", "portable", "clang"],
)
def test_runs_are_exact_for_any_input(compiler, flags, tmp_path, monkeypatch):
    monkeypatch.setattr("bwe.targets.c.library.native_target", lambda: CPUS["avx2"])
    monkeypatch.setenv("CC", compiler)
    if flags is not None:
        monkeypatch.setenv("BWE_CFLAGS", flags)
    b = Builder()
    for rows, channels, outputs in [(1, 352, 24), (5, 48, 19), (2, 8, 3), (9, 20, 8)]:
        x = b.input(rows, channels)
        learnt = bounded_codes(b.weights(outputs, 1, channels), 1e-12)[0][:, 0].T.copy()
        for codes in (learnt, at_the_limit(channels, outputs), at_the_limit(channels, outputs, excess=1)):
            b.output(dense(b, x, codes))
    model = b.model()
    inputs = {name: 40 * x for name, x in random_hops(model, 4).items()}
    for x in inputs.values():
        x[0], x[1] = 1e3, -1e3
    expected = run_reference(model, inputs)
    for name, actual in run_native(model, inputs, tmp_path).items():
        np.testing.assert_array_equal(actual, expected[name])


@pytest.mark.parametrize(("cpu", "excess", "used"), [("avx2", 0, True), ("avx2", 1, False), ("avx512", 0, False)])
def test_runs_serve_only_weights_that_fit_and_only_without_vnni(cpu, excess, used):
    b = Builder()
    b.output(dense(b, b.input(4, 64), at_the_limit(64, 16, excess)))
    assert ("dotr_" in generate(b.model(), CPUS[cpu]).text) == used


@pytest.mark.parametrize(("gain", "size"), [(1, 2), (1e4, 4), (1e-5, 4), (None, 4)])
def test_a_long_history_is_fp16_only_if_an_int8_layer_keeps_it_in_range(gain, size, tmp_path):
    model = attending(gain=gain)
    rings = [x.buffer for x in generate(model, CPUS["avx2"]).program.states.values()]
    assert [ring.dtype.itemsize for ring in rings] == [size, size]
    inputs = random_hops(model, 200)
    actual, expected = run_native(model, inputs, tmp_path), run_reference(model, inputs)
    assert_close(actual["audio_out"], expected["audio_out"], 60 if size == 2 else 100)


def test_heads_that_fill_a_vector_lie_innermost_in_a_history():
    strides = {cpu: [x.strides for x in generate(attending(), CPUS[cpu]).program.states.values()] for cpu in CPUS}
    assert strides["avx2"] == [(0, 1, 160, 8)] * 2
    assert strides["neon"] == strides["avx512"] == [(0, 20, 160, 1)] * 2

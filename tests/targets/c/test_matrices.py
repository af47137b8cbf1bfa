"""Matrices with a structure give what ONNX Runtime gives, from far fewer bytes."""

import numpy as np
import pytest

from bwe.calibration.layers import find_matrices, quantize
from bwe.graph.editable import Graph
from bwe.targets.c import CPUS
from bwe.targets.c.source import generate
from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_reference


def triangles(bins, bands):
    centres = np.geomspace(8, bins, bands)
    return np.stack([np.interp(np.arange(bins), centres, row) for row in np.eye(bands)], 1).astype(np.float32)


def fourier(size, axis=-1):
    """Windowed, `[size, 2 * bins]`, with real and imaginary parts in turn, or for `axis=1` one after the other."""
    basis = np.fft.rfft(np.diag(np.hanning(size + 1)[:-1]))
    return np.stack([basis.real, basis.imag], axis).reshape(size, -1).astype(np.float32)


def cosines(rows, columns):
    return np.cos(np.pi / columns * np.outer(np.arange(rows) + 24.5, np.arange(columns) + 0.5)).astype(np.float32)


def product(matrix, *rows):
    return lambda b: b.MatMul(b.input(*rows, len(matrix)), matrix)


CASES = {
    "filter bank": product(triangles(257, 43), 2, 3),
    "shuffled filter bank": product(np.random.default_rng(0).permutation(triangles(480, 80)), 1),
    "interpolation": product(triangles(301, 64).T.copy(), 2),
    "filter bank on the left": lambda b: b.MatMul(triangles(300, 64).T.copy(), b.input(300, 3)),
    "DFT": product(fourier(512), 1),
    "inverse DFT": product(fourier(320).T.copy(), 3),
    "STFT": lambda b: b.Conv(b.input(1, 1, 720), fourier(400, 1).T[:, None].copy(), strides=[160]),
    "inverse STFT": product(fourier(400, 1).T.copy() * np.linspace(1, 2, 402, dtype="f4")[:, None], 1),
    "short window": product(fourier(256)[:200], 1),
    "part of a DCT": product(cosines(176, 240), 2),
}


def model_of(*cases):
    builder = Builder()
    for case in cases:
        builder.output(case(builder))
    return builder.model()


@pytest.mark.parametrize("name", CASES)
def test_the_structure_is_found(name):
    model = model_of(CASES[name])
    dense = sum(len(constant.raw_data) for constant in model.graph.initializer)
    assert len(generate(model, CPUS["avx2"]).weights) < dense / (10 if "FT" in name else 2)


def test_structured_products_equal_onnx_runtime(tmp_path):
    nearly = cosines(176, 240)
    nearly[3, 5] += 0.01
    model = model_of(*CASES.values(), product(nearly, 1))
    inputs = random_hops(model, 2)
    expected = run_reference(model, inputs)
    for name, actual in run_native(model, inputs, tmp_path).items():
        assert_close(actual, expected[name], 120)


@pytest.mark.parametrize("flags", [None, ""])
def test_rounded_weights_take_a_byte_each_and_inputs_of_any_size(flags, tmp_path, monkeypatch):
    if flags is not None:
        monkeypatch.setenv("BWE_CFLAGS", flags)

    def recurrence(b):
        weights = b.weights(1, 192, 32) * 8, b.weights(1, 192, 64) * 8
        return b.GRU(b.input(2, 1, 32), *weights, None, None, b.input(1, 1, 64), hidden_size=64, linear_before_reset=1)

    levels = np.array([[1e-20], [0], [1e12]], np.float32)
    model = model_of(
        lambda b: b.Div(b.MatMul(b.Mul(b.input(3, 96), levels), b.weights(96, 97)), levels + (levels == 0)),
        lambda b: b.MatMul(b.Add(b.input(1, 2048), 1e3), 1 + b.weights(2048, 8) / 100),  # the largest sums
        recurrence,
    )
    matrices = find_matrices(Graph.from_proto(model))
    rounded = quantize(model, {}, matrices)
    assert len(matrices) == 4 and len(generate(rounded, CPUS["avx2"]).weights) < 1.3 * sum(x.size for x in matrices)
    inputs = random_hops(model, 2)
    expected = run_reference(rounded, inputs)
    for name, actual in run_native(rounded, inputs, tmp_path).items():
        assert_close(actual, expected[name], 80)

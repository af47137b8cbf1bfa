"""Small symmetric matrices as straight-line code."""

import numpy as np
import pytest

from bwe.targets.c import CPUS
from bwe.targets.c.batch import generate_tile
from bwe.targets.c.codelets import find_codelet, operations
from bwe.targets.c.source import generate
from tests.targets.c.graphs import assert_close, random_hops, run_native, run_reference
from tests.targets.c.test_batch import check_slots, compiled
from tests.targets.c.test_matrices import cosines, fourier, model_of, product

RANDOM = np.random.default_rng(0)


def complex_dft(size):
    turns = np.fft.fft(np.eye(size))
    return np.block([[turns.real, turns.imag], [-turns.imag, turns.real]])


MATRICES = {
    "complex DFT": complex_dft(24),
    "odd size": complex_dft(15),
    "shuffled": RANDOM.permutation(RANDOM.permutation(complex_dft(12)), axis=1),
    "inputs of any size": complex_dft(8) * 10.0 ** RANDOM.integers(-9, 9, 16),
    "windowed": fourier(32).T,
    "DCT": np.cos(np.pi / 20 * np.outer(np.arange(13), np.arange(20) + 0.5)),
    "rows and columns of zeros": np.pad(complex_dft(6), 2),
}


def as_matrix(value, inputs):
    if isinstance(value, int):
        return np.eye(inputs)[value]
    return sum((factor * as_matrix(term, inputs) for factor, term in value.terms), np.zeros(inputs))


@pytest.mark.parametrize("name", MATRICES)
def test_a_codelet_has_every_entry_for_half_the_work(name):
    matrix = MATRICES[name].astype(np.float32)
    codelet = find_codelet(matrix)
    found = np.stack([as_matrix(codelet[row], matrix.shape[1]) for row in range(len(matrix))])
    assert (np.abs(found - matrix) <= 1e-6 * np.abs(matrix).max(0)).all()
    assert operations(codelet) < matrix.size / 2


@pytest.mark.parametrize(
    "matrix", [RANDOM.normal(size=(64, 64)), RANDOM.choice([-1, 1], (64, 64))], ids=["any", "signs"]
)
def test_learnt_weights_have_none(matrix):
    assert find_codelet(matrix.astype(np.float32)) is None


def test_compiled_codelets_equal_onnx_runtime(tmp_path):
    def case(matrix, columns):
        return lambda b: b.Relu(
            b.Add(b.MatMul(np.float32(matrix), b.input(2, matrix.shape[1], columns)), b.weights(len(matrix), 1))
        )

    model = model_of(*(case(matrix, 32 + 3 * index) for index, matrix in enumerate(MATRICES.values())))
    assert len(generate(model, CPUS["avx2"]).weights) < sum(matrix.size for matrix in MATRICES.values())
    inputs = random_hops(model, 2)
    expected = run_reference(model, inputs)
    for name, actual in run_native(model, inputs, tmp_path).items():
        assert_close(actual, expected[name], 120)


def test_a_tile_takes_part_of_a_dct_as_an_fft(tmp_path):
    gains = RANDOM.uniform(-1, 1, (72, 1)).astype(np.float32)
    found = [product(cosines(176, 240), 2), product((cosines(72, 96) * gains)[:, ::-1].copy(), 1)]
    assert len(generate_tile(generate(model_of(*found), CPUS["avx2"])).weights) < 10_000
    nearly = cosines(72, 96)
    nearly[3, 5] += 0.01
    model = model_of(*found, product(nearly, 1), product(np.float32(complex_dft(12)), 3))
    backend = compiled(model, tmp_path)
    check_slots(backend.slots(20), [backend.session() for _ in range(20)], model, hops=4, decibels=120)

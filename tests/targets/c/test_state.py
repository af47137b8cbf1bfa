"""State between hops: histories, rings, and the order in which states are written back."""

import numpy as np
import pytest

from bwe.targets.c import CPUS
from bwe.targets.c.source import generate
from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_reference, speech_like


def window(past, steps, axis=2, dtype=np.float32):
    def build(b):
        shape = [2, 5, 3]
        shape[axis] = steps
        new = b.input(*shape, dtype=dtype)
        shape[axis] = past
        return b.history(new, shape, axis, dtype)

    return build


def swap(b):
    first, second = b.state(9), b.state(9)
    b.update(first, b.Add(second, b.input(9)))
    b.update(second, first)
    return b.Sub(first, second)


def read_after_update(b):
    state = b.state(3, 3)
    b.update(state, b.Add(b.Transpose(state), b.input(3, 3)))
    return b.MatMul(b.Tanh(b.input(3, 3)), state)


def shared_source(b):
    new = b.Tanh(b.input(1, 6, 2))
    return b.Concat(b.history(new, (1, 6, 20), 2), b.history(new, (1, 6, 3), 2), new, axis=2)


def skipping(b):
    """Looks like a long history, but keeps other steps."""
    state = b.state(1, 20)
    whole = b.Concat(state, b.input(1, 2), axis=1)
    b.update(state, b.Slice(whole, [1], [21], [1]))
    return whole


def chained(b):
    delayed = b.Slice(b.history(b.input(1, 4, 1), (1, 4, 9), 2), [0], [1], [2])
    return b.history(delayed, (1, 4, 8), 2)


CASES = {
    "history shorter than a hop": window(2, 7),
    "history longer than a hop": window(7, 2),
    "history of few channels": lambda b: b.history(b.Neg(b.input(1, 3, 20)), (1, 3, 6), 2),
    "ring of single steps": window(12, 1),
    "ring that hops do not divide": window(26, 3, axis=1),
    "ring of halves": window(9, 1, axis=0, dtype=np.float16),
    "ring of integers": window(9, 1, dtype=np.int32),
    **{case.__name__: case for case in (swap, read_after_update, shared_source, skipping, chained)},
}


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    builder = Builder()
    for name, case in CASES.items():
        builder.output(case(builder), name)
    model = builder.model()
    inputs = random_hops(model, 45)
    return run_native(model, inputs, tmp_path_factory.mktemp("state")), run_reference(model, inputs)


@pytest.mark.parametrize("name", CASES)
def test_state_equals_onnx_runtime_over_several_turns(name, results):
    assert_close(results[0][name], results[1][name])


def test_a_whole_network_equals_onnx_runtime(tmp_path):
    model = speech_like()
    inputs = random_hops(model, 30)
    assert_close(run_native(model, inputs, tmp_path)["audio_out"], run_reference(model, inputs)["audio_out"])


def test_a_long_history_is_never_moved():
    def text(past):
        builder = Builder()
        builder.output(builder.Slice(builder.history(builder.input(1, 16, 1), (1, 16, past), 2), [0], [1], [2]))
        return generate(builder.model(), CPUS["avx2"]).text.partition("KERNEL part")[0]

    assert text(100) == text(10000)

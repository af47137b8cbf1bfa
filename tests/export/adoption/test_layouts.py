"""Each way of keeping a cache gives the original's output, on every backend."""

from functools import partial

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import bwe
from bwe.graph.editable import Graph
from bwe.targets.tensorrt.adaptation import adapt
from bwe.targets.tensorrt.lint import lint
from tests.export.adoption import layouts
from tests.export.adoption.layouts import assert_same, named, run_original
from tests.export.graphs import END, Builder, contract, noise
from tests.speech import snr_db

# Each with the lengths of its histories, and the time axis and hop of its input and of its output.
LAYOUTS = {
    "convolution": ([6], (2, 3), (2, 3)),
    "packed_in_place": ([2, 4, 10], (2, 1), (2, 1)),
    "flat": ([2, 4], (2, 3), (2, 3)),
    "rolled": ([8], (2, 1), (2, 1)),
    "queue": ([79], (2, 1), (2, 1)),
    "newest_first": ([], (2, 1), (2, 1)),
    "keys_and_values": ([12] * 4, (1, 1), (1, 1)),
    "ring": ([], (1, 1), (1, 1)),
    "overlap_add": ([], (2, 2), (2, 8)),
    "dtln": ([], (1, 1), (1, 1)),
    "lstm": ([], (1, 1), (1, 1)),
    "first_frame": ([], (1, 1), (1, 1)),
    "loop": ([], (1, 4), (1, 4)),
}
QUICK = ("packed_in_place", "ring")


def timing(step):
    return [(s["axis"], s["hop"]) for side in ("inputs", "outputs") for s in contract(step)[side].values()]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_shifts_become_histories_and_time_is_found(layout):
    model, (lengths, *signals) = getattr(layouts, layout)(), LAYOUTS[layout]
    step = bwe.export_stream(model)
    onnx.checker.check_model(step, full_check=True)
    assert sorted(history.length for history in Graph.from_proto(step).histories()) == lengths
    assert timing(step) == signals
    assert_same(model, step, 180)
    assert not lint(adapt(step, optimize=True))


@pytest.mark.parametrize("layout", [pytest.param(x, marks=() if x in QUICK else pytest.mark.full) for x in LAYOUTS])
def test_load_takes_the_file_as_it_is(layout, tmp_path):
    model = getattr(layouts, layout)()
    onnx.save(model, path := tmp_path / "shipped.onnx")
    step = bwe.export_stream(model)
    signals = noise(step, 180)
    (expected,) = run_original(model, step, signals, 180, contract(step, "bwe.export")["caches"]).values()
    for backend in ("native", "onnx"):
        found = bwe.load(path, backend).extend(signals)
        assert snr_db(expected.ravel(), found.ravel()) > 90 and found.size == expected.size


@pytest.mark.parametrize("layout", [pytest.param(x, marks=() if x in QUICK else pytest.mark.full) for x in LAYOUTS])
@pytest.mark.parametrize(("calls", "streams", "optimize"), [(3, 1, True), (1, 2, True), (2, 2, False)])
def test_longer_hops_and_several_streams(layout, calls, streams, optimize):
    model, steps = getattr(layouts, layout)(), LAYOUTS[layout][1][1]
    step = bwe.export_stream(model, calls * steps, streams=streams, optimize=optimize)
    assert timing(step)[0][1] == calls * steps
    assert_same(model, step, steps=steps)


@pytest.mark.parametrize(("model", "layers"), [(layouts.lstm(), 1), (layouts.dtln("unk__7"), 2)], ids=["lstm", "dtln"])
def test_a_free_batch_takes_the_streams(model, layers):
    step = bwe.export_stream(model, streams=3)
    assert [node.op_type for node in step.graph.node].count("LSTM") == layers
    assert all(value.type.tensor_type.shape.dim[0].dim_value == 3 for value in (*step.graph.input, *step.graph.output))
    assert_same(model, step)


@pytest.mark.full
@pytest.mark.parametrize("layout", ["packed_in_place", "flat", "rolled", "queue", "keys_and_values", "overlap_add"])
def test_the_newer_exporter(layout, monkeypatch):
    monkeypatch.setattr(layouts, "traced", partial(layouts.traced, dynamo=True))
    test_shifts_become_histories_and_time_is_found(layout)


def test_a_free_length_is_the_stride_or_the_hop():
    model = layouts.convolution(("batch", 2, "time"), stride=4)
    assert timing(bwe.export_stream(model)) == [(2, 4), (2, 1)]
    step = bwe.export_stream(model, 12)
    assert timing(step) == [(2, 12), (2, 3)]
    assert_same(model, step)


@pytest.mark.parametrize(("rate", "options"), [(16000, {"input_rate": 16000}), (8000, {"fixed": {"sr": 8000}})])
def test_a_rate_chooses_its_branch(rate, options):
    step = bwe.export_stream(model := layouts.detector(), 32, context=4, **options)
    assert timing(step) == [(1, 32), (1, 1)]
    assert [node.op_type for node in step.graph.node].count("Conv") == 1
    assert_same(model, step, fixed={"sr": np.array(rate)}, context=4)


def test_two_signals_and_a_control():
    b = Builder()
    both = b.Sub(b.input("mic", 1, 1, 4), b.Mul(b.input("far", 1, 1, 4), b.input("gain", 1)))
    window = b.Concat(b.input("cache", 1, 2, 4), both, axis=1)
    y = b.ReduceMean(window, axes=[1])
    model = named(b, mic_out=y, far_out=b.Neg(y), cache_out=b.Slice(window, [1], [END], [1]))
    step = bwe.export_stream(model, time_axes={"mic": 1, "far": 1})
    assert timing(step) == [(1, 1), (1, 1), (None, 0), (1, 1), (1, 1)]
    assert_same(model, step)


@pytest.mark.parametrize("opset", [7, 9, 10, 13, 18, 21])
def test_opsets(opset):
    b = Builder(opset=opset)
    window = b.Concat(b.input("cache", 1, 2, 4), b.input("x", 1, 2, 4), axis=2)
    last = b.Slice(window, starts=[4], ends=[8], axes=[2]) if opset < 10 else b.Slice(window, [4], [8], [2])
    model = named(b, y=b.Softmax(b.Conv(window, b.weights(3, 2, 5)), axis=1), cache_out=last)
    assert_same(model, bwe.export_stream(model, time_axes={"": 2}))


def shuffled(b, x, size):
    """A vector's elements in another order, by random moves."""
    for _ in range(b.rng.integers(4)):
        kind, cut = b.rng.integers(4), int(b.rng.integers(1, size))
        if kind == 0:
            x = b.Reshape(b.Transpose(b.Reshape(x, [2, 2, -1]), perm=b.rng.permutation(3).tolist()), [-1])
        elif kind == 1:
            x = b.Concat(*reversed(b.Split(x, [cut, size - cut], outputs=2)), axis=0)
        elif kind == 2:
            x = b.Gather(x, b.rng.permutation(size))
        else:
            x = b.ScatterND(x, np.arange(cut)[::-1, None].copy(), b.Slice(x, [0], [cut]))
    return x


@pytest.mark.parametrize("seed", [pytest.param(x, marks=pytest.mark.full if x > 9 else ()) for x in range(150)])
def test_random_moves_of_two_caches(seed):
    b = Builder(seed)
    x, caches = b.Reshape(b.input("x", 1, 4), [4]), [b.input(f"cache_{k}", 12) for k in range(2)]
    pool = shuffled(b, b.Concat(*(shuffled(b, cache, 12) for cache in caches), x, axis=0), 28)
    start = int(b.rng.integers(20))
    y = b.Tanh(b.MatMul(b.Concat(b.Slice(pool, [start], [start + 8]), x, axis=0), b.weights(12, 4)))
    pool = shuffled(b, b.Concat(pool, y, axis=0), 32)
    stored = {f"cache_out_{k}": b.Slice(pool, [at], [at + 12]) for k, at in enumerate((4, 20))}
    model = named(b, y=b.Unsqueeze(y, [0]), **stored)
    assert_same(model, bwe.export_stream(model), 30)


def test_an_output_that_is_only_moved_out_of_a_cache():
    b = Builder()
    window = b.Concat(b.input("cache", 1, 7), b.input("x", 1, 2), axis=1)
    late, kept = b.Split(window, [2, 7], axis=1, outputs=2)
    model = named(b, y=late, cache_out=kept, level=b.Cast(b.Shape(window), to=TensorProto.FLOAT))
    assert_same(model, bwe.export_stream(model))

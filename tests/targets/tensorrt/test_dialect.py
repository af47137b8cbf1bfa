"""Forms that TensorRT 10.3's parser refuses or misreads: each is rewritten, keeps its values, and builds."""

import numpy as np
import onnx
import pytest

from bwe.calibration.graphs import as_float32
from bwe.calibration.streaming import Streamer
from bwe.targets.tensorrt import build_engine
from bwe.targets.tensorrt.adaptation import adapt
from bwe.targets.tensorrt.lint import lint
from tests.calibration.graphs import HOP, Builder
from tests.runtime.gpu_double import remove_gpu
from tests.runtime.old_parser import refusals

FLOAT, INT32, INT64, HALF = 1, 6, 7, 10


def shaped(g, *shape):
    return g.add("Reshape", g.audio, shape)


def whole(g, *shape, to=INT32):
    """Integers from -3 to 3, which depend on the input."""
    return g.add("Cast", g.add("Mul", g.add("Tanh", shaped(g, *shape)), np.float32(3.9)), to=to)


def half_gemm(g, **scales):
    operands = g.add("Cast", shaped(g, 20, 8), to=HALF), g.weights(6, 8).astype("f2"), g.weights(6).astype("f2")
    return g.add("Gemm", *operands, transB=1, **scales)


def scatter_nd(g, reduction):
    indices = g.add("Cast", g.slice(whole(g, 80, 2), 0, 0, 1 if reduction == "none" else 9), to=INT64)
    updates = g.slice(shaped(g, 40, 4), 0, 0, 1 if reduction == "none" else 9)
    return g.add("ScatterND", shaped(g, 8, 5, 4), indices, updates, reduction=reduction)


def pool(g, op, shape, **attributes):
    return g.add(op, shaped(g, 1, 2, *shape), **attributes)


CASES = {
    "integer exponent": lambda g: g.add("Pow", g.audio, np.int64(3)),
    "computed integer exponent": lambda g: g.add("Pow", g.add("Exp", g.audio), whole(g, HOP)),
    "integer square": lambda g: g.add("Pow", whole(g, HOP), np.int64(2)),
    "integer base": lambda g: g.add("Pow", whole(g, HOP), g.add("Abs", whole(g, HOP))),
    "dilated pool": lambda g: pool(g, "MaxPool", [80], kernel_shape=[3], dilations=[2]),
    "padded dilated pool": lambda g: pool(
        g, "MaxPool", [8, 10], kernel_shape=[2, 3], dilations=[3, 2], strides=[2, 3], pads=[1, 2, 0, 1], ceil_mode=1
    ),
    "Lp pool on one axis": lambda g: pool(g, "LpPool", [80], kernel_shape=[4], strides=[2], pads=[1, 1]),
    "L3 pool": lambda g: pool(g, "LpPool", [8, 10], kernel_shape=[2, 2], p=3, auto_pad="SAME_LOWER"),
    "global L1 pool": lambda g: pool(g, "GlobalLpPool", [8, 10], p=1),
    "FP16 alpha": lambda g: half_gemm(g, alpha=0.5),
    "FP16 beta": lambda g: half_gemm(g, beta=3.0),
    "scatter that names no reduction": lambda g: scatter_nd(g, "none"),
    "scatter that adds": lambda g: scatter_nd(g, "add"),
    "scatter that multiplies": lambda g: scatter_nd(g, "mul"),
    "elements that add": lambda g: g.add(
        "ScatterElements", shaped(g, 4, 8, 5), whole(g, 4, 8, 5, to=INT64), shaped(g, 4, 8, 5), axis=1, reduction="add"
    ),
    "cropping pad": lambda g: g.add("Pad", shaped(g, 8, 20), [-1, 2, 3, -4], np.float32(7)),
    "default triangle": lambda g: g.add("Trilu", shaped(g, 2, 8, 10), np.int64(1)),
    "default SELU": lambda g: g.add("Selu", g.audio),
    "large log-sum-exp": lambda g: g.add("ReduceLogSumExp", g.add("Add", shaped(g, 8, 20), np.float32(99)), axes=[1]),
    "computed kernel": lambda g: g.add("Conv", shaped(g, 1, 4, 40), g.slice(shaped(g, 8, 4, 5), 0, 0, 2)),
    "omitted bias": lambda g: g.add("Conv", shaped(g, 1, 4, 40), g.weights(2, 4, 3), ""),
    "omitted axes": lambda g: g.add("Slice", shaped(g, 8, 20), [1, 0], [7, 20], "", [2, 3]),
    "integer product": lambda g: g.add("MatMul", whole(g, 2, 10, 8), g.random.integers(-9, 9, (8, 3), np.int32)),
    "integer ReLU": lambda g: g.add("Relu", whole(g, HOP)),
    "vector times matrices": lambda g: g.add("MatMul", shaped(g, HOP), g.weights(3, HOP, 2)),
    "layer norm": lambda g: g.add("LayerNormalization", shaped(g, 4, 8, 5), g.weights(8, 5), g.weights(8, 5), axis=1),
    "layer norm with no bias": lambda g: g.add("LayerNormalization", shaped(g, 8, 20), g.weights(20), epsilon=0.1),
    "diagonal": lambda g: g.add("Einsum", shaped(g, 4, 10, 4), equation="ibi->bi"),
    "capitals": lambda g: g.add("Einsum", shaped(g, 8, 20), g.weights(20, 3), g.weights(3), equation="aB,Bc,c"),
    "broadcast": lambda g: g.add("Einsum", shaped(g, 8, 20), g.weights(1, 20), equation="ab,ab->a"),
    "transform in a frame": lambda g: g.add(
        "STFT", shaped(g, 2, 80, 1), np.int64(8), np.hanning(16).astype("f4"), onesided=1
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_form_is_rewritten(case, monkeypatch):
    remove_gpu(monkeypatch)
    g = Builder()
    result = g.add("Cast", CASES[case](g), to=FLOAT)
    model = g.finish(g.add("Add", g.audio, g.add("ReduceSum", result, keepdims=0)))
    adapted = adapt(model, optimize=False)
    assert refusals(model) and not refusals(adapted) and not lint(adapted)
    onnx.checker.check_model(adapted, full_check=True)
    feed, seen = {"audio": g.random.standard_normal((1, 1, 1, HOP)).astype("f4")}, []
    for graph in (model, adapted):
        Streamer(as_float32(graph, rounding=False), [result]).run(feed, seen.extend)
    assert (seen[1].shape, seen[1].dtype) == (seen[0].shape, seen[0].dtype)
    np.testing.assert_allclose(seen[1], seen[0], rtol=2e-5, atol=2e-5)
    assert build_engine(model, "rtx").layers

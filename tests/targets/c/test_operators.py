"""Every rule against ONNX Runtime. The cases share one graph, so that the compiler runs once for each vector width."""

import numpy as np
import pytest
from onnx import TensorProto

from bwe.targets.c.ops import RULES
from tests.targets.c.graphs import Builder, assert_close, random_hops, run_native, run_reference

UNARY = """Neg Abs Sqrt Exp Log Tanh Erf Round Floor Ceil Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Relu
Sigmoid Reciprocal Sign IsInf LeakyRelu ThresholdedRelu Elu Celu Selu HardSigmoid HardSwish Softplus Softsign Dropout
Flatten GlobalAveragePool GlobalMaxPool Softmax LogSoftmax LpNormalization ArgMax ArgMin Trilu Transpose"""
BINARY = "Add Sub Mul Div Max Min Sum Mean Less Greater LessOrEqual GreaterOrEqual Equal PRelu CastLike"
REDUCERS = "ReduceProd ReduceMax ReduceMin ReduceMean ReduceL1 ReduceL2 ReduceSumSquare ReduceLogSumExp"


def conv(shape, kernel, op="Conv", **attributes):
    outputs = kernel[0] if op == "Conv" else kernel[1] * attributes.get("group", 1)
    return lambda b: getattr(b, op)(b.input(*shape), b.weights(*kernel), b.weights(outputs), **attributes)


def recurrent(op, gates, directions=1, batch=1, size=12, **attributes):
    def build(b):
        width = gates * size
        weights = [b.weights(directions, width, 5) * 4, b.weights(directions, width, size) * 4]
        states = [b.input(directions, batch, size) for _ in range(1 + (op == "LSTM"))]
        peepholes = [b.weights(directions, 3 * size)] * (op == "LSTM" and directions == 2)
        operands = [b.input(3, batch, 5), *weights, b.weights(directions, 2 * width), None, *states, *peepholes]
        results = getattr(b, op)(*operands, hidden_size=size, outputs=1 + len(states), **attributes)
        return b.Concat(*(b.Reshape(result, [-1]) for result in results), axis=0)

    return build


def resize(scale, **attributes):
    return lambda b: b.Resize(b.input(1, 5, 3, 6), None, [1.0, 1.0, 1.0, scale], **attributes)


def quantized(b, x, zero=0, dtype=np.int8):
    scale = np.float32(2**-5)
    return b.DequantizeLinear(b.QuantizeLinear(x, scale, dtype(zero)), scale, dtype(zero))


def codes(b, shape, axis, low=-127):
    values = b.random.integers(low, 128, shape).astype(np.int8)
    values.flat[0] = low
    return b.DequantizeLinear(values, np.abs(b.weights(shape[axis])) / 100, np.zeros(shape[axis], np.int8), axis=axis)


def integers(b, *shape):
    return b.input(*shape, dtype=np.int32)


def places(b, *shape):
    return b.Cast(integers(b, *shape), to=TensorProto.INT64)


def mask(b):
    return b.Less(b.input(2, 21), 0.0)


CASES = {
    **{op: lambda b, op=op: getattr(b, op)(b.input(2, 3, 21)) for op in UNARY.split()},
    **{op: lambda b, op=op: getattr(b, op)(b.input(3, 21), b.input(3, 1)) for op in BINARY.split()},
    **{op: lambda b, op=op: getattr(b, op)(b.input(9, 3, 21), axes=[-1]) for op in REDUCERS.split()},
    **{op: lambda b, op=op: getattr(b, op)(mask(b), mask(b)) for op in ("And", "Or", "Xor")},
    "Not": lambda b: b.Not(mask(b)),
    "IsNaN": lambda b: b.IsNaN(b.Log(b.input(20))),
    "log of zero": lambda b: b.Log(b.Relu(b.input(20))),
    "quiet tanh": lambda b: b.Tanh(b.Mul(b.input(20), 1e-5)),
    "fast sine": lambda b: b.Sin(b.Mul(b.input(20), 256.0)),
    "masked softmax": lambda b: b.Softmax(b.Where(np.arange(21) < 9, b.input(2, 21), -np.inf)),
    "softmax over channels": lambda b: b.Softmax(b.input(1, 6, 20), axis=1),
    "Clip": lambda b: b.Clip(b.input(20), None, 0.5),
    **{f"Pow {e}": lambda b, e=e: b.Pow(b.Abs(b.input(20)), e) for e in (2.0, 3.0, 0.5, -0.5, 0.3, -2.0)},
    "Mod": lambda b: b.Mod(integers(b, 9), np.int32(-3)),
    "float Mod": lambda b: b.Mod(b.input(9), 0.7, fmod=1),
    "integer arithmetic": lambda b: b.Div(b.Abs(b.Mul(b.Neg(integers(b, 9)), np.int32(7))), np.int32(2)),
    "integer sum": lambda b: b.ReduceSum(integers(b, 3, 9), [1]),
    "Cast to integer": lambda b: b.Cast(b.input(20), to=TensorProto.INT64),
    "Cast to byte": lambda b: b.Cast(b.Cast(integers(b, 9), to=TensorProto.UINT8), to=TensorProto.FLOAT),
    "Cast to boolean": lambda b: b.Cast(integers(b, 9), to=TensorProto.BOOL),
    "Cast to half": lambda b: b.Cast(b.Pow(b.input(37), 9.0), to=TensorProto.FLOAT16),
    "Cast from half": lambda b: b.Cast(b.input(3, dtype=np.float16), to=TensorProto.FLOAT),
    "double": lambda b: b.Exp(b.ReduceMean(b.Cast(b.input(3, 9), to=TensorProto.DOUBLE), axes=[1])),
    "subnormal weights": lambda b: b.MatMul(b.input(1, 16), (b.weights(16, 32) / 2**14).astype("f2").astype("f4")),
    "ReduceSum": lambda b: b.ReduceSum(b.input(5, 3, 20), [0, 2], keepdims=0),
    "ReduceLogSum": lambda b: b.ReduceLogSum(b.Abs(b.input(5, 70))),
    "LayerNormalization": lambda b: b.LayerNormalization(b.input(10, 44), b.weights(44), b.weights(44)),
    "InstanceNormalization": lambda b: b.InstanceNormalization(b.input(2, 3, 9), b.weights(3), b.weights(3)),
    "BatchNormalization": lambda b: b.BatchNormalization(b.input(2, 3, 9), *np.abs(b.weights(4, 3))),
    "CumSum": lambda b: b.CumSum(b.input(11, 5), 0),
    "CumSum backwards": lambda b: b.CumSum(b.input(2, 11), -1, reverse=1, exclusive=1),
    "Reshape after Transpose": lambda b: b.Reshape(b.Transpose(b.Exp(b.input(4, 5, 6)), perm=[2, 0, 1]), [3, -1, 5]),
    "Squeeze": lambda b: b.Squeeze(b.Unsqueeze(b.input(4, 1, 5), [0, -1]), [2]),
    "Expand": lambda b: b.Expand(b.Exp(b.input(4, 1)), [2, 1, 9]),
    "Tile": lambda b: b.Tile(b.input(2, 5), [3, 2]),
    "Slice": lambda b: b.Slice(b.input(9, 30), [1, -2], [8, -99], [0, 1], [2, -3]),
    "Split": lambda b: b.Concat(*b.Split(b.Exp(b.input(4, 9)), [2, 7], axis=1, outputs=2)[::-1], axis=1),
    "Concat of one value twice": lambda b: b.Concat(*[b.Exp(b.input(2, 9))] * 2, b.weights(1, 9), axis=0),
    **{f"Pad {m}": lambda b, m=m: b.Pad(b.input(4, 9), [1, 3, -1, 2], mode=m) for m in ("constant", "edge", "reflect")},
    "Gather": lambda b: b.Gather(b.input(3, 9, 5), [[0, -1], [4, 4]], axis=1),
    "Gather of runs": lambda b: b.Gather(b.input(3, 40), np.r_[19:-1:-1, 0:40, 39:19:-1], axis=1),
    "Gather of one": lambda b: b.Gather(b.input(3, 9), -2, axis=1),
    "embedding": lambda b: b.Gather(b.weights(16, 20), integers(b, 1, 3)),
    "ScatterElements": lambda b: b.ScatterElements(b.input(3, 21), places(b, 3, 4), b.input(3, 4), axis=1),
    "ScatterElements of one": lambda b: b.ScatterElements(b.input(21, 5), places(b, 1, 5), b.input(1, 5)),
    "ScatterND": lambda b: b.ScatterND(b.input(21, 21, 3), places(b, 2, 2, 2), b.input(2, 2, 3)),
    "ScatterND of one": lambda b: b.ScatterND(b.input(21, 9), places(b, 1, 1), b.input(1, 9)),
    "GatherElements": lambda b: b.GatherElements(b.input(3, 9), b.random.integers(-9, 9, (2, 4)), axis=1),
    **{m: lambda b, m=m: b.DepthToSpace(b.input(1, 8, 3, 5), blocksize=2, mode=m) for m in ("DCR", "CRD")},
    "SpaceToDepth": lambda b: b.SpaceToDepth(b.input(1, 3, 4, 6), blocksize=2),
    "MatMul": lambda b: b.MatMul(b.input(13, 33), b.weights(33, 70)),
    "MatMul of one row": lambda b: b.MatMul(b.input(64), b.weights(64, 20)),
    "MatMul to one column": lambda b: b.MatMul(b.input(10, 44), b.weights(44)),
    "MatMul of signals": lambda b: b.MatMul(b.input(2, 1, 3, 11), b.Transpose(b.input(4, 9, 11), perm=[0, 2, 1])),
    "sparse MatMul": lambda b: b.MatMul(b.input(1, 200), b.weights(200, 9) * (b.random.random((200, 9)) < 0.02)),
    "MatMul that selects": lambda b: b.MatMul(b.input(7, 60), np.eye(60, dtype=np.float32)[:, ::-3]),
    "Gemm": lambda b: b.Gemm(b.input(9, 3), b.weights(5, 9), b.weights(5), transA=1, transB=1, alpha=0.5, beta=2.0),
    "Einsum": lambda b: b.Einsum(b.input(1, 2, 3, 10), b.weights(3, 10, 16), equation="btgi,gih->btgh"),
    "implicit Einsum": lambda b: b.Einsum(b.input(2, 3, 4), b.input(4, 5), b.input(5), equation="...j,jk,k"),
    "dense Conv": conv((2, 5, 30), (20, 5, 3), dilations=[2], pads=[1, 3]),
    "strided Conv": conv((1, 1, 100), (4, 1, 33), strides=[4]),
    "long Conv of few channels": lambda b: b.Conv(b.Transpose(b.input(1, 43, 7), perm=[0, 2, 1]), b.weights(5, 7, 7)),
    "large Transpose": lambda b: b.Transpose(b.Neg(b.input(37, 21))),
    "Conv to one channel": conv((1, 8, 25), (1, 8, 7)),
    "depthwise Conv": conv((1, 24, 1, 26), (24, 1, 1, 7), group=24),
    "grouped 2-D Conv": conv((1, 4, 5, 12), (6, 2, 3, 3), group=2, strides=[1, 2], auto_pad="SAME_LOWER"),
    "ConvTranspose": conv((1, 8, 6), (8, 1, 19), "ConvTranspose", strides=[8], pads=[16, 11]),
    "sparse ConvTranspose": conv((1, 2, 3), (2, 3, 2), "ConvTranspose", strides=[5], auto_pad="VALID"),
    "same ConvTranspose": conv((1, 2, 3), (2, 3, 5), "ConvTranspose", strides=[2], auto_pad="SAME_UPPER"),
    "2-D ConvTranspose": conv(
        (1, 4, 3, 5), (4, 3, 2, 3), "ConvTranspose", group=2, strides=[1, 2], dilations=[2, 1], output_padding=[0, 1]
    ),
    "MaxPool": lambda b: b.MaxPool(b.input(1, 5, 4, 10), kernel_shape=[2, 3], strides=[1, 2], pads=[1, 0, 0, 1]),
    "AveragePool": lambda b: b.AveragePool(b.input(1, 5, 11), kernel_shape=[3], strides=[2], pads=[1, 0], ceil_mode=1),
    "padded AveragePool": lambda b: b.AveragePool(
        b.input(1, 5, 11), kernel_shape=[3], strides=[2], pads=[1, 0], ceil_mode=1, count_include_pad=1
    ),
    "unsigned integers": lambda b: b.Add(b.Cast(b.Abs(integers(b, 9)), to=TensorProto.UINT32), np.uint32(7)),
    "nearest Resize": resize(2.5, coordinate_transformation_mode="asymmetric", nearest_mode="floor"),
    "default Resize": resize(0.5),
    "linear Resize": resize(2.0, mode="linear"),
    "aligned Resize": resize(1.5, mode="linear", coordinate_transformation_mode="align_corners"),
    "RNN": recurrent("RNN", 1, activations=["Relu"], direction="reverse"),
    "GRU": recurrent("GRU", 3, linear_before_reset=1),
    "bidirectional GRU": recurrent("GRU", 3, 2, 2, direction="bidirectional"),
    "LSTM": recurrent("LSTM", 4),
    "bidirectional LSTM": recurrent("LSTM", 4, 2, 3, direction="bidirectional"),
    "quantised": lambda b: quantized(b, b.input(40), 100, np.uint8),
    "INT8 MatMul": lambda b: b.MatMul(quantized(b, b.input(5, 48)), codes(b, (48, 44), 1)),
    "INT8 MatMul of an even depth": lambda b: b.MatMul(quantized(b, b.input(7, 6), -3), codes(b, (6, 5), 1)),
    "INT8 MatMul of one row": lambda b: b.MatMul(quantized(b, b.input(1, 48)), codes(b, (48, 44), 1)),
    "INT8 MatMul to few": lambda b: b.MatMul(quantized(b, b.input(1, 48), 7), codes(b, (48, 2), 1)),
    "INT8 MatMul of odd depth": lambda b: b.MatMul(quantized(b, b.input(2, 10)), codes(b, (10, 16), 1)),
    "INT8 MatMul with -128": lambda b: b.MatMul(quantized(b, b.input(2, 8)), codes(b, (8, 16), 1, -128)),
    "INT8 weights alone": lambda b: b.MatMul(b.input(2, 8), codes(b, (8, 16), 0)),
    "INT8 Conv": lambda b: b.Conv(
        quantized(b, b.Transpose(b.input(1, 12, 8), perm=[0, 2, 1])), codes(b, (16, 8, 3), 0), b.weights(16)
    ),
}


@pytest.fixture(scope="module")
def reference():
    builder = Builder()
    for name, case in CASES.items():
        builder.output(case(builder), name)
    model = builder.model()
    inputs = random_hops(model, 2)
    return model, inputs, run_reference(model, inputs)


@pytest.fixture(scope="module", params=[None, "", pytest.param("-march=x86-64-v3", marks=pytest.mark.full)])
def results(request, reference, tmp_path_factory):
    """For this processor, for the compiler's baseline, and for AVX2."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param is not None:
            patch.setenv("BWE_CFLAGS", request.param)
        return run_native(*reference[:2], tmp_path_factory.mktemp("operators"))


@pytest.mark.parametrize("name", CASES)
def test_operator_equals_onnx_runtime(name, reference, results):
    assert_close(results[name], reference[2][name])


def test_every_rule_has_a_case(reference):
    assert set(RULES) - {node.op_type for node in reference[0].graph.node} == set()

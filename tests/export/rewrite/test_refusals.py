"""What cannot stream is refused with the node's name, the reason and the way out."""

import numpy as np
import pytest
from onnx import TensorProto, helper

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.export.rewrite import probing
from tests.export.graphs import END, Builder

N = {"name": "culprit"}
SEQUENCE = {"perm": [2, 0, 1]}
# Each takes x, which is [1, 4, time], and gives the words that the refusal must have.
CASES = {
    "mean": (lambda b, x: b.Sub(x, b.ReduceMean(x, axes=[2], **N)), "all of time.*cumulatively"),
    "mean of everything": (lambda b, x: b.Div(x, b.ReduceMax(x, **N)), "all of time"),
    "squeeze and excite": (lambda b, x: b.Mul(x, b.GlobalAveragePool(x, **N)), "all of time"),
    "instance norm": (lambda b, x: b.InstanceNormalization(x, b.weights(4), b.weights(4), **N), "all of time"),
    "softmax": (lambda b, x: b.Softmax(x, axis=2, **N), "all of time"),
    "backward": (
        lambda b, x: b.recurrent("GRU", b.Transpose(x, **SEQUENCE), 4, 3, direction="reverse", **N),
        "backwards",
    ),
    "bidirectional": (
        lambda b, x: b.recurrent("LSTM", b.Transpose(x, **SEQUENCE), 4, 3, direction="bidirectional", **N),
        "backwards.*forward only",
    ),
    "reverse sum": (lambda b, x: b.CumSum(x, 2, reverse=1, **N), "backwards"),
    "flip": (lambda b, x: b.Slice(x, [-1], [-END], [2], [-1], **N), "reverses time"),
    "head": (lambda b, x: b.Slice(x, [0], [5000], [2], **N), "fixed stretch"),
    "tail": (lambda b, x: b.Slice(x, [-5000], [END], [2], **N), "fixed stretch"),
    "first half": (lambda b, x: b.Slice(x, [0], b.Div(b.length(x, [2]), 2), [2], **N), "grow in step"),
    "last step": (lambda b, x: b.Add(x, b.Gather(x, [-1], axis=2, **N)), "do not advance"),
    "twice over": (lambda b, x: b.Concat(x, x, axis=2, **N), "end to end"),
    "tile": (lambda b, x: b.Tile(x, [1, 1, 2], **N), "repeats the whole"),
    "scramble": (lambda b, x: b.Reshape(b.Transpose(x, perm=[0, 2, 1]), [1, 4, -1], **N), "spreads time"),
    "covariance": (lambda b, x: b.MatMul(x, b.Transpose(x, perm=[0, 2, 1]), **N), "collapses the whole time"),
    "by length": (lambda b, x: b.Div(x, b.Cast(b.length(x, 2), to=1), **N), "length of the whole input"),
    "corners": (
        lambda b, x: b.Resize(
            x, "", np.float32([1, 1, 2]), mode="linear", coordinate_transformation_mode="align_corners", **N
        ),
        "align_corners=False",
    ),
    "noise": (lambda b, x: b.Add(x, b.RandomNormalLike(x, **N)), "random"),
    "learnt positions": (
        lambda b, x: b.Add(x, b.Slice(b.weights(1, 4, 300), [0], b.length(x, [2]), [2], **N)),
        "absolute positions",
    ),
    "cache": (lambda b, x: b.Concat(b.input("cache", 1, 4, 2), x, axis=2, **N), "already has state"),
    "hidden state": (
        lambda b, x: b.RNN(
            b.Transpose(x, **SEQUENCE),
            b.weights(1, 3, 4),
            b.weights(1, 3, 3),
            "",
            "",
            b.input("h", 1, 1, 3),
            hidden_size=3,
            **N,
        ),
        "already has state",
    ),
    "no rule": (
        lambda b, x: b.LRN(b.Reshape(b.Transpose(x, perm=[0, 2, 1]), [1, -1, 2, 2]), size=3, alpha=9.0, **N),
        "starts here",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_names_the_node(case):
    build, words = CASES[case]
    b = Builder()
    with pytest.raises(BweError, match=f"node 'culprit'.*{words}"):
        export_stream(b.model(b.Tanh(build(b, b.Neg(b.input("x", 1, 4, "time"))))), hop=2)


@pytest.mark.parametrize(
    ("back", "ahead", "words"),
    [(None, None, "not masked against the future"), (4, None, "future"), (None, 0, "--attention-window N")],
)
def test_unbounded_attention(back, ahead, words):
    b = Builder()
    with pytest.raises(BweError, match=f"node 'attention.*{words}"):
        export_stream(b.model(b.attention(b.input("x", 1, "time", 4), 4, back, ahead)))


@pytest.mark.parametrize("hop", [1, 7, 12, 100])
def test_a_hop_that_a_stride_does_not_divide(hop):
    b = Builder()
    x = b.input("x", 1, 1, "time")
    y = b.Conv(b.Conv(x, b.weights(1, 1, 4), strides=[4]), b.weights(1, 1, 14), strides=[14])
    y = b.ConvTranspose(y, b.weights(1, 1, 56), strides=[56])
    with pytest.raises(BweError, match=r"node 'Conv.*multiple of 56"):
        export_stream(b.model(y), hop)


def test_a_fixed_length_needs_its_time_axis_named():
    b = Builder()
    model = b.model(b.Conv(b.input("x", 1, 1, 500), b.weights(1, 1, 3)))
    with pytest.raises(BweError, match=r"dynamic time axis.*--time-axis"):
        export_stream(model)
    assert export_stream(model, 7, time_axes={"x": -1}).graph.input[0].type.tensor_type.shape.dim[2].dim_value == 7


def test_a_dynamic_batch_is_not_taken_for_time():
    b = Builder()
    with pytest.raises(BweError, match="dynamic time axis"):
        export_stream(b.model(b.Conv(b.input("x", "unk__1", 1, 500), b.weights(1, 1, 3))))


def test_a_length_frozen_into_a_reshape():
    b = Builder()
    with pytest.raises(BweError, match=r"node 'culprit'.*length was fixed"):
        export_stream(b.model(b.Reshape(b.input("x", 1, "time"), [1, 1, 1009], **N)))


@pytest.mark.parametrize(
    ("declared", "words"),
    [(41, r"'culprit' \(GRU\).*example's length.*module itself"), ("time", "Reshape.*length was fixed")],
)
def test_a_length_frozen_behind_a_recurrent_layer(declared, words, monkeypatch):
    """As PyTorch's newer exporter writes it. The advice is followed in `tests/export/test_spectra.py`."""
    monkeypatch.setattr(probing, "_MOST_PROBE_WORK", 1e4)
    b = Builder()
    x = b.Transpose(b.input("x", 1, 4, "time"), **SEQUENCE)
    y = b.Squeeze(b.GRU(x, b.weights(1, 9, 4), b.weights(1, 9, 3), hidden_size=3, **N), [1])
    model = b.model(b.Reshape(b.Tanh(y), [1, 123]))
    for name, shape in ((x, ["time", 1, 4]), (y, [declared, 1, 3])):
        model.graph.value_info.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    with pytest.raises(BweError, match=words):
        export_stream(model)


def test_a_step_graph():
    b = Builder()
    with pytest.raises(BweError, match="already has state"):
        export_stream(export_stream(b.model(b.Conv(b.input("x", 1, 1, "time"), b.weights(1, 1, 3)))))

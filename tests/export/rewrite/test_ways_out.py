"""Each refusal gives the true reason, and following its advice gives a graph that streams."""

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from tests.export.graphs import END, Builder, assert_streams
from tests.export.rewrite.positions import INT, real, steps
from tests.export.rewrite.test_random_graphs import running_mean

TIME_FIRST, FRONT = {"perm": [2, 0, 1]}, [0, 0, 2, 0, 0, 0]


def everywhere(b, x, places):
    return b.Expand(places, b.Shape(x))


def windows(b, x):
    return b.Gather(b.Pad(x, FRONT), b.Add(b.Unsqueeze(steps(b, x, 2), [1]), [0, 1, 2]), axis=2)


def rnn(b, x, output=0, **attributes):
    weights = b.weights(1, 3, 4), b.weights(1, 3, 3)
    return b.RNN(b.Transpose(x, **TIME_FIRST), *weights, hidden_size=3, outputs=2, **attributes)[output]


def resized(b, x, scale=2, **attributes):
    return b.Resize(x, "", np.float32([1, 1, scale]), **attributes)


def positions(b, x, table):
    return b.Add(x, b.Slice(table.astype(np.float32), [0], b.length(x, [2]), [0]))


def attention(b, x, back, ahead):
    return b.attention(b.Transpose(x, perm=[0, 2, 1]), 4, back, ahead)


def even(b, x):
    return b.Equal(b.Mod(steps(b, x, 2), 2), 0)


# Each takes x, which is [1, 4, time]: what is refused, words of the refusal, and what they advise.
CASES = {
    "a norm": (
        lambda b, x: b.Sub(x, b.ReduceMean(x, [2])),
        "all of time.*cumulatively",
        lambda b, x: running_mean(b, x)[0],
    ),
    "a backward layer": (lambda b, x: rnn(b, x, direction="reverse"), "backwards.*forward only", rnn),
    "a final state": (lambda b, x: rnn(b, x, 1), "final state.*output sequence", rnn),
    "circular padding": (
        lambda b, x: b.Pad(x, FRONT, mode="wrap"),
        "circular.*reflect",
        lambda b, x: b.Pad(x, FRONT, mode="reflect"),
    ),
    "a roll": (
        lambda b, x: b.Concat(b.Slice(x, [-2], [END], [2]), b.Slice(x, [0], [-2], [2]), axis=2),
        "from the end.*pad in front with zeros",
        lambda b, x: b.Slice(b.Pad(x, FRONT), [0], [-2], [2]),
    ),
    "a short block": (
        lambda b, x: b.Slice(x, [0], [20], [2]),
        "fixed stretch of time.*the whole input",
        lambda b, x: b.Slice(x, [0], [END], [2]),
    ),
    "the second half": (
        lambda b, x: b.Slice(x, b.Div(b.length(x, [2]), 2), [END], [2]),
        "its start depends on the length.*fixed number of steps",
        lambda b, x: b.Slice(x, [5], [END], [2]),
    ),
    "the last step": (lambda b, x: b.Gather(x, -1, axis=2), "fixed time steps.*every step", lambda b, x: x),
    "steps that values choose": (
        lambda b, x: b.Gather(x, b.Cast(b.Greater(b.ReduceSum(x, [0, 1], keepdims=0), 0.0), to=INT), axis=2),
        "values choose.*Unfold",
        lambda b, x: b.GatherElements(windows(b, x), b.Cast(b.Greater(b.Unsqueeze(x, [3]), 0.0), to=INT), axis=3),
    ),
    "steps element by element": (
        lambda b, x: b.GatherElements(x, everywhere(b, x, steps(b, x, 2)), axis=2),
        "element by element.*index_select",
        lambda b, x: b.Gather(x, steps(b, x, 2), axis=2),
    ),
    "a scatter that replaces": (
        lambda b, x: b.ScatterElements(x, everywhere(b, x, b.Mul(b.Div(steps(b, x, 2), 2), 2)), b.Sin(x), axis=2),
        "scatters along time.*Where",
        lambda b, x: b.Where(even(b, x), b.Sin(x), x),
    ),
    "a tile": (lambda b, x: b.Tile(x, [1, 1, 2]), "repeats the whole.*Resize", resized),
    "corners": (
        lambda b, x: resized(b, x, mode="linear", coordinate_transformation_mode="align_corners"),
        "align_corners=False",
        lambda b, x: resized(b, x, mode="linear"),
    ),
    "an odd scale": (lambda b, x: resized(b, x, 1.00001), "exact ratio", lambda b, x: resized(b, x, 1.5)),
    "a scramble": (
        lambda b, x: b.Reshape(x, [1, -1, 4]),
        "Transpose first|plain time axis.*transpose",
        lambda b, x: b.Reshape(b.Transpose(x, perm=[0, 2, 1]), [1, -1, 4]),
    ),
    "a gain by the length": (
        lambda b, x: b.Div(x, real(b, b.length(x, 2))),
        "length of the whole input.*constant",
        lambda b, x: b.Div(x, 100.0),
    ),
    "random numbers": (
        lambda b, x: b.Add(x, b.RandomNormal(shape=[4, 1])),
        "random numbers.*as an input",
        lambda b, x: b.Add(x, b.input("noise", 1, 4, "time")),
    ),
    "dropout in training": (
        lambda b, x: b.Dropout(x, 0.5, np.array(True)),
        "at random.*training=False",
        lambda b, x: b.Dropout(x, 0.5, np.array(False)),
    ),
    "a pool's indices": (
        lambda b, x: real(b, b.MaxPool(x, kernel_shape=[2], outputs=2)[1]),
        "without return_indices",
        lambda b, x: b.MaxPool(x, kernel_shape=[2]),
    ),
    "learnt positions": (
        lambda b, x: positions(b, x, b.weights(3000)),
        "absolute positions.*sinusoidal",
        lambda b, x: positions(b, x, np.sin(0.01 * np.arange(3000))),
    ),
    "attention to the future": (
        lambda b, x: attention(b, x, 4, None),
        "future",
        lambda b, x: attention(b, x, 4, 2),
    ),
    "attention to the start": (lambda b, x: attention(b, x, None, 0), "band", lambda b, x: attention(b, x, 4, 0)),
}


def graph(build):
    b = Builder(opset=19)
    return b.model(b.Tanh(build(b, b.Neg(b.input("x", 1, 4, "time")))))


def assert_the_advice_works(refused, words, advised):
    with pytest.raises(BweError, match=words):
        export_stream(graph(refused), hop=4)
    assert_streams(graph(advised), export_stream(graph(advised), hop=4), hops=20)


@pytest.mark.parametrize("case", CASES)
def test_the_advice_works(case):
    assert_the_advice_works(*CASES[case])

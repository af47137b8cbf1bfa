"""What an attention's masks and biases do far past the traced lengths is streamed exactly, or refused."""

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from tests.export.graphs import END, Builder, assert_streams
from tests.export.rewrite.positions import (
    INT,
    WHOLE,
    random_integers,
    real,
    size,
    steps,
    streams_or_is_refused,
)


def attention(hidden=None, bias=None, back=5, at_once=False):
    """`hidden` replaces the mask. It and `bias` take the builder, the lags, and the queries' and keys' positions."""
    b = Builder()
    x = b.input("x", 1, "time", 4)
    terms = b, b.lags(x, 1), b.Unsqueeze(steps(b, x), [1]), steps(b, x)
    mask = b.Where(hidden(*terms) if hidden else outside(*terms[:2], back), -np.inf, 0.0)
    scores = b.MatMul(b.Mul(x, 4.0), b.Transpose(x, perm=[0, 2, 1]))
    if bias and at_once:
        mask = b.Add(mask, bias(*terms))
    elif bias:
        scores = b.Add(scores, bias(*terms))
    return b.model(b.MatMul(b.Softmax(b.Add(scores, mask), axis=2), x))


def outside(b, lags, back):
    return b.Or(b.Less(lags, 0), b.GreaterOrEqual(lags, back))


def also(b, lags, seen):
    return b.And(outside(b, lags, 5), b.Not(seen))


MASKS = {
    "a key far back": lambda far: lambda b, lags, i, j: also(b, lags, b.Equal(lags, far)),
    "a key far ahead": lambda far: lambda b, lags, i, j: also(b, lags, b.Equal(lags, -far)),
    "a key every so often": lambda far: lambda b, lags, i, j: also(b, lags, b.Equal(b.Mod(lags, far), 0)),
    "a key that all see": lambda far: lambda b, lags, i, j: also(b, lags, b.And(b.Equal(j, far), b.Greater(i, j))),
    "a band that widens": lambda far: lambda b, lags, i, j: outside(b, lags, b.Where(b.Less(i, far), 5, 9)),
    "a band that narrows": lambda far: lambda b, lags, i, j: outside(b, lags, b.Where(b.Less(i, far), 9, 5)),
    "a band that keeps widening": lambda far: lambda b, lags, i, j: outside(b, lags, b.Add(b.Div(i, far), 5)),
    "a band that starts afresh": (
        lambda far: lambda b, lags, i, j: b.Or(outside(b, lags, 5), b.Xor(b.Less(i, far), b.Less(j, far)))
    ),
}
BIASES = {
    "a bias that starts late": lambda far: (
        lambda b, lags, i, j: real(b, b.Mul(lags, b.Cast(b.Greater(i, far), to=INT)))
    ),
    "a bias on one key": lambda far: lambda b, lags, i, j: real(b, b.Equal(j, far)),
    "a bias that steepens": lambda far: lambda b, lags, i, j: real(b, b.Mul(lags, b.Div(i, far))),
}


@pytest.mark.parametrize("far", [300, 100_000])
@pytest.mark.parametrize("case", [*MASKS, *BIASES])
def test_attention_that_changes_late_is_refused(case, far):
    offline = attention(MASKS[case](far)) if case in MASKS else attention(bias=BIASES[case](far))
    if far == 300 and case in ("a key far back", "a key far ahead"):
        assert_streams(offline, export_stream(offline, 16), hops=45)
    else:
        with pytest.raises(BweError, match=r"its mask|where in the input|future|back to the start"):
            export_stream(offline, 4)


def by_distance(b, lags, i, j):
    last = b.Sub(b.length(j, 0), 1)
    return b.Gather(b.Tanh(b.Mul(real(b, b.Range(b.Neg(last), b.Add(last, 1), 1)), 0.3)), b.Add(lags, last))


def bucket(b, lags, i, j):
    return b.Gather(b.weights(9), b.Min(b.Cast(b.Log(real(b, b.Add(b.Abs(lags), 1))), to=INT), 8))


@pytest.mark.parametrize("at_once", [False, True])
@pytest.mark.parametrize(
    "bias",
    [
        bucket,
        by_distance,
        lambda b, lags, i, j: b.GatherND(b.weights(9), b.Unsqueeze(b.Clip(lags, 0, 8), [2])),
        lambda b, lags, i, j: b.Mul(real(b, j), 0.125),
        lambda b, lags, i, j: b.Mul(real(b, b.Abs(lags)), -0.3),
        lambda b, lags, i, j: b.Gather(b.weights(9000), b.Clip(lags, 0, 8999)),
        lambda b, lags, i, j: b.Gather(b.weights(9000), b.Add(lags, 4500)),
        lambda b, lags, i, j: b.Mul(real(b, lags), real(b, b.Mod(i, 3))),
    ],
)
def test_a_bias_that_is_the_same_on_every_hop_streams(bias, at_once):
    offline = attention(bias=bias, at_once=at_once)
    assert_streams(offline, export_stream(offline), hops=40)


def test_a_window_is_the_way_out_for_a_band_that_is_too_wide():
    with pytest.raises(BweError, match=r"after about 9,00\d steps.*--attention-window"):
        export_stream(attention(back=9000))
    assert_streams(attention(back=8), export_stream(attention(back=9000), attention_window=8), hops=30)


def test_a_window_cuts_scores_whose_time_axes_come_first():
    def graph(back):
        b = Builder()
        x = b.input("x", 1, 4, "time")
        seen = b.Unsqueeze(b.And(b.Greater(b.lags(x, 2), -1), b.Less(b.lags(x, 2), back)), [2])
        scores = b.Where(seen, b.Einsum(x, x, equation="bcq,bck->qkb"), -1e9)
        return b.model(b.Einsum(b.Softmax(scores, axis=1), x, equation="qkb,bck->bcq"))

    assert_streams(graph(8), export_stream(graph(9000), attention_window=8), hops=30)


def test_a_stored_mask_is_read_to_its_end():
    def stored(b, lags, i, j):
        lag = np.subtract.outer(np.arange(1500), np.arange(1500))
        return b.Slice((lag < 0) | (lag >= np.where(np.arange(1500) < 1400, 5, 3)[:, None]), [0, 0], b.Shape(lags))

    with pytest.raises(BweError, match="where in the input"):
        export_stream(attention(stored), 4)


def test_a_table_of_distances_that_long_inputs_rescale_is_refused():
    def shifted(longest):
        b = Builder()
        x = b.input("x", 1, "time", 4)
        length = b.length(x, 1)
        distances = b.Div(real(b, b.Range(b.Sub(length, 1), -1, -1)), real(b, b.Max(length, longest)))
        scores = b.MatMul(x, b.Sin(b.Mul(distances, 1000 * b.weights(4, 1))))
        rows = b.Concat([1], b.Add(size(b, x), 1), size(b, x), axis=0)
        scores = b.Slice(b.Reshape(b.Pad(scores, [0, 0, 1, 0, 0, 0]), rows), [1], [END], [1])
        return b.model(b.MatMul(b.Softmax(b.Where(outside(b, b.lags(x, 1), 5), -np.inf, scores), axis=2), x))

    with pytest.raises(BweError, match=WHOLE):
        export_stream(shifted(4000))


def test_random_masks_stream_or_are_refused():
    def offline(seed):
        def hidden(b, lags, i, j):
            b.rng = np.random.default_rng(seed)
            return outside(b, lags, b.Add(b.Min(b.Abs(random_integers(b, [lags, i, j], 400, 1 + seed % 2)), 3), 2))

        return attention(hidden)

    assert 5 < sum(streams_or_is_refused(offline(seed), 8, 150) for seed in range(24)) < 22

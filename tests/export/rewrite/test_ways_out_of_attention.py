"""The same for the rarer forms of attention: the true reason, and advice that works."""

import pytest

from tests.export.graphs import END
from tests.export.rewrite.positions import real, steps
from tests.export.rewrite.test_ways_out import assert_the_advice_works

SWAP = {"perm": [0, 2, 1]}


def scores(b, x):
    return b.MatMul(b.Transpose(x, **SWAP), x)


def banded(b, x, pairs, width=4, distance=lambda b, lags: lags):
    lags = b.lags(x, 2)
    return b.Where(b.And(b.Greater(lags, -1), b.Less(distance(b, lags), width)), pairs, -1e9)


def weights(b, x, axis=-1, **band):
    return b.Softmax(banded(b, x, scores(b, x), **band), axis=axis)


def summed(b, shares, values):
    return b.MatMul(shares, b.Transpose(values, **SWAP))


def attention(b, x, **band):
    return summed(b, weights(b, x, **band), x)


def biased(b, x, bias):
    return summed(b, b.Softmax(banded(b, x, b.Add(scores(b, x), bias)), axis=-1), x)


def ahead(b, x):
    return b.Conv(x, b.weights(4, 4, 3), pads=[0, 2])


def gated(b, x, gate):
    return summed(b, b.Mul(weights(b, x), b.Unsqueeze(b.ReduceMean(gate, [1], keepdims=0), [2])), x)


def with_a_sink(b, x):
    lags, first = b.lags(x, 2), b.Equal(steps(b, x, 2), 0)
    allowed = b.And(b.Greater(lags, -1), b.Or(b.Less(lags, 4), first))
    return summed(b, b.Softmax(b.Where(allowed, scores(b, x), -1e9), axis=-1), x)


def one_query_sees_more(b, x):
    lags, odd = b.lags(x, 2), b.Unsqueeze(b.Equal(steps(b, x, 2), 20), [1])
    allowed = b.And(b.Greater(lags, -1), b.Less(lags, b.Where(odd, 15, 4)))
    return summed(b, b.Softmax(b.Where(allowed, scores(b, x), -1e9), axis=-1), x)


def by_distance(b, x, scale=lambda b, x: 10.0, before_the_shift=lambda b, pairs: None):
    """Transformer-XL: queries against a table of distances, shifted under their keys."""
    length = b.length(x, [2])
    distances = real(b, b.Range(b.Sub(b.length(x, 2), 1), -1, -1))
    pairs = b.MatMul(b.Transpose(x, **SWAP), b.Sin(b.Mul(b.Div(distances, scale(b, x)), b.weights(4, 1))))
    rows = b.Reshape(b.Pad(pairs, [0, 0, 1, 0, 0, 0]), b.Concat([1], b.Add(length, 1), length, axis=0))
    shifted, early = b.Slice(rows, [1], [END], [1]), before_the_shift(b, pairs)
    return summed(b, b.Softmax(banded(b, x, b.Add(shifted, early) if early else shifted), axis=-1), x)


CASES = {
    "scores before their shift": (
        lambda b, x: by_distance(b, x, before_the_shift=lambda b, pairs: b.Tanh(pairs)),
        "before they are shifted.*Shift them first",
        by_distance,
    ),
    "distances that the length scales": (
        lambda b, x: by_distance(b, x, scale=lambda b, x: real(b, b.Max(b.length(x, 2), 4000))),
        "length of the whole input.*distances alone",
        by_distance,
    ),
    "no Softmax": (lambda b, x: summed(b, scores(b, x), x), "every time step.*banded mask and a Softmax", attention),
    "a Softmax over heads": (lambda b, x: attention(b, x, axis=0), "Normalise over keys", attention),
    "the weights as an output": (weights, "Leave attention weights out", attention),
    "values that come late": (
        lambda b, x: summed(b, weights(b, x), ahead(b, x)),
        "values arrive after its keys.*same look-ahead",
        lambda b, x: attention(b, ahead(b, x)),
    ),
    "a gate that comes late": (
        lambda b, x: gated(b, x, ahead(b, x)),
        "arrives after the attention.*one look-ahead",
        lambda b, x: gated(b, *[ahead(b, x)] * 2),
    ),
    "two attentions in one": (
        lambda b, x: summed(b, b.Add(weights(b, x), weights(b, x, width=7)), x),
        "two attentions.*its own Softmax and values",
        lambda b, x: b.Add(attention(b, x), attention(b, x, width=7)),
    ),
    "a product of two attentions": (
        lambda b, x: summed(b, b.MatMul(p := weights(b, x), p), x),
        "two matrices.*in turn",
        lambda b, x: b.MatMul(p := weights(b, x), summed(b, p, x)),
    ),
    "the same by Einsum": (
        lambda b, x: summed(b, b.Einsum(p := weights(b, x), p, equation="bqj,bjk->bqk"), x),
        "two matrices.*in turn",
        lambda b, x: b.MatMul(p := weights(b, x), summed(b, p, x)),
    ),
    "scores as one row": (
        lambda b, x: summed(b, b.Reshape(b.Tanh(b.Reshape(p := weights(b, x), [1, -1])), b.Shape(p)), x),
        "two time axes.*Keep them apart",
        lambda b, x: summed(b, b.Tanh(weights(b, x)), x),
    ),
    "a sum over queries": (
        lambda b, x: b.ReduceSum(weights(b, x), [1]),
        "all of time.*bounded window",
        attention,
    ),
    "a first key that all see": (with_a_sink, "back to the start.*banded mask", attention),
    "a query that sees more": (one_query_sees_more, "step 20 see more.*only on the distance", attention),
    "a band that is too wide": (lambda b, x: attention(b, x, width=5000), "still changes.*up to 2,048", attention),
    "a band by a power": (
        lambda b, x: attention(b, x, width=16.0, distance=lambda b, lags: b.Pow(real(b, lags), 2.0)),
        r"\(Pow\) bounds it.*comparing differences",
        attention,
    ),
    "a bias by the position": (
        lambda b, x: biased(b, x, b.Mul(real(b, b.lags(x, 2)), b.Sin(real(b, steps(b, x, 2))))),
        "where in the input the query is.*only on the distance",
        lambda b, x: biased(b, x, b.Sin(real(b, b.lags(x, 2)))),
    ),
    "a fixed matrix over time": (
        lambda b, x: b.MatMul(x, real(b, b.Equal(b.lags(x, 2), -1))),
        "every time step.*convolution",
        lambda b, x: b.Conv(x, b.weights(4, 1, 2), group=4, pads=[1, 0]),
    ),
}
SLOW = ("scores as one row",)


@pytest.mark.parametrize("case", [pytest.param(x, marks=pytest.mark.full if x in SLOW else ()) for x in CASES])
def test_the_advice_works(case):
    assert_the_advice_works(*CASES[case])

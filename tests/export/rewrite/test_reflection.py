"""Reflect padding in front: zeros and a stated number of differing steps, or the reflection itself."""

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.export.rewrite import driver
from bwe.graph.report import describe
from tests.export.graphs import Builder, assert_natively, assert_streams, contract
from tests.export.rewrite.test_random_graphs import WIDTH, keep_rate, number, pick


def reflect(b, x, before, after=0):
    return b.Pad(x, [0, 0, before, 0, 0, after], mode="reflect")


def layer(b, x, kernel, stride=1):
    return b.Tanh(b.Conv(reflect(b, x, kernel - stride), b.weights(4, 4, kernel), b.weights(4), strides=[stride]))


def delay(step):
    return next(iter(contract(step)["outputs"].values()))["delay"]


def differing(step):
    return sum(contract(step, "bwe.export").get("differing_steps", {}).values())


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_causal_layer_gets_no_delay_and_says_what_differs(by_hand):
    b = Builder()
    x = b.input("x", 1, 4, "time")
    long = b.Concat(b.Slice(x, [6], [0], [2], [-1]), x, axis=2) if by_hand else reflect(b, x, 6)
    offline = b.model(b.Conv(long, b.weights(4, 4, 7)))
    step = export_stream(offline, 4)
    assert (delay(step), differing(step)) == (0, 6)
    assert "the first 6 steps of" in describe(step)[-1]
    assert_streams(offline, step, 20)


@pytest.mark.parametrize("streams", [1, 2])
def test_a_recurrence_forgets_the_start(streams):
    b = Builder()
    x = layer(b, layer(b, b.input("x", "batch", 4, "time"), 7), 8, 4)
    x = b.Transpose(b.recurrent("LSTM", b.Transpose(x, perm=[2, 0, 1]), 4, 4), perm=[1, 2, 0])
    offline = b.model(layer(b, x, 3))
    step = export_stream(offline, streams=streams)
    assert delay(step) == 0
    assert 4 < differing(step) < 200
    assert "estimated on noise" in describe(step)[-1]
    assert_streams(offline, step, 400)


def test_a_start_that_is_never_forgotten_is_waited_for():
    b = Builder()
    offline = b.model(b.CumSum(layer(b, b.input("x", 1, 4, "time"), 7), 2))
    step = export_stream(offline, 4)
    assert (delay(step), differing(step)) == (6, 0)
    assert "adds 6 steps to the delay" in describe(step)[-1]
    assert_streams(offline, step, 30)
    assert_natively(step, 30)


@pytest.mark.parametrize(("window", "steps"), [(np.hanning(17)[:-1], 0), (np.hamming(17)[:-1], 2)])
def test_a_centred_stft_is_exact_where_that_costs_no_delay(window, steps):
    b = Builder()
    x = b.Pad(b.input("x", 1, "time", 1), [0, 8, 0, 0, 8, 0], mode="reflect")
    offline = b.model(b.STFT(x, 4, window.astype(np.float32), 16))
    step = export_stream(offline)
    assert (delay(step), differing(step)) == (1, steps)
    assert_streams(offline, step, 20)


def test_the_check_holds_the_stated_number_of_steps(monkeypatch):
    monkeypatch.setattr(driver, "differing_steps", lambda _, ctx: dict.fromkeys(ctx.trace.offline.outputs, 5))
    b = Builder()
    with pytest.raises(BweError, match="agrees with the offline graph to"):
        export_stream(b.model(layer(b, b.input("x", 1, 4, "time"), 7)), 4)


@pytest.mark.parametrize("seed", [*range(12), *(pytest.param(n, marks=pytest.mark.full) for n in range(12, 100))])
def test_reflections_among_other_layers(seed, monkeypatch):
    b = Builder(seed)
    x = keep_rate(b, b.input("x", "batch", WIDTH, "time"))
    for _ in range(2):
        x = pick(b, b.Identity, b.Identity, b.Sin)(reflect(b, x, number(b, 1, 6), number(b, 0, 2)))
        x = pick(b, keep_rate, lambda b, x: b.Conv(x, b.weights(4, 4, 5), strides=[number(b, 1, 3)]))(b, x)
    offline = b.model(x)
    step = export_stream(offline, streams=1 + seed % 2)
    assert_streams(offline, step, differing(step) + 40)
    monkeypatch.setattr(driver, "differing_steps", lambda *_: None)
    exact = export_stream(offline, contract(step)["inputs"]["x"]["hop"] * (1 + seed % 5))
    assert differing(exact) == 0
    assert_streams(offline, exact, 40)

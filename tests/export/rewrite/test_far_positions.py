"""What happens far past the traced lengths is streamed exactly, or refused. It is never guessed."""

import numpy as np
import pytest

from bwe.export.pipeline import export_stream
from tests.export.graphs import END, Builder, assert_streams, drive, zero_state
from tests.export.rewrite.positions import (
    HOP,
    ones,
    ramp,
    random_integers,
    real,
    steps,
)


def stored_fade(b, x, far):
    head = b.Slice(ramp(far), [0], b.length(x, [1]))
    return b.Pad(head, b.Concat([0], b.Sub(b.length(x, [1]), b.Shape(head)), axis=0), 1.0)


def assigned(b, x, far):
    late = b.Slice(steps(b, x), [far], [END])
    return b.ScatterND(ones(b, x), b.Unsqueeze(late, [1]), b.Expand(0.5, b.Shape(late)))


def smoothed(b, x, far):
    gate = b.Reshape(real(b, b.Less(steps(b, x), far)), [1, 1, -1])
    return b.Reshape(b.Conv(gate, np.full((1, 1, 9), 0.1, np.float32), pads=[8, 0]), [-1])


# Each gives one gain a step of x, which is [1, time], and does something new at step `far`.
GAINS = {
    "fade-in": lambda b, x, far: b.Clip(b.Div(real(b, steps(b, x)), float(far)), "", 1.0),
    "fade-out": lambda b, x, far: b.Relu(b.Sub(1.0, b.Div(real(b, steps(b, x)), float(far)))),
    "gate": lambda b, x, far: real(b, b.GreaterOrEqual(steps(b, x), far)),
    "gate on a fraction": lambda b, x, far: real(b, b.Less(b.Div(real(b, steps(b, x)), float(far)), 1.0)),
    "click": lambda b, x, far: b.Where(b.Equal(steps(b, x), far), 9.0, 1.0),
    "notch": lambda b, x, far: b.Min(real(b, b.Abs(b.Sub(steps(b, x), far))), 3.0),
    "stairs": lambda b, x, far: b.Add(real(b, b.Div(steps(b, x), far)), 1.0),
    "rounded stairs": lambda b, x, far: b.Floor(b.Div(real(b, steps(b, x)), float(far))),
    "sawtooth": lambda b, x, far: real(b, b.Mod(steps(b, x), far)),
    "late ramp": lambda b, x, far: b.Add(real(b, b.Max(b.Sub(steps(b, x), far), 0)), 1.0),
    "soft gate": lambda b, x, far: b.Sigmoid(b.Sub(real(b, steps(b, x)), float(far))),
    "gate on a root": lambda b, x, far: real(b, b.Greater(b.Sqrt(real(b, steps(b, x))), float(far**0.5))),
    "counted gate": lambda b, x, far: real(b, b.Greater(b.CumSum(ones(b, x), 0), float(far))),
    "tone that stops rising": lambda b, x, far: b.Cos(b.Mul(real(b, b.Min(steps(b, x), far)), 2.0**-7)),
    "fade by look-up": lambda b, x, far: b.Gather(ramp(far), b.Min(steps(b, x), far - 1)),
    "fade joined on": lambda b, x, far: b.Slice(b.Concat(ramp(far), ones(b, x), axis=0), [0], b.length(x, [1])),
    "fade padded on": stored_fade,
    "silence padded on": lambda b, x, far: b.Slice(b.Pad(ones(b, x), [far, 0]), [0], b.length(x, [1])),
    "slice assignment": assigned,
    "smoothed gate": smoothed,
}


@pytest.mark.parametrize("far", [4000, 70_001])
@pytest.mark.parametrize("case", GAINS)
def test_a_gain_that_changes_late(case, far):
    b = Builder()
    x = b.input("x", 1, "time")
    offline = b.model(b.Mul(x, GAINS[case](b, x, far)))
    assert_streams(offline, export_stream(offline, HOP), hops=(2 * far + 500) // HOP)


@pytest.mark.parametrize("seed", range(30))
def test_random_gains_behind_a_delay_and_a_stride(seed):
    b = Builder(seed)
    x = b.input("x", 1, "time")
    stride, kernel = b.rng.choice([1, 2, 4]), b.rng.integers(1, 9)
    x = b.Squeeze(b.Conv(b.Unsqueeze(x, [1]), b.weights(1, 1, kernel), strides=[stride]), [1])
    gains = [GAINS[case](b, x, int(b.rng.integers(2000, 9000))) for case in b.rng.choice(list(GAINS), 2)]
    offline = b.model(b.Mul(x, getattr(b, b.rng.choice(["Add", "Sub", "Max"]))(*gains)))
    assert_streams(offline, export_stream(offline, HOP * stride), hops=20_000 // HOP)


@pytest.mark.parametrize(("case", "before", "after"), [("gate", 0, 1), ("fade-in", 1, 1), ("stairs", 1, 2)])
def test_a_gain_that_changes_after_a_day(case, before, after):
    b, far = Builder(), 2**31
    x = b.input("x", 1, "time")
    step = export_stream(b.model(b.Mul(x, GAINS[case](b, x, far + 4096))), HOP)
    for hops, expected in [(far // HOP, before), (far * 3 // 2 // HOP, after)]:
        state = {name: np.full_like(count, hops) for name, count in zero_state(step).items()}
        (gains,) = drive(step, {"x": np.ones((1, HOP), np.float32)}, 1, state).values()
        assert gains == pytest.approx(expected, abs=1e-5)


def test_a_drift_that_rounding_hides_at_first():
    b = Builder()
    x = b.input("x", 1, "time")
    step = export_stream(b.model(b.Mul(x, b.Add(b.Mul(real(b, steps(b, x)), 1e-11), 1.0))), HOP)
    state = {name: np.full_like(count, 10**9) for name, count in zero_state(step).items()}
    (gains,) = drive(step, {"x": np.ones((1, HOP), np.float32)}, 1, state).values()
    assert gains == pytest.approx(1.64)


def test_a_sign_that_alternates_does_so_past_the_precision_of_float32():
    b = Builder()
    x = b.input("x", 1, "time")
    step = export_stream(b.model(b.Mul(x, b.Pow(-1.0, real(b, steps(b, x))))), HOP)
    assert not zero_state(step)
    assert drive(step, {"x": np.ones((1, HOP), np.float32)}, 1).popitem()[1].tolist() == [[1, -1] * (HOP // 2)]


def test_steps_picked_by_a_mask_that_repeats():
    b = Builder()
    x = b.input("x", 1, "time")
    offline = b.model(b.Gather(x, b.Squeeze(b.NonZero(b.Less(b.Mod(steps(b, x), 4), 3)), [0]), axis=1))
    assert_streams(offline, export_stream(offline), hops=40)


def test_several_streams_each_have_their_own_position():
    b = Builder()
    x = b.input("x", "batch", "time")
    offline = b.model(b.Mul(x, GAINS["fade-in"](b, x, 4000)))
    assert_streams(offline, export_stream(offline, HOP, streams=2), hops=100)


@pytest.mark.parametrize("seed", range(40))
def test_random_arithmetic_on_the_position_streams(seed):
    b = Builder(seed)
    x = b.input("x", 1, "time")
    gains = b.Add(real(b, b.Mod(random_integers(b, [steps(b, x)], 9000, 3), 5)), 1.0)
    offline = b.model(b.Mul(x, gains))
    assert_streams(offline, export_stream(offline, HOP), hops=40_000 // HOP)

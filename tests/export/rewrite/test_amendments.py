"""Graphs that are not quite the model that was meant: drifting positions, and a traced loop over blocks."""

from fractions import Fraction

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.graph.report import describe
from tests.export.graphs import END, Builder, assert_natively, assert_streams, contract, drive, noise, run_offline
from tests.export.rewrite.positions import INT, real, size
from tests.speech import snr_db


def resized(b, x, scale, mode="linear"):
    return b.Resize(x, "", np.float32([1, float(scale)]), mode=mode)


def spelt_out(b, x, scale):
    """As PyTorch's newer exporter writes it."""
    length = b.length(x, 1)
    count = b.Div(b.Mul(length, scale.numerator), scale.denominator)
    at = b.Clip(b.Sub(b.Mul(b.Add(real(b, b.Range(0, count, 1)), 0.5), float(1 / scale)), 0.5), 0.0)
    lower = b.Cast(at, to=INT)
    below, above = (b.Gather(x, side, axis=1) for side in (lower, b.Min(b.Add(lower, 1), b.Sub(length, 1))))
    return b.Add(below, b.Mul(b.Sub(above, below), b.Sub(at, real(b, lower))))


@pytest.mark.parametrize("build", [resized, spelt_out])
@pytest.mark.parametrize(("scale", "hop"), [(Fraction(3), 2000), (Fraction(5, 2), 480), (Fraction(7), 160)])
def test_interpolation_is_exact_however_long(build, scale, hop):
    b = Builder()
    offline = b.model(b.Sin(b.Mul(build(b, b.input("x", 1, "time"), scale), 10.0)))
    step, hops = export_stream(offline, hop), 40_000 // hop
    assert "drift" in describe(step)[-1]
    signals, ((name, output),) = noise(step, hops), contract(step)["outputs"].items()
    found = drive(step, signals, hops)[name][0, output["delay"] :]
    at = (np.arange(len(found)) + 0.5) / float(scale) - 0.5
    exact = np.sin(10 * np.interp(at, np.arange(hops * hop), signals["x"][0]))
    assert snr_db(exact, found) > 110
    assert snr_db(exact, run_offline(offline, signals)[name][0, : len(found)]) < 70


def test_cubic_interpolation_runs_natively():
    b = Builder()
    offline = b.model(resized(b, b.input("x", 1, "time"), 3, "cubic"))
    step = export_stream(offline, 4)
    assert_streams(offline, step, 10)
    assert_natively(step, 10)


def blocked(end, restore=False):
    b = Builder()
    x = b.input("x", 1, "time")
    y = b.CumSum(b.Slice(x, [0], [end], [1]), 1)
    return b.model(b.Pad(y, b.Concat([0, 0, 0], b.Sub(size(b, x), size(b, y)), axis=0)) if restore else y)


@pytest.mark.parametrize("hop", [512, 8192])
def test_a_traced_block_goes_on(hop):
    step = export_stream(blocked(65535), hop)
    assert "65,535 steps; that is assumed to be one block" in describe(step)[-1]
    assert_streams(blocked(END), step, 70_000 // hop + 1)


def test_a_graph_with_output_past_the_block_is_refused():
    with pytest.raises(BweError, match="fixed stretch"):
        export_stream(blocked(65535, restore=True), 64)

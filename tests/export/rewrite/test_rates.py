"""Audio beside features at a lower rate."""

import numpy as np
import pytest

from bwe import BweError
from bwe.export.pipeline import export_stream
from bwe.export.rewrite import probing
from bwe.graph.report import describe
from tests.export.graphs import Builder, assert_natively, assert_streams, contract


def framed(b, audio, gains, size=160):
    frames = b.Reshape(audio, b.Concat([1], b.length(gains, [1]), [size], axis=0))
    return b.Reshape(b.Mul(frames, b.Unsqueeze(gains, [2])), [1, -1])


def stretched(b, audio, gains):
    return b.Mul(audio, b.Resize(gains, "", np.float32([1, 160])))


def graph(build, samples="samples", frames="frames"):
    b = Builder()
    return b.model(build(b, b.input("audio", 1, samples), b.input("gains", 1, frames)))


def hops(step):
    return [signal["hop"] for signal in contract(step)["inputs"].values()]


@pytest.mark.parametrize("build", [framed, stretched])
@pytest.mark.parametrize("names", [("samples", "frames"), ("T", "T"), ("N", "T"), ("T", "N")])
def test_the_ratio_is_found_or_given_whatever_the_axes_are_called(build, names):
    offline = graph(build, *names)
    found, given = export_stream(offline), export_stream(offline, 320, input_hops={"gains": 2})
    assert (hops(found), hops(given)) == ([160, 1], [320, 2])
    assert_streams(offline, found, 5)


def test_an_axis_n_in_front_is_time_when_it_is_given_a_hop():
    b = Builder()
    offline = b.model(stretched(b, b.input("audio", 1, "T"), b.Transpose(b.input("gains", "N", 1))))
    step = export_stream(offline, 160, input_hops={"gains": 1})
    assert_streams(offline, step, 5)
    assert_natively(step, 5)


def test_a_ratio_that_is_nowhere_written_names_the_option(monkeypatch):
    monkeypatch.setattr(probing, "_MOST_PROBE_WORK", 1e4)
    offline = graph(lambda b, audio, gains: framed(b, audio, gains, 5000))
    with pytest.raises(BweError, match=r"any ratio tried.*--input-hop gains=N"):
        export_stream(offline)
    with pytest.raises(BweError, match="at the hops given"):
        export_stream(offline, 7, input_hops={"gains": 1})
    assert_streams(offline, export_stream(offline, 5000, input_hops={"gains": 1}), 3)


def test_the_runs_at_a_wrong_ratio_share_one_budget(monkeypatch):
    monkeypatch.setattr(probing, "_MOST_PROBE_WORK", 1e6)
    works, measure = [], probing._work_before
    monkeypatch.setattr(probing, "_work_before", lambda *args: works.append(measure(*args)) or works[-1])
    with pytest.raises(BweError, match="any ratio tried"):
        export_stream(graph(lambda b, audio, gains: framed(b, b.Tanh(audio), gains, 5000)))
    assert 1e6 < sum(works) < 2e6


def test_a_graph_that_takes_any_ratio_says_which_was_assumed():
    offline = graph(lambda b, audio, gains: framed(b, audio, gains, -1))
    assert "--input-hop gains=N" in describe(export_stream(offline))[-1]
    assert_streams(offline, export_stream(offline, 160, input_hops={"gains": 1}), 5)

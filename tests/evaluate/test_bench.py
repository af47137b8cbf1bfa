"""The benchmark on a simulated clock, so that its verdicts are tested and the machine's speed is not."""

import json
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest

from bwe import BweError
from bwe.cli.bench import main
from bwe.evaluate import bench
from bwe.runtime import batch, stream
from bwe.runtime.onnx import OnnxSession
from bwe.testing import assert_latency
from tests.runtime.graphs import running


@pytest.fixture
def machine(monkeypatch):
    """A hop takes `hop_ms` with 5% of jitter, and half as long again while a neighbour is busy.

    A share of the hops is `preempted` for 4 ms, and a share has a `spike` of as much work of its own.
    """
    state, rng, hops = SimpleNamespace(now=0.0, hop_ms=1.0, busy=range(0)), np.random.default_rng(0), count()
    state.preempted = state.spike = state.switches = 0

    def sleep(seconds):
        state.now += seconds

    def step(session):
        sleep(state.hop_ms / 1000 * rng.normal(1, 0.05) * (1.5 if next(hops) in state.busy else 1))
        waits = rng.random() < state.preempted
        state.switches += waits
        sleep(0.004 * (waits + (rng.random() < state.spike)))

    monkeypatch.setattr(OnnxSession, "step", step)
    monkeypatch.setattr(bench, "sleep", sleep)
    monkeypatch.setattr(bench, "perf_counter", lambda: state.now)
    monkeypatch.setattr(bench, "thread_time", lambda: state.now - 0.004 * state.switches)
    monkeypatch.setattr(bench, "_preemptions", lambda: state.switches)
    for module in (stream, batch):
        monkeypatch.setattr(module, "perf_counter_ns", lambda: round(state.now * 1e9))
    return state


@pytest.fixture
def run(machine, step_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: main(["--model", str(step_file()), "--backend", "onnx", "--seconds", "1", *arguments])


def test_the_report_has_both_runs(run, tmp_path):
    assert run("--report", "new.json", "--plot", "new.png") == 0
    report = json.loads((tmp_path / "new.json").read_text())
    assert (report["version"], report["hop_ms"], report["paced"]["hops"]) == (1, 5, 200)
    for figures in (report["flat_out"], report["paced"]):
        assert figures["p50_ms"] < figures["p99_ms"] <= figures["p999_ms"] <= figures["max_ms"]
        assert figures["real_time_factor"] == pytest.approx(0.2, rel=0.02)
    assert (tmp_path / "new.png").stat().st_size > 5000


def test_a_30_percent_slowdown_fails_and_an_unchanged_build_on_a_busy_machine_passes(run, machine, capsys):
    machine.busy = range(1300, 2400)  # the whole of the second command's first attempt
    assert run("--report", "old.json") == 0
    assert run("--baseline", "old.json") == 0
    machine.hop_ms *= 1.3
    assert run("--baseline", "old.json") == 3
    assert "% more than" in capsys.readouterr().err


def test_only_a_stated_budget_fails_a_run(run, machine, tmp_path):
    assert (run("--budget-ms", "1.5"), run("--budget-ms", "1")) == (0, 3)
    machine.hop_ms = 7
    assert run("--report", "slow.json") == 0
    assert json.loads((tmp_path / "slow.json").read_text())["paced"]["missed_deadlines"] == 200


def test_waits_for_other_programs_miss_only_a_strict_budget_and_the_models_own_spikes_miss_any(run, machine, capsys):
    machine.preempted = 0.2
    assert (run("--budget-ms", "2"), run("--budget-ms", "2", "--strict")) == (0, 3)
    assert "the machine is busy" in capsys.readouterr().err
    machine.spike = 0.05
    assert run("--budget-ms", "2") == 3


def test_a_path_is_timed_at_its_own_rates_and_hop(run, step_file, capsys):
    assert run("--model", str(step_file("second.onnx", rate=32000)), "--input-rate", "8000", "--hop", "160") == 0
    assert "latency: hop 20 + delay 1.72 +" in capsys.readouterr().out


def test_a_baseline_of_other_work_is_refused(run, tmp_path, capsys):
    run("--streams", "2", "--report", "batch.json")
    (tmp_path / "list.json").write_text("[]")
    assert [run("--baseline", name) for name in ("batch.json", "list.json", "absent.json")] == [1, 1, 1]
    assert "its streams is 2, not 1" in capsys.readouterr().err


def test_the_pytest_helper(machine):
    model = running(guided=True)
    assert assert_latency(model, budget_ms=2, seconds=0.2)["paced"]["hops"] == 40
    with pytest.raises(AssertionError, match=r"repeater: p99 is 1\.\d+ ms flat out, over the budget of 0\.5 ms"):
        assert_latency(model, budget_ms=0.5, seconds=0.2)
    with pytest.raises(BweError, match="nothing to assert"):
        assert_latency(model)

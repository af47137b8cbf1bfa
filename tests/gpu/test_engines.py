"""Every bundled model at every precision on the local GPU: parity over 1,000 hops, and latency."""

import shlex
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from time import perf_counter_ns

import pytest
import soundfile

import bwe
from bwe import audio
from bwe.calibration.conversion import LIMITS_DB, PRECISIONS, convert
from bwe.calibration.feeds import Feeder
from bwe.calibration.streaming import Reference
from bwe.cli import export, run
from bwe.export.check import snr_db
from bwe.export.pipeline import source_graph
from bwe.runtime.stats import LatencyStats
from bwe.runtime.tensorrt import NoTensorRTError, TensorRTBackend, import_tensorrt
from bwe.store.sources import BUNDLED
from bwe.targets.tensorrt import build_engine
from bwe.targets.tensorrt.check import stream_session

pytestmark = pytest.mark.gpu

HOPS = 1000


@pytest.fixture
def target(device):
    try:
        return import_tensorrt()[0]
    except NoTensorRTError as error:
        pytest.skip(str(error))


def test_the_two_commands_match_the_cpu_and_polygraphy_passes_the_plan(target, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    recording = audio.read(audio.SAMPLE, 16000)[0][:, 0]
    soundfile.write("in.wav", recording, 16000, "FLOAT")
    assert export.main(["--model", "ubgan_blind", "--precision", "fp16", "--polygraphy"]) == 0
    _, *arguments = shlex.split(capsys.readouterr().out.partition("to check it: ")[2].splitlines()[0])
    assert run.main_trt(["ubgan_blind.fp16.plan", "in.wav", "-o", "out.wav"]) == 0
    with bwe.load("ubgan_blind", "onnx", "fp32") as model:
        assert snr_db(model.extend(recording), soundfile.read("out.wav")[0]) >= 40
    monkeypatch.setenv("POLYGRAPHY_USE_TENSORRT_RTX", str(int(target == "rtx")))
    arguments[1:3] = "ubgan_blind.fp16.plan", "--model-type", "engine", "--trt"
    subprocess.run([Path(sys.executable).with_name("polygraphy"), *arguments], check=True)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("name", BUNDLED)
def test_an_engine_matches_fp32(target, device, report, name, precision):
    source = source_graph(name)
    engine = build_engine(convert(source, precision), reference=source)
    if engine.error is None:
        pytest.skip(engine.not_run_because)

    reference = Reference.of(source, {"speech": Feeder(source).probes(HOPS)["speech"]})
    with closing(TensorRTBackend(engine.plan)) as backend:
        session, stats = backend.session(), LatencyStats()
        error = reference.error_of(lambda feed: stream_session(session, feed))
        for _ in range(HOPS):
            start = perf_counter_ns()
            session.step()
            stats.record(perf_counter_ns() - start)
    report(
        f"{name} {precision} on compute capability {device.capability}, {engine.builder}: {error.band_snr_db} dB band "
        f"SNR; a hop takes {stats.p50_ms:.3f} ms (p99 {stats.p99_ms:.3f}, max {stats.max_ms:.3f})"
    )
    assert error.band_snr_db >= LIMITS_DB[precision]
    assert session.captured or backend.captures_itself

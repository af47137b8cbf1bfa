"""Exported repositories in the real server, with the real client, on 127.0.0.1. The first run installs both."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import soundfile
from numpy.testing import assert_allclose

import bwe
from benchmarks import triton_server
from bwe.audio import resample
from bwe.export.pipeline import step_graph
from bwe.targets.triton import write_repository
from tests.speech import speech
from tests.targets.triton.graphs import mixer, mixer_hop
from tests.test_docs import ROOT, blocks

pytestmark = pytest.mark.full

CALLS, IDLE_SECONDS = 32, 2
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F"}  # 127.0.0.1, as the kernel lists it for IPv4 and IPv6


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_repository(step_graph("fullband"), folder, slots=8)
    write_repository(step_graph("ubgan_guided"), folder, slots=CALLS)
    write_repository(mixer(4), folder, "onnx")
    # Settings of one's own, kept as the manual advises. The mixer's 8 slots are in two processes.
    for config in folder.glob("*/config.pbtxt"):
        text = re.sub(r"(idle_microseconds:) \d+", rf"\1 {IDLE_SECONDS * 10**6}", config.read_text())
        (config.parent / "configs").mkdir()
        instances = 2 if config.parent.name == "mixer" else 1
        (config.parent / "configs/mine.pbtxt").write_text(text.replace("count: 1", f"count: {instances}"))
    return folder


@pytest.fixture(scope="module")
def server(repository):
    with triton_server.serving(repository, "--model-config-name=mine") as running:
        yield running


def request(call, inputs, *, start=False, end=False, pause=0, parameters=None):
    options = {"sequence_id": call, "sequence_start": start, "sequence_end": end, "parameters": parameters}
    return {"inputs": inputs, "options": options, "pause": pause}


def ask(server, model, calls):
    command = [triton_server.PYTHON, Path(__file__).with_name("client.py"), server.address, model]
    text = json.dumps(calls, default=lambda array: [array.dtype.name, array.tolist()])
    return json.loads(subprocess.run(command, input=text, text=True, stdout=subprocess.PIPE, check=True).stdout)


def hops_of(name, rng, count):
    if name == "mixer":
        return [mixer_hop(rng) for _ in range(count)]
    rate, hop = {"fullband": (48000, 480), "ubgan_guided": (16000, 320)}[name]
    narrow = resample(speech(8000, 4), 8000, rate)
    start = rng.integers(rate // 2, len(narrow) - count * hop)
    hops = [{"audio": audio} for audio in narrow[start : start + count * hop].reshape(count, 1, 1, hop)]
    return hops if name == "fullband" else [x | {"side_info": rng.integers(-1, 16, (1, 1), np.int32)} for x in hops]


def assert_solo(model, requests, answers):
    stream = model.stream()
    for sent, answer in zip(requests, answers, strict=True):
        if sent["options"]["sequence_start"]:
            stream = model.stream()
        inputs = {name: array.item() if array.size == 1 else array for name, array in sent["inputs"].items()}
        expected = stream.step((sent["options"]["parameters"] or {}) | inputs)
        assert isinstance(answer, dict), answer
        for name, values in (expected if isinstance(expected, dict) else {"audio_out": expected}).items():
            assert_allclose(np.ravel(answer[name]), values.ravel(), rtol=1e-5, atol=2e-5)


@pytest.fixture
def alone(repository, tmp_path):
    onnx.save(mixer(), tmp_path / "mixer.onnx")
    return lambda name: bwe.load(tmp_path / "mixer.onnx" if name == "mixer" else repository / name / "1/step.onnx")


@pytest.mark.parametrize("name", ["fullband", "ubgan_guided", "mixer"])
def test_interleaved_calls_that_start_end_and_time_out_equal_their_solo_runs(name, server, alone):
    """Every third call is dropped. Those are more than 8 slots can hold, so some must pass on a slot by timing out."""
    rng, model, calls = np.random.default_rng(0), alone(name), []
    for call in range(1, CALLS + 1):
        hops, requests = hops_of(name, rng, rng.integers(10, 30)), []
        for index, inputs in enumerate(hops):
            level = rng.uniform(-20, 6, (1, 1)).astype("f4") if model.has_added_db and rng.random() < 0.15 else None
            as_input = level is not None and call % 2
            requests.append(
                request(
                    call,
                    inputs | ({"added_db": level} if as_input else {}),
                    start=index == 0 or (call % 8 == 0 and index == 5),  # a few start again without ending
                    end=index == len(hops) - 1 and call % 3 > 0,
                    pause=rng.uniform(0, 0.02 if index else 0.3),
                    parameters=None if as_input or level is None else {"added_db": level.item()},
                )
            )
        calls.append(requests)
    calls[2].append(request(3, calls[2][0]["inputs"], pause=2 * IDLE_SECONDS))
    answers = ask(server, name, calls)
    calls[2].pop()
    assert "must specify the START flag" in answers[2].pop()
    for requests, answered in zip(calls, answers, strict=True):
        assert_solo(model, requests, answered)


def test_bad_requests_fail_alone_and_the_call_goes_on(server, alone):
    rng = np.random.default_rng(1)
    calls = [
        [request(100 + call, x, start=i == 0, end=i == 19) for i, x in enumerate(hops_of("fullband", rng, 20))]
        for call in range(4)
    ]
    good = calls[0][0]["inputs"]
    bad = {
        "audio holds NaN": request(100, {"audio": good["audio"] * np.nan}),
        "unexpected shape": request(100, {"audio": good["audio"][..., 1:]}),
        "from -100 to 20": request(100, good, parameters={"added_db": 30}),
        "must be a number": request(100, good, parameters={"added_db": "loud"}),
    }
    answers = ask(server, "fullband", [[*calls[0][:9], *bad.values(), *calls[0][9:]], *calls[1:]])
    for message in bad:
        assert message in answers[0].pop(9)
    for requests, answered in zip(calls, answers, strict=True):
        assert_solo(alone("fullband"), requests, answered)


def test_the_manuals_client_gives_the_whole_signal(server, tmp_path):
    ((_, _, code),) = [block for block in blocks(ROOT / "docs/triton.md") if block[1] == "python"]
    audio = resample(speech(16000, 1), 16000, 48000)[:-7]
    soundfile.write(tmp_path / "call48k.wav", audio, 48000, "FLOAT")
    code = code.replace("127.0.0.1:8001", server.address) + "np.save('wide.npy', wide)"
    subprocess.run([triton_server.PYTHON, "-c", code], cwd=tmp_path, check=True, env=os.environ | {"no_proxy": "*"})
    expected = bwe.load("fullband").extend(audio, added_db=-3)
    assert_allclose(np.load(tmp_path / "wide.npy"), expected, atol=2e-5)


@pytest.mark.skipif(np.__version__.startswith("1."), reason="needs an environment with NumPy 2")
def test_a_numpy_that_the_server_cannot_use_is_named(tmp_path):
    write_repository(mixer(), tmp_path, "onnx")
    with triton_server.serving(tmp_path, python=Path(sys.executable)) as server:
        ((answer,),) = ask(server, "mixer", [[request(1, mixer_hop(np.random.default_rng(0)), start=True, end=True)]])
    assert "pip install 'numpy<2'" in answer


def test_the_server_listens_on_the_loopback_address_alone(server):
    process = Path("/proc", str(server.pid))
    sockets = {link.readlink().name for link in (process / "fd").iterdir() if link.exists()}
    tables = [path for path in (process / "net/tcp", process / "net/tcp6") if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    listening = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert {host for host, _ in listening} <= LOOPBACK
    assert {str(int(port, 16)) for _, port in listening} == {server.address.split(":")[1]}

"""Exported repositories in the real server, with the real client, on 127.0.0.1. The first run installs both."""

import json
import os
import re
import subprocess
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

CALLS, IDLE_SECONDS = 32, 3
LOOPBACK = {"0100007F", "0000000000000000FFFF00000100007F"}  # 127.0.0.1, as the kernel lists it for IPv4 and IPv6


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("repository")
    write_repository(step_graph("fullband"), folder, slots=CALLS)
    write_repository(step_graph("ubgan_guided"), folder, slots=CALLS)
    write_repository(mixer(4), folder, "onnx")
    # Settings of one's own, kept as the manual advises.
    for name, seconds, instances in (
        ("fullband", IDLE_SECONDS, 1),
        ("ubgan_guided", IDLE_SECONDS, 1),
        ("mixer", 60, 2),
    ):
        text = re.sub(r"(idle_microseconds:) \d+", rf"\1 {seconds}000000", (folder / name / "config.pbtxt").read_text())
        (folder / name / "configs").mkdir()
        (folder / name / "configs/mine.pbtxt").write_text(text.replace("count: 1", f"count: {instances}"))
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


def random_call(call, name, rng, *, end=True):
    """It changes its level now and then, by parameter or by input. A few start again without ending."""
    hops, requests = hops_of(name, rng, rng.integers(8, 20)), []
    for index, inputs in enumerate(hops):
        level = {"added_db": rng.uniform(-20, 6)} if name != "ubgan_guided" and rng.random() < 0.15 else {}
        if call % 2:
            inputs, level = inputs | {key: np.array([[value]], "f4") for key, value in level.items()}, {}
        flags = {"start": index == 0 or (call % 8 == 0 and index == 5), "end": end and index == len(hops) - 1}
        requests.append(request(call, inputs, **flags, pause=rng.uniform(0, 0.05), parameters=level))
    return requests


@pytest.mark.parametrize("name", ["fullband", "ubgan_guided"])
def test_interleaved_calls_that_start_end_time_out_and_reuse_slots_equal_their_solo_runs(name, server, alone):
    """As many lines as slots, with three calls each. On every other line the second call falls silent and times out."""
    rng, lines = np.random.default_rng(0), []
    for line in range(1, CALLS + 1):
        first, second = random_call(line, name, rng), random_call(100 + line, name, rng, end=line % 2 == 0)
        too_late = request(100 + line, second[0]["inputs"], pause=2 * IDLE_SECONDS)
        lines.append([*first, *second, too_late, *random_call(200 + line, name, rng)])
    model = alone(name)
    for requests, answers in zip(lines, ask(server, name, lines), strict=True):
        (late,) = [index for index, sent in enumerate(requests) if sent["pause"] > IDLE_SECONDS]
        del requests[late]
        assert "must specify the START flag" in answers.pop(late)
        assert_solo(model, requests, answers)


def test_calls_wait_for_the_slots_of_two_instances(server, alone):
    rng, model = np.random.default_rng(0), alone("mixer")
    calls = [random_call(call, "mixer", rng) for call in range(1, CALLS + 1)]
    for requests, answers in zip(calls, ask(server, "mixer", calls), strict=True):
        assert_solo(model, requests, answers)


def test_bad_requests_fail_alone_and_the_call_goes_on(server, alone):
    rng = np.random.default_rng(1)
    calls = [
        [request(500 + call, x, start=i == 0, end=i == 19) for i, x in enumerate(hops_of("fullband", rng, 20))]
        for call in range(4)
    ]
    good = calls[0][0]["inputs"]
    bad = {
        "audio holds NaN": request(500, {"audio": good["audio"] * np.nan}),
        "unexpected shape": request(500, {"audio": good["audio"][..., 1:]}),
        "from -100 to 20": request(500, good, parameters={"added_db": 30}),
        "must be a number": request(500, good, parameters={"added_db": "loud"}),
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
    expected = bwe.load("fullband", precision="fp32").extend(audio, added_db=-3)
    assert_allclose(np.load(tmp_path / "wide.npy"), expected, atol=2e-5)


def test_a_numpy_that_the_server_cannot_use_is_named(tmp_path):
    triton_server.install()
    newer, packages = tmp_path / "newer", "lib/python3.12/site-packages"
    subprocess.run([triton_server.PYTHON, "-m", "venv", newer], check=True)
    subprocess.run([newer / "bin/pip", "install", "-q", "--no-compile", "numpy>=2"], check=True)
    (newer / packages / "rest.pth").write_text(f"{triton_server.ENVIRONMENT / packages}\n{ROOT}")
    write_repository(mixer(), models := tmp_path / "models", "onnx")
    with pytest.raises(RuntimeError, match="'numpy<2'"), triton_server.serving(models, python=newer / "bin/python"):
        pass


def test_the_server_listens_on_the_loopback_address_alone(server):
    process = Path("/proc", str(server.pid))
    sockets = {link.readlink().name for link in (process / "fd").iterdir() if link.exists()}
    tables = [path for path in (process / "net/tcp", process / "net/tcp6") if path.exists()]
    rows = [line.split() for path in tables for line in path.read_text().splitlines()[1:]]
    listening = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    assert {host for host, _ in listening} <= LOOPBACK
    assert {str(int(port, 16)) for _, port in listening} == {server.address.split(":")[1]}

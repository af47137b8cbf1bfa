"""bwe-run between real pipes."""

import io
import os
import select
import signal
import struct
import sys
import time
from functools import partial
from pathlib import Path
from subprocess import PIPE, Popen, run

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

from bwe import audio
from tests.runtime.graphs import DELAY, HOP, noise

PCM = (noise(1600) * 32768).astype("<i2")
RAW = ["--input-rate", "16000"]


@pytest.fixture
def command(step_file):
    return [Path(sys.executable).with_name("bwe-run"), "-", "--model", step_file(), "--backend", "onnx"]


def wav_header(size):
    file = io.BytesIO()
    soundfile.write(file, PCM, 16000, format="WAV")
    return file.getvalue()[:40] + struct.pack("<I", size)


def next_output(process, size):
    data = b""
    while len(data) < size:
        assert select.select([process.stdout], [], [], 60)[0], "the output is being held back"
        data += os.read(process.stdout.fileno(), size - len(data)) or pytest.fail("the output ended")
    return data


def test_between_two_ffmpeg_processes(command, tmp_path):
    ffmpeg = ["ffmpeg", "-v", "error", "-i"]
    with (
        Popen([*ffmpeg, audio.SAMPLE, "-f", "wav", "-"], stdout=PIPE) as source,
        Popen([*command, "-o", "-"], stdin=source.stdout, stdout=PIPE, stderr=PIPE) as widen,
    ):
        run([*ffmpeg, "-", tmp_path / "out.flac"], stdin=widen.stdout, check=True)
        assert b"p99" in widen.stderr.read()
    assert (source.returncode, widen.returncode) == (0, 0)
    assert_array_equal(audio.read(tmp_path / "out.flac")[0], audio.read(audio.SAMPLE)[0].repeat(2, axis=0))


@pytest.mark.parametrize("size", [None, 0, 0x7FFFF000, 0xFFFFFFFF, 2 * len(PCM)])
def test_each_hop_leaves_at_once_and_reads_may_split_a_sample(command, size):
    header, skip = (b"", 0) if size is None else (wav_header(size), 44)
    with Popen(command + (RAW if size is None else []), stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        data = PCM.tobytes() + b"\x7f"
        process.stdin.write(header + data[: 2 * HOP])
        output = next_output(process, skip + 4 * (HOP - DELAY))
        for piece in np.split(np.frombuffer(data[2 * HOP :], np.uint8), [1, 4, 165, 166]):
            process.stdin.write(piece)
            time.sleep(0.01)
        output += process.communicate()[0]
    assert process.returncode == 0
    assert_array_equal(np.frombuffer(output[skip:], "<i2"), PCM.repeat(2))


def test_float_stereo(command):
    stereo = noise((500, 2))
    done = run([*command, *RAW, "--format", "f32le", "--channels", "2"], input=stereo.tobytes(), capture_output=True)
    assert_array_equal(np.frombuffer(done.stdout, "<f4").reshape(-1, 2), stereo.repeat(2, axis=0))


def test_a_reader_that_closes_ends_the_run_quietly(command):
    with Path("/dev/zero").open("rb") as zeros, Popen(command + RAW, stdin=zeros, stdout=PIPE, stderr=PIPE) as process:
        next_output(process, 1000)
        process.stdout.close()
        messages = process.stderr.read()
    assert process.returncode == 0
    assert b"p99" in messages
    assert b"Error" not in messages


@pytest.mark.parametrize(("number", "name"), [(signal.SIGINT, "out.wav"), (signal.SIGTERM, "out.flac")])
def test_a_signal_finishes_and_keeps_a_recording(command, tmp_path, number, name):
    folder = tmp_path / "recordings"
    folder.mkdir()
    interruptible = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with Popen(
        [*command, "-o", folder / name], stdin=PIPE, stdout=PIPE, bufsize=0, preexec_fn=interruptible
    ) as process:
        process.stdin.write(wav_header(0xFFFFFFFF) + PCM.tobytes())
        deadline = time.monotonic() + 60
        while not any(folder.iterdir()):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        process.stdin.write(PCM[:-3].tobytes())  # still in the pipe, and not a whole hop
        process.send_signal(number)
        assert process.wait(60) == 130
        assert b"wrote" in process.stdout.read()
    assert [path.name for path in folder.iterdir()] == [name]
    assert_array_equal(soundfile.read(folder / name, dtype="int16")[0], np.append(PCM, PCM[:-3]).repeat(2))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_idle_uses_no_cpu_and_a_signal_ends_it_with_a_summary(command):
    def ticks():
        return sum(map(int, Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()[11:13]))

    with Popen(command, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(wav_header(2 * len(PCM)) + PCM[:HOP].tobytes())
        next_output(process, 44 + 4 * (HOP - DELAY))
        before = ticks()
        time.sleep(0.5)
        assert ticks() - before <= 2
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 130
        assert b"p99" in process.stderr.read()


@pytest.mark.parametrize("law", ["mulaw", "alaw"])
def test_g711_goes_in_and_out_as_ffmpeg_codes_it(command, law, tmp_path):
    def decoded(data):
        ffmpeg = ["ffmpeg", "-v", "error", "-f", law, "-i", "-", "-f", "s16le", "-"]
        return np.frombuffer(run(ffmpeg, input=data, stdout=PIPE, check=True).stdout, "<i2")

    every_byte = bytes(range(256))
    widen = partial(run, input=every_byte, capture_output=True, check=True)
    command, expected = [*command, *RAW, "--format", law], decoded(every_byte).repeat(2)
    assert_array_equal(decoded(widen(command).stdout), expected)
    assert widen([*command, "--output-format", "s16le"]).stdout == expected.tobytes()
    widen([*command, "-o", tmp_path / "out.wav"])
    assert soundfile.info(tmp_path / "out.wav").subtype == "PCM_16"


def test_the_summary_states_the_delay_that_the_pipe_has(command):
    path = [*command, "--input-rate", "8000", "--rate", "48000", "--model", command[3]]
    with Popen(path, stdin=PIPE, stdout=PIPE, stderr=PIPE, bufsize=0) as process:
        process.stdin.write(PCM[:80].tobytes())
        next_output(process, 2 * (480 - 137))
        rest, summary = process.communicate()
    assert len(rest) == 2 * 137 and b"latency: hop 10 + delay 2.85 +" in summary

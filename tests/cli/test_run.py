import json
import os
import shutil
import signal
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal

import bwe
from bwe import audio
from bwe.cli.run import main, main_trt
from bwe.runtime import cuda
from bwe.widening import recordings
from tests.audio.making import coded, ffmpeg, zeroed
from tests.runtime.gpu_double import Gpu
from tests.runtime.graphs import noise, repeater

PCM = (noise((1001, 2)) * 32768).astype(np.int16)


@pytest.fixture
def run(step_file, tmp_path, monkeypatch):
    """Runs the command with the repeater, in a folder that holds only in.wav."""
    model = step_file()
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    soundfile.write("in.wav", PCM, 16000)
    return lambda *arguments: main([*arguments, "--model", str(model), "--backend", "onnx"])


def files(folder):
    return sorted(path.relative_to(folder / "work").as_posix() for path in (folder / "work").rglob("*.*"))


def test_each_channel_is_its_own_stream_and_the_summary_is_complete(run, capsys):
    assert run("in.wav", "-o", "out.wav") == 0
    wide, rate = soundfile.read("out.wav", dtype="int16")
    assert rate == 32000
    assert_array_equal(wide, PCM.repeat(2, axis=0))
    summary = capsys.readouterr().out
    for part in ("out.wav", "repeater", "onnx", "p50", "p99", "max", "5 ms budget", "hop 5 + delay 0.19 + p99"):
        assert part in summary


@pytest.mark.parametrize(
    ("given", "kept"),
    [("PCM_U8", "PCM_16"), ("ULAW", "PCM_16"), *((depth, depth) for depth in ("PCM_24", "PCM_32", "FLOAT", "DOUBLE"))],
)
def test_the_bit_depth_is_kept(run, given, kept):
    soundfile.write("in.wav", noise(500), 16000, given)
    run("in.wav", "-o", "out.wav")
    assert soundfile.info("out.wav").subtype == kept
    assert_allclose(soundfile.read("out.wav")[0], soundfile.read("in.wav")[0].repeat(2), atol=2**-31)


def test_other_rates_keep_pitch_and_duration(run, capsys):
    soundfile.write("in.wav", 0.5 * np.sin(2 * np.pi * 1000 / 44100 * np.arange(44100)), 44100)
    run("in.wav", "-o", "out.wav", "--rate", "48000")
    wide, rate = soundfile.read("out.wav")
    assert (len(wide), rate, np.abs(np.fft.rfft(wide)).argmax()) == (48000, 48000, 1000)
    assert "resampled to 16000 Hz" in capsys.readouterr().out


def test_clipped_samples_are_reported(run, capsys):
    soundfile.write("in.wav", np.int16([32767] * 8 + [-32767] * 8).repeat(2), 32000)
    run("in.wav")
    assert "samples clipped" in capsys.readouterr().out


def test_default_names_are_printed_and_replace_nothing(run, tmp_path, capsys):
    run("in.wav")
    run("in.wav")
    assert files(tmp_path) == ["in.wav", "in.wide-2.wav", "in.wide.wav"]
    assert "wrote in.wide-2.wav" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.wav", "cannot read absent.wav: No such file"),
        ("empty.wav", "empty.wav is not readable audio"),
        ("text.wav", "text.wav is not readable audio"),
        ("header.wav", "header.wav holds no audio"),
        ("nan.wav", "nan.wav holds NaN"),
        ("crowd.wav", "from 1 to 32 channels"),
        ("slow.wav", "from 1000 to 384000 Hz"),
        ("in.wav --rate 9999999", "from 1000 to 384000 Hz"),
        ("in.wav -o in.wav", "refusing to overwrite in.wav"),
        ("in.wav -o link.wav", "refusing to overwrite link.wav"),
        ("in.wav --report in.wav", "refusing to overwrite in.wav"),
        ("in.wav -o nowhere/out.wav", "no folder nowhere"),
        ("in.wav -o out.txt", "cannot tell the format"),
        ("in.wav --plot out.txt", "cannot tell the format"),
        ("in.wav --input-rate 8000", "states its own rate"),
        ("in.wav nan.wav -o out.wav", "need a folder"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_no_file(run, tmp_path, capsys, arguments, message):
    work = tmp_path / "work"
    (work / "empty.wav").touch()
    (work / "text.wav").write_text("These words are not audio, whatever the name says.")
    (work / "link.wav").symlink_to("in.wav")
    soundfile.write("header.wav", np.zeros(0), 16000)
    soundfile.write("nan.wav", np.append(np.zeros(50000), np.nan), 16000, "FLOAT")
    soundfile.write("crowd.wav", np.zeros((10, 33)), 16000)
    soundfile.write("slow.wav", np.zeros(10), 1)
    before = files(tmp_path)
    assert run(*arguments.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert files(tmp_path) == before
    assert_array_equal(soundfile.read("in.wav", dtype="int16")[0], PCM)


def test_an_interrupt_leaves_the_old_output(run, tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    (tmp_path / "work/out.wav").write_text("precious")
    monkeypatch.setattr("bwe.widening.chain.ChainStream.flush", interrupt)
    assert run("in.wav", "-o", "out.wav") == 130
    assert files(tmp_path) == ["in.wav", "out.wav"]
    assert (tmp_path / "work/out.wav").read_text() == "precious"


def test_a_recording_outlasts_any_number_of_interrupts(step_file, tmp_path):
    (out, into), handler = os.pipe(), signal.signal(signal.SIGINT, signal.default_int_handler)
    os.write(into, PCM.tobytes())
    widener = recordings.Widener([bwe.load(step_file(), "onnx")], raw_input=audio.Layout(16000, 2, "PCM_16"))
    result = widener.run(f"/dev/fd/{out}", tmp_path / "out.wav", lambda _: signal.raise_signal(signal.SIGINT))
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    os.close(out)
    os.close(into)
    assert result.interrupted
    assert_array_equal(soundfile.read(tmp_path / "out.wav", dtype="int16")[0], PCM.repeat(2, axis=0))


def test_a_folder_runs_past_a_bad_file_and_no_two_outputs_collide(run, tmp_path, capsys):
    calls = tmp_path / "work/calls"
    (calls / "día 2").mkdir(parents=True)
    for name in ("a.WAV", "a.aiff", "día 2/通話.flac"):
        soundfile.write(calls / name, PCM, 16000)
    (calls / "bad.wav").write_text("not audio")
    (calls / "notes.txt").write_text("left alone")
    assert run("calls", "-o", "wide", "--jobs", "3", "--report", "report.json") == 1
    outputs = [name for name in files(tmp_path) if name.startswith("wide/")]
    assert outputs == ["wide/a.wide-2.wav", "wide/a.wide.wav", "wide/día 2/通話.wide.flac"]
    for name in outputs:
        assert_array_equal(soundfile.read(name, dtype="int16")[0], PCM.repeat(2, axis=0))
    assert "1 of 4 recordings failed" in capsys.readouterr().err
    report = json.loads((tmp_path / "work/report.json").read_text())
    assert (len(report["files"]), report["failures"][0]["input"]) == (3, "calls/bad.wav")


def test_a_folder_run_takes_whatever_holds_audio_and_lists_the_rest(run, tmp_path, capsys):
    calls = tmp_path / "work/calls"
    calls.mkdir()
    for name, kind in {"memo.m4a": "a.m4a", "talk.webm": "a.webm", "nameless": "a.flac"}.items():
        (calls / name).write_bytes(coded(kind))
    ffmpeg("-f lavfi -i color=s=16x16:d=0.1 -c:v mpeg4", calls / "mute.mp4")
    for name in ("notes.txt", ".hidden.wav", "dump.raw", "old.wide.wav"):
        (calls / name).write_text("left alone")
    assert run("calls", "-o", "wide", "--report", "report.json") == 0
    assert sorted(path.name for path in Path("wide").iterdir()) == [
        f"{n}.wide.wav" for n in ("memo", "nameless", "talk")
    ]
    reasons = {
        "calls/.hidden.wav": "hidden",
        "calls/dump.raw": "raw PCM needs --input-rate",
        "calls/mute.mp4": "no readable audio",
        "calls/notes.txt": "no readable audio",
        "calls/old.wide.wav": "an earlier output",
    }
    listed = json.loads(Path("report.json").read_text())["passed_over"]
    assert {entry["input"]: entry["reason"] for entry in listed} == reasons
    assert {f"passed over {name}: {why}" for name, why in reasons.items()} < set(capsys.readouterr().out.splitlines())


def test_a_folder_of_raw_pcm(run):
    Path("a.raw").write_bytes(PCM[:, 0].tobytes())
    assert run(".", "--input-rate", "16000") == 0
    assert_array_equal(np.fromfile("a.wide.raw", "<i2"), PCM[:, 0].repeat(2))


def test_the_summary_and_the_report_say_what_an_input_lacks(run, capsys):
    Path("holed.ogg").write_bytes(zeroed(coded("a.ogg", "-page_duration 500000")))
    Path("half.wav").write_bytes(coded("a.wav")[:32044])
    assert run("holed.ogg", "half.wav", "in.wav", "--jobs", "1", "--report", "report.json") == 0
    entries = {entry["input"]: entry for entry in json.loads(Path("report.json").read_text())["files"]}
    holed, half, whole = (entries[name] for name in ("holed.ogg", "half.wav", "in.wav"))
    assert holed["seconds"] == pytest.approx(3, abs=0.02)
    assert 0.4 < holed["missing_seconds"] < 1.1
    assert (half["promised_seconds"], whole["promised_seconds"], whole["missing_seconds"]) == (3, None, 0)
    summary = capsys.readouterr().out
    assert f"holed.ogg is damaged: {holed['missing_seconds']:.2f} s are missing" in summary
    assert "half.wav ends after 1.00 s, but its header promises 3.00 s" in summary


@pytest.mark.parametrize("name", ["out.wav", "out.opus", "out.m4a"])
def test_a_voice_memo_keeps_its_title_and_needs_no_option(run, name):
    Path("memo.m4a").write_bytes(coded("a.m4a", "-metadata title=Memo"))
    assert run("memo.m4a", "-o", name) == 0
    with audio.AudioReader(name) as reader:
        assert reader.tags.text["title"] == "Memo"
        assert sum(map(len, reader.blocks())) / reader.rate == pytest.approx(3, abs=0.05)


def test_a_broadcast_wav_keeps_its_time_of_day(run):
    fields = "time_reference=576000000", "originator=Desk", "origination_date=2020-01-02", "description=Take"
    Path("take.wav").write_bytes(coded("a.wav", "-write_bext 1" + "".join(f" -metadata {field}" for field in fields)))
    assert run("take.wav", "-o", "out.wav") == 0
    chunk = Path("out.wav").read_bytes().partition(b"bext")[2][4:]
    assert (chunk[:5], chunk[256:261], chunk[320:330]) == (b"Take\0", b"Desk\0", b"2020-01-02")
    assert int.from_bytes(chunk[338:346], "little") == 10 * 3600 * 32000
    assert_array_equal(soundfile.read("out.wav")[0], soundfile.read("take.wav")[0].repeat(2))


def test_a_second_run_over_a_folder_leaves_earlier_outputs_out(run, tmp_path):
    run(".")
    run(".")
    assert files(tmp_path) == ["in.wav", "in.wide-2.wav", "in.wide.wav"]


def test_a_missed_budget_is_status_3_with_output_report_and_plot(run, tmp_path):
    assert run("in.wav", "--budget-ms", "0.000001", "--report", "run.json", "--plot", "run.png") == 3
    assert files(tmp_path) == ["in.wav", "in.wide.wav", "run.json", "run.png"]
    report = json.loads((tmp_path / "work/run.json").read_text())
    assert (report["version"], report["models"][0]["hops"], report["models"][0]["misses"]) == (2, 26, 26)
    assert (tmp_path / "work/run.png").read_bytes().startswith(b"\x89PNG")
    assert run("in.wav", "--budget-ms", "60000") == 0


def test_throughput_reports_no_latency(run, capsys):
    run("in.wav", "--throughput")
    assert "p99" not in capsys.readouterr().out


def test_memory_does_not_grow_with_length(step_file, tmp_path):
    widener, peaks = recordings.Widener([bwe.load(step_file(hop=4000), "onnx")], draw=True), []
    for seconds in (50, 500):
        soundfile.write(tmp_path / "in.wav", np.zeros(16000 * seconds, np.int16), 16000)
        tracemalloc.start()
        widener.run(tmp_path / "in.wav", tmp_path / "out.wav")
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]


def test_a_plan_and_a_recording_are_enough_for_tensorrt(tmp_path, monkeypatch, capsys):
    (tmp_path / "repeater.plan").write_bytes(Gpu(monkeypatch).plan(repeater()))
    soundfile.write(tmp_path / "in.wav", PCM, 16000)
    assert main_trt([str(tmp_path / "repeater.plan"), str(tmp_path / "in.wav")]) == 0
    assert_array_equal(soundfile.read(tmp_path / "in.wide.wav", dtype="int16")[0], PCM.repeat(2, axis=0))
    assert "on tensorrt" in capsys.readouterr().out


def test_with_no_gpu_tensorrt_gives_the_command_for_the_cpu(tmp_path, monkeypatch, capsys):
    def no_gpu(*arguments):
        raise cuda.NoGpuError("there is no GPU")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.fp32.plan").write_bytes(Gpu(monkeypatch).plan(repeater()))
    monkeypatch.setattr(cuda.Device, "__init__", no_gpu)
    shutil.copy(audio.SAMPLE, "my call.wav")
    assert main_trt(["own.fp32.plan", "my call.wav"]) == 1
    expected = "bwe-run-trt: there is no GPU; on the CPU, run: bwe-run 'my call.wav' --model own.fp32.onnx\n"
    assert capsys.readouterr().err == expected

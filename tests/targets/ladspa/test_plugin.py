"""The plugin, inside real hosts."""

import json
import os
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import pytest
import soundfile
from onnx import helper

import bwe
from bwe import audio
from bwe.cli.export import main
from bwe.contract import METADATA_KEY, Contract, Signal
from bwe.errors import BweError
from bwe.export.pipeline import step_graph
from bwe.targets.ladspa import write_plugin
from tests.targets.c.graphs import Builder, assert_close, speech_like
from tests.targets.hosting import echo, noise, processed, run, stepped, through_ffmpeg


@pytest.fixture(scope="module")
def plugin(tmp_path_factory):
    return write_plugin(echo(), tmp_path_factory.mktemp("plugin"))


@pytest.fixture(scope="module")
def fullband(tmp_path_factory):
    return write_plugin(step_graph("fullband"), tmp_path_factory.mktemp("fullband") / 'a "quoted" folder é')


@pytest.mark.parametrize("block", [1, 47, 1001])
def test_ffmpeg_gets_the_steps_at_any_block_size(plugin, block, tmp_path):
    output = through_ffmpeg(plugin.library, noise(3000), tmp_path, ":c=c0=0.5", block=block)
    assert_close(output, processed(echo(), noise(3000), plugin.delays[48000], 0.5))


def test_ffmpeg_reads_the_latency_and_gives_each_channel_a_stream(plugin, tmp_path):
    stereo = np.stack([noise(3000, seed) for seed in range(2)], axis=1)
    output = through_ffmpeg(plugin.library, stereo, tmp_path, ":latency=1")
    for given, made in zip(stereo.T, output.T, strict=True):
        assert_close(made, stepped(echo(), np.pad(given, (0, 5)))[5:3005])


def test_another_rate_is_refused_by_name(plugin, tmp_path):
    with pytest.raises(AssertionError, match=r"bwe_echo runs at .*48000.* Hz, and not at 96000"):
        through_ffmpeg(plugin.library, noise(100), tmp_path, rate=96000)


def test_it_exports_one_symbol_so_that_plugins_share_a_host(plugin):
    assert run("nm", "-D", "--defined-only", "-j", plugin.library).stdout.split() == ["ladspa_descriptor"]


def test_what_cannot_be_a_plugin_is_refused_before_anything_is_written(tmp_path, capsys):
    with pytest.raises(BweError, match="goes from 8000 to 48000 Hz"):
        write_plugin(echo(8), tmp_path)
    model = speech_like()
    model.metadata_props[0].value = model.metadata_props[0].value.replace("16000", "null")
    (tmp_path / "model.onnx").write_bytes(model.SerializeToString())
    assert main(["--model", str(tmp_path / "model.onnx"), "--target", "ladspa", "-o", str(tmp_path / "out")]) == 1
    assert "needs one stream of audio" in capsys.readouterr().err and not (tmp_path / "out").exists()


def test_a_library_of_the_user_is_never_replaced(plugin, tmp_path):
    (tmp_path / "bwe_echo.so").write_bytes(b"mine")
    with pytest.raises(BweError, match="was not written by bwe-export"):
        write_plugin(echo(), tmp_path)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"mine"]


@pytest.mark.full
@pytest.mark.parametrize("block", [1, 61, 1001])
def test_gstreamer_gets_the_steps_at_any_block_size(plugin, block, tmp_path):
    noise(3003).tofile(tmp_path / "in")
    pipeline = f"""filesrc location=in ! rawaudioparse pcm-format=f32le sample-rate=48000 num-channels=1
        ! audiobuffersplit output-buffer-duration={block}/48000 ! ladspa-bwe-echo-so-bwe-echo level=0.5
        ! filesink location=out"""
    variables = {"LADSPA_PATH": str(plugin.library.parent), "GST_REGISTRY": str(plugin.library.with_name("registry"))}
    run("gst-launch-1.0", *pipeline.split(), cwd=tmp_path, env=os.environ | variables)
    assert_close(np.fromfile(tmp_path / "out", np.float32), processed(echo(), noise(3003), plugin.delays[48000], 0.5))


@pytest.mark.full
@pytest.mark.parametrize("rate", [48000, 44100])
def test_fullband_in_ffmpeg_adds_what_it_adds_in_python(fullband, rate, tmp_path):
    speech = audio.read(audio.SAMPLE, rate)[0][:96001, 0]
    output = through_ffmpeg(fullband.library, speech, tmp_path, ":latency=1:c=c0=-3", rate)
    expected = bwe.load("fullband", precision="fp32", input_rate=rate, output_rate=rate).extend(speech, added_db=-3)
    assert_close(output - speech, expected - speech, 60)


def test_44100_is_served_with_each_port_in_its_place(tmp_path):
    b = Builder()
    level, given = b.input(1, 1, name="level"), b.input(1, 1, 240, name="audio")
    b.output(b.Mul(given, level), "audio_out")
    model, signal = b.model(), Signal(2, 240, rate=48000)
    contract = Contract({"level": Signal(None, 0), "audio": signal}, {"audio_out": signal}, "gain")
    helper.set_model_props(model, {METADATA_KEY: contract.to_json()})
    tone = np.sin(np.arange(4410) / 3, dtype=np.float32) * np.hanning(4410).astype(np.float32)
    output = through_ffmpeg(write_plugin(model, tmp_path).library, tone, tmp_path, ":latency=1:c=c0=0.5", 44100)
    assert_close(output, tone / 2, 40)


PRIVATE_PIPEWIRE = """
context.properties = { core.daemon = true core.name = pipewire-0 support.dbus = false default.clock.rate = %d
                       default.clock.quantum = 2048 default.clock.min-quantum = 2048 }
context.spa-libs = { audio.convert.* = audioconvert/libspa-audioconvert support.* = support/libspa-support }
context.modules = [ %s ]
context.objects = [ { factory = spa-node-factory
                      args = { factory.name = support.node.driver node.name = clock priority.driver = 1 } } ]
"""
MODULES = ["protocol-native", "spa-node-factory", "client-node", "access", "adapter", "link-factory", "metadata"]


@pytest.mark.full
@pytest.mark.parametrize("rate", [48000, 44100])
def test_pipewire_makes_an_output_of_it(fullband, rate, tmp_path):
    """A daemon of its own, with no devices. The test links the nodes, as a session manager would."""
    run("pipewire", "--version")
    modules = " ".join(f"{{ name = libpipewire-module-{name} }}" for name in MODULES)
    (tmp_path / "pipewire/pipewire.conf.d").mkdir(parents=True)
    (tmp_path / "pipewire/pipewire.conf").write_text(PRIVATE_PIPEWIRE % (rate, modules))
    (tmp_path / "pipewire/pipewire.conf.d/bwe.conf").write_bytes(fullband.pipewire.read_bytes())
    (tmp_path / "pipewire/client.conf").write_text(
        (PRIVATE_PIPEWIRE % (rate, modules)).replace("core.daemon = true", "").partition("context.objects")[0]
    )
    (tmp_path / "pipewire/client-rt.conf").symlink_to("client.conf")
    env = {"PATH": os.environ["PATH"], "XDG_CONFIG_HOME": str(tmp_path), "XDG_RUNTIME_DIR": str(tmp_path)}
    speech = audio.read(audio.SAMPLE, rate)[0][: 3 * rate]
    soundfile.write(tmp_path / "in.wav", np.hstack([speech, 0 * speech]), rate, "FLOAT")

    def wait_for(*command, is_ready=lambda output: "{" in output):
        deadline = time.monotonic() + 20
        while (result := run(*command, status=None, env=env)).returncode or not is_ready(result.stdout):
            assert time.monotonic() < deadline, result.stderr
            time.sleep(0.1)
        return result.stdout

    def ports_of(name, side):
        listing = wait_for("pw-link", side, is_ready=lambda output: output.count(f"{name}:") == 2)
        return sorted(port for port in listing.split() if port.startswith(f"{name}:"))

    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command, cwd=tmp_path, env=env))
            stack.callback(process.terminate)
            return process

        start("pipewire")
        sink = json.loads(wait_for("pw-dump", "bwe_fullband"))[0]
        assert sink["info"]["props"]["media.class"] == "Audio/Sink"
        start("pw-record", "--target=0", "--format=f32", f"--rate={rate}", "-P", "{ node.name = ears }", "out.wav")
        player = start("pw-play", "--target=0", "-P", "{ node.name = mouth }", "in.wav")
        for source, target in (("bwe_fullband_playback", "ears"), ("mouth", "bwe_fullband")):
            for name, direction in ((source, "Output"), (target, "Input")):
                format = (
                    f"mediaType: audio, mediaSubtype: raw, format: F32P, rate: {rate}, channels: 2, position: [FL, FR]"
                )
                node = json.loads(wait_for("pw-dump", name))[0]["id"]
                ports = f"{{ direction: {direction}, mode: dsp, format: {{ {format} }} }}"
                run("pw-cli", "set-param", node, "PortConfig", ports, env=env)
            outputs, inputs = ports_of(source, "--output"), ports_of(target, "--input")
            for pair in zip(outputs, inputs, strict=True):
                run("pw-link", *pair, env=env)
        player.wait(30)

    left, right = soundfile.read(tmp_path / "out.wav")[0].T

    def high_share(samples):
        powers = np.abs(np.fft.rfft(samples * np.hanning(len(samples)))) ** 2
        return powers[np.fft.rfftfreq(len(samples), 1 / rate) > 9000].sum() / powers.sum()

    assert high_share(left) > 1e-4 > 1e4 * high_share(speech[:, 0])
    assert np.sum(left**2) == pytest.approx(np.sum(speech**2), rel=0.2) and np.abs(right).max() < 1e-4

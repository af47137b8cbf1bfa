"""The choice of models, and chains of them, mostly with stand-ins."""

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import bwe
from bwe import audio
from bwe.cli.run import main
from bwe.store import sources
from tests.runtime.graphs import noise, running
from tests.speech import snr_db


def stand_in(name, *options):
    model = running(rate={name: rate for rate, name in sources.NARROW.items()}.get(name, 48000))
    model.name, model.output_rate = name, 16000 if name in sources.NARROW.values() else 48000
    return model


@pytest.mark.parametrize(
    ("rate", "bandwidth", "asked", "names", "written"),
    [
        (2000, None, None, ["streamwsr_2k", "fullband"], 32000),
        (3000, None, None, ["streamwsr_4k", "fullband"], 32000),
        (6000, None, None, ["streamwsr_8k", "fullband"], 32000),
        (4000, None, 16000, ["streamwsr_4k"], 16000),
        (8000, None, 16000, ["fullband"], 16000),
        (11025, None, None, ["fullband"], 32000),
        (16000, 900, None, ["streamwsr_2k", "fullband"], 32000),
        (44100, 4000, None, ["fullband"], 44100),
        (96000, None, None, ["fullband"], 96000),
    ],
)
def test_the_rate_decides_the_models_and_the_output(rate, bandwidth, asked, names, written):
    chain = bwe.Chain.choose(rate, bandwidth, asked, load=stand_in)
    assert ([model.name for model in chain.models], chain.output_rate) == (names, written)


@pytest.mark.parametrize("length", [1, 2, 1000, 4411])
@pytest.mark.parametrize(("rate", "written"), [(44100, 44100), (11025, 32000), (8000, 48000)])
def test_a_resampling_chain_keeps_the_duration_whatever_the_chunks(rate, written, length):
    stream, signal = bwe.Chain([running(rate=8000), running()], rate, written).stream(), noise(length)
    whole = stream.flush(signal)
    assert len(whole) == -(-length * written // rate)
    assert_array_equal(np.concatenate([*map(stream.process, np.array_split(signal, 7)), stream.flush()]), whole)


def test_loaded_models_run_as_one_graph_where_they_can(step_file):
    models = [bwe.load(step_file(f"{rate}.onnx", rate=rate), "onnx") for rate in (8000, 16000)]
    joined, apart = (bwe.Chain(models, rate, 48000) for rate in (44100, 11025))
    assert (joined.models, joined.names, len(joined.running), apart.running) == (models, ["repeater"] * 2, 1, models)
    whole = bwe.load(
        [step_file(f"{rate}.onnx", rate=rate) for rate in (8000, 16000)], "onnx", input_rate=44100, output_rate=48000
    )
    assert_array_equal(joined.stream().flush(noise(999)), whole.extend(noise(999)))
    assert joined.delay_ms == whole.delay_ms
    assert apart.delay_ms == pytest.approx(4 + 3 / 8 + 3 / 16 + 1)


def test_a_resampling_chain_is_aligned():
    given = (audio.resample(noise(1000), 10000, 44100) * np.hanning(4410)).astype(np.float32)
    expected = audio.resample(audio.resample(given, 44100, 16000).repeat(2), 32000, 44100)
    found = bwe.Chain([running()], 44100, 44100).stream().flush(given)
    # The two resamplers differ in the top tenth of the band, where the repeater's images lie.
    assert snr_db(*(audio.resample(signal, 44100, 24000) for signal in (expected, found))) > 80


@pytest.mark.parametrize("rate", [8000, 11025, 16000, 44100])
def test_the_default_chain_holds_back_less_than_two_hops(rate):
    chain = bwe.Chain.choose(rate)
    stream, step = chain.stream(), rate // 1000
    given = np.cumsum([len(stream.process(chunk)) for chunk in noise(300 * step).reshape(-1, step)])
    assert max(np.arange(1, 301) * step / rate - given / chain.output_rate) < 0.02


@pytest.mark.parametrize("rate", [8000, 44100, 48000])
def test_each_channel_is_widened_alike_by_command_and_function(rate, tmp_path, capsys):
    channels = [audio.resample(audio.read(audio.SAMPLE, low)[0][: 2 * low], low, rate) for low in (8000, 16000)]
    soundfile.write(tmp_path / "in.wav", given := np.hstack(channels).astype(np.float32), rate, "FLOAT")
    assert main([str(tmp_path / "in.wav"), "--added-db", "-3"]) == 0
    said = capsys.readouterr().out
    assert "Hz, fullband" in said and ("resampled to 48000 Hz" in said) == (rate == 8000)
    wide, written = bwe.widen(given, rate, added_db=-3)
    assert (wide.shape, written) == ((2 * written, 2), max(rate, 32000))
    assert_array_equal(audio.read(tmp_path / "in.wide.wav")[0], wide)
    assert_array_equal(bwe.widen(given[:, 1], rate, added_db=-3)[0], wide[:, 1])
    assert not np.array_equal(bwe.widen(given, rate)[0], wide)


@pytest.mark.parametrize("rate", [32000, 44100, 48000, 96000])
def test_at_the_inputs_own_rate_the_signal_is_not_resampled(rate):
    given = noise(rate + 7)  # white, so a resampler's roll-off would cost it far more
    stream = bwe.Chain.choose(rate).stream(added_db=-100)
    whole = stream.flush(given)
    assert snr_db(given, whole) > 100
    assert_array_equal(np.concatenate([*map(stream.process, np.array_split(given, 77)), stream.flush()]), whole)


@pytest.mark.parametrize("length", [0, 1, 4800])
@pytest.mark.parametrize("rate", [44100, 48000])
def test_silence_stays_silent(rate, length):
    assert_array_equal(bwe.widen(np.zeros(length, np.int16), rate)[0], np.zeros(length))


def test_channels_first_is_refused():
    with pytest.raises(bwe.BweError, match=r"shape \[2, 500\]"):
        bwe.widen(noise((2, 500)), 16000)


def test_a_model_that_does_not_play_audio_is_refused():
    with pytest.raises(bwe.BweError, match="--input-rate"):
        bwe.Chain([running(rate=None)], 16000)

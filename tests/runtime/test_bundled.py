"""The bundled models, as users run them."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_array_equal

import bwe
from bwe import audio
from bwe.cli import encode, run
from bwe.data.codecs import find_codec
from bwe.export.reading import read_model
from bwe.runtime import model as model_module
from bwe.runtime.onnx import inference_session
from bwe.store import sources
from tests.runtime.graphs import noise
from tests.runtime.test_stream import in_chunks
from tests.speech import snr_db, speech

BLIND = ["fullband", "ubgan_blind", pytest.param("streamwsr_8k", marks=pytest.mark.full)]


@pytest.fixture(scope="module")
def original():
    """32 kHz speech under bursts of high band that nothing in the low band foretells."""
    wide = speech(32000, 4)
    hiss = noise(len(wide))
    hiss -= audio.resample(audio.resample(hiss, 32000, 18000), 18000, 32000)
    levels = np.random.default_rng(0).choice([0.002, 0.05], len(wide) // 2000).repeat(2000)
    return (wide + hiss * levels).astype(np.float32)


def test_the_sample_needs_no_file_and_keeps_its_band(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert run.main(["--sample"]) == 0
    assert f"fullband_16000to32000, {bwe.load('fullband').precision} on native" in capsys.readouterr().out
    (narrow, _), (wide, rate) = audio.read(audio.SAMPLE), audio.read("sample.wide.wav")
    assert (len(wide), rate) == (2 * len(narrow), 32000)
    assert snr_db(audio.resample(narrow, 16000, 12000), audio.resample(wide, 32000, 12000)) > 35


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n in ("fullband", "ubgan_blind") else pytest.mark.full) for n in sources.BUNDLED],
)
def test_both_cpu_backends_give_the_offline_output(name):
    models = [bwe.load(name, backend, "fp32") for backend in ("native", "onnx")]
    signal = speech(models[0].input_rate, 1)
    hops = len(signal) // models[0].hop_samples
    codes = np.random.default_rng(0).integers(-1, 16, hops, np.int32) if models[0].guided else None
    feed = {"audio": signal[None, None]} | ({} if codes is None else {"side_info": codes[None]})
    feed |= {"added_db": np.zeros((1, 1), np.float32)} if models[0].has_added_db else {}
    expected = inference_session(read_model(name).SerializeToString()).run(None, feed)[0].ravel()
    for model in models:
        result = model.extend(signal, codes)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        assert snr_db(expected, result) > 80


@pytest.mark.parametrize("name", BLIND)
def test_chunks_threads_and_batches_change_nothing(name):
    model = bwe.load(name)
    sine = (0.8 * np.sin(2 * np.pi * 220 / model.input_rate * np.arange(model.input_rate))).astype(np.float32)
    signals = [sine, speech(model.input_rate, 1)]
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda signal: in_chunks(model.stream(), signal, [1, 79, 0, 80, 81, 997]), signals))
    assert_array_equal(results, [model.extend(signal) for signal in signals])
    batch = model.batch(2)
    late = np.hstack([batch.step(hops) for hops in np.split(np.stack(signals), len(sine) // model.hop_samples, axis=1)])
    assert_array_equal(late[:, model.delay_samples :], np.stack(results)[:, : late.shape[1] - model.delay_samples])


@pytest.mark.parametrize("name", BLIND)
@pytest.mark.parametrize("precision", ["fp32", "int8"])
def test_silence_and_extremes_do_not_harm_what_follows(name, precision):
    model = bwe.load(name, precision=precision)
    rate, words = model.input_rate, speech(model.input_rate, 1)
    square = np.resize(np.float32([1, -1]).repeat(20), rate)
    stresses = [square, square * 9e4, np.full(rate, 1e-40, np.float32), np.zeros(4 * rate, np.float32)]
    result = model.extend(np.concatenate([words, *stresses, words]))
    assert np.isfinite(result).all()
    assert np.abs(result[-2 * model.output_rate : -3 * model.output_rate // 2]).max() < 2**-16
    # As long a silence, so that each ring of history has turned as far and rounds alike.
    calm = model.extend(np.pad(words, (8 * rate, 0)))
    assert snr_db(calm[-model.output_rate :], result[-model.output_rate :]) > 60


@pytest.mark.full
@pytest.mark.parametrize("name", ["fullband", "ubgan_blind", "streamwsr_8k"])
def test_minute_ten_equals_minute_one(name):
    model = bwe.load(name)
    loops = model.extend(np.tile(speech(model.input_rate, 1), 600)).reshape(600, -1)
    assert snr_db(loops[10], loops[-2]) > 80


@pytest.mark.full
def test_longer_hops_and_batched_graphs_agree_with_single_hops(monkeypatch):
    model, signal = bwe.load("ubgan_blind", "onnx"), speech(16000, 1.01)
    expected = model.extend(signal)
    monkeypatch.setattr(model_module, "BULK_FROM_SECONDS", 1)
    assert snr_db(expected, model.extend(signal)) > 90
    batch = model.batch(2)
    late = np.concatenate([batch.step(np.stack([hop, -hop]))[0] for hop in signal[:16000].reshape(50, -1)])
    assert snr_db(expected[: 32000 - model.delay_samples], late[model.delay_samples :]) > 90


@pytest.mark.full
def test_longer_hops_in_int8_differ_by_less_than_its_own_rounding(monkeypatch):
    model, signal = bwe.load("streamwsr_8k"), speech(8000, 2)
    expected, exact = model.extend(signal), bwe.load("streamwsr_8k", precision="fp32").extend(signal)
    monkeypatch.setattr(model_module, "BULK_FROM_SECONDS", 1)
    assert model.precision == "int8"
    assert snr_db(expected, model.extend(signal)) > snr_db(exact, expected) > 40


def test_a_live_call_equals_the_whole_signal(original):
    encoder, decoder = bwe.load(sources.ENCODER), bwe.load(sources.GUIDED)
    narrow, near, far = audio.resample(original, 32000, 16000), encoder.stream(), decoder.stream()
    pairs = zip(original.reshape(-1, 640), narrow.reshape(-1, 320), strict=True)
    live = np.concatenate([far.step(hop, side_info=near.step(wide)) for wide, hop in pairs])
    whole = decoder.extend(narrow, side_info=encoder.extend(original))
    assert_array_equal(live[decoder.delay_samples :], whole[: -decoder.delay_samples])


@pytest.mark.parametrize("buffer_ms", [0, 60])
def test_codes_follow_real_opus_with_its_lag_left_in(original, tmp_path, monkeypatch, capsys, buffer_ms):
    monkeypatch.chdir(tmp_path)
    opus = find_codec("opus:9")
    decoded = np.pad(opus.late(audio.resample(original, 32000, 16000)), (16 * buffer_ms, 640))
    lag = 2 * opus.lag_samples + 32 * buffer_ms
    soundfile.write("original.wav", original, 32000, "FLOAT")
    soundfile.write("decoded.wav", decoded, 16000, "FLOAT")

    assert encode.main(["original.wav", "-o", "call.side", "--codec-delay-ms", str(lag / 32)]) == 0
    codes = bwe.SideInfo.read("call.side").codes[:, 0]
    assert_array_equal(codes, bwe.load(sources.ENCODER).extend(np.pad(original, (lag, 0))))
    assert (tmp_path / "call.side").stat().st_size == 24 + -(-len(codes) // 2)
    assert len(codes) == np.ceil((len(original) + lag) / 32000 * 200 / 4)

    assert run.main(["decoded.wav", "--side-info", "call.side", "-o", "wide.wav"]) == 0
    assert_array_equal(audio.read("wide.wav")[0][:, 0], bwe.load(sources.GUIDED).extend(decoded, codes))

    soundfile.write("other.wav", decoded[:32000], 16000)
    assert run.main(["other.wav", "--side-info", "call.side"]) == 1
    assert "call.side is for audio of another length" in capsys.readouterr().err
    assert not (tmp_path / "other.wide.wav").exists()


def test_the_encoder_refuses_what_has_no_high_band(tmp_path, capsys):
    assert encode.main([str(audio.SAMPLE), "-o", str(tmp_path / "call.side")]) == 1
    assert "lacks the band" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_each_channel_of_a_48_khz_original_gets_its_own_codes(original, tmp_path):
    stereo = audio.resample(np.stack([original, original[::-1]], axis=1), 32000, 48000)
    soundfile.write(tmp_path / "original.wav", stereo, 48000, "FLOAT")
    assert encode.main([str(tmp_path / "original.wav"), "-o", str(tmp_path / "call.side")]) == 0
    expected = [bwe.load(sources.ENCODER).extend(channel) for channel in audio.resample(stereo, 48000, 32000).T]
    assert_array_equal(bwe.SideInfo.read(tmp_path / "call.side").codes.T, expected)

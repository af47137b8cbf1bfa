"""Models and resamplers as one step graph: with stand-ins at every rate, and with the bundled models at a few."""

import itertools
import math
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import bwe
from bwe.audio import resample
from bwe.calibration.conversion import describe
from bwe.contract import METADATA_KEY, Contract, Signal
from bwe.export.composition import compose
from bwe.export.pipeline import export_parts
from bwe.runtime.onnx import OnnxBackend
from bwe.runtime.route import RATES, Route
from bwe.runtime.side_info import SideInfo, weights_tag
from tests.runtime.graphs import noise, repeater, running
from tests.speech import snr_db, speech

NARROW = ["streamwsr_8k", "ubgan_blind"]


def amplifier(rate=48000, gain=1, only_adds=False):
    """A step graph with no state."""
    hop = rate // math.gcd(rate, 100)
    graph = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["" : 17]>
        amplifier (float[1, {hop}] x) => (float[1, {hop}] y) <float gain = {{{gain}}}> {{ y = Mul(x, gain) }}""")
    contract = Contract({"x": Signal(1, hop, 0, rate)}, {"y": Signal(1, hop, 0, rate)}, only_adds=only_adds)
    onnx.helper.set_model_props(graph, {METADATA_KEY: contract.to_json()})
    return graph


def joined(steps, input_rate=None, output_rate=None, hop=None):
    graph = compose(steps, Route.plan([Contract.of(step) for step in steps], input_rate, output_rate, hop))
    onnx.checker.check_model(graph, full_check=True)
    return bwe.Model(OnnxBackend(graph.SerializeToString()))


def stepped(model, audio):
    stream = model.stream()
    return np.concatenate([stream.step(hop) for hop in audio.reshape(-1, model.hop_samples)])


def tone(hz, rate):
    return np.sin(2 * np.pi * hz * np.arange(rate // 10) / rate).astype(np.float32)


def answer(model, hz):
    """For a steady tone: the complex gain, less the stated delay, and the level of all else that comes out, in dB."""
    rate = model.output_rate
    late = stepped(model, tone(hz, model.input_rate))[rate // 50 :]
    phase = 2 * np.pi * hz * (np.arange(rate // 50, rate // 10) - model.delay_samples) / rate
    basis = np.stack([np.sin(phase), np.cos(phase)], axis=1)
    gain = np.linalg.lstsq(basis, late, rcond=None)[0] * (hz < rate / 2)
    return complex(*gain), 10 * np.log10(2 * np.mean((late - basis @ gain) ** 2) + 1e-30)


def assert_clean(model, band_hz):
    for share in (0.03, 0.4, 0.7, 0.77, 0.8, 0.85):
        gain, rest_db = answer(model, share * band_hz)
        assert abs(20 * np.log10(abs(gain))) < 0.1 and abs(np.angle(gain)) < 1e-3 and rest_db < -60, (share, rest_db)


@pytest.mark.parametrize(("rate", "written"), list(itertools.permutations(RATES, 2)))
def test_a_filter_is_flat_and_clean_and_as_late_as_it_says(rate, written):
    model = joined([amplifier(written)], rate, written)
    assert_clean(model, min(rate, written) / 2)
    for hz in np.linspace(1.15 * written / 2, 0.85 * rate / 2, 5) if 1.15 * written < 0.85 * rate else ():
        assert answer(model, hz)[1] < -60


@pytest.mark.parametrize(("rate", "written"), list(itertools.product(RATES, RATES)))
def test_the_path_of_a_model_that_adds_keeps_its_budget_and_what_is_added_is_in_time(rate, written):
    model = joined([amplifier(gain=2, only_adds=True)], rate, written)
    assert model.delay_ms <= (0 if rate == written == 48000 else 3 if rate == 8000 else 2)
    gain, rest_db = answer(model, 0.4 * min(rate, written))
    assert abs(gain - 2) < 0.01 and rest_db < -54


@pytest.mark.parametrize("rate", [8000, 16000, 44100])
def test_two_filters_in_a_row_are_flat_too(rate):
    assert_clean(
        joined([amplifier(16000)], 48000, 48000) if rate == 16000 else joined([amplifier()], rate, rate), rate / 2
    )


@pytest.mark.parametrize("rate", [8000, 22050, 44100])
def test_at_equal_rates_the_given_signal_is_only_delayed(rate):
    model = joined([amplifier(only_adds=True)], rate, rate)
    assert model.contract.only_adds
    assert_array_equal(model.extend(noise(1001)), noise(1001))


def test_step_graphs_run_as_often_as_the_hop_needs_and_their_delays_add():
    model = joined([repeater(rate=8000, hop=40), repeater(hop=320, delay=5)], hop=320)
    assert (model.output_rate, model.output_hop_samples, model.delay_samples) == (32000, 1280, 12 + 10)
    assert_array_equal(model.extend(noise(1001)), noise(1001).repeat(4))


def test_side_information_keeps_its_file_its_pace_and_its_slack(tmp_path):
    model, alone = joined([repeater(guided=True)], output_rate=48000, hop=320), running(guided=True)
    codes, audio = np.arange(40, dtype=np.int32) % 16, noise(3200)
    SideInfo(codes[:34, None], weights_tag(alone.contract.weights)).write(tmp_path / "call.side")
    expected = joined([amplifier(32000)], output_rate=48000).extend(alone.extend(audio, codes[:34]))
    assert snr_db(expected[50:-50], model.extend(audio, tmp_path / "call.side")[50:-50]) > 100
    assert model.stream().step(np.zeros(320, np.float32), side_info=[0, 0, 9, 9])[-1] == pytest.approx(0.09, abs=1e-3)
    with pytest.raises(bwe.BweError, match="another length"):
        model.extend(audio, codes[:20])


@pytest.mark.parametrize(("rate", "written"), [(8000, 48000), (44100, 22050)])
def test_generated_c_and_a_batch_give_the_same(step_file, rate, written):
    path, audio = step_file(), noise(rate // 5)
    native, ort = (bwe.load(path, name, input_rate=rate, output_rate=written) for name in ("native", "onnx"))
    assert snr_db(ort.extend(audio), native.extend(audio)) > 110
    batch = native.batch(2)
    both = np.hstack([batch.step([hop, -hop]) for hop in audio.reshape(-1, native.hop_samples)])
    assert_allclose(both, [stepped(native, audio), -stepped(native, audio)], atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_rate": 11025}, "input rate cannot be 11025 Hz; the nearest that works is 8000"),
        ({"output_rate": 96000}, "nearest that works is 48000"),
        ({"output_rate": 8000.0}, "whole numbers 8000, 16000"),
        (
            {"input_rate": 8000, "hop": 400},
            r"nearest that works is 320, of 80, 160, 240, 320, 480 \(10, 20, 30, 40, 60",
        ),
        ({"input_rate": 22050, "hop": 220}, "nearest that works is 441, of 441, 882, 1323"),
        ({"hop": 0}, "nearest that works is 80"),
    ],
)
def test_other_rates_and_hops_are_refused_with_the_nearest(step_file, options, message):
    with pytest.raises(bwe.BweError, match=message):
        bwe.load(step_file(), **options)


def test_what_cannot_be_joined_is_refused(step_file, tmp_path):
    (tmp_path / "model.plan").touch()
    for models, message in [
        ([], "empty"),
        ([step_file("unrated.onnx", rate=None)], "no known rate"),
        ([step_file(), step_file("two.onnx", streams=2)], "different numbers of streams"),
        (
            [step_file("a.onnx", guided=True), step_file("b.onnx", guided=True, hop=160)],
            "two different inputs called side_info",
        ),
        ([tmp_path / "model.plan"], "give them to bwe-export"),
    ]:
        with pytest.raises(bwe.BweError, match=message):
            bwe.load(models, input_rate=8000)


def test_a_process_pool_maps_a_model_over_signals(step_file, monkeypatch):
    monkeypatch.chdir(step_file().parent)
    model, signals = (
        bwe.load("repeater.onnx", input_rate=8000, output_rate=48000),
        [noise(999, seed) for seed in range(3)],
    )
    monkeypatch.chdir("..")
    assert len(pickle.dumps(model)) < 1000
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        assert_array_equal(list(pool.map(model.extend, signals)), [model.extend(audio) for audio in signals])


def test_a_pickle_never_turns_into_another_model(step_file, tmp_path, monkeypatch):
    pickled = pickle.dumps(bwe.load(step_file(), "onnx"))
    step_file(delay=4)
    assert pickle.loads(pickled).delay_samples == 6
    monkeypatch.setenv("BWE_CACHE_DIR", str(tmp_path / "another machine"))
    with pytest.raises(bwe.BweError, match="has changed since it was loaded"):
        pickle.loads(pickled)
    with pytest.raises(bwe.BweError, match="cannot be pickled"):
        pickle.dumps(running())


def measured_delay(model, audio):
    late, given = stepped(model, audio), resample(audio, model.input_rate, model.output_rate)
    return signal.correlation_lags(len(late), len(given))[signal.correlate(late, given).argmax()]


@pytest.mark.parametrize(
    ("models", "rate", "written", "most_ms"),
    [
        ("fullband", 8000, 32000, 3),
        ("fullband", 16000, 32000, 2),
        pytest.param(NARROW, 8000, 48000, 10, marks=pytest.mark.full),
    ],
)
def test_the_stated_delay_is_the_measured_one(models, rate, written, most_ms):
    model = bwe.load(models, input_rate=rate, output_rate=written)
    assert measured_delay(model, speech(rate, 2)) == model.delay_samples and model.delay_ms <= most_ms


@pytest.mark.full
def test_a_chain_becomes_int8_by_its_models_calibrations(tmp_path):
    parts = export_parts(NARROW, output_rate=48000)
    assert [line.split(":")[0] for line in describe(parts.converted("int8")) if "against FP32" in line] == [
        "streamwsr_8k_hop160",
        "ubgan_blind",
    ]
    onnx.save(parts.graph, tmp_path / "chain.onnx")
    from_file, by_name = bwe.load(tmp_path / "chain.onnx", precision="int8"), bwe.load(NARROW, output_rate=48000)
    assert from_file.contract == by_name.contract and (by_name.precision, by_name.hop_ms) == ("int8", 20)
    assert snr_db(by_name.extend(speech(8000, 2)), from_file.extend(speech(8000, 2))) > 45


@pytest.mark.full
@pytest.mark.parametrize("backend", ["native", "onnx"])
def test_a_long_hop_and_a_batch_change_nothing(backend):
    short, long = (bwe.load("fullband", backend, input_rate=44100, output_rate=44100, hop=hop) for hop in (441, 1323))
    audio, batch = resample(speech(8000, 1.2), 8000, 44100), long.batch(2)
    both = np.hstack([batch.step({"audio": [hop, hop], "added_db": [0, -100]}) for hop in audio.reshape(-1, 1323)])
    assert snr_db(stepped(short, audio), both[0]) > 70
    assert snr_db(audio[: -long.delay_samples], both[1, long.delay_samples :]) > 100


@pytest.mark.full
def test_a_guided_call_works_between_other_rates():
    original = speech(32000, 2)
    codes = bwe.load("ubgan_guided_encoder").extend(original)
    sent = bwe.load("ubgan_guided_encoder", input_rate=48000).extend(resample(original, 32000, 48000))
    assert np.abs(sent - codes).mean() < 0.5
    decoder, given = bwe.load("ubgan_guided", output_rate=48000, hop=640), resample(original, 32000, 16000)
    alone = resample(bwe.load("ubgan_guided").extend(given, sent), 32000, 48000)
    assert snr_db(alone, decoder.extend(given, sent)) > 35

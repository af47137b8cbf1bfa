"""What `fullband` promises, held against the bundled weights as users run them."""

from itertools import pairwise

import numpy as np
import pytest
import soundfile
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import signal

import bwe
from bwe.audio import SAMPLE, read, resample
from bwe.data.narrowing import through_line
from bwe.evaluate import metrics
from bwe.evaluate.artefacts import Artefacts
from bwe.evaluate.cost import cost
from bwe.models import fullband_signals as signals
from tests import sounds
from tests.sounds import RATE
from tests.speech import SHARED, needs_shared, snr_db

TELEPHONE = "telephone+g711:mu"


@pytest.fixture(scope="module")
def model():
    return bwe.load("fullband")


@pytest.fixture(scope="module")
def words():
    """Real speech, which ends near 7 kHz."""
    return read(SAMPLE, RATE)[0][:, 0]


@pytest.fixture(scope="module")
def originals():
    """Real full-band speech, at 32 kHz."""
    return [soundfile.read(path, 320000, dtype="float32")[0] for path in sorted(SHARED.glob("speech/dev/*/*/*01.flac"))]


def through(audio, rate, codec="clean"):
    narrow = through_line(resample(audio.astype(np.float32), RATE, rate), rate, codec)
    return np.pad(resample(narrow, rate, RATE), (0, 48))[: len(audio)]


def cut(audio, hz):
    return signal.fftconvolve(audio, signal.firwin(1201, hz, window=("kaiser", 11), fs=RATE), "same").astype(np.float32)


def level_db(audio, low_hz=0, high_hz=RATE):
    hz = np.fft.rfftfreq(len(audio), 1 / RATE)
    spectrum = np.fft.rfft(audio * signal.windows.tukey(len(audio), 0.02))
    return 10 * np.log10(np.sum(np.abs(spectrum[(hz >= low_hz) & (hz < high_hz)]) ** 2) + 1e-30)


def kept_db(given, output, low_hz=0, high_hz=RATE):
    return level_db(given, low_hz, high_hz) - level_db(output - given, low_hz, high_hz)


def test_it_is_small_and_has_no_delay(model):
    assert (model.input_rate, model.output_rate, model.hop_samples, model.delay_samples) == (RATE, RATE, 480, 0)
    size = cost("fullband")
    assert size["parameters"] <= 400e3
    assert size["gmacs"] <= 0.06


def test_the_split_dft_equals_a_plain_one(words):
    window, centres = signals.skewed_hann(240, 144), signals.band_centres(32, 300, 16000, 4000)
    powers = signals.BandPowers(window, 240, 16, centres)(torch.from_numpy(words[:48000])[None, None, None])
    hz = (np.arange(192) + 0.5) * RATE / 384
    spectrum = np.exp(-2j * np.pi * np.outer(hz, np.arange(384)) / RATE) @ (words[36000 - 384 : 36000] * window)
    bands = signals.triangles(hz, centres)[:, :16]
    assert_allclose(powers[0, 149, :16], np.abs(spectrum) ** 2 @ bands / bands.sum(0) / np.sum(window**2), rtol=1e-2)


def test_the_folded_synthesis_equals_a_plain_one():
    bins, spectrum = np.arange(24, 200), np.random.default_rng(0).standard_normal((5, 176))
    frames = spectrum @ signals.cosine_frames(bins)
    expected = frames[:, :240].ravel() + np.r_[np.zeros(240), frames[:-1, 240:].ravel()]
    assert_allclose(signals.Synthesis(bins)(torch.tensor(spectrum[None]).float())[0, 0], expected, atol=1e-5)


@pytest.mark.parametrize("hz", [2750, 3400, 4000, 4700, 5500])
def test_any_cut_off_is_filled_and_what_lies_below_it_stays(model, words, hz):
    given = cut(words, hz)
    output = model.extend(given)
    assert kept_db(given, output, 0, 0.85 * hz) > 40
    assert level_db(output, 1.1 * hz, 6800) == pytest.approx(level_db(words, 1.1 * hz, 6800), abs=10)
    assert level_db(output, 16000, 19500) > level_db(words, 4000, 7500) - 40
    assert level_db(output, 20500) < level_db(output, 16000, 19500) - 30


def test_a_telephone_line_gets_its_bass_back_and_no_other_line_gets_any(model, words):
    given = through(words, 8000, TELEPHONE)
    output = model.extend(given)
    assert kept_db(given, output, 350, 0.85 * 3400) > 40
    assert level_db(output, 60, 230) == pytest.approx(level_db(words, 60, 230), abs=8)
    assert level_db(output, 60, 230) > level_db(given, 60, 230) + 15
    for rate in (8000, 16000):
        assert kept_db(through(words, rate), model.extend(through(words, rate)), 0, 350) > 50


def test_it_follows_a_change_of_bandwidth(model, words):
    narrow, middle = cut(words, 4000), len(words) // 2 + 100
    falling, rising = (np.r_[first[:middle], then[middle:]] for first, then in ((words, narrow), (narrow, words)))
    settled = slice(middle + RATE // 2, None)
    usual = level_db(model.extend(narrow)[settled], 4500, 7000)
    assert level_db(model.extend(falling)[settled], 4500, 7000) == pytest.approx(usual, abs=4)
    at_once = slice(middle + RATE // 50, middle + RATE // 2)
    assert kept_db(rising[at_once], model.extend(rising)[at_once], 0, 6800) > 40


@pytest.mark.parametrize("lowest_hz", [80, 200, 500])
@pytest.mark.parametrize("instrument", sounds.INSTRUMENTS)
def test_music_stays(model, instrument, lowest_hz):
    music = sounds.melody(instrument, lowest_hz).astype(np.float32)
    assert snr_db(music, model.extend(music)) > 40


@pytest.mark.parametrize(("rate", "codec"), [(8000, "clean"), (8000, TELEPHONE), (16000, "clean"), (16000, "opus:9")])
@pytest.mark.parametrize("slope", [0, 1, 2])
def test_steady_noise_and_pauses_get_10_db_less_than_they_hold(model, words, slope, rate, codec):
    noise = through(sounds.noise(3, slope), rate, codec)
    assert kept_db(noise, model.extend(noise)) > 10
    call = np.r_[words[: 3 * RATE], np.zeros(2 * RATE)] + 0.05 * sounds.noise(5, slope)
    call, pause = through(call, rate, codec), slice(round(3.1 * RATE), None)
    assert kept_db(call[pause], model.extend(call)[pause]) > 10


@pytest.mark.parametrize(("rate", "codec"), [(8000, "clean"), (8000, TELEPHONE), (16000, "clean")])
@pytest.mark.parametrize("sound", ["hum", "offset", "clipped", "chord", "dtmf"])
def test_other_sounds_give_no_burst(model, words, sound, rate, codec):
    time = np.arange(2 * RATE) / RATE
    audio = {
        "hum": sounds.tones(time, 50, 100, 150),
        "offset": words[: len(time)] + 0.2,
        "clipped": np.clip(30 * words[: len(time)], -1, 1),
        "chord": sounds.tones(time, 262, 330, 392, 784) * np.exp(-4 * (time % 0.5)),
        "dtmf": sounds.tones(time, 770, 1336) * (time % 0.2 < 0.1),
    }[sound]
    given = through(audio, rate, codec)
    assert kept_db(given, model.extend(given), 350 * (codec == TELEPHONE)) > (40 if sound == "dtmf" else 0)


def test_the_level_changes_nothing_else(model, words):
    given = through(words, 8000, TELEPHONE)
    assert snr_db(model.extend(given) - given, 32 * (model.extend(given / 32) - given / 32)) > 40


def test_the_added_level_turns_while_a_stream_runs(model, words):
    given = through(words, 8000, TELEPHONE)[: 4 * RATE]
    added, stream, parts = model.extend(given) - given, model.stream(added_db=6), []
    for index, hop in enumerate(given.reshape(-1, 480)):
        if index == 200:
            stream.added_db = -6
        parts.append(stream.step(hop) - hop)
    assert snr_db(added[: 2 * RATE] * 10**0.3, np.concatenate(parts[:200])) > 80
    assert snr_db(added[206 * 480 :] / 10**0.3, np.concatenate(parts[206:])) > 80
    stream.reset()
    assert stream.added_db == -6
    assert_array_equal(stream.flush(given), model.extend(given, added_db=-6))


def test_each_slot_of_a_batch_has_its_own_added_level(model, words):
    batch, hops = model.batch(2), words[:RATE].reshape(-1, 480)
    output = np.hstack([batch.step({"audio": [hop, hop], "added_db": [0, -6]}) for hop in hops])
    assert_array_equal(output, [model.extend(hops.ravel(), added_db=db) for db in (0, -6)])


@pytest.mark.parametrize("value", [21, -101, float("nan"), "loud", [1, 2]])
def test_a_wrong_added_level_is_refused(model, value):
    stream = model.stream(added_db=3)
    with pytest.raises(bwe.BweError, match="added"):
        stream.added_db = value
    assert stream.added_db == 3


def test_a_model_without_the_control_says_so():
    with pytest.raises(bwe.BweError, match="ubgan_blind has no control"):
        bwe.load("ubgan_blind").stream(added_db=-3)


@pytest.mark.parametrize("codec", ["clean", TELEPHONE])
def test_it_scores_over_resampling_on_the_sample(codec):
    original = read(SAMPLE)[0][:, 0]
    narrow = through_line(resample(original, 16000, 8000), 8000, codec)
    plain, wide = (
        audio[: len(original)] for audio in (resample(narrow, 8000, 16000), bwe.widen(narrow, 8000, 16000)[0])
    )
    assert metrics.lsd(original, wide, 16000) < 0.6 * metrics.lsd(original, plain, 16000)
    assert metrics.visqol(original, wide, 16000) > metrics.visqol(original, plain, 16000) + 0.1


@needs_shared
@pytest.mark.parametrize("hz", [2750, 4500, 6500, 9000, 12000])
def test_each_missing_band_comes_near_its_true_level(model, originals, hz):
    edges, errors = np.geomspace(1.1 * hz, 15000, 5), []
    for original in (resample(original, 32000, RATE) for original in originals):
        output = model.extend(given := cut(original, hz))
        assert kept_db(given, output, 0, 0.85 * hz) > 40
        errors.append([level_db(output, *band) - level_db(original, *band) for band in pairwise(edges)])
    assert np.abs(np.median(errors, axis=0)).max() < 10


@needs_shared
def test_full_band_speech_stays(originals):
    assert min(snr_db(original, bwe.widen(original, 32000)[0]) for original in originals) > 40


@needs_shared
@pytest.mark.parametrize("rate", [8000, 11025, 16000, 24000])
def test_there_is_no_tone_seam_or_hole(originals, rate):
    artefacts = Artefacts(32000, rate / 2)
    for original in originals:
        artefacts.add(original, bwe.widen(resample(original, 32000, rate), rate)[0])
    scores = artefacts.scores()
    assert scores["tone_db"] < 3 and scores["seam_db"] < 3 and scores["hole_db"] < 10, scores


@pytest.mark.parametrize(("rate", "codec"), [(8000, "clean"), (8000, TELEPHONE), (16000, "clean")])
def test_a_call_keeps_its_band_and_gets_what_the_model_alone_would_add(model, words, rate, codec):
    narrow = through_line(resample(words, RATE, rate), rate, codec)
    call, given = bwe.load("fullband", input_rate=rate, output_rate=RATE), resample(narrow, rate, RATE)
    output, alone, edge = call.extend(narrow), model.extend(given), 3400 if codec == TELEPHONE else rate / 2
    assert kept_db(given, output, 350, 0.85 * edge) > 40
    for band in pairwise(np.geomspace(0.6 * rate, 19000, 5)):
        assert level_db(output, *band) == pytest.approx(level_db(alone, *band), abs=3)
    assert level_db(call.extend(narrow, added_db=-6), 0.6 * rate) == pytest.approx(
        level_db(output, 0.6 * rate) - 6, abs=0.1
    )


@needs_shared
@pytest.mark.parametrize("rate", [8000, 16000])
def test_a_call_has_no_tone_seam_or_hole(originals, rate):
    call, artefacts = bwe.load("fullband", input_rate=rate, output_rate=RATE), Artefacts(32000, rate / 2)
    for original in originals:
        output = call.extend(resample(original, 32000, rate))
        # By the DFT, as a filter's roll-off below 16 kHz would count as a hole.
        artefacts.add(original, signal.resample(output, len(output) * 32000 // RATE))
    scores = artefacts.scores()
    assert scores["tone_db"] < 3 and scores["seam_db"] < 3 and scores["hole_db"] < 10, scores


@needs_shared
@pytest.mark.parametrize(("rate", "codec"), [(8000, "clean"), (8000, TELEPHONE), (16000, "clean")])
def test_real_pauses_get_10_db_less_than_they_hold(model, originals, rate, codec):
    """A pause is the quietest tenth of the original, less its rumble."""
    for original in (resample(original, 32000, RATE) for original in originals):
        original = original[: len(original) // 480 * 480]
        given, voice = through(original, rate, codec), original - cut(original, 100)
        voice, added, given = (np.sum(x.reshape(-1, 480) ** 2, 1) for x in (voice, model.extend(given) - given, given))
        around = np.convolve(voice, np.ones(9), "same")
        pause = around <= np.percentile(around, 10)
        assert added[pause].sum() < 0.1 * given[pause].sum()

import io

import numpy as np
import pytest
import soundfile

from bwe import audio
from bwe.audio.spectrum import Spectrogram, bandwidth_hz
from tests.runtime.graphs import noise


def speech(through, rate, subtype="PCM_16", gain=1.0, hiss=0.0):
    samples = audio.resample(audio.read(audio.SAMPLE, through)[0], through, rate)
    file = io.BytesIO()
    soundfile.write(file, samples * gain + hiss * noise(samples.shape), rate, subtype, format="WAV")
    return soundfile.read(io.BytesIO(file.getvalue()), dtype="float32", always_2d=True)[0]


@pytest.mark.parametrize("options", [{}, {"subtype": "ULAW"}, {"gain": 0.1}, {"hiss": 1e-3}], ids=str)
@pytest.mark.parametrize(("through", "rate", "low", "high"), [(8000, 16000, 3500, 4250), (16000, 44100, 5000, 8000)])
def test_narrow_speech_in_a_wide_file_measures_narrow(through, rate, low, high, options):
    assert low <= bandwidth_hz(np.array_split(speech(through, rate, **options), 7), rate) <= high


@pytest.mark.parametrize("gain", [1, 0.3, 0.1])
@pytest.mark.parametrize(("through", "rate"), [(8000, 16000), (8000, 44100), (16000, 48000)])
def test_the_rounding_noise_of_8_bits_is_not_a_band(through, rate, gain):
    narrow = speech(through, rate, "FLOAT", gain)
    with_pauses = np.concatenate([narrow, 0 * narrow[:rate]])
    assert bandwidth_hz([np.round(with_pauses * 128) / 128], rate) <= through / 2 + 250


def test_a_band_above_that_noise_counts():
    assert bandwidth_hz([speech(16000, 48000, "PCM_U8")], 48000) > 5000


def test_a_band_counts_if_it_is_brief_steady_or_in_one_channel():
    narrow = speech(8000, 48000)
    brief = np.concatenate([narrow] * 4 + [speech(16000, 48000)])
    tone = narrow + 0.01 * np.sin(2 * np.pi * 12100 / 48000 * np.arange(len(narrow)))[:, None]
    assert bandwidth_hz([brief], 48000) > 5000
    assert bandwidth_hz([tone], 48000) == 12250
    assert bandwidth_hz([np.hstack([narrow, noise(narrow.shape)])], 48000) == 24000


def test_silence_and_scraps_have_no_bandwidth():
    assert bandwidth_hz([np.zeros((16000, 1), np.float32)], 16000) is None
    assert bandwidth_hz([noise((10, 1))], 16000) is None


def test_a_long_spectrogram_keeps_its_size_and_its_time_axis():
    spectrogram = Spectrogram(1000)
    for block in (np.zeros((100_000, 1)), noise((100_000, 1))):
        spectrogram.add(block)
    image, seconds = spectrogram.image_db()
    assert image.shape[1] <= 2 * Spectrogram.COLUMNS
    assert seconds == pytest.approx(200, abs=0.3)
    assert (image.max(0) > -100).mean() == pytest.approx(0.5, abs=0.01)

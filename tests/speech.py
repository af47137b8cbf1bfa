"""Speech for tests: the bundled sample, with an upper band that follows its level."""

from pathlib import Path

import numpy as np
import pytest
import soundfile
from scipy import signal

from bwe.audio import SAMPLE, read

SHARED = Path(__file__).parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the outside data in ../shared")


def speech(rate, seconds=None, seed=0):
    audio = read(SAMPLE, rate)[0][: seconds and round(seconds * rate), 0]
    if rate < 16000:
        return audio
    envelope = signal.fftconvolve(np.abs(audio), np.hanning(rate // 50) / (rate / 100), "same")
    return (audio + 0.03 * envelope * np.random.default_rng(seed).standard_normal(len(audio))).astype(np.float32)


def write_corpus(folder, files=2, seconds=2):
    for index in range(files):
        path = folder / f"speaker {index}" / "take.flac"
        path.parent.mkdir(parents=True)
        soundfile.write(path, speech(32000, seconds, index), 32000)
    return folder


def snr_db(reference, other):
    assert reference.shape == other.shape
    return 10 * np.log10(np.sum(np.square(reference, dtype=float)) / (np.sum(np.square(reference - other)) + 1e-30))


def kept_db(given, output):
    """The SNR of a model's output against its input, below 85% of the input's Nyquist frequency."""
    given, made = (np.fft.rfft(x)[: int(0.425 * len(given))] / len(x) for x in (given, output))
    return 20 * np.log10(np.linalg.norm(given) / np.linalg.norm(given - made))

"""Making a model's input from full-band speech, the same way in training and evaluation."""

from __future__ import annotations

import numpy as np
from scipy import signal

from bwe.audio import TELEPHONE_HZ
from bwe.data.codecs import find_codec
from bwe.data.codecs.base import round_to_16_bits

TELEPHONE = "telephone+"


def check_line(spec: str, rate: int) -> None:
    """Raise now what `through_line` would raise later."""
    through_line(np.zeros(rate // 10, np.float32), rate, spec)


def through_line(audio: np.ndarray, rate: int, spec: str) -> np.ndarray:
    """Code `audio` and round it to 16 bits. A `telephone+` before the codec's name adds a 300-3400 Hz filter."""
    if spec.startswith(TELEPHONE):
        band = [edge for edge in TELEPHONE_HZ if edge < rate / 2]
        taps = signal.firwin(2 * (rate // 100) + 1, band, pass_zero=False, window=("kaiser", 6), fs=rate)
        audio = signal.fftconvolve(audio, taps, "same").astype(np.float32)
    codec = find_codec(spec.removeprefix(TELEPHONE))
    return round_to_16_bits(codec(audio, rate) if codec else audio)

"""The lines that narrow `fullband`'s examples: any cut-off, with or without a codec, and back at the full rate."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import soxr
from numpy.random import Generator
from scipy import signal

from bwe.audio import TELEPHONE_HZ
from bwe.audio.resampling import Resampler
from bwe.data.narrowing import TELEPHONE, check_line, through_line
from bwe.errors import BweError
from bwe.train import augment

FULL, ANY = "full", "any"
LOWEST_CUT_HZ, HIGHEST_CUT_HZ = 2650, 19000
SHORT_FILTER_SHARE, LIVE_FILTER_SHARE = 0.45, 0.6
USUAL_RATES = (11025, 12000, 22050, 24000, 32000)


class Narrowed(NamedTuple):
    audio: np.ndarray
    cut_hz: float
    lacks_bass: bool = False


def check(line: str, rate: int) -> None:
    """Raise now what `narrowed` would raise later."""
    low_rate, _, codec = line.partition(" ")
    if line in (FULL, ANY):
        return
    if not low_rate.isdecimal() or int(low_rate) < 2 * LOWEST_CUT_HZ or rate % int(low_rate) or not codec:
        raise BweError(f'a line is "{FULL}", "{ANY}", or a rate that divides {rate} and a codec; not {line!r}')
    check_line(codec, int(low_rate))


def narrowed(wide: np.ndarray, rate: int, line: str, rng: Generator) -> Narrowed:
    if line == FULL:
        return Narrowed(wide, rate)
    if line == ANY:
        return _cut(wide, rate, rng)
    low_rate, codec = int(line.partition(" ")[0]), line.partition(" ")[2]
    audio = augment.vary_line(augment.vary_narrowing(wide, rate, low_rate, rng), low_rate, rng)
    telephone = codec.startswith(TELEPHONE)
    if telephone and rng.random() < 0.5:
        audio, codec = _other_telephone(audio, low_rate, rng), codec.removeprefix(TELEPHONE)
    audio = _restored(through_line(audio, low_rate, codec), low_rate, rate, len(wide), rng)
    return Narrowed(audio, TELEPHONE_HZ[1] if telephone else low_rate / 2, telephone)


def _cut(wide: np.ndarray, rate: int, rng: Generator) -> Narrowed:
    """Through a lower rate, or through a steep filter at the full one."""
    kind = rng.random()
    cut_hz = (
        rng.choice(USUAL_RATES) / 2
        if kind < 0.4
        else LOWEST_CUT_HZ * (HIGHEST_CUT_HZ / LOWEST_CUT_HZ) ** rng.random() ** 1.3
    )
    if kind < 0.65:
        low_rate = round(2 * cut_hz)
        audio = through_line(soxr.resample(wide, rate, low_rate), low_rate, "clean")
        return Narrowed(_restored(audio, low_rate, rate, len(wide), rng), cut_hz)
    taps, beta = signal.kaiserord(rng.uniform(60, 120), cut_hz * rng.uniform(0.02, 0.22) / (rate / 2))
    lowpass = signal.firwin(taps | 1, cut_hz, window=("kaiser", beta), fs=rate)
    return Narrowed(signal.oaconvolve(wide, lowpass.astype(np.float32), "same"), cut_hz)


def _other_telephone(audio: np.ndarray, rate: int, rng: Generator) -> np.ndarray:
    band = rng.uniform(250, 330), min(rng.uniform(3300, 3600), 0.49 * rate)
    if rng.random() < 0.5:
        return signal.sosfilt(signal.butter(rng.integers(4, 9), band, "bandpass", fs=rate, output="sos"), audio).astype(
            np.float32
        )
    taps = signal.firwin(
        2 * rng.integers(rate // 160, rate // 25) + 1,
        band,
        pass_zero=False,
        window=("kaiser", rng.uniform(4, 11)),
        fs=rate,
    )
    return signal.oaconvolve(audio, taps.astype(np.float32), "same")


def _restored(audio: np.ndarray, low_rate: int, rate: int, samples: int, rng: Generator) -> np.ndarray:
    """Back at `rate`, often through a filter like those of a running stream, which leave a trace of the images."""
    if rate % low_rate == 0 and rng.random() < SHORT_FILTER_SHARE:
        factor, reach = rate // low_rate, rng.choice([6, 8, 12, 12, 12, 16, 32])
        cutoff = min(1, rng.uniform(0.92, 1.08)) / factor
        taps = signal.firwin(2 * factor * reach + 1, cutoff, window=("kaiser", rng.uniform(5, 10)))
        audio = signal.resample_poly(audio, factor, 1, window=taps.astype(np.float32))
    elif low_rate in USUAL_RATES and rng.random() < LIVE_FILTER_SHARE:
        audio = Resampler(low_rate, rate).flush(audio.astype(np.float32))
    else:
        audio = soxr.resample(audio, low_rate, rate)
    return np.pad(audio[:samples], (0, max(0, samples - len(audio))))

"""What a recording holds at each frequency, measured block by block in constant memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

FRAME_SECONDS = 0.032
BAND_HZ = 250

_BINS_PER_BAND = round(BAND_HZ * FRAME_SECONDS)
_LEVELS_DB = np.arange(-200, 120)
# A band holds sound if it is this close to the strongest band on average...
_STEADY_DB = 30
# ...or if often enough it stands out of its own noise, is no mere trace of the frame's other bands (as leakage and
# companding noise are), and is not vanishingly quiet.
_OVER_NOISE_DB, _UNDER_FRAME_DB, _UNDER_PEAK_DB = 15, 35, 60
# Nor does what is this close to the noise of rounding the samples, which comes and goes with the speech.
_OVER_ROUNDING_DB, _COARSEST_STEP = 9, 2.0**-7


class Framer:
    """Cuts a signal that arrives in `[samples, channels]` blocks into frames, and gives their power spectra."""

    def __init__(self, rate: int) -> None:
        self.size = round(rate * FRAME_SECONDS)
        window = np.kaiser(self.size, 12)
        self._window = (window / window.sum()).astype(np.float32)
        self.noise_gain = float(np.sum(self._window**2))  # from the power of white noise to that of a bin
        self._rest: np.ndarray | None = None

    def powers(self, block: np.ndarray) -> np.ndarray:
        """`[frames, channels, bins]` for the frames that `block` completes."""
        block = block if self._rest is None else np.concatenate([self._rest, block])
        whole = len(block) // self.size * self.size
        self._rest = block[whole:]
        frames = block[:whole].reshape(-1, self.size, block.shape[1]).swapaxes(1, 2)
        return np.abs(np.fft.rfft(frames * self._window)) ** 2


def bandwidth_hz(blocks: Iterable[np.ndarray], rate: int) -> float | None:
    """The top of the highest band that holds sound in any channel, or None for silence or less than a frame.

    Faint steady noise, such as dither, does not count.
    """
    framer = Framer(rate)
    bands = framer.size // 2 // _BINS_PER_BAND
    # Per channel and band: summed power, and histograms of level over all frames and over those where it is no trace.
    total, levels, prominent = np.zeros((3, 1))
    step = _COARSEST_STEP
    for block in blocks:
        changes = np.abs(np.diff(block, axis=0))
        step = float(changes.min(initial=step, where=changes > 0))
        powers = framer.powers(block)[..., : bands * _BINS_PER_BAND]
        powers[..., :4] = 0  # an offset or hum says nothing of bandwidth
        powers = powers.reshape(*powers.shape[:2], bands, _BINS_PER_BAND).sum(3)
        frame_power = powers.sum(2, keepdims=True)
        level = np.clip(_db(powers) - _LEVELS_DB[0], 0, len(_LEVELS_DB) - 1).astype(np.intp)
        cells = np.arange(powers.shape[1] * bands).reshape(-1, bands) * len(_LEVELS_DB) + level
        size = powers.shape[1] * bands * len(_LEVELS_DB)
        total = total + powers.sum(0, np.float64)
        levels = levels + np.bincount(cells[powers > 1e-20], minlength=size)
        prominent = prominent + np.bincount(cells[powers > frame_power * 10 ** (-_UNDER_FRAME_DB / 10)], minlength=size)
    if not levels.any():
        return None

    levels, prominent = (counts.reshape(-1, bands, len(_LEVELS_DB)) for counts in (levels, prominent))
    frames = levels.sum(2).max(1, keepdims=True)
    noise_db, loud_db = (_percentile_db(levels, share) for share in (0.1, 0.99))
    least_db = np.maximum(noise_db + _OVER_NOISE_DB, loud_db.max(1, keepdims=True) - _UNDER_PEAK_DB)
    rounding_db = _db(np.array(step**2 / 12 * framer.noise_gain * _BINS_PER_BAND)) + _OVER_ROUNDING_DB
    moments = (prominent * (np.maximum(least_db, rounding_db)[..., None] < _LEVELS_DB)).sum(2)
    mean_db = _db(total / frames.max())
    steady = mean_db >= min(max(mean_db.max() - _STEADY_DB, rounding_db), mean_db.max())
    holds = steady | (moments >= np.clip(frames * 0.02, 1, 30))
    top = int(np.flatnonzero(holds.any(0))[-1]) + 1
    return rate / 2 if top == bands else float(top * BAND_HZ)


def _db(power: np.ndarray) -> np.ndarray:
    return 10 * np.log10(power + 1e-30)


def _percentile_db(levels: np.ndarray, share: float) -> np.ndarray:
    cumulative = levels.cumsum(2)
    return _LEVELS_DB[(cumulative >= share * cumulative[..., -1:]).argmax(2)]


class Spectrogram:
    """The mean power over channels, in at most `2 * COLUMNS` columns however long the signal grows."""

    COLUMNS = 600

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self._framer = Framer(rate)
        self._sums = np.zeros((2 * self.COLUMNS, self._framer.size // 2 + 1))
        self._frames, self._frames_per_column = 0, 1

    def add(self, block: np.ndarray) -> None:
        for frame in self._framer.powers(block).mean(1):
            if self._frames == len(self._sums) * self._frames_per_column:
                self._sums = np.pad(self._sums[::2] + self._sums[1::2], ((0, self.COLUMNS), (0, 0)))
                self._frames_per_column *= 2
            self._sums[self._frames // self._frames_per_column] += frame
            self._frames += 1

    def image_db(self) -> tuple[np.ndarray, float]:
        """`[bins, columns]` in dB, and the seconds that the columns cover."""
        columns = max(self._frames // self._frames_per_column, 1)
        seconds = columns * self._frames_per_column * self._framer.size / self.rate
        return _db(self._sums[:columns].T / self._frames_per_column), seconds

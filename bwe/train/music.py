"""Made-up music, which teaches `fullband` to leave instruments alone."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator
from scipy import fft, signal

TABLE = 4096


def music(samples: int, rate: int, rng: Generator) -> np.ndarray:
    """A few instruments, each with its own register and colour, and sometimes drums."""
    audio = sum(_instrument(samples, rate, rng) * rng.uniform(0.2, 1) for _ in range(rng.integers(1, 5)))
    if rng.random() < 0.3:
        beat = np.exp(-(np.arange(samples) / rate % rng.uniform(0.12, 0.6)) * rng.uniform(10, 80))
        colour = signal.butter(1, rng.uniform(100, 8000), rng.choice(["low", "high"]), fs=rate, output="sos")
        audio = audio + signal.sosfilt(colour, rng.standard_normal(samples)) * beat * rng.uniform(0.02, 1)
    return np.asarray(audio, np.float32)


def _instrument(samples: int, rate: int, rng: Generator) -> np.ndarray:
    lowest_hz, count = np.exp(rng.uniform(np.log(40), np.log(900))), int(np.exp(rng.uniform(0.7, 4.8)))
    sizes = np.arange(1, count + 1) ** -rng.uniform(0.5, 2.5) * np.exp(rng.normal(0, rng.uniform(0, 1), count))
    pace, decay, attack = np.exp(rng.uniform(-2.2, 0.7)), rng.choice([0, 1, 3, 8]), np.exp(rng.uniform(-7, -2.5))
    vibrato, ring, dulling = rng.choice([0, 0, 0.003, 0.01]), rng.choice([1, 1, 2, 3]), rng.choice([0, 2, 10])
    audio, start = np.zeros(samples), int(rng.choice([0, rng.uniform(0, pace)]) * rate)
    while start < samples:
        length = int(pace * rng.choice([1, 1, 2]) * rate)
        time = np.arange(min(int(ring) * length, samples - start)) / rate
        hz = lowest_hz * 2 ** (rng.integers(15) / 12)
        phases = rng.random(count) * rng.choice([0, 1])
        partials = (sizes * np.exp(2j * np.pi * phases))[: int(0.46 * rate / hz)]
        periods, upper = hz * (time + vibrato * np.sin(35 * time) / 35), np.arange(len(partials)) > rng.integers(8)
        # A string's upper partials are sharp, and die first.
        note = _wave(partials * ~upper, periods)
        note += _wave(partials * upper, periods * rng.choice([1, 1.015])) * np.exp(-dulling * time)
        audio[start : start + len(time)] += (
            note * np.exp(-decay * time) * (np.minimum(time, time[::-1]) / attack).clip(max=1)
        )
        start += length
    return audio / (audio.std() + 1e-12)


def _wave(partials: np.ndarray, periods: np.ndarray) -> np.ndarray:
    table = fft.irfft(np.r_[0, partials], TABLE)
    return np.interp(periods % 1 * TABLE, np.arange(TABLE + 1), np.r_[table, table[0]])
